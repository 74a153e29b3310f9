"""Turns what a run found into the files that are saved beside the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hf_mixq.allocation.plans import Plan
from hf_mixq.calibration.imatrix_io import ImportedImatrix
from hf_mixq.calibration.statistics import Measurement
from hf_mixq.checkpoint.save import SaveState, final_config
from hf_mixq.config import defaults
from hf_mixq.core.scheme import FLOAT
from hf_mixq.errors import warn
from hf_mixq.formats.configs import build_config
from hf_mixq.model.structure import is_other_sense
from hf_mixq.pipeline.context import Job, Pricing
from hf_mixq.report.card_merge import CARD
from hf_mixq.report.model_card import PICTURE, render_card
from hf_mixq.report.plots import bits_picture, width_mark, width_table
from hf_mixq.report.reports import allocation_report, imatrix_report, map_report, quantization_report, requirements
from hf_mixq.report.reproduce import quantize_command
from hf_mixq.utils.io import to_json


@dataclass(frozen=True)
class Findings:
    plan: Plan
    pricing: Pricing | None
    measurement: Measurement | None
    imported: ImportedImatrix | None
    errors: Mapping[str, tuple[float, float]]
    quality: dict[str, Any] | None
    search: Sequence[Mapping[str, Any]]


def describe_run(job: Job, found: Findings) -> tuple[SaveState, dict[str, Any]]:
    """The state for saving the packed model, and its summary."""
    plan, config, rules = found.plan, job.config, job.problem.rules
    stored = {layer.name: job.names.stored_name(layer) for layer, _ in plan}
    state = SaveState(
        job.source.folder,
        job.names,
        stored,
        final_config(job.model, job.source.config, _quantization(job, plan, stored)),
        {},
    )
    sizes = {key: tensor.nbytes for key, tensor in state.tensors(job.model).items()}
    sensitivities = (found.pricing.deciding, found.pricing.predicted) if found.pricing else None
    deciding = sensitivities[0] if sensitivities else None
    allocation = allocation_report(job.source.name, rules, deciding, [map_report(plan, rules, sensitivities)])
    coverage = imatrix_report(plan, found.measurement, found.imported, job.dataset_name)
    report = quantization_report(
        plan,
        found.errors,
        stored,
        {tensor.key: tensor.shape for tensor in (*job.names.unloaded, *(s[0] for s in job.names.direct.values()))},
        {
            "base_model": job.source.name,
            "base_revision": job.source.revision,
            "method": config.rounding,
            "runtime": config.runtime,
            "source_bytes": job.source.nbytes,
            "result_bytes": sum(sizes.values()),
            "predicted_kl": found.pricing and plan.cost(found.pricing.predicted),
            "quality": found.quality,
            "max_kl_search": list(found.search),
            "requirements": requirements(plan, rules.runtime, job.runner.text_config),
        },
    )
    if found.measurement and not coverage["collection"]["collection_sufficient"]:
        count = len(coverage["pooled_experts"])
        warn(f"{count} experts saw too few tokens; imatrix_report.json names them. More varied text helps.")

    options = {name: value for name, default in defaults().items() if (value := getattr(config, name)) is not default}
    options = {
        name: value for name, value in options.items() if not isinstance(value, str | int) or value != defaults()[name]
    }
    files = {name: data for name, data in job.companions.items() if name.lower() != CARD.lower()}
    base_card = next((data for name, data in job.companions.items() if name.lower() == CARD.lower()), b"")
    is_multimodal = any(map(is_other_sense, job.source.tensors)) and "text_config" in job.source.config
    card = render_card(
        report["summary"],
        coverage,
        base_card=base_card.decode(errors="replace"),
        base_is_on_hub=job.source.repo_id is not None,
        companions=list(files),
        command=quantize_command(job.source.name, job.source.revision, options),
        auto_class="AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM",
        has_chat_template=bool(job.tokenizer.chat_template),
        remote_code=config.trust_remote_code,
    )
    reports = {"allocation.json": allocation, "imatrix_report.json": coverage, "quantization_report.json": report}
    state.files.update(files | {name: to_json(document).encode() for name, document in reports.items()})
    state.files.update({CARD: card.encode(), PICTURE: bits_picture(plan, job.structure.local_name)})
    return state, {**report["summary"], "histogram": plan.histogram, "bits_by_layer": _bits_by_layer(job, plan)}


def _quantization(job: Job, plan: Plan, stored: Mapping[str, str]) -> dict[str, Any]:
    """Transformers looks layers up by their loaded names, vLLM by their stored ones, so both are listed."""
    runtime, structure = job.problem.rules.runtime, job.structure
    first = next(layer.name for layer, _ in plan if layer.block is not None and not layer.expert_group)
    stacks = [structure.stack]
    if stored[first].endswith(within := first.removeprefix(structure.stack)):
        stacks.append(stored[first].removesuffix(within))
    schemes = {
        name: scheme
        for layer, scheme in plan
        if layer.block is not None or not scheme.is_float
        for name in (layer.name, stored[layer.name])
    }
    for tensor in job.names.unloaded:
        if len(tensor.shape) == 2 and tensor.key.startswith(tuple(stacks)) and tensor.key.endswith(".weight"):
            schemes[tensor.key.removesuffix(".weight")] = FLOAT
    provenance = {"runtime": runtime.name, "tensor_parallel": job.config.tensor_parallel}
    return build_config(schemes, stacks, native=runtime.is_native, ties_experts=runtime.is_vllm, provenance=provenance)


def _bits_by_layer(job: Job, plan: Plan) -> dict[str, str]:
    """For each kind of layer, one character a block."""
    return {name: "".join(map(width_mark, row)) for name, row in width_table(plan, job.structure.local_name).items()}
