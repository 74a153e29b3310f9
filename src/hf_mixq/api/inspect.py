"""Summaries of the files that hf-mixq and its peers write."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_mixq.api.plan_files import read_maps
from hf_mixq.formats import SAFETENSORS_FORMATS, describe_imatrix, find_checkpoint, open_checkpoint
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.publish.provenance import read_summary
from hf_mixq.publish.record import is_weights
from hf_mixq.quant import BitMap
from hf_mixq.spec import Figures, MixqError
from hf_mixq.spec.reports import ALLOCATION_FILE, COMPARISON_SCHEMA, DRY_RUN_SCHEMA, IMATRIX_SCHEMA, QUANTIZATION_SCHEMA
from hf_mixq.stages.sensitivity.training import is_safetensors, read_training_statistics
from hf_mixq.utils import read_json, require_file, require_schema

_MAP_FACTS = ("target_bpw", "target_size", "max_kl", "achieved_bpw", "average_bits", "nbytes", "file_bytes")


def summarize(path: Path) -> Figures:
    checkpoint = find_checkpoint(path)
    if checkpoint and checkpoint.runs_in_base:
        return checkpoint.describe()
    if os.path.isdir(path):
        path = next((path / name for name in (ALLOCATION_FILE, CONFIG) if (path / name).exists()), path)
    require_file(path)
    if imatrix := describe_imatrix(path):
        return imatrix
    document = {} if is_safetensors(path) else read_json(path)
    if is_safetensors(path) or str(document.get("schema")).startswith("dynquant_stats"):
        layers = read_training_statistics(path).values()
        with_moments = sum(layer.input_moments is not None for layer in layers)
        return {"kind": "training statistics", "modules": len(layers), "with_moments": with_moments}
    if "model_type" in document and any(
        kind.is_translated and kind.recognized(document, path) for kind in SAFETENSORS_FORMATS
    ):
        return open_checkpoint(path.parent).describe()
    if maps := read_maps(document, path):
        return {"kind": f"{maps[0].tool} bit map", "maps": {bit_map.label: _map(bit_map) for bit_map in maps}}
    try:
        return _report(document, path)
    except (AttributeError, KeyError, TypeError) as error:
        raise MixqError(
            f"{path} looks like a report, but a field is missing or of the wrong type ({error})."
        ) from error


def describe_checkpoint(folder: Path) -> Figures | None:
    """Returns the report's summary, or what the files show if the report doesn't describe them, as after an export."""
    files = find_checkpoint(folder) if os.path.isdir(folder) else None
    if not files or not any(map(is_weights, os.listdir(folder))):
        return None
    summary = read_summary(folder)
    path = folder / ALLOCATION_FILE
    if summary and "exported" not in summary and summary["result_bytes"] == files.weight_bytes and path.is_file():
        maps = read_maps(read_json(path), path)
        if maps:
            return {**summary, "histogram": _map(maps[0])["modules_by_bits"]}
    return files.describe()


def _map(bit_map: BitMap) -> Figures:
    facts: Mapping[str, Any] = bit_map.facts or {}
    packed = sorted(scheme for scheme in bit_map.schemes.values() if not scheme.is_float)
    return {
        **({"default": str(bit_map.default)} if bit_map.default else {}),
        "modules": len(bit_map.schemes),
        "modules_by_bits": dict(Counter(str(scheme.width) for scheme in packed)),
        "float_overrides" if bit_map.default else "float_modules": len(bit_map.schemes) - len(packed),
        **{key: facts[key] for key in (*_MAP_FACTS, "predicted_kl", "pricing") if facts.get(key) is not None},
        **{key: len(facts[key]) for key in ("violations", "changes") if isinstance(facts.get(key), list)},
    }


def _report(document: Figures, path: Path) -> Figures:
    if "collection" in document:
        if "schema" in document:
            require_schema(document, IMATRIX_SCHEMA, path)
        collection = document["collection"]
        claimed = bool(collection.get("coverage_sufficient"))
        has_gaps = document["missing"] or document["mismatched"]
        figures = {
            "kind": "imatrix report",
            **{key: document.get(key) for key in ("calib_dataset", "cache_reused", "zero_count_experts")},
            **{key: collection.get(key) for key in ("processed_samples", "seq_length", "micro_batch_size")},
            "rounds": len(collection["rounds"]),
            **{key: len(document[key]) for key in ("applied", "missing", "mismatched")},
            "coverage_sufficient": claimed and not has_gaps,
        }
        if claimed and has_gaps:
            figures["note"] = "the file claims sufficient coverage, but layers lack statistics"
        return figures
    if "summary" in document:
        if "schema" in document:
            require_schema(document, QUANTIZATION_SCHEMA, path)
        reasons = Counter(tensor["reason"] for tensor in document["tensors"])
        return {"kind": "quantization report", **document["summary"], "tensors": dict(reasons)}
    if document.get("schema") == DRY_RUN_SCHEMA:
        return {"kind": "dry run", **document}
    if document.get("schema") == COMPARISON_SCHEMA:
        return {"kind": "comparison", **document}
    raise MixqError(f"{path} is no bit map, report, imatrix or statistics file that hf-mixq knows. Check the path.")
