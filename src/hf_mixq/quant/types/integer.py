"""Integers of 2 to 8 bits. A weight is (code − zero point) × scale, with one of each for a group."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import WORD, Grid, Packing, Params, Rule, Scheme, as_fp16, piece_size, steps_like
from hf_mixq.quant.types.bitstream import BitPacking

SCALE_STEPS = (0, -1, 1, -2, 2, -3, 3)
_TRIES = 10
_LARGEST_FACTOR = 1.12
_SMALLEST_FACTOR = {2: 0.45, 3: 0.65, 4: 0.8, 5: 0.9, 6: 0.9, 7: 0.95}


def reciprocal(scales: Tensor) -> Tensor:
    """Returns 1/scale, with 0 for the scale of an all-zero group."""
    return scales.reciprocal().nan_to_num_(0.0, 0.0, 0.0)


def nearby_scales(scales: Tensor, bits: float) -> Tensor:
    """Returns candidate scales around `scales`, along a new first axis.

    From one scale to the next larger, the outermost level moves by up to a third of the distance between levels.
    """
    return scales * (1 + steps_like(scales, SCALE_STEPS) * min(0.3 / 2 ** (bits - 1), 0.05))


@dataclass(frozen=True)
class Integer(Scheme):
    """Its parameters are the scales and the zero points."""

    bits: int

    def packed_bytes(self, rows: int, columns: int) -> int:
        groups = columns // self.group_size
        return rows * columns * self.bits // 8 + 2 * groups * rows + groups * math.ceil(rows / WORD) * self.bits * 4

    @property
    def packing(self) -> Packing:
        return BitPacking()

    def holding(self, matrix: QTensor) -> QTensor:
        scales, zeros = matrix.params
        shift = 2 ** (self.bits - 1) - 2 ** (int(matrix.scheme.bits) - 1)
        return QTensor(self, matrix.codes + shift, (scales, zeros + shift))

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        top = 2**self.bits - 1
        low = groups.amin(-1, keepdim=True).clamp_max(0)
        high = groups.amax(-1, keepdim=True).clamp_min(0)
        limits: tuple[Tensor, Tensor] | tuple[int, int]
        if self.sym:
            # The grid has one more level below zero than above. The scale's sign is chosen so that this extra level
            # lies on the side of the group's largest magnitude.
            middle = 2 ** (self.bits - 1)
            span = torch.where(high > -low, high, low) / -middle
            zeros = torch.full_like(span, middle)
            limits = (-middle, top - middle)
        else:
            span = (high - low) / top
            zeros = (-low * reciprocal(span)).round_().clamp_(0, top)
            limits = (-zeros, top - zeros)
        if emphasis is None or self.bits not in _SMALLEST_FACTOR:
            return as_fp16(span), as_fp16(zeros)

        steps = groups * reciprocal(span)
        factors = torch.linspace(_SMALLEST_FACTOR[self.bits], _LARGEST_FACTOR, _TRIES, device=span.device)
        weighted = steps * emphasis
        gains, fits = [], []
        # For a small tensor, several factors are tried at once, since each call costs more than its arithmetic.
        for tried in factors.view(-1, *[1] * steps.ndim).split(max(1, piece_size(steps) // steps.numel())):
            levels = (steps / tried).round_().clamp_(*limits)
            # Each factor's levels get their least-squares scale. Where one channel is far more important than the rest
            # of its group, as in a layer that feeds an attention sink, that scale makes the channel's weight exact. No
            # fixed list of factors would.
            overlap = (levels * weighted).sum(-1, keepdim=True)
            fits.append(overlap / levels.square_().mul_(emphasis).sum(-1, keepdim=True).clamp_min_(1e-30))
            gains.append(overlap * fits[-1])
        best = torch.cat(fits).gather(0, torch.cat(gains).max(0, keepdim=True).indices)[0]
        return as_fp16(span * best), as_fp16(zeros)

    @property
    def is_searched(self) -> bool:
        return self.bits < 8

    def nearby(self, params: Params) -> Params:
        scales = as_fp16(nearby_scales(params[0], self.bits)[..., None])
        return scales, params[1].expand_as(scales)

    @property
    def trainable(self) -> int:
        return 1

    def grid(self, params: Params) -> Grid:
        scales, zeros = super().grid(params)
        return scales, -zeros, 2**self.bits - 1 - zeros, reciprocal(scales)

    def rule(self, grid: Grid) -> Rule:
        scales, lowest, highest, inverse = grid
        return Rule(scales, inverse, lowest, highest)

    def codes(self, levels: Tensor, grid: Grid) -> Tensor:
        return levels - grid[1]

    def values(self, codes: Tensor, params: Params) -> Tensor:
        scales, zeros = (param.float()[..., None] for param in params)
        return codes.sub_(zeros).mul_(scales)


TYPES = tuple(map(Integer, range(2, 9)))
