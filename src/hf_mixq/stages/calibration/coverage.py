"""Tells whether a MoE's experts have seen enough tokens."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hf_mixq.quant import Layer
from hf_mixq.stages.calibration.statistics import ENOUGH_TOKENS

_PERCENTILE = 5  # the expert at this percentile must see `ENOUGH_TOKENS`


def expert_counts(layers: Sequence[Layer], counts: Mapping[str, int]) -> dict[str, int]:
    return {layer.parent_name: counts.get(layer.name, 0) for layer in layers if layer.role == "expert.down"}


def coverage(layers: Sequence[Layer], counts: Mapping[str, int]) -> dict[str, Any]:
    seen = list(expert_counts(layers, counts).values())
    active = len(seen) - seen.count(0)
    least, low, tenth, median, most = np.percentile(seen or [0], (0, _PERCENTILE, 10, 50, 100)).tolist()
    return {
        "has_expert_counts": bool(seen),
        "expert_modules": len({layer.expert_group for layer in layers if layer.expert_group}),
        "total_experts": len(seen),
        "active_experts": active,
        "zero_count_experts": seen.count(0),
        "active_ratio": active / len(seen) if seen else 1.0,
        "min_count": int(least),
        "p05_count": low,
        "p10_count": tenth,
        "median_count": median,
        "max_count": int(most),
        "min_required_count": ENOUGH_TOKENS,
        "required_percentile": _PERCENTILE,
    }


def is_covered(summary: Mapping[str, Any]) -> bool:
    return not summary["has_expert_counts"] or (summary["min_count"] > 0 and summary["p05_count"] >= ENOUGH_TOKENS)


def shortfall(layers: Sequence[Layer], counts: Mapping[str, int]) -> int:
    """Returns how many tokens the experts lack in total."""
    return sum(max(ENOUGH_TOKENS - count, 0) for count in expert_counts(layers, counts).values())


def lacking_experts(layers: Sequence[Layer], counts: Mapping[str, int]) -> dict[str, list[int]]:
    lacking = defaultdict(list)
    for layer in layers:
        if layer.expert and layer.role == "expert.down" and counts.get(layer.name, 0) < ENOUGH_TOKENS:
            lacking[layer.expert.group].append(layer.expert.index)
    return dict(lacking)
