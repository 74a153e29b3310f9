"""Integers of 2 to 8 bits. A weight is (code − zero point) × scale, with one of each for a group."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.levels import Levels, integers
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Grid, Params, Rule, Scheme, as_fp16, piece_size
from hf_mixq.quant.tensors import best_of, reciprocal, steps_like
from hf_mixq.quant.types.bitstream import BitPacking

SCALE_STEPS = (0, -1, 1, -2, 2, -3, 3)
_TRIES = 10
_LARGEST_FACTOR = 1.12
_SMALLEST_FACTOR = {2: 0.45, 3: 0.65, 4: 0.8, 5: 0.9, 6: 0.9, 7: 0.95}


def nearby_scales(scales: Tensor, bits: float) -> Tensor:
    """Returns candidate scales around `scales`, along a new first axis.

    From one scale to the next larger, the outermost level moves by up to a third of the distance between levels.
    """
    return scales * (1 + steps_like(scales, SCALE_STEPS) * min(0.3 / 2 ** (bits - 1), 0.05))


def least_squares_scale(steps: Tensor, emphasis: Tensor, roundings: Iterable[Tensor]) -> Tensor:
    """Fits a scale to each of several roundings of `steps`, and returns the one with the least error in each group.

    Each tensor of `roundings` holds levels for one rounding or more, along a new first axis, and is overwritten.

    Where one channel is far more important than the rest of its group, as in a layer that feeds an attention sink, such
    a scale makes that channel's weight exact. No fixed list of scales would.
    """
    weighted = steps * emphasis
    tries: list[tuple[Tensor, Tensor]] = []
    for levels in roundings:
        overlap = (levels * weighted).sum(-1, keepdim=True)
        scales = overlap / levels.square_().mul_(emphasis).sum(-1, keepdim=True).clamp_min_(1e-30)
        tries += zip(overlap * scales, scales, strict=True)
    return best_of(tries)[0]


def holds_integers(scheme: Scheme, released: Scheme) -> bool:
    is_alike = isinstance(released, Integer) and released.bits == scheme.bits and (released.sym or not scheme.sym)
    return is_alike and scheme.group_size > 0 and released.group_size % scheme.group_size == 0


def regrouped(matrix: QTensor, group_size: int) -> Params:
    """Returns an integer matrix's scales and zero points in fp16, repeated for groups that are no larger."""
    repeats = matrix.scheme.group_size // (group_size or matrix.scheme.group_size)
    return tuple(param.half().repeat_interleave(repeats, -1) for param in matrix.params)


@dataclass(frozen=True)
class Integer(Scheme):
    """Its parameters are the scales and the zero points."""

    bits: int

    packing = BitPacking()
    trainable = 1

    def holds(self, released: Scheme) -> bool:
        return holds_integers(self, released)

    def holding(self, matrix: QTensor) -> QTensor:
        scales, zeros = regrouped(matrix, self.group_size)
        shift = 2 ** (self.bits - 1) - 2 ** (int(matrix.scheme.bits) - 1)
        return QTensor(self, matrix.codes + shift, (scales, zeros + shift))

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        low = groups.amin(-1, keepdim=True).clamp_max(0)
        high = groups.amax(-1, keepdim=True).clamp_min(0)
        levels = integers(self.bits, self.sym)
        if self.sym:
            # The grid has one more level below zero than above. The scale's sign is chosen so that this extra level
            # lies on the side of the group's largest magnitude.
            span = torch.where(high > -low, high, low) / levels.lowest
            zeros = torch.full_like(span, 2 ** (self.bits - 1))
        else:
            span = (high - low) / levels.highest
            zeros = levels.round_(-low * reciprocal(span))
            levels = Levels(-zeros, levels.highest - zeros)
        if emphasis is None or self.bits not in _SMALLEST_FACTOR:
            return as_fp16(span), as_fp16(zeros)
        steps = groups * reciprocal(span)
        factors = torch.linspace(_SMALLEST_FACTOR[self.bits], _LARGEST_FACTOR, _TRIES, device=span.device)
        # For a small tensor, several factors are tried at once, since each call costs more than its arithmetic.
        batches = factors.view(-1, *[1] * steps.ndim).split(max(1, piece_size(steps) // steps.numel()))
        best = least_squares_scale(steps, emphasis, (levels.round_(steps / tried) for tried in batches))
        return as_fp16(span * best), as_fp16(zeros)

    def nearby(self, params: Params) -> Params:
        scales = as_fp16(nearby_scales(params[0], self.bits)[..., None])
        return scales, params[1].expand_as(scales)

    def grid(self, params: Params) -> Grid:
        scales, inverse, zeros = super().grid(params)
        return scales, inverse, -zeros, 2**self.bits - 1 - zeros

    def rule(self, grid: Grid) -> Rule:
        scales, inverse, lowest, highest = grid
        return Rule(Levels(lowest, highest), scales, inverse)

    def values(self, codes: Tensor, params: Params) -> Tensor:
        scales, zeros = (param.float()[..., None] for param in params)
        return codes.sub_(zeros).mul_(scales)


TYPES = tuple(map(Integer, range(2, 9)))
