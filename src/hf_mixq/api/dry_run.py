"""What a run would give and take, from the model's config, its files' headers and this machine's speed."""

import functools
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_safetensors_metadata
from transformers.utils import cached_file

from hf_mixq.api.advice import packing_advice
from hf_mixq.api.opening import open_empty, with_runtime
from hf_mixq.api.outcome import format_advice, outcome_of
from hf_mixq.hf.float_model import without_leftovers
from hf_mixq.hf.internals import optional_file
from hf_mixq.hf.model.activation_cache import HOST_BYTES
from hf_mixq.hf.model.auto import hub_options
from hf_mixq.hf.model.key_mapping import KeyMapping, as_stored, map_keys
from hf_mixq.hf.model.memory import SEARCH_BYTES, top_k, working_bytes
from hf_mixq.hf.model.structure import ModelStructure, find_structure
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.loading import base_of
from hf_mixq.hf.sources.origin import Origin, quantization_of
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.stages.calibration.statistics import Needs
from hf_mixq.stages.evaluation.data import DEFAULT_SAMPLES, OWN_SAMPLES, OWN_TOKENS
from hf_mixq.stages.rounding.rounders import ROUNDERS
from hf_mixq.utils import TensorInfo, cuda_precision, fast_matmuls
from hf_mixq.utils.devices import accelerator
from hf_mixq.utils.shards import DTYPES
from hf_mixq_spec import Figures, MixqError, Settings, warn
from hf_mixq_spec.reports import DRY_RUN_SCHEMA

_LIBRARY_BYTES = 600_000_000  # Python, torch and Transformers
_BESIDE_MATMULS = 1.2  # attention, norms and copies
# Seconds a weight for all that is no matmul: the search for scales and packing, then GPTQ's steps.
_A_WEIGHT = {"cpu": (1e-7, 2e-7), "accelerator": (2e-9, 4e-9)}
_A_LAYER, _A_RUN = 0.03, 15  # seconds: for a dense layer's sensitivities; for imports, loading and the rehearsal
_A_BLOCK_STEP, _TOKENS_A_STEP = 5e-4, 64  # in decoding
_NARROW = 2.2  # how much longer a token takes there: so few rows leave a matmul waiting for memory


def dry_run(name: str, runs: Sequence[Settings], options: dict[str, Any], estimates: bool = True) -> Figures:
    """`runs` differ in their targets, and in the types and formats that presets bring. Refuses one out of reach."""
    model = open_empty(name, **options | {"dtype": None})  # sizes are those of the stored types
    structure, text, sampling = find_structure(model), model.config.get_text_config(), runs[0].calibration
    runs = [with_runtime(one, structure, quietly=bool(place) or not estimates) for place, one in enumerate(runs)]
    settings = runs[0]
    _, base, base_options = base_of(name, **options)
    folder, names = Path(cached_file(base, CONFIG, **hub_options(base_options))).parent, KeyMapping({}, {}, [])
    if tensors := _stored_tensors(base, folder, base_options):
        names = without_leftovers(map_keys(model, tensors), model, structure.task)
        structure = as_stored(structure, names)
    elif estimates:
        warn("The weight files' headers can't be read. Any tensor that the model doesn't load adds to these sizes.")
    find_file = partial(optional_file, base, **hub_options(base_options))
    outcomes = [outcome_of(model, structure, names, one, find_file) for one in runs]
    problem, by_label = outcomes[0].problem, {one.budget.target["label"]: one for one in outcomes}
    least, most = problem.byte_range
    hidden = (sampling.num_samples + sampling.written_samples) * sampling.seq_len * text.hidden_size
    source = sum(one.nbytes for one in (tensors.values() if tensors else model.parameters()))
    working = {
        "gpu": working_bytes(structure, text, sampling.seq_len, 2) + SEARCH_BYTES,
        "cpu": working_bytes(structure, text, sampling.seq_len, 4),
    }
    lowest, serving = min(one.bpw for one in outcomes), {label: one.serving for label, one in by_label.items()}
    return {
        "schema": DRY_RUN_SCHEMA,
        "model": Path(name).resolve().name if Path(name).exists() else name,
        "runtime": settings.candidates.runtime,
        "quantized_weights": problem.weights,
        "source_bytes": source,
        "bpw_range": [8 * size / problem.weights for size in (least, most)],
        "file_bytes_range": [problem.fixed_bytes + size for size in (least, most)],
        "file_bytes": {label: one.file_bytes for label, one in by_label.items()},
        "bpw": {label: one.bpw for label, one in by_label.items()},
        "float_bytes": {label: sum(one.floats.values()) for label, one in by_label.items()},
        "float_reasons": {label: one.floats for label, one in by_label.items()},
        "context_tokens": outcomes[0].serving["context_tokens"],
        "kv_cache_bytes": {label: one["kv_cache_bytes"] for label, one in serving.items()},
        "serving_bytes": {label: one["total_bytes"] for label, one in serving.items()},
        "calibration_tokens": (sampling.num_samples + sampling.written_samples) * sampling.seq_len,
        "working_bytes": working,
        "activation_bytes": {"gpu": 2 * hidden * (structure.depth + 2), "cpu": 4 * hidden * (structure.depth + 2)},
        "peak_bytes": {"gpu": source + working["gpu"], "cpu": _LIBRARY_BYTES + source + working["cpu"] + HOST_BYTES},
        **(estimate_seconds(structure, text, settings, lowest) if estimates else {}),
        "advice": next(
            filter(None, (packing_advice(one.problem, one.budget, one.structure) for one in outcomes)), None
        ),
        "format_advice": format_advice(model, structure, names, settings, outcomes[0]) if estimates else None,
    }


