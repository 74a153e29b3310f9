"""Bit maps in files: ours, DynQuant's, OptiQ's and auto-round's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_mixq.quant.scheme import Scheme
from hf_mixq_spec.errors import MixqError, listing, suggest
from hf_mixq.quant.types import parse_scheme
from hf_mixq.utils.io import read_json, require_schema
from hf_mixq_spec.sizes import parse_size

SCHEMA = "hf_mixq_allocation_v1"
_SCHEME_KEYS = ("bits", "group_size", "sym")


@dataclass(frozen=True)
class BitMap:
    tool: str
    label: str
    schemes: Mapping[str, Scheme]
    default: Scheme | None = None  # for layers in the blocks that the map doesn't name
    facts: Mapping[str, Any] | None = None  # what the file says beside the schemes


def read_maps(document: dict[str, Any], where: object) -> list[BitMap] | None:
    """The maps of a parsed file, or None if it is no kind of bit map."""
    schema = str(document.get("schema"))
    if schema.startswith("hf_mixq_allocation"):
        require_schema(document, SCHEMA, where)
        return _labelled("hf-mixq", document, "per_layer", where)
    if schema.startswith("dynquant_allocation"):
        require_schema(document, "dynquant_allocation_v1", where)
        return _labelled("DynQuant", document, "bits", where)
    if "per_layer" in document:
        return [BitMap("OptiQ", "map", _schemes(document, "per_layer", where, {}), facts=document)]
    config = document.get("quantization_config", document)
    if isinstance(config, dict) and config.get("quant_method") in ("auto-round", "auto_round"):
        schemes = _schemes(config, "extra_config", where, config) if config.get("extra_config") else {}
        return [BitMap("auto-round", "map", schemes, parse_scheme(config, str(where)))]
    return None


def _section(parent: Mapping[str, Any], key: str, where: object) -> dict[str, Any]:
    section = parent.get(key)
    if not isinstance(section, dict) or not section:
        raise MixqError(f'{where}: "{key}" must be an object with at least one entry.')
    return section


def _labelled(tool: str, document: dict[str, Any], key: str, where: object) -> list[BitMap]:
    maps = _section(document, "maps", where)
    found = []
    for label in maps:
        body = _section(maps, label, where)
        defaults = {"group_size": body.get("group_size", document.get("group_size"))}
        found.append(BitMap(tool, label, _schemes(body, key, where, defaults, strict=tool == "hf-mixq"), facts=body))
    return found


def _schemes(
    parent: Mapping[str, Any], key: str, where: object, defaults: Mapping[str, Any], strict: bool = False
) -> dict[str, Scheme]:
    inherited = {name: defaults[name] for name in _SCHEME_KEYS if name in defaults}
    schemes: dict[str, Scheme] = {}
    for name, entry in _section(parent, key, where).items():
        fields = entry if isinstance(entry, dict) else {}
        # People edit our own maps, and a misspelt key must not be passed over.
        if strict and (unknown := [field for field in fields if field not in _SCHEME_KEYS]):
            raise MixqError(f"{where}: {name} has the unknown key {unknown[0]!r}.{suggest(unknown[0], _SCHEME_KEYS)}")
        value = inherited | entry if isinstance(entry, dict) else entry
        scheme = parse_scheme(value, f"{where}: {name}", inherited.get("group_size"), inherited.get("sym", True))
        if schemes.setdefault(name.strip(), scheme) != scheme:
            raise MixqError(f"{where}: {name.strip()} stands twice, with different schemes. Remove one.")
    return schemes


def load_map(spec: str) -> BitMap:
    """The map that FILE or FILE:LABEL names. A checkpoint's folder stands for its map."""
    path, label = Path(spec), None
    if not os.path.exists(path) and ":" in spec:
        name, label = spec.rsplit(":", 1)
        path = Path(name)
    if os.path.isdir(path):
        path = path / "allocation.json" if (path / "allocation.json").exists() else path / "config.json"
    maps = read_maps(read_json(path), path)
    if maps is None:
        raise MixqError(f"{path} is no bit map. Give an hf-mixq, DynQuant or OptiQ map, or an auto-round config.")
    labels = listing((found.label for found in maps), 20)
    if label is None and len(maps) > 1:
        raise MixqError(f"{path} holds several maps: {labels}. Pick one, as in {path}:{maps[0].label}.")
    for found in maps:
        if label is None or _same_label(label, found.label):
            return found
    raise MixqError(f"{path} has no map {label!r}. Its maps are {labels}.")


def _same_label(first: str, second: str) -> bool:
    """3 is 3.00, and 4GB is 4.00GB."""
    try:
        return float(first) == float(second) or first == second
    except ValueError:
        pass
    try:
        return parse_size(first, "label") == parse_size(second, "label")
    except MixqError:
        return first == second
