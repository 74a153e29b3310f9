"""The last stage: the packed model, its config, and the reports and card that are saved beside it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hf_mixq.api.budget import ServingMemory
from hf_mixq.api.load import Outcome, mark_quantized
from hf_mixq.api.opening import rules_for
from hf_mixq.formats.common.check import requirements
from hf_mixq.formats.common.format import Format, Prepared
from hf_mixq.formats.common.layout import layout_for
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.auto import has_own_code
from hf_mixq.hf.model.replace import record_ties
from hf_mixq.hf.model.structure import is_tower
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.saved_config import is_edited
from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.publish.card import PICTURE, render_card
from hf_mixq.publish.plots import bits_picture, width_mark, width_table
from hf_mixq.publish.reports import allocation_report, imatrix_report, map_report, quantization_report, size_figures
from hf_mixq.publish.save import SaveState
from hf_mixq.quant import QuantizedModel
from hf_mixq.quant.ranges import Ranges, large_ranges, needs_bfloat16
from hf_mixq.spec import Figures, Reports, Settings, Summary, warn
from hf_mixq.spec.command import quantize_command
from hf_mixq.spec.reports import Uniform
from hf_mixq.stages.allocate import Estimates
from hf_mixq.stages.allocation.kl_search import Trial
from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.stages.calibrate import dataset_name
from hf_mixq.stages.round import install_rounded
from hf_mixq.stages.rounding.results import ResumeState, RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import RoundingInputs

_SURPRISING_RATIO, _NEGLIGIBLE_KL = 4, 0.01


@dataclass(frozen=True)
class Findings:
    plan: Plan
    estimates: Estimates | None
    inputs: RoundingInputs
    quality: Figures | None
    uniform: Uniform | None
    trials: Sequence[Trial]
    loaders: Sequence[str]  # that ran the rehearsal
    seconds: Mapping[str, float]
    ranges: Ranges


def finish(
    opened: FloatModel,
    encoder: Encoder,
    settings: Settings,
    prepared: Prepared,
    found: Findings,
    results: RoundedModel,
    resume: ResumeState,
) -> None:
    """Packs the model, and gives it what it needs to save itself."""
    model, structure, origin, plan = opened.runner.model, opened.structure, opened.source.origin, found.plan
    rules, errors = rules_for(settings), results.errors(structure.by_block)
    layout = layout_for(model, structure, opened.names, origin, rules.runtime, rules.tensor_parallel, dict(plan))
    memory = ServingMemory.of(model, prepared, settings)
    layout = replace(layout, rounds_cache=found.inputs.rounds_cache, needs_bfloat16=needs_bfloat16(found.ranges))
    format = prepared.build(layout)
    vectors = install_rounded(opened.runner, results, format.packing)
    record_ties(model, structure)
    state = SaveState(
        origin,
        opened.names,
        {layer.name: layer for layer, _ in plan},
        format,
        {},
        None,
        resume,
        prepared.unloaded_layers,
    )
    quantized = state.quantized(model)

    facts = _facts(opened, encoder, settings, found) | _sizes(opened, format, quantized, memory)
    facts["changed_vectors"], facts["warnings"] = vectors, _doubts(opened, found)
    facts["requirements"] = requirements(format, layout, quantized, opened.runner.text_config, found.loaders)
    shown = (*opened.names.unloaded, *(sources[0] for sources in opened.names.direct.values()))
    shapes = {one.key: one.shape for one in shown if not (format.is_single_file and is_tower(one.key))}
    sensitivities = (found.estimates.deciding, found.estimates.predicted) if found.estimates else None
    text = dataset_name(
        settings.calibration, structure.task, found.inputs.measurement.written if found.inputs.measurement else 0
    )
    reports = Reports(
        allocation_report(
            origin.name, rules, sensitivities and sensitivities[0], [map_report(plan, rules, sensitivities)]
        ),
        imatrix_report(plan, found.inputs.measurement, found.inputs.imported, text),
        quantization_report(plan, errors, layout.stored_names, shapes, facts),
    )
    is_short = found.inputs.measurement and not reports.imatrix["collection"]["collection_sufficient"]
    if is_short and (count := len(reports.imatrix["pooled_experts"])):
        warn(f"{count} experts saw too few tokens; imatrix_report.json names them. More varied text helps.")

    card = render_card(replace(quantized, reports=reports), format, opened.side_files)
    files = {**opened.side_files, CARD: card.encode(), PICTURE: bits_picture(plan, structure.local_name)}
    marks = {name: "".join(map(width_mark, row)) for name, row in width_table(plan, structure.local_name).items()}
    reused = bool(found.inputs.measurement and found.inputs.measurement.reused)
    summary = {**reports.summary, "histogram": plan.histogram, "bits_by_layer": marks, "cache_reused": reused}
    if measured := found.inputs.measurement:
        summary["calibration"] = f"{measured.collection['processed_tokens']:,} tokens ({text})"
    mark_quantized(model, Outcome(replace(state, files=files, reports=reports), summary, found.seconds))


def _facts(opened: FloatModel, encoder: Encoder, settings: Settings, found: Findings) -> Summary:
    model, origin, is_text = opened.runner.model, opened.source.origin, opened.structure.task == Task.TEXT
    overfit = found.inputs.measurement.overfit if found.inputs.measurement else None
    return {
        "base_model": origin.name,
        "base_revision": origin.revision,
        "base_weights": opened.weights_digest,
        "large_activations": {name: list(own) for name, own in large_ranges(found.ranges).items()},
        "merged_into": {"name": origin.base.name, "revision": origin.base.revision} if origin.base else None,
        "config_edited": bool(origin.config) and is_edited(model, origin.config),
        "remote_code": settings.loading.trust_remote_code or has_own_code(model),
        "command": quantize_command(origin.name, origin.revision, settings.given, model.dtype),
        "method": settings.rounding.method,
        "effort": settings.effort,
        "preset": settings.target.preset,
        "scaled_channels": found.inputs.scales_channels,
        "runtime": settings.candidates.runtime,
        "source_coding": opened.source.coding,
        "task": opened.structure.task.value,
        "predicted_kl": found.plan.cost(found.estimates.predicted) if found.estimates and is_text else None,
        "overfit": overfit and overfit / (1 + overfit),
        "quality": found.quality,
        "uniform": found.uniform,
        "prompt_format": encoder.prompt_format() if is_text else None,
        "max_kl_search": [
            {"file_bytes": one.plan.file_bytes, "predicted_kl": one.predicted, "measured_kl": one.measured}
            for one in found.trials
        ],
    }


def _sizes(opened: FloatModel, format: Format, quantized: QuantizedModel, memory: ServingMemory) -> Summary:
    """Of the source's tensors, only those count that the checkpoint has in some form."""
    structure, names = opened.structure, opened.names
    loaded = (one for found in (*names.direct.values(), *names.merged.values()) for one in found)
    saved = {one.key: one for one in (*loaded, *names.unloaded) if not (format.is_single_file and is_tower(one.key))}
    copies = names.direct.get(f"{structure.head}.weight", []) if structure.tied and not format.keeps_tied_copies else []
    floats = sum(math.prod(one.shape) for one in saved.values() if one.dtype.is_floating_point and one not in copies)
    nbytes, weights = format.size(quantized)
    figures = size_figures(sum(one.source_bytes for one in saved.values()), nbytes, weights or floats)
    figures["serving"] = memory.figures(nbytes) if structure.task == Task.TEXT else None
    return figures


def _doubts(opened: FloatModel, found: Findings) -> list[str]:
    """What a publisher must not miss. Each is a warning now, and stands in the report and on the card."""
    doubts = []
    # The prediction leaves the KV cache out.
    if found.quality and found.estimates and not found.inputs.rounds_cache and opened.structure.task == Task.TEXT:
        measured, predicted = found.quality["mean_kl_divergence"], found.plan.cost(found.estimates.predicted)
        if measured > _SURPRISING_RATIO * predicted + _NEGLIGIBLE_KL:
            doubts.append(
                f"The measured KL, {measured:.3g}, is far above the predicted {predicted:.3g}. The calibration text "
                "may be unlike the held-out text, or too short. Try the model before you rely on it."
            )
    for doubt in doubts:
        warn(doubt)
    return doubts
