"""Choosing each group's parameters, and rounding to the nearest point of their grid."""

import torch
from torch import Tensor

from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Params, Peaks, Scheme, piece_size
from hf_mixq.quant.tensors import padded


def _emphasis(importance: Tensor, scheme: Scheme) -> Tensor:
    """Turns the columns' importance into weights for their errors, as [..., 1, groups, group size]."""
    emphasis = padded(importance, scheme.block).unflatten(-1, (-1, scheme.group_size)).unsqueeze(-3)
    # A channel that calibration never activated still gets a little emphasis, since other text may activate it.
    means = emphasis.mean(-1, keepdim=True).clamp_min(1e-30)
    emphasis = emphasis / means + 1e-4
    if scheme.has_super_blocks:  # a super-block's groups share one scale, so their importance is compared too
        means = means.unflatten(-2, (-1, scheme.block // scheme.group_size))
        emphasis *= (means / means.amax(-2, keepdim=True)).clamp_min(1e-8).flatten(-3, -2)
    return emphasis


def _rows_at_once(weight: Tensor) -> int:
    return max(1, piece_size(weight) * weight.shape[-2] // weight.numel())


def choose_params(
    weight: Tensor, scheme: Scheme, importance: Tensor | None = None, outer: Tensor | None = None
) -> Params:
    """Returns each group's parameters with the least importance-weighted error.

    Without `importance`, the parameters just cover each group's range. `weight` is [..., rows, columns] and
    `importance` is [..., columns]. `outer` is these rows' part of `Scheme.outer_scales`.
    """
    outer = scheme.outer_scales(weight, None, importance) if outer is None else outer
    weight = weight if outer is None else weight / outer[..., :1]
    emphasis = None if importance is None else _emphasis(importance, scheme)
    # A row may end inside a super-block.
    groups = padded(weight, scheme.block).unflatten(-1, (-1, scheme.group_size))
    fits = [scheme.fit(piece, emphasis) for piece in groups.split(_rows_at_once(weight), -3)]
    live_groups = weight.shape[-1] // scheme.group_size
    params = tuple(torch.cat(pieces, -2)[..., :live_groups] for pieces in zip(*fits, strict=True))
    return params if outer is None else (*params, outer)


def nearest(weight: Tensor, scheme: Scheme, params: Params, importance: Tensor | None = None) -> QTensor:
    emphasis = None
    if importance is not None and scheme.vector > 1:
        emphasis = _emphasis(importance, scheme)[..., : weight.shape[-1] // scheme.group_size, :]
    codes = torch.empty_like(weight, dtype=torch.uint8, memory_format=torch.contiguous_format)
    step = _rows_at_once(weight)
    for start in range(0, weight.shape[-2], step):
        rows = (..., slice(start, start + step), slice(None))
        groups = weight[rows].unflatten(-1, (-1, scheme.group_size)).to(torch.float32, copy=True)
        grid = tuple(constant[..., None] for constant in scheme.grid(tuple(param[rows] for param in params)))
        codes[rows] = scheme.nearest_codes(groups, grid, emphasis).flatten(-2)
    return QTensor(scheme, codes, params)


def round_to_nearest(
    weight: Tensor, scheme: Scheme, importance: Tensor | None = None, peaks: Peaks | None = None
) -> QTensor:
    params = choose_params(weight, scheme, importance, scheme.outer_scales(weight, peaks, importance))
    return nearest(weight, scheme, params, importance)
