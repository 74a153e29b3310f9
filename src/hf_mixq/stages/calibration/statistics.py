"""What measuring learns about each layer, and how it is read back."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_mixq.hf.data.sample import Extras, with_extras
from hf_mixq.quant import Layer
from hf_mixq.quant.ranges import Ranges
from hf_mixq.utils import Entry

ENOUGH_TOKENS = 16  # for the 5th-percentile expert; also how many tokens' worth of the pool every expert gets
PERCENTILE = 5


class Needs(Enum):
    """What a rounder takes from calibration, which also decides how its errors are predicted."""

    NOTHING = auto()
    IMATRIX = auto()
    HESSIANS = auto()


@dataclass(frozen=True)
class Statistics:
    """Sums over tokens. x is the layer's input, δ the loss gradient at its output, and t = ‖δ‖².

    Those of a projection of experts have a first axis of experts.
    """

    tokens: Tensor | None = None
    input_squares: Tensor | None = None  # Σ x² a column: the imatrix
    gradient_tokens: Tensor | None = None
    output_energy: Tensor | None = None  # Σ δ² a row
    weighted_inputs: Tensor | None = None  # Σ t·x² a column
    column_discount: Tensor | None = None  # the share of each column's error that GPTQ can't absorb
    column_importance: Tensor | None = None  # that share of Σ x², with outsized tokens scaled down; dense layers only
    overfit: Tensor | None = None  # how much larger that share is than with unlimited text; dense layers only
    input_errors: Tensor | None = None  # Σ (gradient × rounding error)² over the inputs, for each of `INPUT_TYPES`
    row_discount: Tensor | None = None
    row_covariance: Tensor | None = None  # Σ δδᵀ, in blocks along the diagonal; experts' is under their module's name
    hessian: Tensor | None = None  # kept for the embedding and the head only

    def map(self, change: Callable[[Tensor], Tensor]) -> "Statistics":
        return Statistics(**{name: change(value) for name, value in vars(self).items() if value is not None})


def flatten(statistics: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{name}:{part}": value for name, fields in statistics.items() for part, value in fields.items()}


def nested(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    fields: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        name, _, part = key.rpartition(":")
        if part != "token_energy":  # entries of 0.1 hold it, and nothing reads it
            fields[name][part] = value
    return dict(fields)


def unflatten(tensors: Mapping[str, Tensor]) -> dict[str, Statistics]:
    return {name: Statistics(**values) for name, values in nested(tensors).items()}


def part_name(block: int | None) -> str:
    return "ends" if block is None else f"block-{block:04}"


@dataclass(frozen=True)
class Measurement:
    """Statistics on disk, read a block at a time."""

    entry: Entry
    reused: bool
    extras: Sequence[Extras | None] = ()  # by sample; they come from the dataset, since images would fill the cache
    added: Sequence[Tensor] = ()  # samples that were drawn afterwards, for rounding alone
    added_swapped: Sequence[Tensor] = ()
    written: int = 0  # how many of all samples the model wrote itself
    overfit: float | None = None  # c/N over e for the whole model, with all samples
    weights: Sequence[float] = ()  # in GPTQ's Hessians, for each sample of the first round
    other_languages: Sequence[Tensor] = ()  # samples of the package's prompts, to measure the embedding on
    ranges: Ranges = field(default_factory=dict)  # on all samples

    @property
    def collection(self) -> dict[str, Any]:
        own, added = self.entry.facts["collection"], {"samples": len(self.added), "tokens": sum(map(len, self.added))}
        return own | {f"processed_{unit}": own[f"processed_{unit}"] + count for unit, count in added.items()}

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
        samples = stored["swapped_ids" if swapped else "ids"].split(stored["lengths"].tolist())
        found = list(itertools.starmap(with_extras, itertools.zip_longest(samples, self.extras)))
        return [*found[: self._measured], *(self.added_swapped if swapped else self.added), *found[self._measured :]]

    def relative_weights(self) -> list[float]:
        """For each of `samples`. Their mean is 1."""
        total, others = sum(self.weights), self.collection["processed_samples"] - len(self.weights)
        return [weight * len(self.weights) / total for weight in self.weights] + [1.0] * others

    @property
    def _measured(self) -> int:
        return self.collection["rounds"][0]["processed_samples"]

    @property
    def first_round(self) -> int:
        """How many samples every layer is rounded on."""
        return self._measured + len(self.added)

    @property
    def lacking(self) -> dict[str, list[int]]:
        """The experts that further rounds were for, by their module."""
        return self.entry.facts["lacking"]

    def as_measured(self, block: int | None) -> dict[str, Statistics]:
        """By layer."""
        found = {}
        for name, held in unflatten(self.entry.read(part_name(block))).items():
            if held.tokens is None or not held.tokens.ndim:
                found[name] = held
            else:
                group, _, projection = name.rpartition(".")
                for expert in range(len(held.tokens)):
                    found[f"{group}.{expert}.{projection}"] = held.map(itemgetter(expert))
        return found

    def of_block(self, block: int | None, layers: Sequence[Layer]) -> dict[str, Statistics]:
        """Statistics by module. An expert's are shrunk toward the mean of its block."""
        statistics = unflatten(self.entry.read(part_name(block)))
        for name, one in statistics.items():
            if self.added and one.overfit is not None and one.column_discount is not None:
                change = (1 + one.overfit * self._measured / self.first_round) / (1 + one.overfit)
                statistics[name] = replace(one, column_discount=one.column_discount * change)
        peers: dict[tuple[object, ...], dict[str, Layer]] = defaultdict(dict)
        for layer in layers:
            if layer.expert_group and layer.module_name in statistics:
                peers[layer.expert_group, layer.role, layer.rows, layer.columns][layer.module_name] = layer
        for modules in peers.values():
            own, layer = [statistics[name] for name in modules], next(iter(modules.values()))
            for sums, counter, shares_channels in _pooled_fields(reads_hidden=layer.role != "expert.down"):
                pool = torch.cat([getattr(one, sums).view(-1, getattr(one, sums).shape[-1]) for one in own]).sum(0)
                pool *= ENOUGH_TOKENS / max(sum(int(getattr(one, counter).sum()) for one in own), 1)
                pool = pool if shares_channels else pool.mean()
                own = [replace(one, **{sums: getattr(one, sums) + pool}) for one in own]
            statistics.update(zip(modules, own, strict=True))
        return statistics


def _pooled_fields(reads_hidden: bool) -> list[tuple[str, str, bool]]:
    """Experts share the channels of the hidden state, but each has its own inner ones: only their mean carries over."""
    return [
        ("input_squares", "tokens", reads_hidden),
        ("weighted_inputs", "gradient_tokens", reads_hidden),
        ("output_energy", "gradient_tokens", not reads_hidden),
    ]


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


def shortfall(layers: Sequence[Layer], counts: Mapping[str, int]) -> int:
    """How many tokens the experts lack between them."""
    return sum(max(ENOUGH_TOKENS - count, 0) for count in expert_counts(layers, counts).values())


def lacking_experts(layers: Sequence[Layer], counts: Mapping[str, int]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for layer in layers:
        if layer.expert and layer.role == "expert.down" and counts.get(layer.name, 0) < ENOUGH_TOKENS:
            found[layer.expert.group].append(layer.expert.index)
    return dict(found)
