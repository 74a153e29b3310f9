"""Predicts a run's sizes, memory and time from the model's config, its files' headers and this machine's speed."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import get_safetensors_metadata
from transformers.utils import cached_file

from hf_mixq.api.advice import memory_advice, packing_advice, release_advice
from hf_mixq.api.budget import ServingMemory
from hf_mixq.api.costs import Workload, most_demanding
from hf_mixq.api.footprint import LIBRARY_BYTES, footprint
from hf_mixq.api.machine import Machine
from hf_mixq.api.problem import outlined, problem_for, with_runtime
from hf_mixq.api.source import open_empty
from hf_mixq.formats import format_named
from hf_mixq.formats.common.layout import Blueprint
from hf_mixq.formats.common.mtp import is_mtp
from hf_mixq.hf.float_model import without_leftovers
from hf_mixq.hf.internals import optional_file
from hf_mixq.hf.model.activation_cache import SPARING_BYTES
from hf_mixq.hf.model.auto import hub_options
from hf_mixq.hf.model.key_mapping import KeyMapping, as_stored, map_keys
from hf_mixq.hf.model.structure import find_structure, is_tower
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.loading import base_of
from hf_mixq.hf.sources.origin import Origin, coding_of
from hf_mixq.hf.sources.released import ReleasedLayers, marked_by_config
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.quant import FLOAT
from hf_mixq.quant.layer import TOWER
from hf_mixq.spec import Figures, MixqError, Settings, Target, format_size, warn
from hf_mixq.spec.names import RUNTIMES
from hf_mixq.spec.reports import DRY_RUN_SCHEMA, Serving
from hf_mixq.stages.allocation.allocator import Allocator
from hf_mixq.stages.allocation.plans import Budget, Plan
from hf_mixq.stages.sensitivity.typical import TypicalSensitivities
from hf_mixq.utils import StoredTensor, TensorInfo
from hf_mixq.utils.shards import DTYPES

_USUAL_GPU_BYTES = 80_000_000_000

# Another format is suggested if it gives the blocks this many more bits per weight, which is worth about 30% of the KL.
_CLEARLY = 0.25
_NAMES = {"embedding": "the embedding", "lm_head": "the head", "tower": "towers", "router": "routers"}


class _Forecast:
    """Predicts the checkpoint of one run from shapes alone, and refuses a target that is out of reach."""

    def __init__(self, blueprint: Blueprint, settings: Settings) -> None:
        self.settings = settings
        self.prepared = outlined(blueprint, settings)
        self.problem = problem = problem_for(self.prepared, settings)
        least, most = problem.byte_range
        target = self.prepared.sized(settings.target)
        if target.preset and target.size:
            # Here the preset's size is only an estimate. It is raised to the smallest possible file if it falls short,
            # so that a dry run doesn't refuse a preset that a real run would accept.
            target = replace(target, size=max(target.size, problem.fixed_bytes + least))
        elif not (target.bpw or target.counts_bytes):
            target = Target(size=problem.fixed_bytes + most)
        self.budget = Budget.of(problem, target)
        self.packed_bytes = min(self.budget.nbytes, most)
        if target.ram:
            self.packed_bytes = self.plan.file_bytes - problem.fixed_bytes
        self.file_bytes = problem.fixed_bytes + self.packed_bytes
        self.bpw = 8 * self.packed_bytes / problem.weights

    @cached_property
    def plan(self) -> Plan:
        """Returns the plan that a model with typical sensitivities would get."""
        return Allocator(self.problem, TypicalSensitivities.of_problem(self.problem)).allocate(
            self.budget.nbytes, self.budget.target
        )

    @cached_property
    def serving(self) -> Serving:
        memory = ServingMemory(self.prepared, self.settings)
        target = self.settings.target
        is_placed = memory.overheads and (target.vram or target.ram)
        return memory.of_plan(self.plan, self.file_bytes) if is_placed else memory.figures(self.file_bytes)

    @cached_property
    def blocks_bpw(self) -> float:
        """Estimates the bits per weight that are left for the blocks.

        The allocator seldom gives an embedding more than 4 bits, or a head or a tower more than 8.
        """
        left = self.packed_bytes
        weights = 0
        for unit in self.problem.budgeted:
            if unit.in_block:
                weights += unit.weights
            else:
                bits = 4 if unit.layers[0].role == "embedding" and not self.problem.tied else 8
                left -= unit.stored_bytes(min(unit.options, key=lambda scheme: abs(scheme.bits - bits)))
        return 8 * left / max(weights, 1)

    @cached_property
    def floats(self) -> dict[str, int]:
        """Returns the bytes that stay float, by reason."""
        prepared = self.prepared
        layers = prepared.structure.layers
        by_reason: Counter[str] = Counter()
        for unit in self.problem.units:
            if unit.float_reason:
                what = _NAMES.get(unit.layers[0].role, "layers")
                by_reason[f"{what}: {unit.float_reason}"] += unit.stored_bytes(FLOAT)
        packed = prepared.unloaded_layers
        in_layers = {layer.parameter for layer in layers} | {f"{name}.weight" for name in packed}
        sizes = {key: prepared.names.direct.get(key, [own])[0].nbytes for key, own in prepared.model.named_parameters()}
        sizes |= {tensor.key: tensor.nbytes for tensor in prepared.names.unloaded}
        towers = mtp = 0
        # Weight files that lack the towers lack the blocks for multi-token prediction (MTP) too.
        if format_named(self.settings.candidates).holds_towers:
            others = sizes.keys() - in_layers
            towers = sum(sizes[key] for key in others if is_tower(key))
            mtp = sum(sizes[key] for key in others if is_mtp(key, prepared.structure.depth))
        why = "they are packed only in a budget of bytes, where the format's runtime loads that"
        is_packed = any(layer.role == TOWER for layer in layers)
        by_reason[f"towers: {'what is outside their blocks' if is_packed else why}"] += towers
        by_reason[f"MTP blocks: {'what joins them to the model' if packed else why}"] += mtp
        rest = prepared.other_bytes - prepared.tokenizer_bytes - towers - mtp
        rest -= sum(layer.scheme.packed_bytes(*layer.size) for layer in packed.values())
        by_reason["norms, biases and headers"] += rest
        return {reason: size for reason, size in by_reason.most_common() if size > 0}


def dry_run(
    name: str, runs: Sequence[Settings], options: dict[str, Any], machine: str | None = None, estimates: bool = True
) -> Figures:
    """Returns the figures of all `runs`, and refuses a target that is out of reach.

    The runs differ only in their targets, and in the types and formats that presets bring. `machine` is as the user
    gives it, or None for this one.
    """
    described = None if machine is None else Machine.described(machine)
    # The user's dtype is ignored, since sizes are counted in the types that the source stores.
    model = open_empty(name, **options | {"dtype": None})
    structure = find_structure(model)
    runs = [with_runtime(run, structure, quietly=index > 0 or not estimates) for index, run in enumerate(runs)]
    settings = most_demanding(runs)
    _, base, base_options = base_of(name, **options)
    names = KeyMapping({}, {}, [])
    tensors = _stored_tensors(base, base_options)
    if tensors:
        names = without_leftovers(map_keys(model, tensors), model, structure.task)
        structure = ReleasedLayers(as_stored(structure, names), names).marked(reads_values=False)
    else:
        structure = marked_by_config(structure, model.config.to_dict())
    if estimates and not tensors:
        warn("The weight files' headers can't be read. Any tensor that the model doesn't load adds to these sizes.")
    blueprint = Blueprint(
        model, structure, names, {}, find_file=partial(optional_file, base, **hub_options(base_options))
    )
    forecasts = [_Forecast(blueprint, run) for run in runs]
    first = forecasts[0]
    problem = first.problem

    def by_label(figure: Callable[[_Forecast], object]) -> Figures:
        return {forecast.budget.target["label"]: figure(forecast) for forecast in forecasts}

    def workload(forecast: _Forecast) -> Workload:
        structure = forecast.prepared.structure
        return Workload.of(structure, blueprint.text_config, forecast.settings, forecast.bpw, forecast.problem)

    works = list(map(workload, forecasts))
    work = max(works, key=lambda work: work.tokens)
    source = sum(tensor.nbytes for tensor in (tensors.values() if tensors else model.parameters()))
    stored = sum(tensor.source_bytes for tensor in tensors.values()) if tensors else _stored_bytes(blueprint, source)
    on_gpu = work.working_bytes((described and described.gpu_bytes) or _USUAL_GPU_BYTES)
    on_cpu = work.working_bytes(None)
    costs = {}
    if estimates:
        for size in works:
            size.coded_bytes = stored if stored < source else 0
        files = [forecast.file_bytes for forecast in forecasts]
        has_template = any(format_named(run.candidates).has_template for run in runs)
        limited = (described or Machine.here()).limited(options.get("max_memory") or {})
        costs = footprint(works, files, stored, has_template, limited)
    packing = (packing_advice(forecast.problem, forecast.budget) for forecast in forecasts)
    return {
        "schema": DRY_RUN_SCHEMA,
        "model": Path(name).resolve().name if Path(name).exists() else name,
        "runtime": settings.candidates.runtime,
        "quantized_weights": problem.weights,
        "source_bytes": source,
        "source_coding": coding_of(model.config.to_dict(), name),
        "stored_bytes": stored,
        "bpw_range": [8 * size / problem.weights for size in problem.byte_range],
        "file_bytes_range": [problem.fixed_bytes + size for size in problem.byte_range],
        "file_bytes": by_label(lambda forecast: forecast.file_bytes),
        "bpw": by_label(lambda forecast: forecast.bpw),
        "float_bytes": by_label(lambda forecast: sum(forecast.floats.values())),
        "float_reasons": by_label(lambda forecast: forecast.floats),
        "context_tokens": first.serving["context_tokens"],
        "kv_cache_bytes": by_label(lambda forecast: forecast.serving["kv_cache_bytes"]),
        "serving_bytes": by_label(lambda forecast: forecast.serving["total_bytes"]),
        "serving_ram_bytes": by_label(lambda forecast: forecast.serving.get("ram_bytes", 0)),
        "unused_ram_bytes": by_label(lambda forecast: forecast.serving.get("unused_ram_bytes", 0)),
        "cpu_moe_blocks": by_label(lambda forecast: forecast.serving.get("placement", {}).get("cpu_moe_blocks", 0)),
        "placement": by_label(lambda forecast: forecast.serving.get("placement")),
        "memory_advice": by_label(lambda forecast: memory_advice(forecast.prepared, forecast.settings, forecast.bpw)),
        "calibration_tokens": work.tokens,
        "least_calibration_tokens": work.least_tokens,
        "working_bytes": {"gpu": on_gpu, "cpu": on_cpu},
        "activation_bytes": {"gpu": work.activation_bytes(2), "cpu": work.activation_bytes(4)},
        "peak_bytes": {"gpu": source + on_gpu, "cpu": LIBRARY_BYTES + source + on_cpu + SPARING_BYTES},
        **costs,
        "advice": next(filter(None, packing), None),
        "release_advice": release_advice(problem),
        "format_advice": _format_advice(blueprint, first) if estimates else None,
    }


def _stored_bytes(blueprint: Blueprint, float_bytes: int) -> int:
    """Estimates the size of files whose headers can't be read."""
    saved = 0
    for layer in blueprint.structure.block_layers:
        if layer.release:
            scheme = layer.release.scheme
            stored = (
                scheme.packed_bytes(layer.rows, layer.columns) if scheme else layer.weights * layer.release.bits // 8
            )
            saved += layer.weights * layer.float_size - stored
    return float_bytes - saved


