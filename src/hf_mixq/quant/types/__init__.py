"""The quantization types, one module each, and how users write them."""

import re

from hf_mixq.quant.scheme import FLOAT, Scheme
from hf_mixq_spec.errors import MixqError
from hf_mixq.quant.types.affine import Affine
from hf_mixq.quant.types.ggml import GGML_TYPES, Ggml
from hf_mixq.quant.types.integer import Integer, LeanInteger
from hf_mixq.quant.types.ternary import Ternary

__all__ = ["GGML_TYPES", "Affine", "Ggml", "Integer", "LeanInteger", "Ternary"]
WIDTHS: tuple[Scheme, ...] = (Ternary(), *map(Integer, range(2, 9)))  # narrowest first
_NAMES = {str(scheme.width).lower(): scheme for scheme in (*WIDTHS, *GGML_TYPES.values())}
_NAMES |= dict.fromkeys(("float", "16", "32", "f16", "bf16", "f32"), FLOAT)


def whole_number(value: object) -> int | None:
    """The integer that 4, 4.0 or "4" stands for."""
    if isinstance(value, str) and len(value) < 20 and value.strip().removeprefix("-").isdecimal():
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def parse_width(value: object, where: str) -> Scheme:
    if (name := str(whole_number(value) or value).strip().lower()) not in _NAMES:
        if re.match(r"i?q\d", name):  # such as Q4_K_M, which names one of llama.cpp's mixes
            raise MixqError(f"{where}: {value!r:.60} is no type that hf-mixq writes. Use {', '.join(GGML_TYPES)}.")
        raise MixqError(f'{where}: {value!r:.60} is not a width. Use 2 to 8, "ternary", or 16 for float.')
    return _NAMES[name]


def parse_scheme(value: object, where: str, group_size: object = None, sym: object = True) -> Scheme:
    """Read 4, "4:64", "4:64:asym", (4, 64) or {"bits": 4, "group_size": 64, "sym": True}."""
    if isinstance(value, str) and value.endswith(":asym"):
        value, sym = value.removesuffix(":asym"), False
    if isinstance(value, dict):
        if "bits" not in value:
            raise MixqError(f'{where} has no "bits". Write, for example, {{"bits": 4, "group_size": 64}}.')
        value, group_size, sym = value["bits"], value.get("group_size", group_size), value.get("sym", sym)
    elif isinstance(value, str) and ":" in value:
        value, group_size = value.split(":", 1)
    elif isinstance(value, tuple | list) and len(value) == 2:
        value, group_size = value
    if (width := parse_width(value, where)).is_float:
        return FLOAT
    group = 0 if group_size is None else whole_number(group_size)
    if group is None or group < -1:
        raise MixqError(f"{where}: {group_size!r:.60} is not a group size. Use 32, 64 or 128.")
    if not isinstance(sym, bool):
        raise MixqError(f'{where}: "sym" is {sym!r:.60}. Use true or false.')
    return width.grouped(group, sym)
