"""The ternary type. Codes 0, 1 and 2 stand for −b, 0 and a, where each group has its own two scales a and b."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Grid, Packing, Params, Scheme, Shapes, as_fp16

TRITS_A_BYTE = 5
# The fit tries zeroing the weights under each of these multiples of the group's mean magnitude.
_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.15, 1.3)


@dataclass(frozen=True)
class Ternary(Scheme):
    """Its parameters are each group's scale for positive weights, and its scale for negative weights."""

    bits: float = field(default=math.log2(3), init=False)

    @property
    def width(self) -> str:
        return "ternary"

    def grouped(self, group_size: int = 0, sym: bool = True) -> Self:
        return super().grouped(group_size)  # `sym` is ignored, since this type has no zero point

    def packed_bytes(self, rows: int, columns: int) -> int:
        return rows * (math.ceil(columns / TRITS_A_BYTE) + 4 * (columns // self.group_size))

    @property
    def packing(self) -> Packing:
        return TritPacking()

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        emphasis = torch.ones_like(groups) if emphasis is None else emphasis
        typical = groups.abs().mean(-1, keepdim=True)

        def best_scale(values: Tensor) -> Tensor:
            scales, gains = [], []
            for threshold in _THRESHOLDS:
                kept = (values > threshold * typical) * emphasis
                total = (kept * values).sum(-1, keepdim=True)
                scales.append(total / kept.sum(-1, keepdim=True).clamp_min(1e-30))
                gains.append(total * scales[-1])
            return torch.cat(scales, -1).gather(-1, torch.cat(gains, -1).argmax(-1, keepdim=True))

        return as_fp16(best_scale(groups)), as_fp16(best_scale(-groups))

    def round_(self, weights: Tensor, grid: Grid, out: Tensor | None = None) -> None:
        scales, negative = grid
        weights.copy_((weights > scales / 2).float() - (weights < -negative / 2).float())
        if out is not None:
            torch.mul(weights, torch.where(weights > 0, scales, negative), out=out)

    def codes(self, levels: Tensor, grid: Grid) -> Tensor:
        return levels + 1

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

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        codes, *scales = (tensor.mT.contiguous() for tensor in (matrix.codes, *matrix.params))
        runs = F.pad(codes, (0, 0, 0, -codes.shape[-2] % TRITS_A_BYTE)).unflatten(-2, (-1, TRITS_A_BYTE))
        return dict(zip(self.parts, ((runs * _trit_places(codes)).sum(-2, dtype=torch.uint8), *scales), strict=True))

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        trits, scales, negative = (parts[name][..., slice(None) if rows is None else rows] for name in self.parts)
        codes = (trits.unsqueeze(-2) // _trit_places(trits) % 3).flatten(-3, -2)
        return QTensor(scheme, codes[..., : scales.shape[-2] * scheme.group_size, :].mT, (scales.mT, negative.mT))


def _trit_places(like: Tensor) -> Tensor:
    return (3.0 ** torch.arange(TRITS_A_BYTE, device=like.device)).round().to(torch.uint8)[:, None]


TYPES = (Ternary(),)
