"""What measuring learns about each layer, and how it is read back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from torch import Tensor

from hf_mixq.core.layer import Layer
from hf_mixq.utils.cache import Entry

ENOUGH_TOKENS = 16  # for the 5th-percentile expert; also how many tokens' worth of the pool every expert gets
PERCENTILE = 5


class Needs(Enum):
    """What a rounder takes from calibration, which also decides how its errors are predicted."""

    NOTHING = auto()
    IMATRIX = auto()
    HESSIANS = auto()


@dataclass(frozen=True)
class Statistics:
    """Sums over tokens. x is the layer's input, δ the loss gradient at its output, and t = ‖δ‖²."""

    tokens: Tensor | None = None
    input_squares: Tensor | None = None  # Σ x² a column: the imatrix
    gradient_tokens: Tensor | None = None
    output_energy: Tensor | None = None  # Σ δ² a row
    weighted_inputs: Tensor | None = None  # Σ t·x² a column
    column_discount: Tensor | None = None  # the share of each column's error that GPTQ can't absorb
    row_discount: Tensor | None = None
    row_covariance: Tensor | None = None  # Σ δδᵀ, in blocks along the diagonal
    hessian: Tensor | None = None  # kept for the embedding and the head only


def flatten(statistics: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{name}:{field}": value for name, fields in statistics.items() for field, value in fields.items()}


def unflatten(tensors: Mapping[str, Tensor]) -> dict[str, Statistics]:
    fields: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        name, _, field = key.rpartition(":")
        if field != "token_energy":  # entries of 0.1 hold it, and nothing reads it
            fields[name][field] = value
    return {name: Statistics(**values) for name, values in fields.items()}


def part_name(block: int | None) -> str:
    return "ends" if block is None else f"block-{block:04}"


@dataclass(frozen=True)
class Measurement:
    """Statistics on disk, read a block at a time."""

    entry: Entry
    reused: bool

    @property
    def collection(self) -> dict[str, Any]:
        return self.entry.facts["collection"]

    @property
    def counts(self) -> dict[str, int]:
        """Tokens that each layer saw."""
        return self.entry.facts["counts"]

    @property
    def gradient_tokens(self) -> int:
        return self.entry.facts["gradient_tokens"]

    @property
    def batch_size(self) -> int:
        return self.collection["micro_batch_size"]

    def samples(self, swapped: bool = False) -> list[Tensor]:
        """The calibration text as given, or as the model saw it."""
        stored = self.entry.read("tokens")
        return list(stored["swapped_ids" if swapped else "ids"].split(stored["lengths"].tolist()))

    def as_measured(self, block: int | None) -> dict[str, Statistics]:
        return unflatten(self.entry.read(part_name(block)))

    def of_block(self, block: int | None, layers: Sequence[Layer]) -> dict[str, Statistics]:
        """A block's statistics, with each expert's leaning on those of its module."""
        statistics = self.as_measured(block)
        peers = defaultdict(list)
        for layer in layers:
            if layer.expert_group:
                peers[layer.expert_group, layer.role].append(layer.name)
        for (_, role), names in peers.items():
            own = [statistics.get(name, Statistics()) for name in names]
            statistics.update(zip(names, _lean_on_pool(own, reads_hidden=role != "expert.down"), strict=True))
        return statistics


def _lean_on_pool(experts: list[Statistics], reads_hidden: bool) -> list[Statistics]:
    # Experts share the channels of the hidden state, but each has its own inner ones, so only their mean carries over.
    sums = {"input_squares": ("tokens", reads_hidden), "weighted_inputs": ("gradient_tokens", reads_hidden)}
    sums["output_energy"] = ("gradient_tokens", not reads_hidden)
    for field, (counter, shares_channels) in sums.items():
        seen = [expert for expert in experts if getattr(expert, field) is not None]
        if not seen:
            continue
        pool: Any = sum(getattr(expert, field) for expert in seen)
        pool = pool * (ENOUGH_TOKENS / max(sum(int(getattr(expert, counter)) for expert in seen), 1))
        pool = pool if shares_channels else pool.mean().expand_as(pool)
        experts = [
            replace(expert, **{field: pool if (own := getattr(expert, field)) is None else own + pool})
            for expert in experts
        ]
    return experts


def expert_counts(layers: Sequence[Layer], counts: Mapping[str, int]) -> dict[str, int]:
    return {layer.name.rpartition(".")[0]: counts.get(layer.name, 0) for layer in layers if layer.role == "expert.down"}


def coverage(layers: Sequence[Layer], counts: Mapping[str, int]) -> dict[str, Any]:
    seen = np.array(list(expert_counts(layers, counts).values()), dtype=np.int64)
    spread = seen if len(seen) else np.zeros(1)
    return {
        "has_expert_counts": bool(len(seen)),
        "expert_modules": len({layer.expert_group for layer in layers if layer.expert_group}),
        "total_experts": len(seen),
        "active_experts": int((seen > 0).sum()),
        "zero_count_experts": int((seen == 0).sum()),
        "active_ratio": float((seen > 0).mean()) if len(seen) else 1.0,
        "min_count": int(spread.min()),
        "p05_count": float(np.percentile(spread, PERCENTILE)),
        "p10_count": float(np.percentile(spread, 10)),
        "median_count": float(np.median(spread)),
        "max_count": int(spread.max()),
        "min_required_count": ENOUGH_TOKENS,
        "required_percentile": PERCENTILE,
    }


def is_covered(found: Mapping[str, Any]) -> bool:
    return not found["has_expert_counts"] or (found["min_count"] > 0 and found["p05_count"] >= ENOUGH_TOKENS)