def _stored_tensors(name: str, folder: Path, options: Mapping[str, Any]) -> Mapping[str, TensorInfo] | None:
    """From the files if they are here, and otherwise from the Hub, which sends the headers alone."""
    origin = Origin.of(folder)
    try:
        if found := FileSource.find(origin, options.get("variant")):
            return found.decoded().tensors
    except (MixqError, OSError):
        if os.path.isdir(name):
            raise
    if os.path.isdir(name) or quantization_of(origin.config):  # FP8 and MXFP4 are decoded from files
        return None
    try:
        files = get_safetensors_metadata(name, revision=origin.revision, token=options.get("token")).files_metadata
        stored = {key: one for file in files.values() for key, one in file.tensors.items()}
        return {key: TensorInfo(key, tuple(one.shape), DTYPES[one.dtype]) for key, one in stored.items()}
    except Exception:  # the Hub client's errors share no base class
        return None


@functools.cache
@cuda_precision("tf32")
@fast_matmuls()
def _flops(device: torch.device) -> float:
    side, best = 1024 if device.type == "cpu" else 4096, torch.inf
    matrix = torch.ones(side, side, device=device)
    for _ in range(6):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()  # waits for an accelerator to finish
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best


def estimate_seconds(structure: ModelStructure, text_config: Any, settings: Settings, bpw: float) -> dict[str, Any]:
    """For one size, with empty caches and with the weights in the device's memory."""
    device = accelerator() if torch.accelerator.is_available() else torch.device("cpu")
    rate, (search, steps) = (
        _flops(device) / _BESIDE_MATMULS,
        _A_WEIGHT["cpu" if device.type == "cpu" else "accelerator"],
    )
    sampling, evaluation = settings.calibration, settings.evaluation
    effort, needs, is_text = sampling.effort, ROUNDERS[settings.rounding.method].needs, structure.task == Task.TEXT
    layers = [layer for layer in structure.layers if layer.block is not None]
    active = [layer for layer in layers if layer.counts_as_active(top_k(text_config))]
    weights = sum(layer.weights for layer in layers)
    blocks = 2 * sum(layer.weights for layer in active) / rate  # seconds a token
    head = 2 * max((layer.weights for layer in structure.by_block[None]), default=0) * is_text / rate
    samples = sampling.num_samples + sampling.written_samples
    tokens = samples * sampling.seq_len
    gradients = (
        min(sampling.gradient_samples or effort.gradient_samples(samples, sampling.seq_len), samples) * sampling.seq_len
    )
    refining = effort.refining_samples(samples, bpw) * sampling.seq_len * is_text
    written = refining + is_text * (tokens if sampling.dataset is None else sampling.written_samples * sampling.seq_len)

    seconds = {"preparing": _A_RUN + 0.0, "rounding": search * weights}
    seconds["writing text"] = written * (_NARROW * (blocks + head) + _A_BLOCK_STEP * structure.depth / _TOKENS_A_STEP)
    seconds["measuring"] = gradients * (3 * blocks + 2 * head) + _A_LAYER * sum(not one.expert for one in layers)
    if needs is Needs.HESSIANS:
        factorizing = sum(layer.columns**2 * (layer.columns / 2 + 3 * layer.rows) for layer in layers) / rate
        seconds["measuring"] += 0.6 * gradients * blocks
        seconds["rounding"] += 3.3 * tokens * blocks + factorizing + steps * weights  # two streams, Hessians and drifts
    else:
        seconds["measuring"] += tokens * blocks  # a forward pass of the other tokens, and these ones' weight gradients
    seconds["refining"] = refining * (5 * blocks + 3 * head)
    if evaluation:
        own = OWN_TOKENS * min((evaluation.samples or evaluation.own_samples or OWN_SAMPLES) / OWN_SAMPLES, 1)
        held_out = own if evaluation.dataset is None else (evaluation.samples or DEFAULT_SAMPLES) * sampling.seq_len
        seconds["evaluating"] = held_out * (4 * blocks + 8 * head) + search * weights
    stages = {stage: round(spent) for stage, spent in seconds.items() if spent}
    return {"device": device.type, "seconds": stages | {"total": round(sum(seconds.values()))}}
