"""A `Scheme` says how one matrix is stored. Each quantization type in `types/` is a subclass of it."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from hf_mixq.quant.activations import Activations
from hf_mixq.quant.levels import Levels
from hf_mixq.quant.tensors import reciprocal

if TYPE_CHECKING:
    from hf_mixq.quant.qtensor import Packed, QTensor

_HOST_PIECE = 1 << 18
ACCELERATOR_PIECE = 1 << 25
WORD = 32
FP16_MAX = 65504.0
FP16_STEP = 2.0**-24  # fp16's smallest positive value, and the distance between its values near zero
_FEW_STEPS = 128
Params = tuple[Tensor, ...]  # scales and the like, as stored: each [..., rows, some number of groups]
Grid = tuple[Tensor, ...]  # fp32 constants for rounding, made from Params: each broadcasts to [..., rows, groups]
RowChoice = Tensor | slice
ALL_ROWS = slice(None)
Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Peaks(NamedTuple):
    """The magnitudes that a tensor's scales must cover. Layers that a runtime fuses share their peaks."""

    weight: Tensor
    inputs: Tensor


class Rule(NamedTuple):
    """Describes how a type rounds single weights, as data that the NumPy and Triton loops of GPTQ can read.

    A weight becomes offset + scale × level, with the level that is nearest to (weight − offset) / scale.
    """

    levels: Levels
    scales: Tensor
    inverse: Tensor
    offsets: Tensor | None = None

    @property
    def operands(self) -> tuple[Tensor | float, ...]:
        """What those loops read for each weight. A number holds for all weights."""
        offsets = 0 if self.offsets is None else self.offsets
        return self.scales, self.inverse, self.levels.lowest, self.levels.highest, offsets


class Packing(ABC):
    """How a type's codes and parameters become tensors.

    `pack` and `unpack` also take a batch of experts, as a first axis of every tensor.
    """

    parts: tuple[str, ...]  # the suffixes of the packed tensors' names; the first is that of the codes

    @abstractmethod
    def shapes(self, scheme: "Scheme", rows: int, columns: int) -> Shapes: ...

    def size(self, parts: Mapping[str, Any], scheme: "Scheme") -> tuple[int, int]:
        """Returns the rows and columns of the matrix, from its parts' shapes."""
        groups, rows = parts["scales"].shape[-2:]
        return rows, groups * scheme.group_size

    def for_columns(self, scheme: "Scheme", columns: int) -> "Packing":
        """Returns the packing for rows of this length."""
        return self

    def repack(self, packed: "Packed") -> dict[str, Tensor]:
        return self.pack(packed.matrix())

    def pack(self, matrix: "QTensor") -> dict[str, Tensor]:
        return {name: tensor.contiguous() for name, tensor in zip(self.parts, self.tensors(matrix), strict=False)}

    @abstractmethod
    def tensors(self, matrix: "QTensor") -> Sequence[Tensor]:
        """Returns a tensor for each of `parts`. Any further ones aren't stored."""

    @abstractmethod
    def unpack(self, parts: Mapping[str, Tensor], scheme: "Scheme", rows: RowChoice = ALL_ROWS) -> "QTensor":
        """Unpacks the whole matrix, or only the given rows of it."""


