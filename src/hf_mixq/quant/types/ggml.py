"""llama.cpp's types. A weight is level × scale, plus an offset in the asymmetric ones.

In the types with blocks of 32 weights, each group stores its scale and offset in fp16. In the others, a super-block of
256 weights stores one scale and one offset in fp16, which the code calls units. Each of its groups stores small
integers, called multiples, by which those are multiplied.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from hf_mixq.quant.activations import GGML_INPUTS, Activations
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Grid, Packing, Params, Rule, Scheme, as_fp16, steps_like
from hf_mixq.quant.types.affine import SHIFTS, WIDENINGS, fit_affine, nearby_affine
from hf_mixq.quant.types.ggml_blocks import BlockPacking
from hf_mixq.quant.types.integer import SCALE_STEPS, Integer, nearby_scales, reciprocal

SUPER_BLOCK = 256
_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of IQ4_NL and IQ4_XS
# The fit tries the scales that map a group's largest weight to each of these values. They have both signs, since
# `_LEVELS` is not symmetric about zero.
_EXTREMES = (-148, -141, -134, -127, -121, -115, 103, 108, 113, 119, 125, 132)
_HALF_STEPS = 512
# What GPTQ's search adds to a group's integer scale in Q6_K. That integer has 8 bits there, so adding 1 changes the
# scale less than in other types, and the search goes further.
_FINE_STEPS = (*SCALE_STEPS, -4, 4, -5, 5)


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `_LEVELS`, a table of the nearest level to a value, and a table of that level's code.

    Entry i of each table is for values from i/2 − 128 to i/2 − 127.5. A lookup is faster than a search.
    """
    levels = torch.tensor(_LEVELS, dtype=torch.float32, device="cpu")
    middles = (torch.arange(_HALF_STEPS, device="cpu") + 0.5) / 2 - 128
    codes = (middles[:, None] - levels).abs().argmin(1)
    return levels.to(device), levels[codes].to(device), codes.float().to(device)


def _look_up(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.int().flatten()).view(places.shape)


