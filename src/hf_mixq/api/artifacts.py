"""The last stage: the packed model, its config, and the reports and card that are saved beside it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hf_mixq.stages.allocation.kl_search import Trial
from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.formats.common.layout import format_for, record_ties
from hf_mixq.api.load import Outcome, mark_quantized
from hf_mixq.publish.save import SaveState
from hf_mixq.hf.saved_config import is_edited
from hf_mixq.api.config import MixedQuantConfig, given, rules_of
from hf_mixq.core.task import Task
from hf_mixq_spec.errors import warn
from hf_mixq.formats.common.format import Format
from hf_mixq.formats.gguf.format import GgufFormat, file_name
from hf_mixq.hf.model.auto import has_own_code
from hf_mixq.hf.model.kv_cache import kv_cache_bytes
from hf_mixq.hf.model.structure import is_tower
from hf_mixq.stages.allocate import Estimates
from hf_mixq.stages.calibrate import dataset_name
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.encoding import side_files
from hf_mixq.stages.round import install_rounded
from hf_mixq.publish.card_merge import CARD
from hf_mixq.publish.markdown import as_text
from hf_mixq.publish.card import PICTURE, render_card
from hf_mixq.publish.plots import bits_picture, width_mark, width_table
from hf_mixq.publish.reports import allocation_report, imatrix_report, map_report, quantization_report, requirements
from hf_mixq_spec.command import quantize_command
from hf_mixq.stages.rounding.results import RoundedModel, ResumeState
from hf_mixq.stages.rounding.rounders import get_rounder
from hf_mixq.stages.rounding.rounders.rtn import RoundingInputs
from hf_mixq.hf.sources.side_files import licence_names
from hf_mixq.utils.io import to_json
from hf_mixq.utils.shards import TensorInfo

_SURPRISING_RATIO, _NEGLIGIBLE_KL = 4, 0.01
_SERVED_TOKENS = 8192
_AUTO_CLASSES = {Task.EMBEDDING: "AutoModel", Task.SCORE: "AutoModelForSequenceClassification"}


@dataclass(frozen=True)
class Findings:
    plan: Plan
    estimates: Estimates | None
    inputs: RoundingInputs
    quality: dict[str, Any] | None
    uniform: dict[str, Any] | None
    trials: Sequence[Trial]
    loaders: Sequence[str]  # that ran the rehearsal
    seconds: Mapping[str, float]


def finish(context: FloatModel, config: MixedQuantConfig, found: Findings, journal: RoundedModel, resume: ResumeState) -> None:
    """Packs the model, and gives it what it needs to save itself."""
    runner, origin, plan, rules = context.runner, context.source.origin, found.plan, rules_of(config)
    stored = {layer.name: context.names.stored_name(layer) for layer, _ in plan}
    format: Format
    if context.template:
        packed = {name: (stored[name], scheme) for name, scheme in plan.packed.items()}
        format = GgufFormat.of(context.template, packed, file_name(origin.name, plan))
    else:
        format = format_for(runner.model, runner.structure, context.names, rules, dict(plan), origin)
    files = side_files(origin, context.encoder, config)
    if format.is_self_contained:
        files = {name: files[name] for name in (*licence_names(files), CARD) if name in files}
    errors = journal.errors(runner.structure.by_block)
    vectors = install_rounded(runner, journal, format)
    record_ties(runner.model, runner.structure)
    state = SaveState(origin, context.names, {layer.name: layer for layer, _ in plan}, format, {}, resume)
    result_bytes = format.weight_bytes(state.tensors(runner.model))
    reports = _reports(context, config, found, errors, stored, format, result_bytes, vectors)
    summary = reports["quantization_report.json"]["summary"]
    card = _card(context, config, format, files, summary, reports["imatrix_report.json"])
    state.files.update(files)
    state.files.update({name: to_json(document).encode() for name, document in reports.items()})
    state.files.update({CARD: card.encode(), PICTURE: bits_picture(plan, runner.structure.local_name)})
    marks = {
        name: "".join(map(width_mark, row)) for name, row in width_table(plan, runner.structure.local_name).items()
    }
    reused = bool(found.inputs.measurement and found.inputs.measurement.reused)
    of_run = {"histogram": plan.histogram, "bits_by_layer": marks, "cache_reused": reused}
    mark_quantized(runner.model, Outcome(state, summary | of_run, found.seconds))


def _reports(
    context: FloatModel,
    config: MixedQuantConfig,
    found: Findings,
    errors: Mapping[str, tuple[float, float]],
    stored: Mapping[str, str],
    format: Format,
    result_bytes: int,
    changed_vectors: int,
) -> dict[str, dict[str, Any]]:
    plan, origin, names, rules = found.plan, context.source.origin, context.names, rules_of(config)
    sensitivities = (found.estimates.deciding, found.estimates.predicted) if found.estimates else None
    deciding = sensitivities[0] if sensitivities else None
    allocation = allocation_report(origin.name, rules, deciding, [map_report(plan, rules, sensitivities)])
    coverage = imatrix_report(plan, found.inputs.measurement, found.inputs.imported, dataset_name(context, config))
    task = context.runner.structure.task
    trials = [
        {"file_bytes": t.plan.file_bytes, "predicted_kl": t.predicted, "measured_kl": t.measured} for t in found.trials
    ]
    saved, shown = _saved_tensors(context, format), (*names.unloaded, *(s[0] for s in names.direct.values()))
    floats = sum(math.prod(one.shape) for one in saved.values() if one.dtype.is_floating_point)
    copies = [names.direct[key][0] for key in _dropped_copies(context, format) if key in names.direct]
    weights = (
        format.weight_count if isinstance(format, GgufFormat) else floats - sum(math.prod(c.shape) for c in copies)
    )
    report = quantization_report(
        plan,
        errors,
        stored,
        {tensor.key: tensor.shape for tensor in shown if tensor.key in saved},
        {
            "base_model": origin.name,
            "base_revision": origin.revision,
            "merged_into": origin.base and {"name": origin.base.name, "revision": origin.base.revision},
            "config_edited": bool(origin.config) and is_edited(context.runner.model, origin.config),
            "whole_file_bpw": 8 * result_bytes / weights,
            "method": get_rounder(config.rounding).name,
            "effort": config.effort,
            "scaled_channels": found.inputs.scales_channels,
            "changed_vectors": changed_vectors,
            "runtime": config.runtime,
            "source_bytes": sum(tensor.source_bytes for tensor in saved.values()),
            "source_coding": context.source.coding,
            "result_bytes": result_bytes,
            "task": task.value,
            "predicted_kl": plan.cost(found.estimates.predicted) if found.estimates and task == Task.TEXT else None,
            "quality": found.quality,
            "uniform": found.uniform,
            "serving": _serving(context, result_bytes),
            "prompt_format": context.encoder.prompt_format() if task == Task.TEXT else None,
            "warnings": _doubts(context, found, rules.runtime.server),
            "max_kl_search": trials,
            "requirements": requirements(plan, rules, context.runner.text_config, found.loaders),
        },
    )
    if found.inputs.measurement and not coverage["collection"]["collection_sufficient"]:
        count = len(coverage["pooled_experts"])
        warn(f"{count} experts saw too few tokens; imatrix_report.json names them. More varied text helps.")
    return {"allocation.json": allocation, "imatrix_report.json": coverage, "quantization_report.json": report}


def _saved_tensors(context: FloatModel, format: Format) -> dict[str, TensorInfo]:
    """Those of the source that the checkpoint has in some form. Only they count when the two are compared."""
    names = context.names
    loaded = (one for found in (*names.direct.values(), *names.merged.values()) for one in found)
    return {one.key: one for one in (*loaded, *names.unloaded) if not (format.is_self_contained and is_tower(one.key))}


def _dropped_copies(context: FloatModel, format: Format) -> list[str]:
    structure = context.runner.structure
    return [f"{structure.head}.weight"] if structure.tied and not format.keeps_tied_copies else []


def _serving(context: FloatModel, weight_bytes: int) -> dict[str, int] | None:
    runner = context.runner
    if runner.structure.task != Task.TEXT:
        return None
    tokens = min(_SERVED_TOKENS, runner.context or _SERVED_TOKENS)
    cache = kv_cache_bytes(runner.structure, runner.text_config, tokens)
    return {"context_tokens": tokens, "kv_cache_bytes": cache, "total_bytes": weight_bytes + cache}


def _doubts(context: FloatModel, found: Findings, server: str | None) -> list[str]:
    """What a publisher must not miss. Each is a warning now, and stands in the report and on the card."""
    doubts = []
    if found.quality and found.estimates and context.runner.structure.task == Task.TEXT:
        measured, predicted = found.quality["mean_kl_divergence"], found.plan.cost(found.estimates.predicted)
        if measured > _SURPRISING_RATIO * predicted + _NEGLIGIBLE_KL:
            doubts.append(
                f"The measured KL, {measured:.3g}, is far above the predicted {predicted:.3g}. The calibration text "
                "may be unlike the held-out text, or too short. Try the model before you publish it."
            )
    stack = context.runner.model.get_submodule(context.runner.structure.block_list)
    listed = sum(layer.weights for layer, _ in found.plan if layer.block is not None)
    packed = sum(layer.weights for layer, scheme in found.plan if layer.block is not None and not scheme.is_float)
    if (others := 1 - listed / (packed + sum(parameter.numel() for parameter in stack.parameters()))) > 0.5:
        doubts.append(f"{others:.0%} of the blocks' weights are in no linear layer, so they stay float.")
    if server and context.names.rearranged:
        doubts.append(
            f"{server} may not load it. Tensors such as {as_text(min(context.names.rearranged))} are saved as "
            "Transformers rearranges them, since auto-round's loader reads no other form."
        )
    for doubt in doubts:
        warn(doubt)
    return doubts


def _card(
    context: FloatModel,
    config: MixedQuantConfig,
    format: Format,
    files: Mapping[str, bytes],
    summary: Mapping[str, Any],
    coverage: Mapping[str, Any],
) -> str:
    origin = context.source.origin
    has_towers = any(map(is_tower, context.source.tensors))
    is_multimodal = has_towers and "text_config" in (origin.config or context.runner.model.config.to_dict())
    return render_card(
        summary,
        coverage,
        format=format,
        base_card=files.get(CARD, b"").decode(errors="replace"),
        licences=licence_names(files),
        has_modules="modules.json" in files,
        command=quantize_command(origin.name, origin.revision, given(config), context.runner.model.dtype),
        auto_class=_AUTO_CLASSES.get(
            summary["task"], f"AutoModelFor{'ImageTextToText' if is_multimodal else 'CausalLM'}"
        ),
        has_chat_template=bool(context.encoder.tokenizer.chat_template),
        remote_code=config.trust_remote_code or has_own_code(context.runner.model),
    )