def _format_advice(blueprint: Blueprint, own: _Forecast) -> str | None:
    """Suggests another format of the same runtime, if it would leave the blocks clearly more of the same bytes."""
    settings = own.settings
    given = settings.candidates
    if settings.target.preset or own.blocks_bpw > 7:
        return None
    others = {}
    for format in RUNTIMES[given.runtime]:
        if format != format_named(given).name:
            changed = replace(settings, target=Target(size=own.file_bytes), candidates=replace(given, format=format))
            with suppress(MixqError):
                others[format] = _Forecast(blueprint, changed).blocks_bpw
    best = max(others, key=others.__getitem__, default=None)
    if not best or others[best] < own.blocks_bpw + _CLEARLY:
        return None
    size = "" if settings.target.counts_bytes else f" --size {format_size(own.file_bytes).replace(' ', '')}"
    return (
        f"With `--format {best}{size}`, the same bytes give the blocks about {min(others[best], 8.5):.1f} "
        f"bits per weight, where this leaves them about {own.blocks_bpw:.1f}."
    )


def _stored_tensors(name: str, options: Mapping[str, Any]) -> Mapping[str, TensorInfo] | None:
    """Lists the stored tensors from the files if they are here, or else from the Hub, which sends only the headers."""
    origin = Origin.of(Path(cached_file(name, CONFIG, **hub_options(options))).parent)
    try:
        source = FileSource.find(origin, options.get("variant"))
        if source:
            return source.decoded().tensors
    except (MixqError, OSError):
        if os.path.isdir(name):
            raise
    if os.path.isdir(name):
        return None
    try:
        files = get_safetensors_metadata(name, revision=origin.revision, token=options.get("token")).files_metadata
        tensors = {
            key: StoredTensor(key, tuple(header.shape), DTYPES[header.dtype], Path(file_name), _unread)
            for file_name, file in files.items()
            for key, header in file.tensors.items()
        }
        return FileSource(origin, tensors).decoded().tensors
    except Exception:  # the Hub client's errors share no base class
        return None


def _unread() -> NoReturn:
    raise LookupError("a dry run reads only the headers")
