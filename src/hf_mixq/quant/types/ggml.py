"""llama.cpp's types. A weight is level × scale, plus an offset in the asymmetric ones.

In the types with blocks of 32 weights, each group stores its scale and offset in fp16. In the others, a super-block of
256 weights stores one scale and one offset in fp16, which the code calls units. Each of its groups stores small
integers, called multiples, by which those are multiplied.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.levels import IQ4_LEVELS, IQ4_TABLE, Levels, integers
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Grid, Params, Scheme, as_fp16
from hf_mixq.quant.tensors import best_of, reciprocal, steps_like
from hf_mixq.quant.types.affine import SHIFTS, WIDENINGS, fit_affine, nearby_affine
from hf_mixq.quant.types.ggml_blocks import BlockType
from hf_mixq.quant.types.integer import (
    SCALE_STEPS,
    Integer,
    holds_integers,
    least_squares_scale,
    nearby_scales,
    regrouped,
)
from hf_mixq.quant.types.tries import best_levels

SUPER_BLOCK = 256
# The fit tries the scales that map a group's largest weight to each of these values. They have both signs, since
# `IQ4_TABLE` is not symmetric about zero.
_EXTREMES = (-148, -141, -134, -127, -121, -115, 103, 108, 113, 119, 125, 132)
# What GPTQ's search adds to a group's integer scale in Q6_K. That integer has 8 bits there, so adding 1 changes the
# scale less than in other types, and the search goes further.
_FINE_STEPS = (*SCALE_STEPS, -4, 4, -5, 5)


def times_units(multiples: Tensor, units: Tensor, group_size: int) -> Tensor:
    """Multiplies each group's integer in `multiples` by its super-block's fp16 factor in `units`.

    The last super-block may lack some groups.
    """
    if units.shape[-1] > 1:
        units = units.repeat_interleave(SUPER_BLOCK // group_size, -1)[..., : multiples.shape[-1]]
    return multiples * units


def _extreme(values: Tensor, axis: int) -> Tensor:
    low = values.amin(axis, keepdim=True)
    high = values.amax(axis, keepdim=True)
    return torch.where(high > -low, high, low)


@dataclass(frozen=True, kw_only=True)
class Ggml(BlockType):
    """Its parameters are the fp16 scales and, unless `sym`, the fp16 offsets.

    In a type with super-blocks, those belong to a whole super-block, and the code calls them units. Further parameters
    then hold the integers by which each group multiplies them. Such a type stores its offsets negated, and the code
    calls them drops.
    """

    multiple_bits: int = 0  # the bits of a group's integer scale; 0 for a type without super-blocks
    has_table: bool = False

    @property
    def block(self) -> int:
        return SUPER_BLOCK if self.multiple_bits else self.group_size

    @property
    def levels(self) -> Levels:
        return IQ4_LEVELS if self.has_table else integers(self.bits, self.sym)

    @property
    def _multiples(self) -> Levels:
        return integers(self.multiple_bits, self.sym)

    @property
    def trainable(self) -> int:
        return 1 if self.sym else 2

    def holds(self, released: Scheme) -> bool:
        """Q4_1 stores the zero point times the scale in fp16, which moves a group by at most 0.4% of a step."""
        return not (self.multiple_bits or self.has_table) and holds_integers(self, released)

    def holding(self, matrix: QTensor) -> QTensor:
        scales, zeros = regrouped(matrix, self.block)
        if not self.sym:
            return QTensor(self, matrix.codes, (scales, -zeros * scales))
        codes = matrix.codes.unflatten(-1, (-1, self.block)) - (zeros.short() + self.levels.lowest)[..., None]
        return QTensor(self, codes.flatten(-2).to(torch.uint8), (scales,))

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        groups = groups.float()
        bits = int(self.bits)
        if self.has_table:
            ideal: tuple[Tensor, ...] = (self._fit_table(groups, emphasis),)
        elif self.sym:
            ideal = (Integer(bits, self.group_size).fit(groups, emphasis)[0].float()[..., None],)
        else:
            ideal = fit_affine(groups, emphasis, bits, holds_zero=bool(self.multiple_bits))
        if not self.multiple_bits:
            return tuple(map(as_fp16, ideal))
        emphasis = torch.ones_like(groups) if emphasis is None else emphasis
        shape = (-1, SUPER_BLOCK // self.group_size)
        return self._fit_super_blocks(*(tensor.unflatten(-2, shape) for tensor in (groups, emphasis, *ideal)))

    def _fit_table(self, groups: Tensor, emphasis: Tensor | None) -> Tensor:
        extreme = _extreme(groups, -1)
        if emphasis is None:
            return extreme / IQ4_TABLE[0]
        steps = groups * reciprocal(extreme)
        levels = best_levels(steps, emphasis, tuple((landing, 0) for landing in _EXTREMES))
        return extreme * least_squares_scale(steps, emphasis, [levels[None]])

    def _fit_super_blocks(self, groups: Tensor, emphasis: Tensor, scales: Tensor, *offsets: Tensor) -> Params:
        """Quantizes the groups' ideal scales and offsets to integer multiples of their super-block's fp16 ones.

        Each group tries the multiples just below and just above its ideal values. All tensors are [..., super-blocks,
        groups, group size or 1].
        """
        allowed = self._multiples

        def unit_of(values: Tensor) -> Tensor:
            return as_fp16(_extreme(values, -2) / (allowed.lowest or allowed.highest)).float()[..., None]

        def around(values: Tensor, unit: Tensor) -> list[Tensor]:
            below = (values * reciprocal(unit)).floor_()
            return [allowed.round_(below + step) for step in (0, 1)]

        def levels_at(multiple: Tensor, drop: Tensor) -> tuple[Tensor, Tensor]:
            raised = groups if self.sym else groups + drop * drop_unit
            return self.levels.round_(raised * reciprocal(multiple * unit)), raised

        unit = unit_of(scales)
        drop_unit = unit_of(-offsets[0] if offsets else scales)
        tries = []
        for multiple in around(scales, unit):
            # Rounding the scale widens or narrows the grid, so the offset moves to keep its middle in place.
            widening = (multiple * unit - scales) * (2**self.bits - 1) / 2
            for drop in around(widening - offsets[0], drop_unit) if offsets else [torch.zeros_like(multiple)]:
                levels, raised = levels_at(multiple, drop)
                error = levels.mul_(multiple * unit).sub_(raised).square_().mul_(emphasis).sum(-1, keepdim=True)
                tries.append((-error, multiple, drop))
        multiple, drop = best_of(tries)
        # The super-block's scale is fitted again by least squares. Where one weight is far more important than the
        # rest, as for an attention sink, that makes the weight exact, which no choice of integer multiples would.
        levels, raised = levels_at(multiple, drop)
        weighted = levels.mul_(multiple) * emphasis
        overlap, size = ((weighted * other).sum((-2, -1), keepdim=True) for other in (raised, levels))
        units = (torch.where(size > 0, overlap / size, unit), drop_unit)[: 1 + len(offsets)]
        multiples = (chosen.flatten(-3).to(torch.int8) for chosen in (multiple, drop)[: len(units)])
        return *(as_fp16(fitted[..., 0]) for fitted in units), *multiples

    def nearby(self, params: Params) -> Params:
        if not self.multiple_bits:
            tries = (nearby_scales(params[0], self.bits),) if self.sym else nearby_affine(params, self.bits)
            return tuple(as_fp16(tried[..., None]) for tried in tries)

        if self.sym:
            unit, multiple = params
            multiples = multiple + steps_like(multiple, _FINE_STEPS if self.multiple_bits == 8 else SCALE_STEPS)
            if self.has_table:  # the levels are asymmetric, so a negated scale gives another grid
                multiples = torch.cat([multiples, -multiples])
            return unit.expand_as(multiples), self._multiples.round_(multiples).to(torch.int8)

        unit, drop_unit, multiple, drop = params
        multiples = self._multiples.round_(multiple + steps_like(multiple, WIDENINGS))
        centring = (multiples - multiple) * unit * (2**self.bits - 1) / 2 * reciprocal(drop_unit.float())
        drops = self._multiples.round_(drop + centring.round_() + steps_like(drop, SHIFTS))
        return unit.expand_as(drops), drop_unit.expand_as(drops), multiples.to(torch.int8), drops.to(torch.int8)

    def group_scales(self, params: Params) -> Grid:
        floats = super().group_scales(params)
        if not self.multiple_bits:
            return floats
        if self.sym:
            unit, multiple = floats
            return (times_units(multiple, unit, self.group_size),)
        unit, drop_unit, multiple, drop = floats
        return times_units(multiple, unit, self.group_size), times_units(drop, -drop_unit, self.group_size)


@dataclass(frozen=True, kw_only=True)
class Mirrored(Ggml):
    """Q2_0's levels run from −1 to 2. They mirror those of two-bit integers, so its scales have the other sign."""

    @property
    def levels(self) -> Levels:
        return Levels(-1, 2)

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        return (-super().fit(groups, emphasis)[0],)


TYPES = (
    Mirrored(2, 64, name="Q2_0", block_bytes=18),
    Ggml(2, 16, False, name="Q2_K", block_bytes=84, multiple_bits=4),
    Ggml(3, 16, name="Q3_K", block_bytes=110, multiple_bits=6),
    Ggml(4, 32, name="IQ4_XS", block_bytes=136, multiple_bits=6, has_table=True),
    Ggml(4, 32, name="IQ4_NL", block_bytes=18, has_table=True),
    Ggml(4, 32, name="Q4_0", block_bytes=18),
    Ggml(4, 32, False, name="Q4_K", block_bytes=144, multiple_bits=6),
    Ggml(4, 32, False, name="Q4_1", block_bytes=20),
    Ggml(5, 32, name="Q5_0", block_bytes=22),
    Ggml(5, 32, False, name="Q5_K", block_bytes=176, multiple_bits=6),
    Ggml(5, 32, False, name="Q5_1", block_bytes=24),
    Ggml(6, 16, name="Q6_K", block_bytes=210, multiple_bits=8),
    Ggml(8, 32, name="Q8_0", block_bytes=34),
)
SCALAR_TYPES: dict[str, Scheme] = {scheme.name: scheme for scheme in TYPES}
