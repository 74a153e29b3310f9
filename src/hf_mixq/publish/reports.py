"""Builds the allocation, imatrix and quantization reports. docs/formats.md describes their fields."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from hf_mixq.formats.common.format import most_common
from hf_mixq.quant import ImportedImatrix
from hf_mixq.quant.layer import TOWER
from hf_mixq.spec import Figures, Reports, Summary, __version__
from hf_mixq.spec.reports import (
    ALLOCATION_SCHEMA,
    IMATRIX_SCHEMA,
    QUANTIZATION_SCHEMA,
    REPORTS,
    AllocationReport,
    QuantizationReport,
)
from hf_mixq.spec.settings import ServingSettings
from hf_mixq.stages.allocation.plans import Plan, Sensitivities
from hf_mixq.stages.allocation.units import Rules
from hf_mixq.stages.calibration.coverage import coverage, expert_counts, is_covered
from hf_mixq.stages.calibration.statistics import ENOUGH_TOKENS, Measurement
from hf_mixq.utils import to_json

# Version 1 of the imatrix report's schema has these fields. They are always null, since their values would depend on
# the cache and on free memory, and so differ between two runs with the same settings.
_OF_THE_CACHE = ("cache_path", "cache_reused")
_OF_FREE_MEMORY = ("capture_budget_bytes", "live_available_bytes", "fits_one_sample")


def map_report(
    plan: Plan, rules: Rules, sensitivities: tuple[Sensitivities, Sensitivities] | None, serving: ServingSettings
) -> Figures:
    """Returns one plan's entry in the allocation report.

    `sensitivities` is a pair: the ones that the allocator chose the plan by, and the ones that predict its KL.
    """
    budgeted = [layer for unit in plan.units if not unit.float_reason for layer in unit.layers] if sensitivities else []
    proxied = [layer.weights for layer in budgeted if sensitivities and layer.name in sensitivities[0].proxied]
    total = sum(layer.weights for layer in budgeted)
    return {
        "target_label": plan.target["label"],
        **{key: plan.target.get(key) for key in ("target_bpw", "target_size", "target_vram", "max_kl")},
        **({"target_ram": plan.target.get("target_ram"), "spill": asdict(plan.spill)} if plan.spill else {}),
        **({key: value for key, value in asdict(serving).items() if value} if plan.spill else {}),
        **({"format": rules.format} if rules.format else {}),
        "achieved_bpw": plan.bpw,
        "average_bits": 8 * sum(layer.stored_bytes(s) for layer, s in plan) / sum(layer.weights for layer, _ in plan),
        "nbytes": plan.packed_bytes,
        "file_bytes": plan.file_bytes,
        "predicted_kl": sensitivities and plan.cost(sensitivities[1]),
        "solver_gap": plan.gap,
        **({"speed_trade": asdict(plan.speed_trade)} if plan.speed_trade else {}),
        "pricing": {
            "measured_modules": len(budgeted) - len(proxied),
            "proxied_modules": len(proxied),
            "measured_params": total - sum(proxied),
            "proxied_params": sum(proxied),
            "proxied_share": sum(proxied) / max(total, 1),
            "scale": sensitivities[0].scale if sensitivities else 1.0,
        },
        "histogram": plan.histogram,
        "violations": plan.violations(rules.floors),
        "changes": list(plan.changes),
        "per_layer": {layer.name: s.to_json() for layer, s in plan if layer.block is not None or not s.is_float},
    }


def allocation_report(
    model: str, rules: Rules, sensitivities: Sensitivities | None, maps: Sequence[Figures]
) -> AllocationReport:
    return {
        "schema": ALLOCATION_SCHEMA,
        "hf_mixq_version": __version__,
        "model": model,
        "runtime": rules.runtime.name,
        "allocator": sensitivities.source if sensitivities else "none",
        "maps": {report["target_label"]: report for report in maps},
    }


def imatrix_report(
    plan: Plan, measurement: Measurement | None, imported: ImportedImatrix | None, dataset: str
) -> Figures:
    layers = [layer for layer, scheme in plan if not scheme.is_float and layer.role != TOWER]
    statistics_from = imported or measurement
    counts = statistics_from.counts if statistics_from else {}
    mismatched = set(imported.mismatched) if imported else set()
    absent = [layer.name for layer in layers if not counts.get(layer.name)]
    expert_coverage = coverage(layers, counts)
    collection = {"dataset": dataset, **measurement.collection} if measurement else {"rounds": []}
    # If any layer lacks statistics, no round of calibration counts as having sufficient coverage.
    rounds = [
        {**entry, "coverage_sufficient": entry["collection_sufficient"] and not absent}
        for entry in collection["rounds"]
    ]
    if "batch_plan" in collection:
        collection["batch_plan"] = collection["batch_plan"] | dict.fromkeys(_OF_FREE_MEMORY)
    return {
        "schema": IMATRIX_SCHEMA,
        "enabled": bool(statistics_from),
        "imported_from": imported and imported.name,
        **dict.fromkeys(_OF_THE_CACHE),
        "entry_count": len(counts),
        "calib_dataset": dataset if measurement else None,
        "collection": {
            **collection,
            "rounds": rounds,
            "coverage": expert_coverage,
            "collection_sufficient": is_covered(expert_coverage),
            "coverage_sufficient": is_covered(expert_coverage) and not absent,
        },
        "expert_coverage": expert_coverage,
        "applied": [layer.name for layer in layers if counts.get(layer.name)],
        "missing": [name for name in absent if name not in mismatched],
        "mismatched": [name for name in absent if name in mismatched],
        "zero_count_experts": expert_coverage["zero_count_experts"],
        "pooled_experts": {name: seen for name, seen in expert_counts(layers, counts).items() if seen < ENOUGH_TOKENS},
    }


def quantization_report(
    plan: Plan,
    errors: Mapping[str, tuple[float, float]],
    stored_names: Mapping[str, str],
    source_shapes: Mapping[str, Sequence[int]],
    facts: Summary,
) -> QuantizationReport:
    tensors = {}
    for unit, scheme in zip(plan.units, plan.choices, strict=True):
        for layer in unit.layers:
            reason = (unit.float_reason or "float is the best use of the budget") if scheme.is_float else str(scheme)
            name = f"{stored_names[layer.name]}.weight"
            shape = source_shapes.get(name, (layer.rows, layer.columns))
            tensors[name] = _tensor(name, shape, reason, errors.get(layer.name)) | scheme.to_json()
    for name, shape in source_shapes.items():
        is_expert_stack = len(shape) == 3 and any(word in name for word in ("experts", "input_linear", "output_linear"))
        if name not in tensors and not (is_expert_stack and any(layer.expert_group for layer, _ in plan)):
            tensors[name] = _tensor(
                name, shape, "no linear layer of the language model's blocks" if len(shape) == 2 else "not a matrix"
            )
    relative, zeros = zip(*errors.values(), strict=True)
    widths = Counter(scheme.width for scheme in plan.packed.values())
    summary: Summary = {
        "hf_mixq_version": __version__,
        "group_size": most_common(plan.packed.values()).group_size,
        "tensors_ternary": widths["ternary"],
        "tensors_int8": widths[8],
        "tensors_total": len(tensors),
        "tensors_quantized": len(errors),
        "quantized_weights": plan.packed_weights,
        "bpw": plan.bpw,
        "worst_relative_error": max(relative),
        "mean_relative_error": statistics.fmean(relative),
        "mean_zero_fraction": statistics.fmean(zeros),
    }
    summary |= facts
    return {"schema": QUANTIZATION_SCHEMA, "summary": summary, "tensors": [tensors[name] for name in sorted(tensors)]}


def _tensor(name: str, shape: Sequence[int], reason: str, errors: tuple[float, float] | None = None) -> Figures:
    relative, zeros = errors or (0.0, 0.0)
    return {
        "name": name,
        "shape": list(shape),
        "quantized": errors is not None,
        "reason": reason,
        "relative_error": round(relative, 6),
        "zero_fraction": round(zeros, 6),
    }


def size_figures(source_bytes: int, result_bytes: int, weights: float) -> Summary:
    return {
        "source_bytes": source_bytes,
        "result_bytes": result_bytes,
        "float_mb": source_bytes / 1e6,
        "result_mb": result_bytes / 1e6,
        "ratio": source_bytes / result_bytes,
        "whole_file_bpw": 8 * result_bytes / weights,
    }


def report_files(reports: Reports | None) -> dict[str, bytes]:
    return {name: to_json(document).encode() for name, document in zip(REPORTS, reports or (), strict=False)}
