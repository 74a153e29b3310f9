"""Summaries of the files that hf-mixq and its peers write."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_mixq.api.plan_files import BitMap, read_maps
from hf_mixq.formats.gguf.imatrix import read_entries
from hf_mixq.stages.calibration.training_io import is_safetensors, read_training_statistics
from hf_mixq.formats.gguf.check import find_gguf
from hf_mixq.publish.provenance import read_summary
from hf_mixq_spec.errors import MixqError
from hf_mixq.formats.common.checkpoint import REPORTS, Checkpoint
from hf_mixq.formats.gguf.format import VERSION_KEY
from hf_mixq.publish.card_merge import CARD
from hf_mixq.publish.reports import COMPARISON_SCHEMA, DRY_RUN_SCHEMA, IMATRIX_SCHEMA, QUANTIZATION_SCHEMA
from hf_mixq.hf.sources.origin import quantization_of
from hf_mixq.formats.gguf.files import GgufModel, is_gguf
from hf_mixq.utils.io import read_json, read_text, require_file, require_schema
from hf_mixq.utils.shards import weight_files

_MAP_FACTS = ("target_bpw", "target_size", "max_kl", "achieved_bpw", "average_bits", "nbytes", "file_bytes")


def summarize(path: Path) -> dict[str, Any]:
    if os.path.isdir(path) and (model := find_gguf(path)):
        path = model
    elif os.path.isdir(path):
        path = next((path / name for name in ("allocation.json", "config.json") if (path / name).exists()), path)
    require_file(path)
    with path.open("rb") as file:
        is_imatrix = file.read(4) in (b"GGUF", b"PK\x03\x04")
    if is_gguf(path) and (gguf := GgufModel.open(path)).get("{}.block_count") is not None:
        return _gguf(gguf)
    if is_imatrix:
        counts = [count for _, found in read_entries(path).values() for count in found.tolist()]
        most = int(max(counts, default=0))
        return {"kind": "imatrix", "matrices": len(counts), "unseen": counts.count(0), "most_tokens": most}
    document = {} if is_safetensors(path) else read_json(path)
    if is_safetensors(path) or str(document.get("schema")).startswith("dynquant_stats"):
        layers = read_training_statistics(path).values()
        with_moments = sum(layer.input_moments is not None for layer in layers)
        return {"kind": "training statistics", "modules": len(layers), "with_moments": with_moments}
    if "model_type" in document and (document.get("quantization") or quantization_of(document).get("config_groups")):
        return _checkpoint(Checkpoint.open(path.parent))
    if maps := read_maps(document, path):
        return {"kind": f"{maps[0].tool} bit map", "maps": {found.label: _map(found) for found in maps}}
    try:
        return _report(document, path)
    except (AttributeError, KeyError, TypeError) as error:
        raise MixqError(
            f"{path} looks like a report, but a field is missing or of the wrong type ({error})."
        ) from error


def describe_checkpoint(folder: Path) -> dict[str, Any] | None:
    """Its report's summary if that describes its files, which after an export it doesn't; otherwise what they show."""
    gguf = find_gguf(folder) if os.path.isdir(folder) else None
    if not (gguf or (os.path.isdir(folder) and weight_files(folder))):
        return None
    files = _gguf(GgufModel.open(gguf)) if gguf else _checkpoint(Checkpoint.open(folder))
    # An export copies the reports as they are, so only its card tells.
    was_exported = (folder / CARD).is_file() and "\nhf-mixq export " in read_text(folder / CARD)
    if not (summary := read_summary(folder)) or was_exported or not (folder / REPORTS[0]).is_file():
        return files
    maps = read_maps(read_json(folder / REPORTS[0]), folder / REPORTS[0])
    return summary | {"histogram": _map(maps[0])["modules_by_bits"]} if maps else files


def _checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    stored, schemes = checkpoint.quantization, sorted(map(checkpoint.scheme, checkpoint.packed))
    return {
        "kind": f"{stored.method} checkpoint",
        "model_type": checkpoint.config["model_type"],
        "file_bytes": sum(file.stat().st_size for file in {tensor.file for tensor in checkpoint.stored.values()}),
        "modules_by_scheme": dict(Counter(map(str, schemes))),
        "note": stored.unreadable,
    }


def _gguf(gguf: GgufModel) -> dict[str, Any]:
    tensors, sizes = gguf.tensors.values(), Counter[str]()
    for tensor in tensors:
        sizes[tensor.type] += tensor.nbytes
    counts, weights = Counter(tensor.type for tensor in tensors), sum(tensor.weights for tensor in tensors)
    return {
        "kind": "GGUF model",
        "name": str(gguf.get("general.name") or gguf.files[0].stem),
        "architecture": str(gguf.get("general.architecture")),
        "made_by_hf_mixq": VERSION_KEY in gguf.metadata,
        "files": len(gguf.files),
        "file_bytes": gguf.file_bytes,
        "weights": weights,
        "bpw": 8 * sizes.total() / max(weights, 1),
        "tensors_by_type": {kind: counts[kind] for kind, _ in sizes.most_common()},
        "bytes_by_type": dict(sizes.most_common()),
    }


def _map(bit_map: BitMap) -> dict[str, Any]:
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


def _report(document: dict[str, Any], path: Path) -> dict[str, Any]:
    if "collection" in document:
        if "schema" in document:
            require_schema(document, IMATRIX_SCHEMA, path)
        collection = document["collection"]
        counts = {key: len(document[key]) for key in ("applied", "missing", "mismatched")}
        claimed = bool(collection.get("coverage_sufficient"))
        sufficient = claimed and not counts["missing"] and not counts["mismatched"]
        note = {"note": "the file claims sufficient coverage, but layers lack statistics"}
        return {
            "kind": "imatrix report",
            **{key: document.get(key) for key in ("calib_dataset", "cache_reused", "zero_count_experts")},
            **{key: collection.get(key) for key in ("processed_samples", "seq_length", "micro_batch_size")},
            "rounds": len(collection["rounds"]),
            **counts,
            "coverage_sufficient": sufficient,
            **(note if claimed != sufficient else {}),
        }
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
