"""Integers with a free offset. A weight is code × scale + offset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_mixq.quant.levels import Levels, integers
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import ALL_ROWS, Packing, Params, RowChoice, Scheme, Shapes, as_fp16
from hf_mixq.quant.tensors import reciprocal, steps_like
from hf_mixq.quant.types.bitstream import BitPacking, pack_bits, unpack_bits
from hf_mixq.quant.types.integer import Integer, holds_integers
from hf_mixq.quant.types.tries import best_levels

_SMALLEST_FACTOR = {2: 0.6, 3: 0.75, 4: 0.86, 5: 0.93, 6: 0.96}
_LARGEST_FACTOR = 1.06
_LARGEST = 65280.0  # the largest value that both fp16 and bf16 hold
# GPTQ tries 15 grids for each group: five scales around the fitted one, each with three shifts of the offset.
WIDENINGS = (0, -1, 1, -2, 2) * 3
SHIFTS = (0,) * 5 + (-1,) * 5 + (1,) * 5
_FACTORS = 5
_PHASES = (-0.3, 0, 0.3)  # the shifts of the grid that the fit tries, as shares of the distance between levels


def fit_affine(groups: Tensor, emphasis: Tensor | None, bits: int, holds_zero: bool = False) -> tuple[Tensor, Tensor]:
    """Returns scales and offsets [..., 1], not yet rounded for storage. With `holds_zero`, no offset is positive."""
    top = 2**bits - 1
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    low = low.clamp_max(0) if holds_zero else low
    span = (high - low) / top
    if emphasis is None or bits not in _SMALLEST_FACTOR:
        return span, low

    shares = emphasis / emphasis.sum(-1, keepdim=True)
    mean = (groups * shares).sum(-1, keepdim=True)
    centred = (groups - mean).mul_(shares)

    def regress(codes: Tensor) -> tuple[Tensor, Tensor]:
        """Fits a scale and an offset to these codes by least squares, and overwrites the codes."""
        middle = (codes * shares).sum(-1, keepdim=True)
        overlap = (codes.sub_(middle) * centred).sum(-1, keepdim=True)
        scale = overlap / codes.square_().mul_(shares).sum(-1, keepdim=True).clamp_min_(1e-12)
        return scale, mean - scale * middle

    steps = (groups - (low + high) / 2).mul_(reciprocal(span))
    factors = torch.linspace(_SMALLEST_FACTOR[bits], _LARGEST_FACTOR, _FACTORS, device="cpu").tolist()
    tries = tuple((1 / factor, top / 2 + phase) for factor in factors for phase in _PHASES)
    scale, offset = regress(best_levels(steps, emphasis, tries, top))
    scale, offset = regress((groups - offset).mul_(reciprocal(scale)).round_().clamp_(0, top))
    is_sound = (scale > 0) & (offset <= 0) if holds_zero else scale > 0
    return scale.where(is_sound, span), offset.where(is_sound, low)


def nearby_affine(params: Params, bits: float) -> Params:
    """Returns candidate scales and offsets, not yet rounded. Each grid is widened around its middle, then shifted."""
    scales, offsets = params
    widening = scales * steps_like(scales, WIDENINGS) * min(0.3 / 2**bits, 0.04)
    return scales + widening, offsets - widening * (2**bits - 1) / 2 + scales * steps_like(scales, SHIFTS) / 6


@dataclass(frozen=True)
class Affine(Scheme):
    """MLX's type. Its parameters are the scales and the offsets, which MLX calls biases.

    Both are rounded to values that fp16 and bf16 hold exactly, so that they can be stored in the dtype of the model's
    other tensors. In any other dtype, they would make MLX compute in fp32.
    """

    bits: int

    def grouped(self, group_size: int = 0, sym: bool = True) -> Self:
        return super().grouped(group_size)  # `sym` is ignored, since this type always has an offset

    def stored(self, values: Tensor) -> Tensor:
        return as_fp16(values.clamp(-_LARGEST, _LARGEST).bfloat16().float())

    @property
    def packing(self) -> Packing:
        return AffinePacking()

    @property
    def levels(self) -> Levels:
        return integers(self.bits, is_signed=False)

    def holds(self, released: Scheme) -> bool:
        return holds_integers(Integer(self.bits, self.group_size, sym=False), released)

    def holding(self, matrix: QTensor) -> QTensor:
        matrix = Integer(self.bits, self.group_size).holding(matrix)
        scales, zeros = matrix.params
        return QTensor(self, matrix.codes, (scales, -zeros * scales))

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        groups = groups.float()
        scales, offsets = fit_affine(groups, emphasis, self.bits)
        if emphasis is None:
            return self.stored(scales), self.stored(offsets)
        # Rounding the offset to bf16's 8 bits of precision moves the whole grid, so the scale is fitted again.
        codes = self.levels.round_((groups - offsets) * reciprocal(scales))
        weighted = codes * emphasis
        offsets = self.stored(offsets)
        overlap = (weighted * (groups - offsets[..., None])).sum(-1, keepdim=True)
        size = (weighted * codes).sum(-1, keepdim=True)
        return self.stored(torch.where(size > 0, overlap / size, scales)), offsets

    def nearby(self, params: Params) -> Params:
        return tuple(self.stored(tried[..., None]) for tried in nearby_affine(params, self.bits))


@dataclass(frozen=True)
class AffinePacking(Packing):
    parts = ("qweight", "scales", "biases")

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        codes, scales, _ = BitPacking().shapes(scheme, rows, columns).values()
        return dict(zip(self.parts, (codes, scales, scales), strict=True))

    def tensors(self, matrix: QTensor) -> Sequence[Tensor]:
        scales, offsets = matrix.params
        return pack_bits(matrix.codes.mT, int(matrix.scheme.bits)), scales.mT, offsets.mT

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: RowChoice = ALL_ROWS) -> QTensor:
        words, scales, offsets = (parts[name][..., rows] for name in self.parts)
        return QTensor(scheme, unpack_bits(words, int(scheme.bits)).mT, (scales.mT, offsets.mT))
