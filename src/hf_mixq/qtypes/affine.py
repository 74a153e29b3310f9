"""Integers with a free offset. A weight is code × scale + offset."""

import torch
from torch import Tensor

from hf_mixq.qtypes.integer import reciprocal

_SMALLEST_FACTOR = {2: 0.6, 3: 0.75, 4: 0.86, 5: 0.93, 6: 0.96}
_LARGEST_FACTOR = 1.06
_FACTORS = 5
_PHASES = (-0.3, 0, 0.3)  # in steps


def fit_affine(groups: Tensor, emphasis: Tensor | None, bits: int, holds_zero: bool = False) -> tuple[Tensor, Tensor]:
    """Scales and offsets [..., 1], not yet rounded. With `holds_zero`, no offset is positive."""
    top, low, high = 2**bits - 1, groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    low = low.clamp_max(0) if holds_zero else low
    span = (high - low) / top
    if emphasis is None or bits not in _SMALLEST_FACTOR:
        return span, low

    shares = emphasis / emphasis.sum(-1, keepdim=True)
    mean = (groups * shares).sum(-1, keepdim=True)
    centred = (groups - mean).mul_(shares)

    def regress(codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The least-squares line through the weights at their codes, and the error that it removes."""
        middle = (codes.round_().clamp_(0, top) * shares).sum(-1, keepdim=True)
        overlap = (codes.sub_(middle) * centred).sum(-1, keepdim=True)
        scale = overlap / codes.square_().mul_(shares).sum(-1, keepdim=True).clamp_min_(1e-12)
        return scale, mean - scale * middle, scale * overlap

    steps = (groups - (low + high) / 2).mul_(reciprocal(span))
    factors = torch.linspace(_SMALLEST_FACTOR[bits], _LARGEST_FACTOR, _FACTORS, device="cpu").tolist()
    tries = (regress((steps / factor).add_(top / 2 + phase)) for factor in factors for phase in _PHASES)
    scales, offsets, gains = map(torch.stack, zip(*tries, strict=True))
    best = gains.max(0, keepdim=True).indices
    scale, offset = scales.gather(0, best)[0], offsets.gather(0, best)[0]
    scale, offset, _ = regress((groups - offset).mul_(reciprocal(scale)))
    is_sound = (scale > 0) & (offset <= 0) if holds_zero else scale > 0
    return scale.where(is_sound, span), offset.where(is_sound, low)