@dataclass(frozen=True)
class Scheme:
    """A quantization type with its group size. Without a group size it is the type alone, called a width."""

    bits: float  # the bits that one weight's code holds
    group_size: int = 0
    sym: bool = True
    vector: ClassVar[int] = 1  # how many neighbouring weights are rounded together, as one entry of a codebook
    # Whether GPTQ rounds group by group, and fits each group's scale to its weights after compensation.
    fits_late: ClassVar[bool] = False
    reads_peaks: ClassVar[bool] = False  # whether `outer_scales` needs the `Peaks`
    follows_rule: ClassVar[bool] = True  # False if the type rounds single weights by a `round_` of its own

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
        """The bit width of an integer type with about the same rounding error."""
        return self.bits

    @property
    def block(self) -> int:
        """How many weights of a row share parameters: a group, or a super-block if the scales are quantized too."""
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
        return _bytes_of_parts(self, rows, columns)

    @property
    def packing(self) -> Packing:
        raise NotImplementedError

    def holds(self, released: "Scheme") -> bool:
        """Whether `holding` can take a matrix of that scheme, with no more bits for a code."""
        return False

    def holding(self, matrix: "QTensor") -> "QTensor":
        """Converts a matrix of another scheme to this one, without changing any weight.

        This scheme must be able to hold all of the matrix's values. `holds` and `Format.exact_scheme` find one.
        """
        raise NotImplementedError

    def outer_scales(self, weight: Tensor, peaks: Peaks | None, importance: Tensor | None = None) -> Tensor | None:
        """Returns the scales that are fixed from the whole matrix before any group is fitted, if the type has any.

        Their shape is [..., rows, scales for each row], and they become the last tensor of the `Params`. Each row's
        weights are divided by its first such scale before they are passed to `fit`.
        """
        return None

    def scaled_together(self, columns: int) -> int:
        """Returns how many columns are rounded more coarsely when one of them holds a large weight."""
        return self.group_size

    @property
    def inputs(self) -> Activations | None:
        """How the type's kernels round activations, if they do."""
        return None

    def as_served(self) -> Self:
        """Returns the scheme with any rounding of activations that its runtime adds but the checkpoint doesn't list."""
        return self

    @property
    def has_input_scale(self) -> bool:
        return self.inputs is not None and self.inputs.is_static

    def input_scale(self, params: Params) -> Tensor | None:
        """Returns the stored scale for the inputs, if the type has one. It is the last column of the outer scales."""
        return params[-1][..., 0, -1].flatten()[0] if self.has_input_scale else None

    def input_rounding(self, peaks: Peaks) -> Callable[[Tensor], Tensor] | None:
        """Returns the function with which a quantized layer with these peaks will round its inputs, if it does."""
        if self.inputs is None:
            return None
        outer = self.outer_scales(peaks.weight.view(1, 1), peaks) if self.has_input_scale else None
        return partial(self.inputs.round, scale=None if outer is None else self.input_scale((outer,)))

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        """Fits parameters to weights [..., rows, groups, group size]. `emphasis` weights each column's error."""
        raise NotImplementedError

    @property
    def is_searched(self) -> bool:
        """Whether GPTQ tries a group's `nearby` parameters as it rounds the group, and again in a second pass.

        With 8 bits there is too little error for that to pay. A narrower type without `nearby` sets this to False.
        """
        return self.bits < 8

    def nearby(self, params: Params) -> Params:
        """Returns the candidates to try around one group's parameters, each of which is [..., rows, 1].

        The candidates lie along a new first axis, and the first of them is `params` itself.
        """
        raise NotImplementedError

    @property
    def trainable(self) -> int:
        """How many tensors at the start of the type's `Params` are floats, which refinement may train."""
        return 2

    def stored(self, values: Tensor) -> Tensor:
        """Rounds values [..., 1] of a trainable parameter to the precision that is stored."""
        return as_fp16(values)

    @property
    def levels(self) -> Levels:
        raise NotImplementedError

    def group_scales(self, params: Params) -> Grid:
        """Returns each group's fp32 scale, followed by its offset if it has one."""
        return tuple(param.float() for param in params)

    def grid(self, params: Params) -> Grid:
        """Returns each group's scale, its reciprocal, and then the rest of `group_scales`."""
        scales, *others = self.group_scales(params)
        return scales, reciprocal(scales), *others

    def rule(self, grid: Grid) -> Rule:
        return Rule(self.levels, *grid)

    def round_(self, weights: Tensor, grid: Grid, out: Tensor | None = None) -> None:
        """Overwrites `weights` with their nearest levels, and `out` with those levels dequantized.

        This is GPTQ's inner loop.
        """
        levels, scales, inverse, offsets = self.rule(grid)
        if offsets is not None:
            weights -= offsets
        weights.copy_(levels.round_(weights.mul_(inverse)))
        if out is None:
            return
        if offsets is None:
            torch.mul(weights, scales, out=out)
        else:
            torch.addcmul(offsets, weights, scales, out=out)

    def nearest_codes(self, groups: Tensor, grid: Grid, emphasis: Tensor | None) -> Tensor:
        """Rounds fp32 weights [..., rows, groups, group size] to codes, and may overwrite them.

        `emphasis` matters only to types that round vectors.
        """
        self.round_(groups, grid)
        return self.codes(groups, grid)

    def round_vectors(self, weights: Tensor, grid: Grid, emphasis: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the codes and values for weights [..., vector, rows]. This is GPTQ's inner loop if `vector` > 1.

        `emphasis` is [..., vector], and weights each column's squared error.
        """
        raise NotImplementedError

    def codes(self, levels: Tensor, grid: Grid) -> Tensor:
        """Converts levels, as `round_` writes them over its weights, to the unsigned codes that are stored."""
        return self.rule(grid).levels.codes(levels)

    def values(self, codes: Tensor, params: Params) -> Tensor:
        """Dequantizes fp32 codes [..., rows, groups, group size], and may overwrite them."""
        scales, *offsets = (constant[..., None] for constant in self.group_scales(params))
        values = self.levels.values(codes).mul_(scales)
        return values.add_(offsets[0]) if offsets else values


@functools.cache  # the allocator asks for each of thousands of experts, which have only a few shapes
def _bytes_of_parts(scheme: Scheme, rows: int, columns: int) -> int:
    shapes = scheme.packing.shapes(scheme, rows, columns)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values())


@dataclass(frozen=True, kw_only=True)
class NamedType(Scheme):
    """A type whose name says everything, its group size included."""

    name: str
    inputs: Activations | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def width(self) -> str:
        return self.name

    def grouped(self, group_size: int = 0, sym: bool = True) -> Self:
        return self

    def to_json(self) -> dict[str, Any]:
        return {"bits": self.name}


@dataclass(frozen=True)
class Float(Scheme):
    """A matrix that stays as it is."""

    def __str__(self) -> str:
        return "float"

    def to_json(self) -> dict[str, Any]:
        return {"bits": self.width}


FLOAT = Float(16)


def as_fp16(values: Tensor) -> Tensor:
    """Rounds values [..., 1] to fp16 for storage as a parameter, and drops their last axis.

    Tiny values are rounded away from zero. fp16 is so sparse there that the nearest value could clip a group's weights,
    or be zero.
    """
    values = values[..., 0].clamp(-FP16_MAX, FP16_MAX)
    steps = values.abs() / FP16_STEP
    return values.where(steps >= _FEW_STEPS, steps.ceil() * FP16_STEP * values.sign()).half()


def piece_size(weights: Tensor) -> int:
    """Returns how many weights to work on at once: on a CPU, what stays in its cache."""
    return _HOST_PIECE if weights.is_cpu else ACCELERATOR_PIECE
