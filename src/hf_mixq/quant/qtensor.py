"""A rounded matrix before packing: parameters for each group of weights, and a code for each weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor

from hf_mixq.quant.scheme import Params, Scheme


@dataclass(frozen=True)
class QTensor:
    scheme: Scheme
    codes: Tensor  # uint8 [..., rows, columns]
    params: Params

    def dequantize(self) -> Tensor:
        """The weights in fp32. Transposed codes stay transposed, which spares checkpoints' layout a copy."""
        groups = self.codes.unflatten(-1, (-1, self.scheme.group_size))
        return self.scheme.values(groups.float(), self.params).flatten(-2)

    def map(self, change: Callable[[Tensor], Tensor]) -> "QTensor":
        return QTensor(self.scheme, change(self.codes), tuple(map(change, self.params)))

    def __getitem__(self, index: int | slice | Tensor | tuple[EllipsisType | slice, ...]) -> "QTensor":
        return self.map(lambda tensor: tensor[index])

    def to(self, device: torch.device | str) -> "QTensor":
        return self.map(lambda tensor: tensor.to(device))


def join_rows(parts: Sequence[QTensor]) -> QTensor:
    codes, *params = (
        torch.cat(pieces, -2) for pieces in zip(*((one.codes, *one.params) for one in parts), strict=True)
    )
    return QTensor(parts[0].scheme, codes, tuple(params))
