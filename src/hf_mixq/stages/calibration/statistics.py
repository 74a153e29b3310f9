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

# The expert at the 5th percentile must see this many tokens. Each expert's sums also get this many tokens' worth of the
# mean over its block's experts.
ENOUGH_TOKENS = 16
PERCENTILE = 5


class Needs(Enum):
    """What a rounder takes from calibration, which also decides how its errors are predicted."""

    NOTHING = auto()
    IMATRIX = auto()
    HESSIANS = auto()


@dataclass(frozen=True)
class Statistics:
    """Holds a layer's sums over tokens. x is the layer's input, δ the loss gradient at its output, and t = ‖δ‖².

    For a projection of experts, the first axis runs over the experts.
    """

    tokens: Tensor | None = None
    input_squares: Tensor | None = None  # Σ x² for each column: the imatrix
    gradient_tokens: Tensor | None = None
    output_energy: Tensor | None = None  # Σ δ² for each row
    weighted_inputs: Tensor | None = None  # Σ t·x² for each column
    column_discount: Tensor | None = None  # the share of each column's error that GPTQ can't absorb
    # `column_discount` × Σ x², with the tokens of very large norm scaled down. Only dense layers have it.
    column_importance: Tensor | None = None
    overfit: Tensor | None = None  # by what fraction the discount exceeds that of unlimited text; dense layers only
    # For each of `INPUT_TYPES`, Σ (the gradient at an input × the error of rounding that input to the type)².
    input_errors: Tensor | None = None
    row_discount: Tensor | None = None
    # Σ δδᵀ, in blocks along the diagonal. Experts share one covariance, which is stored under the name of the module
    # that holds them all.
    row_covariance: Tensor | None = None
    hessian: Tensor | None = None  # kept for the embedding and the head only

    def map(self, change: Callable[[Tensor], Tensor]) -> "Statistics":
        return Statistics(**{name: change(value) for name, value in vars(self).items() if value is not None})


def flatten(statistics: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{name}:{part}": value for name, fields in statistics.items() for part, value in fields.items()}


def nested(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    fields: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        name, _, part = key.rpartition(":")
        if part != "token_energy":  # cache entries of version 0.1 hold it, and nothing reads it
            fields[name][part] = value
    return dict(fields)


def unflatten(tensors: Mapping[str, Tensor]) -> dict[str, Statistics]:
    return {name: Statistics(**values) for name, values in nested(tensors).items()}


def part_name(block: int | None) -> str:
    return "ends" if block is None else f"block-{block:04}"


@dataclass(frozen=True)
class Measurement:
    """Reads the statistics from disk, a block at a time."""

    entry: Entry
    reused: bool
    # Each sample's other inputs, such as images. They come from the dataset, since images would fill the cache.
    extras: Sequence[Extras | None] = ()
    added: Sequence[Tensor] = ()  # samples that were added after measuring, which only rounding sees
    added_swapped: Sequence[Tensor] = ()
    written: int = 0  # how many of all samples the model wrote itself
    # The error that more text would remove, relative to the error that would remain. It allows for `added` too.
    overfit: float | None = None
    weights: Sequence[float] = ()  # the weight in GPTQ's Hessians of each sample of the first round
    other_languages: Sequence[Tensor] = ()  # samples of the package's prompts, to measure the embedding on
    ranges: Ranges = field(default_factory=dict)  # the largest activations, over all samples

    @property
    def collection(self) -> dict[str, Any]:
        stored = self.entry.facts["collection"]
        added = {"samples": len(self.added), "tokens": sum(map(len, self.added))}
        return stored | {f"processed_{unit}": stored[f"processed_{unit}"] + count for unit, count in added.items()}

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
        """Returns the calibration text as given or, if `swapped`, as the model saw it: with unseen tokens put in."""
        stored = self.entry.read("tokens")
        samples = stored["swapped_ids" if swapped else "ids"].split(stored["lengths"].tolist())
        measured = list(itertools.starmap(with_extras, itertools.zip_longest(samples, self.extras)))
        return [
            *measured[: self._measured],
            *(self.added_swapped if swapped else self.added),
            *measured[self._measured :],
        ]

    def relative_weights(self) -> list[float]:
        """Returns a weight for each of `samples`. Their mean is 1."""
        total = sum(self.weights)
        others = self.collection["processed_samples"] - len(self.weights)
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
        """The indices of the experts that saw too few tokens in the first round, by the name of their module."""
        return self.entry.facts["lacking"]

    def as_measured(self, block: int | None) -> dict[str, Statistics]:
        """Returns a block's statistics by layer. Each expert has its own entry, not blended with the other experts'."""
        by_layer = {}
        for name, statistics in unflatten(self.entry.read(part_name(block))).items():
            if statistics.tokens is None or not statistics.tokens.ndim:
                by_layer[name] = statistics
            else:
                group, _, projection = name.rpartition(".")
                for expert in range(len(statistics.tokens)):
                    by_layer[f"{group}.{expert}.{projection}"] = statistics.map(itemgetter(expert))
        return by_layer

    def of_block(self, block: int | None, layers: Sequence[Layer]) -> dict[str, Statistics]:
        """Returns a block's statistics by module. Each expert's sums are blended with the mean over all experts."""
        statistics = unflatten(self.entry.read(part_name(block)))
        for name, stored in statistics.items():
            if self.added and stored.overfit is not None and stored.column_discount is not None:
                # The overfit was measured on `_measured` samples. Rounding gets more, `first_round` in all, and the
                # overfit falls in proportion.
                change = (1 + stored.overfit * self._measured / self.first_round) / (1 + stored.overfit)
                statistics[name] = replace(stored, column_discount=stored.column_discount * change)
        peers: dict[tuple[object, ...], dict[str, Layer]] = defaultdict(dict)
        for layer in layers:
            if layer.expert_group and layer.module_name in statistics:
                peers[layer.expert_group, layer.role, layer.rows, layer.columns][layer.module_name] = layer
        for modules in peers.values():
            parts = [statistics[name] for name in modules]
            layer = next(iter(modules.values()))
            for sums, counter, shares_channels in _pooled_fields(reads_hidden=layer.role != "expert.down"):
                pool = torch.cat([getattr(part, sums).view(-1, getattr(part, sums).shape[-1]) for part in parts]).sum(0)
                pool *= ENOUGH_TOKENS / max(sum(int(getattr(part, counter).sum()) for part in parts), 1)
                pool = pool if shares_channels else pool.mean()
                parts = [replace(part, **{sums: getattr(part, sums) + pool}) for part in parts]
            statistics.update(zip(modules, parts, strict=True))
        return statistics


def _pooled_fields(reads_hidden: bool) -> list[tuple[str, str, bool]]:
    """Lists each field that is averaged over experts, its token count's field, and whether its channels are shared.

    All experts share the channels of the hidden state, so those are averaged channel by channel. Each expert has its
    own inner channels, so those get one mean over all channels.
    """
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
