"""Per-channel scaling, after AWQ (Lin et al., 2023): a column that is made larger is rounded more finely."""

import torch
from torch import Tensor

# Estimated from a few thousand tokens, the differences in importance hold only in part on other text.
IMPORTANCE_POWER = 0.7
LARGEST_SCALE = 2.0
_ROUNDS = 12
_LEAST_GAIN = 0.03
_TINY = 1e-20


def column_scales(weight: Tensor, rows: Tensor, columns: Tensor, group_size: int) -> Tensor | None:
    """Factors for the columns of `weight`, given each row's and column's importance; None if they would gain little.

    A group's step goes with its largest weights, for which its 4-norm stands, and a column's error with that step over
    its factor. Their product is least when each column has the same share of both.
    """
    peaks = weight.abs().amax(1, keepdim=True).clamp_min(_TINY)
    rows = rows / rows.max().clamp_min(_TINY) * (peaks[:, 0] / peaks.max()).square()
    fourths = (weight / peaks).square_().square_().unflatten(1, (-1, group_size)).transpose(0, 1)
    columns = (columns / columns.max().clamp_min(_TINY)).clamp_min(_TINY).pow(IMPORTANCE_POWER).view(-1, group_size)

    def norms(scales: Tensor) -> Tensor:
        """[groups, rows], squared"""
        return (fourths @ scales.pow(4)[..., None])[..., 0].clamp_min(_TINY).sqrt()

    def error(scales: Tensor) -> Tensor:
        return (norms(scales) @ rows) @ (columns / scales.square()).sum(1)

    scales = torch.ones_like(columns)
    for _ in range(_ROUNDS):
        widening = ((rows / norms(scales))[:, None] @ fourths)[:, 0] * scales.pow(4)
        moves = ((columns / scales.square()).log() - widening.clamp_min(_TINY).log()) / 6
        logarithms = scales.log() + moves
        middle = logarithms.sort(1).values[:, group_size // 2, None]
        scales = (logarithms - middle).exp().clamp(1 / LARGEST_SCALE, LARGEST_SCALE)
    return scales.flatten() if error(scales) < (1 - _LEAST_GAIN) * error(torch.ones_like(scales)) else None
