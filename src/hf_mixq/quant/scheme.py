"""How one matrix is stored: what every quantization type must answer. `types/` holds the types."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from hf_mixq.quant.activations import Activations
from hf_mixq.quant.minifloat import Minifloat

if TYPE_CHECKING:
    from hf_mixq.quant.qtensor import Packed, QTensor

_HOST_PIECE, ACCELERATOR_PIECE = 1 << 18, 1 << 25
WORD = 32
FP16_MAX = 65504.0
FP16_STEP = 2.0**-24  # its smallest value, and the distance between its values near zero
_FEW_STEPS = 128
Params = tuple[Tensor, ...]  # as stored: each [..., rows, some number of groups]
Grid = tuple[Tensor, ...]  # what rounding needs of them, in fp32: each [..., rows, groups], or broadcast from that
Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Peaks(NamedTuple):
    """The magnitudes that a tensor's scales must cover. Layers that a runtime fuses have the same."""

    weight: Tensor
    inputs: Tensor


class Rule(NamedTuple):
    """How a scalar type rounds, as data that fused loops can read: offset + scale × the level nearest to a weight."""

    scales: Tensor
    inverse: Tensor
    lowest: Tensor | float = 0  # of evenly spaced levels
    highest: Tensor | float = 0
    offsets: Tensor | None = None
    table: Tensor | None = None  # for uneven levels: the nearest one, by half steps from −128
    element: Minifloat | None = None  # for levels that are floats

    def levels_(self, steps: Tensor) -> Tensor:
        if self.element:
            return self.element.round_(steps)
        if self.table is None:
            return steps.round_().clamp_(self.lowest, self.highest)  # type: ignore[arg-type]
        places = steps.mul_(2).add_(len(self.table) // 2).clamp_(0, len(self.table) - 1)
        return steps.copy_(self.table.index_select(0, places.int().flatten()).view(steps.shape))


class Packing(ABC):
    """How a type's codes and parameters become tensors.

    `pack` and `unpack` also take a batch of experts, as a first axis of every tensor.
    """

    parts: ClassVar[tuple[str, ...]]  # the last parts of its tensors' names, the codes first

    @abstractmethod
    def shapes(self, scheme: "Scheme", rows: int, columns: int) -> Shapes: ...

    def size(self, parts: Mapping[str, Any], scheme: "Scheme") -> tuple[int, int]:
        """The rows and columns of the matrix, from its parts' shapes."""
        groups, rows = parts["scales"].shape[-2:]
        return rows, groups * scheme.group_size

    def repack(self, packed: "Packed") -> dict[str, Tensor]:
        return self.pack(packed.matrix())

    @abstractmethod
    def pack(self, matrix: "QTensor") -> dict[str, Tensor]: ...

    @abstractmethod
    def unpack(self, parts: Mapping[str, Tensor], scheme: "Scheme", rows: Tensor | None = None) -> "QTensor":
        """The whole matrix, or only the given rows of it."""


@dataclass(frozen=True)
class Scheme:
    """A quantization type with its group size. Without a group size it stands for the type alone: a width."""

    bits: float  # that a code holds
    group_size: int = 0
    sym: bool = True
    vector: ClassVar[int] = 1  # how many neighbouring weights are rounded together, as one entry of a codebook
    fits_late: ClassVar[bool] = (
        False  # then GPTQ rounds group after group, and fits each as earlier errors have left it
    )

    def __lt__(self, other: "Scheme") -> bool:
        return (self.bits, self.group_size, self.sym, str(self)) < (other.bits, other.group_size, other.sym, str(other))

    def __str__(self) -> str:
        width = f"{self.width}-bit" if isinstance(self.width, int) else self.width
        return width + (f" g{self.group_size}" if self.group_size else "") + ("" if self.sym else " asym")

    @property
    def is_float(self) -> bool:
        return isinstance(self, Float)

    @property
    def width(self) -> int | str:
        """The type as users write it."""
        return int(self.bits)

    @property
    def precision(self) -> float:
        """The bits of an integer type that has about its error."""
        return self.bits

    @property
    def block(self) -> int:
        """How many weights of a row share parameters: more than a group, where groups' scales have a scale."""
        return self.group_size

    @property
    def has_super_blocks(self) -> bool:
        return self.block != self.group_size

    @property
    def has_own_groups(self) -> bool:
        """Whether the type fixes its group size."""
        return self.grouped().group_size > 0

    def grouped(self, group_size: int = 0, sym: bool = True) -> Self:
        return replace(self, group_size=group_size, sym=sym)

    def to_json(self) -> dict[str, Any]:
        return {"bits": self.width, "group_size": self.group_size, "sym": self.sym}

    def packed_bytes(self, rows: int, columns: int) -> int:
        raise NotImplementedError

    @property
    def packing(self) -> Packing:
        raise NotImplementedError

    def holding(self, matrix: "QTensor") -> "QTensor":
        """The very same values as a matrix of integers has. A format's `exact_scheme` says when that is possible."""
        raise NotImplementedError

    def outer_scales(self, weight: Tensor, peaks: Peaks | None, importance: Tensor | None = None) -> Tensor | None:
        """[..., rows, some], which are fixed from the whole matrix before any search, and are its last parameter.

        `fit` sees the weights divided by the first of them.
        """
        return None

    def scaled_together(self, columns: int) -> int:
        """How many columns a large weight makes coarser."""
        return self.group_size

    @property
    def inputs(self) -> Activations | None:
        """How the type's kernels round activations, if they do."""
        return None

    def as_served(self) -> Self:
        """With the rounding of activations that its runtime adds, and that the checkpoint says nothing of."""
        return self

    @property
    def has_input_scale(self) -> bool:
        return self.inputs is not None and self.inputs.is_static

    def input_scale(self, params: Params) -> Tensor | None:
        return None

    def input_rounding(self, peaks: Peaks) -> Callable[[Tensor], Tensor] | None:
        """What a layer with these peaks will do to its inputs, once it is rounded."""
        if self.inputs is None:
            return None
        outer = self.outer_scales(peaks.weight.view(1, 1), peaks) if self.has_input_scale else None
        return partial(self.inputs.round, scale=None if outer is None else self.input_scale((outer,)))

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        """The parameters for weights [..., rows, groups, group size]; with `emphasis`, of least weighted error."""
        raise NotImplementedError

    @property
    def is_searched(self) -> bool:
        """Whether GPTQ tries the `nearby` parameters of each group when its turn comes, and again in a sweep."""
        return False

    def nearby(self, params: Params) -> Params:
        """For one group's parameters, each [..., rows, 1]: those worth trying, on a new first axis, and these first."""
        raise NotImplementedError

    @property
    def trainable(self) -> int:
        """How many of its first parameters are floats, which refinement may train."""
        return 2

    def stored(self, values: Tensor) -> Tensor:
        """Rounds values [..., 1] of a trainable parameter to the precision that is stored."""
        return as_fp16(values)

    def grid(self, params: Params) -> Grid:
        return tuple(param.float() for param in params)

    def rule(self, grid: Grid) -> Rule | None:
        """None for a type that has a `round_` or `round_vectors` of its own."""
        return None

    def round_(self, weights: Tensor, grid: Grid, out: Tensor | None = None) -> None:
        """Overwrite weights with their nearest levels, and `out` with the values of those. GPTQ's inner loop."""
        rule = self.rule(grid)
        assert rule is not None
        rule.levels_((weights if rule.offsets is None else weights.sub_(rule.offsets)).mul_(rule.inverse))
        if out is not None and rule.offsets is not None:
            torch.addcmul(rule.offsets, weights, rule.scales, out=out)
        elif out is not None:
            torch.mul(weights, rule.scales, out=out)

    def nearest_codes(self, groups: Tensor, grid: Grid, emphasis: Tensor | None) -> Tensor:
        """For fp32 weights [..., rows, groups, group size], which may be overwritten. `emphasis` counts in vectors."""
        self.round_(groups, grid)
        return self.codes(groups, grid)

    def round_vectors(self, weights: Tensor, grid: Grid, metric: Tensor) -> tuple[Tensor, Tensor]:
        """GPTQ's inner loop if `vector` is over 1: the codes and values for weights [..., vector, rows].

        They have the least error eᵀ·metric·e, for a metric [..., vector, vector].
        """
        raise NotImplementedError

    def codes(self, levels: Tensor, grid: Grid) -> Tensor:
        """The unsigned codes of the levels that `round_` left."""
        raise NotImplementedError

    def values(self, codes: Tensor, params: Params) -> Tensor:
        """For fp32 codes [..., rows, groups, group size], which may be overwritten."""
        raise NotImplementedError


@dataclass(frozen=True)
class Float(Scheme):
    """A matrix that stays as it is."""

    def __str__(self) -> str:
        return "float"

    def to_json(self) -> dict[str, Any]:
        return {"bits": self.width}


FLOAT = Float(16)


def as_fp16(values: Tensor) -> Tensor:
    """[..., 1] to a stored parameter.

    Near zero, fp16 has so few values that the nearest could clip a group's weights, or be zero. There it rounds away.
    """
    values = values[..., 0].clamp(-FP16_MAX, FP16_MAX)
    steps = values.abs() / FP16_STEP
    return values.where(steps >= _FEW_STEPS, steps.ceil() * FP16_STEP * values.sign()).half()


def piece_size(weights: Tensor) -> int:
    """How many weights to work on at once: on a CPU, what stays in its cache."""
    return _HOST_PIECE if weights.is_cpu else ACCELERATOR_PIECE


def steps_like(param: Tensor, steps: tuple[float, ...]) -> Tensor:
    """`steps` on an axis in front of those of `param`."""
    return _on_device(steps, param.device).view(-1, *[1] * param.ndim)


@functools.cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)
