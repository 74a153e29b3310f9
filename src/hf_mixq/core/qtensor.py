"""A rounded matrix before packing: a grid for each group of weights, and a code for each weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.core.scheme import Scheme


@dataclass(frozen=True)
class QTensor:
    """Integer weights are (code − zero) × scale. Ternary codes 0, 1, 2 are −negative scale, 0, +scale."""

    scheme: Scheme
    codes: Tensor  # uint8 [..., rows, columns]
    scales: Tensor  # fp16 [..., rows, groups]
    zeros: Tensor  # like scales: the zero points, or a ternary grid's negative scales

    def dequantize(self) -> Tensor:
        """The weights in fp32. Transposed codes stay transposed, which spares checkpoints' layout a copy."""
        codes = self.codes.unflatten(-1, (self.scales.shape[-1], -1)).float()
        scales, zeros = self.scales.float()[..., None], self.zeros.float()[..., None]
        if self.scheme.is_ternary:
            return (codes - 1).mul_(torch.where(codes > 1, scales, zeros)).flatten(-2)
        return codes.sub_(zeros).mul_(scales).flatten(-2)

    def map(self, change: Callable[[Tensor], Tensor]) -> "QTensor":
        return QTensor(self.scheme, change(self.codes), change(self.scales), change(self.zeros))

    def __getitem__(self, index: int | slice | Tensor) -> "QTensor":
        return self.map(lambda tensor: tensor[index])

    def to(self, device: torch.device | str) -> "QTensor":
        return self.map(lambda tensor: tensor.to(device))


def join_rows(parts: Sequence[QTensor]) -> QTensor:
    codes, scales, zeros = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
    return QTensor(parts[0].scheme, torch.cat(codes, -2), torch.cat(scales, -2), torch.cat(zeros, -2))
