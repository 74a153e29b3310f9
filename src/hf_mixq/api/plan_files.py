"""Bit maps in files: ours, DynQuant's, OptiQ's, and those in a checkpoint's config."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_mixq.formats import bit_map_in_config
from hf_mixq.quant import BitMap
from hf_mixq.quant.imported import filled_section, read_schemes
from hf_mixq.spec import MixqError, listing, parse_size
from hf_mixq.spec.reports import ALLOCATION_SCHEMA
from hf_mixq.utils import read_json, require_schema


def read_maps(document: dict[str, Any], where: object) -> list[BitMap] | None:
    """Returns the maps of a parsed file, or None if it is no kind of bit map."""
    schema = str(document.get("schema"))
    if schema.startswith("hf_mixq_allocation"):
        require_schema(document, ALLOCATION_SCHEMA, where)
        return _labelled("hf-mixq", document, "per_layer", where)
    if schema.startswith("dynquant_allocation"):
        require_schema(document, "dynquant_allocation_v1", where)
        return _labelled("DynQuant", document, "bits", where)
    if "per_layer" in document:
        return [BitMap("OptiQ", "map", read_schemes(document, "per_layer", where, {}), facts=document)]
    bit_map = bit_map_in_config(document, where)
    return [bit_map] if bit_map else None


def _labelled(tool: str, document: dict[str, Any], key: str, where: object) -> list[BitMap]:
    maps = filled_section(document, "maps", where)
    bit_maps = []
    for label in maps:
        body = filled_section(maps, label, where)
        defaults = {"group_size": body.get("group_size", document.get("group_size"))}
        schemes = read_schemes(body, key, where, defaults, strict=tool == "hf-mixq")
        bit_maps.append(BitMap(tool, label, schemes, facts=body))
    return bit_maps


def load_map(spec: str) -> BitMap:
    """Reads the map that FILE or FILE:LABEL names. For a checkpoint's folder, it reads that checkpoint's map."""
    path = Path(spec)
    label = None
    if not os.path.exists(path) and ":" in spec:
        name, label = spec.rsplit(":", 1)
        path = Path(name)
    if os.path.isdir(path):
        path /= "allocation.json" if (path / "allocation.json").exists() else "config.json"
    maps = read_maps(read_json(path), path)
    if maps is None:
        raise MixqError(f"{path} is no bit map. Give an hf-mixq, DynQuant or OptiQ map, or a checkpoint's config.")
    labels = listing((bit_map.label for bit_map in maps), 20)
    if label is None and len(maps) > 1:
        raise MixqError(f"{path} holds several maps: {labels}. Pick one, as in {path}:{maps[0].label}.")
    for bit_map in maps:
        if label is None or _value(label) == _value(bit_map.label):
            return bit_map
    raise MixqError(f"{path} has no map {label!r}. Its maps are {labels}.")


def _value(label: str) -> float | str:
    """Returns what a label stands for, so that 3 matches 3.00, and 4GB matches 4.00GB."""
    with suppress(ValueError):
        return float(label)
    with suppress(MixqError):
        return parse_size(label, "label")
    return label
