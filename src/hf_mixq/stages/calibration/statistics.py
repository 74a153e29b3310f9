"""What measuring learns about each layer, and how it is read back."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hf_mixq.quant import Layer
from hf_mixq.quant.ranges import Ranges
from hf_mixq.utils import Entry

# Nearly all experts must see this many tokens. Each expert's sums also get this many tokens' worth of the mean over its
# block's experts.
ENOUGH_TOKENS = 16

Sums = dict[str, dict[str, Tensor]]  # by module, then by field of `Statistics`


class Needs(Enum):
    """What a rounder takes from calibration, which also decides how its errors are predicted."""

    NOTHING = auto()
    IMATRIX = auto()
    HESSIANS = auto()


@dataclass(frozen=True)
class Sampling:
    """Holds the settings that decide a measurement, and so is a part of its key in the cache."""

    num_samples: int  # in each round
    max_samples: int
    gradient_samples: int  # how many of the first round's samples go through the backward pass
    seq_len: int
    seed: int
    batch_size: int | None
    for_gptq: bool
    input_types: tuple[int, ...] = ()  # indices into `INPUT_TYPES`: the activation types whose error is measured
    # Whether further rounds for experts are measured, at a pass each. If not, only rounding sees them.
    measures_rounds: bool = True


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


def flatten(sums: Sums) -> dict[str, Tensor]:
    return {f"{name}:{part}": value for name, fields in sums.items() for part, value in fields.items()}


def nested(tensors: Mapping[str, Tensor]) -> Sums:
    sums: Sums = {}
    for key, value in tensors.items():
        name, _, part = key.rpartition(":")
        sums.setdefault(name, {})[part] = value
    return sums


def part_name(block: int | None) -> str:
    return "ends" if block is None else f"block-{block:04}"


@dataclass
class Measurement:
    """Holds the calibration text and what was counted on it, and reads the statistics from disk a block at a time."""

    entry: Entry
    reused: bool
    given: list[Tensor]
    swapped: list[Tensor]  # `given` as the model saw it, with unseen tokens put in
    # The next fields are the entry's facts.
    asked_rows: int  # how many samples were asked of the dataset, which may have had fewer
    rows: str  # their digest
    first_round: int  # how many samples every layer is rounded on
    batch_size: int
    collection: dict[str, Any]  # for the imatrix report
    counts: dict[str, int]  # the tokens that each layer saw
    gradient_tokens: int
    lacking: dict[str, list[int]]  # by module, the indices of the experts that saw too few tokens in the first round
    ranges: Ranges  # the largest activations, over all samples
    forward_batch_size: int = 1  # for passes without gradients
    # `calibrate` fills in the rest.
    added: Sequence[Tensor] = ()  # samples that were added after measuring, which only rounding sees
    written: int = 0  # how many of all samples are `ExtraText`
    origin: str = ""  # where those come from, as a card says it
    # The error that more text would remove, relative to the error that would remain. It allows for `added` too.
    overfit: float | None = None
    # How much each sample of the first round counts in GPTQ's Hessians.
    weights: list[float] = field(default_factory=list)
    other_languages: Sequence[Tensor] = ()  # samples of the package's prompts, to measure the embedding on

    def add(self, samples: list[Tensor], swapped: list[Tensor]) -> None:
        """Puts more samples at the end of the first round, without measuring them."""
        end = self.first_round
        self.added = samples
        self.given[end:end] = samples
        self.swapped[end:end] = swapped
        self.first_round += len(samples)
        self.collection["processed_samples"] += len(samples)
        self.collection["processed_tokens"] += sum(map(len, samples))

    @property
    def unmeasured(self) -> list[Tensor]:
        """`added`, as the model will see it."""
        return self.swapped[self.first_round - len(self.added) : self.first_round]

    def relative_weights(self) -> list[float]:
        """Returns a weight for each sample. Their mean is 1."""
        total = sum(self.weights)
        others = len(self.given) - self.first_round
        return [weight * self.first_round / total for weight in self.weights] + [1.0] * others

    def as_measured(self, block: int | None) -> dict[str, Statistics]:
        """Returns a block's statistics by layer. Each expert has its own entry, not blended with the other experts'."""
        by_layer = {}
        for name, statistics in self.of_block(block, ()).items():
            if statistics.tokens is None or not statistics.tokens.ndim:
                by_layer[name] = statistics
            else:
                group, _, projection = name.rpartition(".")
                for expert in range(len(statistics.tokens)):
                    by_layer[f"{group}.{expert}.{projection}"] = statistics.map(itemgetter(expert))
        return by_layer

    def of_block(self, block: int | None, layers: Sequence[Layer]) -> dict[str, Statistics]:
        """Returns a block's statistics by module. The experts among `layers` are blended with their mean."""
        sums = nested(self.entry.read(part_name(block)))
        measured = self.first_round - len(self.added)
        for fields in sums.values():
            if self.added and "overfit" in fields:
                # Rounding gets more samples than were measured, and the overfit falls in proportion.
                overfit = fields["overfit"]
                fields["column_discount"] *= (1 + overfit * measured / self.first_round) / (1 + overfit)
        peers: dict[tuple[object, ...], Sums] = defaultdict(dict)
        for layer in layers:
            if layer.expert_group and layer.module_name in sums:
                kind = (layer.role, layer.expert_group, layer.rows, layer.columns)
                peers[kind][layer.module_name] = sums[layer.module_name]
        for (role, *_), experts in peers.items():
            reads_hidden = role != "expert.down"
            _blend(experts, "input_squares", "tokens", shares_channels=reads_hidden)
            _blend(experts, "weighted_inputs", "gradient_tokens", shares_channels=reads_hidden)
            _blend(experts, "output_energy", "gradient_tokens", shares_channels=not reads_hidden)
        return {name: Statistics(**fields) for name, fields in sums.items()}


def _blend(experts: Sums, field: str, counter: str, shares_channels: bool) -> None:
    """Adds some of the mean over all experts to each expert's `field`. `counter` is the field that counts its tokens.

    All experts share the channels of the hidden state, so those are averaged channel by channel. Each expert has its
    own inner channels, so those get one mean over all channels.
    """
    pool = torch.vstack([fields[field] for fields in experts.values()]).sum(0)
    pool *= ENOUGH_TOKENS / max(sum(int(fields[counter].sum()) for fields in experts.values()), 1)
    for fields in experts.values():
        fields[field] += pool if shares_channels else pool.mean()
