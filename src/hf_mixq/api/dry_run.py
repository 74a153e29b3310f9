"""Predicts a run's sizes, memory and time from the model's config, its files' headers and this machine's speed."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import get_safetensors_metadata
from transformers.utils import cached_file

from hf_mixq.api.advice import packing_advice
from hf_mixq.api.costs import Workload
from hf_mixq.api.outline import Outline, format_advice
from hf_mixq.api.problem import with_runtime
from hf_mixq.api.source import open_empty
from hf_mixq.formats import format_named
from hf_mixq.hf.float_model import without_leftovers
from hf_mixq.hf.internals import optional_file
from hf_mixq.hf.model.activation_cache import SPARING_BYTES
from hf_mixq.hf.model.auto import hub_options
from hf_mixq.hf.model.key_mapping import KeyMapping, as_stored, map_keys
from hf_mixq.hf.model.memory import SEARCH_BYTES, working_bytes
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.loading import base_of
from hf_mixq.hf.sources.origin import Origin, quantization_of
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.spec import Figures, MixqError, Settings, warn
from hf_mixq.spec.reports import DRY_RUN_SCHEMA
from hf_mixq.utils import TensorInfo
from hf_mixq.utils.shards import DTYPES

_LIBRARY_BYTES = 600_000_000  # Python, torch and Transformers


def dry_run(name: str, runs: Sequence[Settings], options: dict[str, Any], estimates: bool = True) -> Figures:
    """Returns the figures of all `runs`, and refuses a target that is out of reach.

    The runs differ only in their targets, and in the types and formats that presets bring.
    """
    # The user's dtype is ignored, since sizes are counted in the types that the source stores.
    model = open_empty(name, **options | {"dtype": None})
    structure = find_structure(model)
    text = model.config.get_text_config()
    sampling = runs[0].calibration
    runs = [with_runtime(run, structure, quietly=index > 0 or not estimates) for index, run in enumerate(runs)]
    settings = runs[0]
    _, base, base_options = base_of(name, **options)
    folder = Path(cached_file(base, CONFIG, **hub_options(base_options))).parent
    names = KeyMapping({}, {}, [])
    if tensors := _stored_tensors(base, folder, base_options):
        names = without_leftovers(map_keys(model, tensors), model, structure.task)
        structure = as_stored(structure, names)
    elif estimates:
        warn("The weight files' headers can't be read. Any tensor that the model doesn't load adds to these sizes.")
    find_file = partial(optional_file, base, **hub_options(base_options))
    outlines = [
        Outline.of(model, structure, names, run, {}, format_named(run.candidates).tokenizer_bytes(find_file))
        for run in runs
    ]
    problem = outlines[0].problem
    by_label = {outline.budget.target["label"]: outline for outline in outlines}
    least, most = problem.byte_range
    work = Workload(structure, text, settings)
    source = sum(tensor.nbytes for tensor in (tensors.values() if tensors else model.parameters()))
    working = {
        "gpu": working_bytes(structure, text, sampling.seq_len, 2) + SEARCH_BYTES,
        "cpu": working_bytes(structure, text, sampling.seq_len, 4),
    }
    lowest = min(outline.bpw for outline in outlines)
    packing = (packing_advice(outline.problem, outline.budget, outline.prepared.structure) for outline in outlines)
    return {
        "schema": DRY_RUN_SCHEMA,
        "model": Path(name).resolve().name if Path(name).exists() else name,
        "runtime": settings.candidates.runtime,
        "quantized_weights": problem.weights,
        "source_bytes": source,
        "bpw_range": [8 * size / problem.weights for size in (least, most)],
        "file_bytes_range": [problem.fixed_bytes + size for size in (least, most)],
        "file_bytes": {label: outline.file_bytes for label, outline in by_label.items()},
        "bpw": {label: outline.bpw for label, outline in by_label.items()},
        "float_bytes": {label: sum(outline.floats.values()) for label, outline in by_label.items()},
        "float_reasons": {label: outline.floats for label, outline in by_label.items()},
        "context_tokens": outlines[0].serving["context_tokens"],
        "kv_cache_bytes": {label: outline.serving["kv_cache_bytes"] for label, outline in by_label.items()},
        "serving_bytes": {label: outline.serving["total_bytes"] for label, outline in by_label.items()},
        "calibration_tokens": work.tokens,
        "least_calibration_tokens": work.least_tokens,
        "working_bytes": working,
        "activation_bytes": {"gpu": work.activation_bytes(2), "cpu": work.activation_bytes(4)},
        "peak_bytes": {"gpu": source + working["gpu"], "cpu": _LIBRARY_BYTES + source + working["cpu"] + SPARING_BYTES},
        **(work.on_this_machine(lowest) if estimates else {}),
        "advice": next(filter(None, packing), None),
        "format_advice": format_advice(structure, names, outlines[0]) if estimates else None,
    }


def _stored_tensors(name: str, folder: Path, options: Mapping[str, Any]) -> Mapping[str, TensorInfo] | None:
    """Lists the stored tensors from the files if they are here, or else from the Hub, which sends only the headers."""
    origin = Origin.of(folder)
    try:
        source = FileSource.find(origin, options.get("variant"))
        if source:
            return source.decoded().tensors
    except (MixqError, OSError):
        if os.path.isdir(name):
            raise
    if os.path.isdir(name) or quantization_of(origin.config):  # decoding FP8 or MXFP4 needs the files themselves
        return None
    try:
        files = get_safetensors_metadata(name, revision=origin.revision, token=options.get("token")).files_metadata
        stored = {key: header for file in files.values() for key, header in file.tensors.items()}
        return {key: TensorInfo(key, tuple(header.shape), DTYPES[header.dtype]) for key, header in stored.items()}
    except Exception:  # the Hub client's errors share no base class
        return None