def _half_steps_(steps: Tensor) -> Tensor:
    return steps.mul_(2).add_(_HALF_STEPS // 2).clamp_(0, _HALF_STEPS - 1)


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
class Ggml(Scheme):
    """Its parameters are the fp16 scales and, unless `sym`, the fp16 offsets.

    In a type with super-blocks, those belong to a whole super-block, and the code calls them units. Further parameters
    then hold the integers by which each group multiplies them. Such a type stores its offsets negated, and the code
    calls them drops.
    """

    name: str
    block_bytes: int
    multiple_bits: int = 0  # the bits of a group's integer scale; 0 for a type without super-blocks
    has_table: bool = False
    inputs: Activations | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def width(self) -> str:
        return self.name

    @property
    def block(self) -> int:
        return SUPER_BLOCK if self.multiple_bits else self.group_size

    @property
    def zero(self) -> int:
        """The zero point of evenly spaced levels: code = level + zero."""
        return 2 ** (int(self.bits) - 1) if self.sym else 0

    @property
    def trainable(self) -> int:
        return 1 if self.sym else 2

    def grouped(self, group_size: int = 0, sym: bool = True) -> Self:
        return self

    def as_served(self) -> Self:
        return replace(self, inputs=GGML_INPUTS[self.block])

    def to_json(self) -> dict[str, Any]:
        return {"bits": self.name}

    def packed_bytes(self, rows: int, columns: int) -> int:
        return rows * (columns // self.block) * self.block_bytes

    @property
    def packing(self) -> Packing:
        return BlockPacking()

    def holding(self, matrix: QTensor) -> QTensor:
        scales, zeros = (param.repeat_interleave(matrix.scheme.group_size // self.block, 1) for param in matrix.params)
        codes = matrix.codes.unflatten(1, (-1, self.block)) + (self.zero - zeros.short())[..., None]
        return QTensor(self, codes.flatten(1).to(torch.uint8), (scales,))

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
            return extreme / _LEVELS[0]
        steps = groups * reciprocal(extreme)
        weighted = steps * emphasis
        gains, fits = [], []
        for landing in _EXTREMES:
            levels = self._levels(steps * landing)
            overlap = (levels * weighted).sum(-1, keepdim=True)
            fits.append(overlap / levels.square_().mul_(emphasis).sum(-1, keepdim=True))
            gains.append(overlap * fits[-1])
        return extreme * torch.stack(fits).gather(0, torch.stack(gains).max(0, keepdim=True).indices)[0]

    def _fit_super_blocks(self, groups: Tensor, emphasis: Tensor, scales: Tensor, *offsets: Tensor) -> Params:
        """Quantizes the groups' ideal scales and offsets to integer multiples of their super-block's fp16 ones.

        Each group tries the multiples just below and just above its ideal values. All tensors are [..., super-blocks,
        groups, group size or 1].
        """
        count = 2**self.multiple_bits
        lowest, highest = (-count // 2, count // 2 - 1) if self.sym else (0, count - 1)

        def unit_of(values: Tensor) -> Tensor:
            return as_fp16(_extreme(values, -2) / (lowest or highest)).float()[..., None]

        def around(values: Tensor, unit: Tensor) -> list[Tensor]:
            below = (values * reciprocal(unit)).floor_()
            return [(below + step).clamp_(lowest, highest) for step in (0, 1)]

        def levels_at(multiple: Tensor, drop: Tensor) -> tuple[Tensor, Tensor]:
            raised = groups if self.sym else groups + drop * drop_unit
            return self._levels(raised * reciprocal(multiple * unit)), raised

        unit = unit_of(scales)
        drop_unit = unit_of(-offsets[0] if offsets else scales)
        tries, errors = [], []
        for multiple in around(scales, unit):
            # Rounding the scale widens or narrows the grid, so the offset moves to keep its middle in place.
            widening = (multiple * unit - scales) * (2**self.bits - 1) / 2
            for drop in around(widening - offsets[0], drop_unit) if offsets else [torch.zeros_like(multiple)]:
                levels, raised = levels_at(multiple, drop)
                errors.append(levels.mul_(multiple * unit).sub_(raised).square_().mul_(emphasis).sum(-1, keepdim=True))
                tries.append((multiple, drop))
        best = torch.stack(errors).min(0, keepdim=True).indices
        multiple, drop = (torch.stack(each).gather(0, best)[0] for each in zip(*tries, strict=True))

        # The super-block's scale is fitted again by least squares. Where one weight is far more important than the
        # rest, as for an attention sink, that makes the weight exact, which no choice of integer multiples would.
        levels, raised = levels_at(multiple, drop)
        weighted = levels.mul_(multiple) * emphasis
        overlap, size = ((weighted * other).sum((-2, -1), keepdim=True) for other in (raised, levels))
        units = (torch.where(size > 0, overlap / size, unit), drop_unit)[: 1 + len(offsets)]
        multiples = (chosen.flatten(-3).to(torch.int8) for chosen in (multiple, drop)[: len(units)])
        return *(as_fp16(fitted[..., 0]) for fitted in units), *multiples

    @property
    def is_searched(self) -> bool:
        return self.bits < 8

    def nearby(self, params: Params) -> Params:
        if not self.multiple_bits:
            tries = (
                (nearby_scales(params[0], self.bits),) if self.sym else nearby_affine(params[0], params[1], self.bits)
            )
            return tuple(as_fp16(tried[..., None]) for tried in tries)

        count = 2**self.multiple_bits
        if self.sym:
            unit, multiple = params
            multiples = multiple + steps_like(multiple, _FINE_STEPS if self.multiple_bits == 8 else SCALE_STEPS)
            if self.has_table:  # the levels are asymmetric, so a negated scale gives another grid
                multiples = torch.cat([multiples, -multiples])
            return unit.expand_as(multiples), multiples.clamp_(-count // 2, count // 2 - 1).to(torch.int8)

        unit, drop_unit, multiple, drop = params
        multiples = (multiple + steps_like(multiple, WIDENINGS)).clamp_(0, count - 1)
        centring = (multiples - multiple) * unit * (2**self.bits - 1) / 2 * reciprocal(drop_unit.float())
        drops = (drop + centring.round_() + steps_like(drop, SHIFTS)).clamp_(0, count - 1)
        return unit.expand_as(drops), drop_unit.expand_as(drops), multiples.to(torch.int8), drops.to(torch.int8)

    def _levels(self, steps: Tensor) -> Tensor:
        """Returns the nearest levels, and overwrites `steps`."""
        if self.has_table:
            return _look_up(_tables(steps.device)[1], _half_steps_(steps))
        return steps.round_().clamp_(-self.zero, 2**self.bits - 1 - self.zero)

    def _per_group(self, params: Params) -> list[Tensor]:
        """Returns each group's fp32 scale and, unless `sym`, its offset."""
        floats = [param.float() for param in params]
        if not self.multiple_bits:
            return floats
        half = len(floats) // 2
        units = floats[:half]
        multiples = floats[half:]
        return [
            times_units(multiple, sign * unit, self.group_size)
            for sign, unit, multiple in zip((1, -1), units, multiples, strict=False)
        ]

    def grid(self, params: Params) -> Grid:
        scales, *offsets = self._per_group(params)
        return scales, reciprocal(scales), *offsets

    def rule(self, grid: Grid) -> Rule:
        table = _tables(grid[0].device)[1] if self.has_table else None
        return Rule(grid[0], grid[1], -self.zero, 2**self.bits - 1 - self.zero, None if self.sym else grid[2], table)

    def codes(self, levels: Tensor, grid: Grid) -> Tensor:
        if self.has_table:
            return _look_up(_tables(levels.device)[2], _half_steps_(levels.clone()))
        return levels + self.zero

    def values(self, codes: Tensor, params: Params) -> Tensor:
        scales, *offsets = (param[..., None] for param in self._per_group(params))
        levels = _look_up(_tables(codes.device)[0], codes) if self.has_table else codes.sub_(self.zero)
        return levels.mul_(scales).add_(offsets[0]) if offsets else levels.mul_(scales)


TYPES = (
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
