"""What can be taken from other tools' files: a scheme for each layer, and an importance matrix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_mixq.quant.scheme import Scheme
from hf_mixq.quant.types import parse_scheme
from hf_mixq.spec import MixqError, suggest

_SCHEME_KEYS = ("bits", "group_size", "sym")


@dataclass(frozen=True)
class BitMap:
    tool: str
    label: str
    schemes: Mapping[str, Scheme]
    default: Scheme | None = None  # the scheme for any layer in the model's blocks that `schemes` doesn't name
    facts: Mapping[str, Any] | None = None  # what the file says beside the schemes
    fused_names: Callable[[str], list[str]] = lambda _: []  # other names under which a layer's entry may appear


def filled_section(parent: Mapping[str, Any], key: str, where: object) -> dict[str, Any]:
    section = parent.get(key)
    if not isinstance(section, dict) or not section:
        raise MixqError(f'{where}: "{key}" must be an object with at least one entry.')
    return section


def read_schemes(
    parent: Mapping[str, Any], key: str, where: object, defaults: Mapping[str, Any], strict: bool = False
) -> dict[str, Scheme]:
    inherited = {name: defaults[name] for name in _SCHEME_KEYS if name in defaults}
    schemes: dict[str, Scheme] = {}
    for name, entry in filled_section(parent, key, where).items():
        fields = entry if isinstance(entry, dict) else {}
        # People edit our own maps, and a misspelt key must not be passed over.
        unknown = [field for field in fields if field not in _SCHEME_KEYS] if strict else []
        if unknown:
            raise MixqError(f"{where}: {name} has the unknown key {unknown[0]!r}.{suggest(unknown[0], _SCHEME_KEYS)}")
        value = inherited | entry if isinstance(entry, dict) else entry
        scheme = parse_scheme(value, f"{where}: {name}", inherited.get("group_size"), inherited.get("sym", True))
        if schemes.setdefault(name.strip(), scheme) != scheme:
            raise MixqError(f"{where}: {name.strip()} stands twice, with different schemes. Remove one.")
    return schemes


@dataclass(frozen=True)
class ImportedImatrix:
    name: str
    importance: dict[str, Tensor]
    counts: dict[str, int]
    mismatched: list[str]
    digest: str
