"""The last stage: the quantized model with its config, its reports and its card, ready to save or to install."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_mixq.api.budget import ServingMemory
from hf_mixq.api.job import Job
from hf_mixq.api.load import Outcome, PackedConfig, PackedLoader
from hf_mixq.api.problem import rules_for
from hf_mixq.formats.common.format import Format
from hf_mixq.formats.common.layout import layout_for
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.auto import has_own_code
from hf_mixq.hf.model.replace import record_ties
from hf_mixq.hf.model.structure import ModelStructure, is_tower
from hf_mixq.hf.saved_config import is_edited
from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.publish.card import PICTURE, render_card
from hf_mixq.publish.plots import bits_picture, width_mark, width_table
from hf_mixq.publish.reports import allocation_report, imatrix_report, map_report, quantization_report, size_figures
from hf_mixq.publish.save import SaveState, attach, save_folder
from hf_mixq.publish.tensors import of_rounded_model
from hf_mixq.quant import QuantizedModel
from hf_mixq.quant.ranges import large_ranges, needs_bfloat16
from hf_mixq.spec import OWN, Figures, Reports, Summary, warn
from hf_mixq.spec.command import quantize_command
from hf_mixq.spec.reports import Serving, Uniform
from hf_mixq.stages.allocation.kl_search import Trial
from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.stages.calibrate import dataset_name
from hf_mixq.stages.round import install_rounded
from hf_mixq.stages.rounding.results import ResumeState, RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import RoundingInputs

_SURPRISING_RATIO = 4  # a measured KL of more than this many times the predicted KL gets a warning
_NEGLIGIBLE_KL = 0.01


@dataclass(frozen=True)
class Findings:
    plan: Plan
    inputs: RoundingInputs
    quality: Figures | None
    uniform: Uniform | None
    trials: Sequence[Trial]
    loaders: Sequence[str]  # the loaders that ran the rehearsal's small copy
    seconds: Mapping[str, float]


@dataclass(frozen=True)
class Result:
    """A finished run. Its packed layers are in the cache, and the model is still float."""

    model: FloatModel
    rounded: RoundedModel
    quantized: QuantizedModel
    outcome: Outcome

    def save(self, folder: Path, overwrite: bool) -> None:
        """Saves the checkpoint in `folder`.

        Only the main process writes, but every process must call this, since each has its own files for resuming to
        clear from the cache.
        """
        state = self.outcome.state
        write = partial(
            save_folder, self.model.runner.model, state, self.quantized, folder, state.format.shard_bytes, overwrite
        )
        with state.resume.saving():
            self.model.group.on_main(write)

    @torch.no_grad()
    def install(self) -> None:
        """Packs the model in place, and puts it into the state that loading its checkpoint would give."""
        runner = self.model.runner
        model = runner.model
        state = self.outcome.state
        install_rounded(runner, self.rounded, state.format.packing)
        record_ties(model, runner.structure)
        config = PackedConfig(**state.format.fields)
        model.hf_quantizer = PackedLoader(config)
        model.hf_quantizer.outcome = self.outcome
        model.config.quantization_config = state.format.transformers_config() or config
        model.is_quantized = True
        model.quantization_method = OWN
        attach(model.eval(), state)


def describe(job: Job, found: Findings, rounded: RoundedModel, resume: ResumeState) -> Result:
    opened = job.model
    structure = opened.structure
    origin = opened.source.origin
    plan = found.plan
    model = _as_saved(opened.runner.model, structure)
    rules = rules_for(job.settings)
    layout = layout_for(job.prepared, rules.runtime, rules.tensor_parallel, dict(plan))
    layout = replace(layout, rounds_cache=found.inputs.rounds_cache, needs_bfloat16=needs_bfloat16(job.ranges))
    format = job.prepared.build(layout)
    layers = {layer.name: layer for layer, _ in plan}
    state = SaveState(origin, opened.names, layers, format, {}, None, resume, job.prepared.unloaded_layers)
    parts = [rounded.read(index) for index in structure.by_block]
    quantized = state.quantized(model, of_rounded_model(model, structure, parts))

    facts = _facts(job, model, found)
    facts |= _sizes(opened, format, quantized, partial(ServingMemory(job.prepared, job.settings).of_plan, plan))
    facts["changed_vectors"] = sum(len(part.vectors) for part in parts)
    facts["warnings"] = _doubts(found, facts["predicted_kl"])
    loaders = (*found.loaders, *job.prepared.tried_in)
    facts["requirements"] = format.requirements(layout, quantized, loaders)
    measured = job.measurement
    text = dataset_name(job.settings.calibration, measured)
    shown = (*opened.names.unloaded, *(sources[0] for sources in opened.names.direct.values()))
    shapes = {tensor.key: tensor.shape for tensor in shown if format.holds_towers or not is_tower(tensor.key)}
    errors = {name: error for part in parts for name, error in part.errors.items()}
    sensitivities = (job.estimates.deciding, job.estimates.predicted) if job.estimates else None
    maps = [map_report(plan, rules, sensitivities, job.settings.serving)]
    reports = Reports(
        allocation_report(origin.name, rules, sensitivities and sensitivities[0], maps),
        imatrix_report(plan, measured, found.inputs.imported, text),
        quantization_report(plan, errors, layout.stored_names, shapes, facts),
    )
    pooled = reports.imatrix["pooled_experts"]
    if measured and pooled and not reports.imatrix["collection"]["collection_sufficient"]:
        warn(f"{len(pooled)} experts saw too few tokens; imatrix_report.json names them. More varied text helps.")

    quantized = replace(quantized, reports=reports)
    card = render_card(quantized, format, opened.side_files)
    widths = width_table(plan, structure.local_name)
    files = {**opened.side_files, CARD: card.encode(), PICTURE: bits_picture(widths)}
    marks = {name: "".join(map(width_mark, row)) for name, row in widths.items()}
    summary = {**reports.summary, "histogram": plan.histogram, "bits_by_layer": marks}
    summary["cache_reused"] = bool(measured and measured.reused)
    if measured:
        summary["calibration"] = f"{measured.collection['processed_tokens']:,} tokens ({text})"
    outcome = Outcome(replace(state, files=files, reports=reports), summary, found.seconds)
    return Result(opened, rounded, quantized, outcome)


def _as_saved(model: PreTrainedModel, structure: ModelStructure) -> PreTrainedModel:
    """Returns a shallow copy of the model, with the config that the checkpoint will have.

    That config may untie the head from the embedding. The original model's config is left unchanged.
    """
    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    record_ties(twin, structure)
    return twin


def _facts(job: Job, model: PreTrainedModel, found: Findings) -> Summary:
    opened = job.model
    settings = job.settings
    origin = opened.source.origin
    is_text = opened.structure.predicts_tokens
    overfit = job.measurement.overfit if job.measurement else None
    return {
        "base_model": origin.name,
        "base_revision": origin.revision,
        "base_weights": opened.weights_digest,
        "large_activations": {name: list(peaks) for name, peaks in large_ranges(job.ranges).items()},
        "merged_into": {"name": origin.base.name, "revision": origin.base.revision} if origin.base else None,
        "config_edited": bool(origin.config) and is_edited(model, origin.config),
        "offloaded": opened.runner.fetches_weights,
        "remote_code": settings.loading.trust_remote_code or has_own_code(model),
        "command": quantize_command(origin.name, origin.revision, settings.given, model.dtype),
        "method": settings.rounding.method,
        "effort": settings.effort,
        "preset": settings.target.preset,
        "padded_expert_width": found.plan.padded_expert_width,
        "scaled_channels": found.inputs.scales_channels,
        "runtime": settings.candidates.runtime,
        "source_coding": opened.source.coding,
        "copied_layers": sum(bool(layer.release and layer.release.is_held_by(scheme)) for layer, scheme in found.plan),
        "task": opened.structure.task.value,
        "predicted_kl": found.plan.cost(job.estimates.predicted) if job.estimates and is_text else None,
        "overfit": overfit and overfit / (1 + overfit),
        "quality": found.quality,
        "uniform": found.uniform,
        "prompt_format": job.encoder.prompt_format() if is_text else None,
        "max_kl_search": [
            {"file_bytes": trial.plan.file_bytes, "predicted_kl": trial.predicted, "measured_kl": trial.measured}
            for trial in found.trials
        ],
    }


def _sizes(opened: FloatModel, format: Format, quantized: QuantizedModel, serving: Callable[[int], Serving]) -> Summary:
    """Returns the size figures. The source's size counts only the tensors that the checkpoint has in some form."""
    structure = opened.structure
    names = opened.names
    stored = chain(*names.direct.values(), *names.merged.values(), names.unloaded)
    saved = {tensor.key: tensor for tensor in stored if format.holds_towers or not is_tower(tensor.key)}
    copies = names.direct.get(f"{structure.head}.weight", []) if structure.tied and not format.keeps_tied_copies else []
    floats = sum(
        math.prod(tensor.shape) for tensor in saved.values() if tensor.dtype.is_floating_point and tensor not in copies
    )
    nbytes, weights = format.size(quantized)
    figures = size_figures(sum(tensor.source_bytes for tensor in saved.values()), nbytes, weights or floats)
    figures["serving"] = serving(nbytes) if structure.predicts_tokens else None
    return figures


def _doubts(found: Findings, predicted: float | None) -> list[str]:
    """Warns of what a publisher must not miss, and returns those warnings for the report and the card."""
    # The predicted KL ignores the error of a quantized KV cache, so it is not checked if the run has one.
    if not found.quality or predicted is None or found.inputs.rounds_cache:
        return []
    measured = found.quality["mean_kl_divergence"]
    if measured <= _SURPRISING_RATIO * predicted + _NEGLIGIBLE_KL:
        return []
    doubt = (
        f"The measured KL, {measured:.3g}, is far above the predicted {predicted:.3g}. The calibration text may be "
        "unlike the held-out text, or too short. Try the model before you rely on it."
    )
    warn(doubt)
    return [doubt]
