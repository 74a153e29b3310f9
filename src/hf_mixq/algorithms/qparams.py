"""Choosing each group's grid, and rounding to the nearest point of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.core.qtensor import QTensor
from hf_mixq.core.scheme import Scheme

FP16_MAX = 65504.0
_TRIES = 10
_LARGEST_FACTOR = 1.12
_SMALLEST_FACTOR = {2: 0.45, 3: 0.65, 4: 0.8, 5: 0.9, 6: 0.9, 7: 0.95}
_TERNARY_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.15, 1.3)  # times the group's mean magnitude
_PIECE = {"cpu": 1 << 18}  # weights searched at once: on a CPU, what stays in its cache
_LARGE_PIECE = 1 << 26


@dataclass(frozen=True)
class Grid:
    """As in `QTensor`, but in fp32 and with a last axis of one, to broadcast over a group."""

    scheme: Scheme
    scales: Tensor
    zeros: Tensor

    def nearest(self, weight: Tensor) -> QTensor:
        groups = weight.unflatten(-1, (-1, self.scheme.group_size))
        if self.scheme.is_ternary:
            codes = 1 + (groups > self.scales / 2).float() - (groups < -self.zeros / 2).float()
        else:
            codes = (groups * reciprocal(self.scales)).round_().add_(self.zeros).clamp_(0, 2**self.scheme.bits - 1)
        return self.with_codes(codes.flatten(-2))

    def with_codes(self, codes: Tensor) -> QTensor:
        return QTensor(self.scheme, codes.to(torch.uint8), self.scales[..., 0].half(), self.zeros[..., 0].half())


def reciprocal(scales: Tensor) -> Tensor:
    """1/scale, with 0 for the scale of an all-zero group."""
    return scales.reciprocal().nan_to_num_(0.0, 0.0, 0.0)


def choose_grid(weight: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Grid:
    """The grid with the least importance-weighted error; without `importance`, the one that spans each group.

    `weight` is [..., rows, columns] and `importance` is [..., columns].
    """
    emphasis = None
    if importance is not None:
        emphasis = importance.unflatten(-1, (-1, scheme.group_size)).unsqueeze(-3)
        # A dead channel still gets a little weight: other text may wake it.
        emphasis = emphasis / emphasis.mean(-1, keepdim=True).clamp_min(1e-30) + 1e-4
    rows = max(1, _piece(weight) * weight.shape[-2] // weight.numel())
    scales, zeros = [], []
    for piece in weight.unflatten(-1, (-1, scheme.group_size)).split(rows, -3):
        found = _ternary(piece, emphasis) if scheme.is_ternary else _integer(piece, scheme, emphasis)
        scales.append(found[0])
        zeros.append(found[1])
    return Grid(scheme, _storable(torch.cat(scales, -3)), _storable(torch.cat(zeros, -3)))


def round_to_nearest(weight: Tensor, scheme: Scheme, importance: Tensor | None = None) -> QTensor:
    return choose_grid(weight, scheme, importance).nearest(weight)


def _piece(weight: Tensor) -> int:
    return _PIECE.get(weight.device.type, _LARGE_PIECE)


def _storable(values: Tensor) -> Tensor:
    return values.clamp(-FP16_MAX, FP16_MAX).half().float()


def _integer(groups: Tensor, scheme: Scheme, emphasis: Tensor | None) -> tuple[Tensor, Tensor]:
    top = 2**scheme.bits - 1
    low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
    limits: tuple[Tensor, Tensor] | tuple[int, int]
    if scheme.sym:
        # The grid has one more point below zero than above; a signed scale gives it to the group's extreme.
        middle = 2 ** (scheme.bits - 1)
        span = torch.where(high > -low, high, low) / -middle
        zeros, limits = torch.full_like(span, middle), (-middle, top - middle)
    else:
        span = (high - low) / top
        zeros = (-low * reciprocal(span)).round_().clamp_(0, top)
        limits = (-zeros, top - zeros)
    if emphasis is None or scheme.bits not in _SMALLEST_FACTOR:
        return span, zeros

    steps = groups * reciprocal(span)
    factors = torch.linspace(_SMALLEST_FACTOR[scheme.bits], _LARGEST_FACTOR, _TRIES, device=span.device)
    weighted = steps * emphasis
    gains, fits = [], []
    # A small piece tries several factors at once, since each call costs more than its arithmetic.
    for some in factors.view(-1, *[1] * steps.ndim).split(max(1, _piece(steps) // steps.numel())):
        levels = (steps / some).round_().clamp_(*limits)
        # Each try gets the least-squares scale for its levels. Where one channel outweighs its group, as in a layer
        # that feeds an attention sink, that makes its weight exact; no fixed list of factors would.
        overlap = (levels * weighted).sum(-1, keepdim=True)
        fits.append(overlap / levels.square_().mul_(emphasis).sum(-1, keepdim=True).clamp_min_(1e-30))
        gains.append(overlap * fits[-1])
    return span * torch.cat(fits).gather(0, torch.cat(gains).max(0, keepdim=True).indices)[0], zeros


def _ternary(groups: Tensor, emphasis: Tensor | None) -> tuple[Tensor, Tensor]:
    emphasis = torch.ones_like(groups) if emphasis is None else emphasis
    typical = groups.abs().mean(-1, keepdim=True)

    def best_scale(values: Tensor) -> Tensor:
        scales, gains = [], []
        for threshold in _TERNARY_THRESHOLDS:
            kept = (values > threshold * typical) * emphasis
            total = (kept * values).sum(-1, keepdim=True)
            scales.append(total / kept.sum(-1, keepdim=True).clamp_min(1e-30))
            gains.append(total * scales[-1])
        return torch.cat(scales, -1).gather(-1, torch.cat(gains, -1).argmax(-1, keepdim=True))

    return best_scale(groups), best_scale(-groups)
