"""How one matrix is stored: its width, its group size and its kind of grid."""

import math
from dataclasses import dataclass
from typing import Any

from hf_mixq.errors import MixqError

TERNARY = 1  # as a value of `bits`, so that it sorts below every integer width
FLOAT_BITS = 16
WORD = 32
TRITS_A_BYTE = 5


@dataclass(frozen=True, order=True)
class Scheme:
    bits: int
    group_size: int = 0  # 0: not chosen yet, or float
    sym: bool = True

    @property
    def is_float(self) -> bool:
        return self.bits >= FLOAT_BITS

    @property
    def is_ternary(self) -> bool:
        return self.bits == TERNARY

    @property
    def width(self) -> int | str:
        """`bits` as users write it."""
        return "ternary" if self.is_ternary else self.bits

    @property
    def code_bits(self) -> float:
        return math.log2(3) if self.is_ternary else self.bits

    def packed_bytes(self, rows: int, columns: int) -> int:
        groups = columns // self.group_size
        if self.is_ternary:
            return rows * (math.ceil(columns / TRITS_A_BYTE) + 4 * groups)
        zeros = groups * math.ceil(rows / WORD) * self.bits * 4
        return rows * columns * self.bits // 8 + 2 * groups * rows + zeros

    def to_json(self) -> dict[str, Any]:
        if self.is_float:
            return {"bits": FLOAT_BITS}
        return {"bits": self.width, "group_size": self.group_size, "sym": self.sym}

    def __str__(self) -> str:
        if self.is_float:
            return "float"
        width = "ternary" if self.is_ternary else f"{self.bits}-bit"
        return width + (f" g{self.group_size}" if self.group_size else "") + ("" if self.sym else " asym")


FLOAT = Scheme(FLOAT_BITS)


def whole_number(value: object) -> int | None:
    """The integer that 4, 4.0 or "4" stands for."""
    if isinstance(value, str) and len(value) < 20 and value.strip().removeprefix("-").isdecimal():
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def parse_bits(value: object, where: str) -> int:
    word = value.strip().lower() if isinstance(value, str) else None
    number = whole_number(value)
    if word == "ternary":
        return TERNARY
    if word == "float" or number in (16, 32):
        return FLOAT_BITS
    if number is None or not 2 <= number <= 8:
        raise MixqError(f'{where}: {value!r:.60} is not a width. Use 2 to 8, "ternary", or 16 for float.')
    return number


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
    bits = parse_bits(value, where)
    if bits == FLOAT_BITS:
        return FLOAT
    group = 0 if group_size is None else whole_number(group_size)
    if group is None or group < -1:
        raise MixqError(f"{where}: {group_size!r:.60} is not a group size. Use 32, 64 or 128.")
    if not isinstance(sym, bool):
        raise MixqError(f'{where}: "sym" is {sym!r:.60}. Use true or false.')
    return Scheme(bits, group, sym or bits == TERNARY)
