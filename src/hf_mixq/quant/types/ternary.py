"""The ternary type. Codes 0, 1 and 2 stand for −b, 0 and a, where each group has its own two scales a and b."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from hf_mixq.quant.levels import Levels
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import ALL_ROWS, Grid, Packing, Params, RowChoice, Scheme, Shapes, as_fp16
from hf_mixq.quant.tensors import best_of, padded

TRITS_A_BYTE = 5
# The fit tries zeroing the weights under each of these multiples of the group's mean magnitude.
_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.15, 1.3)


@dataclass(frozen=True)
class Ternary(Scheme):
    """Its parameters are each group's scale for positive weights, and its scale for negative weights."""

    bits: float = field(default=math.log2(3), init=False)

    levels = Levels(-1, 1)
    follows_rule = False  # each sign has a scale of its own
    is_searched = False

    @property
    def width(self) -> str:
        return "ternary"

    def grouped(self, group_size: int = 0, sym: bool = True) -> Self:
        return super().grouped(group_size)  # `sym` is ignored, since this type has no zero point

    @property
    def packing(self) -> Packing:
        return TritPacking()

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        emphasis = torch.ones_like(groups) if emphasis is None else emphasis
        typical = groups.abs().mean(-1, keepdim=True)

        def best_scale(values: Tensor) -> Tensor:
            tries = []
            for threshold in _THRESHOLDS:
                kept = (values > threshold * typical) * emphasis
                total = (kept * values).sum(-1, keepdim=True)
                scale = total / kept.sum(-1, keepdim=True).clamp_min(1e-30)
                tries.append((total * scale, scale))
            return best_of(tries)[0]

        return as_fp16(best_scale(groups)), as_fp16(best_scale(-groups))

    def grid(self, params: Params) -> Grid:
        return self.group_scales(params)  # the negative scale stands where other types have 1/scale

    def round_(self, weights: Tensor, grid: Grid, out: Tensor | None = None) -> None:
        scales, negative = grid
        weights.copy_((weights > scales / 2).float() - (weights < -negative / 2).float())
        if out is not None:
            torch.mul(weights, torch.where(weights > 0, scales, negative), out=out)

    def values(self, codes: Tensor, params: Params) -> Tensor:
        scales, negative = (param.float()[..., None] for param in params)
        return (codes - 1).mul_(torch.where(codes > 1, scales, negative))


@dataclass(frozen=True)
class TritPacking(Packing):
    parts = ("trits", "scales", "negative_scales")

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        scales = ((columns // scheme.group_size, rows), torch.float16)
        trits = ((math.ceil(columns / TRITS_A_BYTE), rows), torch.uint8)
        return {"trits": trits, "scales": scales, "negative_scales": scales}

    def tensors(self, matrix: QTensor) -> Sequence[Tensor]:
        scales, negative = matrix.params
        runs = padded(matrix.codes.mT.contiguous(), TRITS_A_BYTE, -2).unflatten(-2, (-1, TRITS_A_BYTE))
        return (runs * _trit_places(runs)).sum(-2, dtype=torch.uint8), scales.mT, negative.mT

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: RowChoice = ALL_ROWS) -> QTensor:
        trits, scales, negative = (parts[name][..., rows] for name in self.parts)
        codes = (trits.unsqueeze(-2) // _trit_places(trits) % 3).flatten(-3, -2)
        return QTensor(scheme, codes[..., : scales.shape[-2] * scheme.group_size, :].mT, (scales.mT, negative.mT))


def _trit_places(like: Tensor) -> Tensor:
    return (3.0 ** torch.arange(TRITS_A_BYTE, device=like.device)).round().to(torch.uint8)[:, None]


TYPES = (Ternary(),)
