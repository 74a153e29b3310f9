"""What a run would give and take, from the model's config and its files' headers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import get_safetensors_metadata
from transformers import PreTrainedModel
from transformers.utils import cached_file

from hf_mixq.stages.allocation.plans import Budget, Problem
from hf_mixq.api.config import MixedQuantConfig, rules_of, with_runtime
from hf_mixq_spec.errors import MixqError, warn
from hf_mixq.formats.common.checkpoint import CONFIG
from hf_mixq.formats.common.runtimes import LLAMA_CPP
from hf_mixq.hf.model.activation_cache import HOST_BYTES
from hf_mixq.hf.model.auto import hub_options
from hf_mixq.hf.model.key_mapping import KeyMapping, as_stored, map_keys
from hf_mixq.hf.model.memory import SEARCH_BYTES, working_bytes
from hf_mixq.hf.model.structure import ModelStructure, find_structure, is_other_sense
from hf_mixq.api.advice import packing_advice
from hf_mixq.stages.allocate import pose_problem, require_writable_family
from hf_mixq.hf.float_model import as_saved
from hf_mixq.api.opening import open_empty
from hf_mixq.api.timing import estimate_seconds
from hf_mixq.publish.reports import DRY_RUN_SCHEMA
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.loading import base_of
from hf_mixq.hf.sources.origin import Origin, quantization_of
from hf_mixq.utils.io import read_json
from hf_mixq.utils.shards import DTYPES, TensorInfo

_LIBRARY_BYTES = 600_000_000  # Python, torch and Transformers


def dry_run(
    name: str,
    config: MixedQuantConfig,
    targets: Sequence[MixedQuantConfig],
    options: dict[str, Any],
    estimates: bool = True,
) -> dict[str, Any]:
    """Refuses a target that is out of reach."""
    model = open_empty(name, **options | {"dtype": None})  # sizes are those of the stored types
    structure, text = find_structure(model), model.config.get_text_config()
    config = with_runtime(config, structure.layers, quietly=not estimates)
    require_writable_family(config, model.config.model_type, model, structure.task)
    _, base, base_options = base_of(name, **options)
    folder, names = Path(cached_file(base, CONFIG, **hub_options(base_options))).parent, KeyMapping({}, {}, [])
    if tensors := _stored_tensors(base, folder, base_options):
        names = as_saved(map_keys(model, tensors), model, structure.task, config)
        structure = as_stored(structure, names)
    elif estimates:
        warn("The weight files' headers can't be read. Any tensor that the model doesn't load adds to these sizes.")
    config.target_bpw, config.target_size = targets[0].target_bpw, targets[0].target_size
    problem = pose_problem(model, structure, names, rules_of(config))
    if config.runtime == LLAMA_CPP:
        problem = replace(problem, other_bytes=_gguf_bytes(model, structure, base, hub_options(base_options)))
    budgets = [Budget.of(problem, target.target_bpw, target.target_size) for target in targets]
    least, most = problem.byte_range
    hidden = (config.num_samples + config.written_samples) * config.seq_len * text.hidden_size
    source = sum(one.nbytes for one in (tensors.values() if tensors else model.parameters()))
    working = {
        "gpu": working_bytes(structure, text, config.seq_len, 2) + SEARCH_BYTES,
        "cpu": working_bytes(structure, text, config.seq_len, 4),
    }
    lowest = 8 * min((budget.nbytes for budget in budgets), default=least) / problem.weights
    return {
        "schema": DRY_RUN_SCHEMA,
        "model": Path(name).resolve().name if Path(name).exists() else name,
        "runtime": config.runtime,
        "quantized_weights": problem.weights,
        "source_bytes": source,
        "bpw_range": [8 * size / problem.weights for size in (least, most)],
        "file_bytes_range": [problem.fixed_bytes + size for size in (least, most)],
        "file_bytes": {budget.target["label"]: problem.fixed_bytes + min(budget.nbytes, most) for budget in budgets},
        "working_bytes": working,
        "activation_bytes": {"gpu": 2 * hidden * (structure.depth + 2), "cpu": 4 * hidden * (structure.depth + 2)},
        "peak_bytes": {"gpu": source + working["gpu"], "cpu": _LIBRARY_BYTES + source + working["cpu"] + HOST_BYTES},
        **(estimate_seconds(structure, text, config, lowest) if estimates else {}),
        "advice": _advice(problem, budgets, structure),
    }


def _advice(problem: Problem, budgets: Sequence[Budget], structure: ModelStructure) -> str | None:
    return next(filter(None, (packing_advice(problem, budget, structure) for budget in budgets)), None)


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


def _gguf_bytes(model: PreTrainedModel, structure: ModelStructure, name: str, hub: Mapping[str, Any]) -> int:
    """Besides the layers: the tokenizer, as strings with an 8-byte length, and all other tensors in fp32."""
    own = {layer.parameter for layer in structure.layers}
    total = sum(4 * one.numel() for key, one in model.named_parameters() if not (key in own or is_other_sense(key)))
    path = cached_file(name, "tokenizer.json", _raise_exceptions_for_missing_entries=False, **hub)
    table = read_json(Path(path)).get("model", {}) if path else {}
    merges = (merge if isinstance(merge, str) else " ".join(merge) for merge in table.get("merges", ()))
    tokens = (token if isinstance(token, str) else token[0] for token in table.get("vocab", ()))
    return total + sum(12 + len(token.encode()) for token in tokens) + sum(8 + len(merge.encode()) for merge in merges)
