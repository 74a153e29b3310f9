"""A rounded matrix in two forms: `QTensor` has a code for each weight, and `Packed` has the tensors that are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

import torch
from torch import Tensor

from hf_mixq.quant.scheme import Packing, Params, RowChoice, Scheme


@dataclass(frozen=True)
class QTensor:
    scheme: Scheme
    codes: Tensor  # uint8 [..., rows, columns]
    params: Params

    def dequantize(self) -> Tensor:
        """Returns fp32 weights.

        If the codes are transposed in memory, as checkpoints store them, so is the result. That saves a copy.
        """
        groups = self.codes.unflatten(-1, (-1, self.scheme.group_size))
        return self.scheme.values(groups.float(), self.params).flatten(-2)

    def map(self, change: Callable[[Tensor], Tensor]) -> "QTensor":
        return QTensor(self.scheme, change(self.codes), tuple(map(change, self.params)))

    def __getitem__(self, index: int | RowChoice | tuple[EllipsisType | RowChoice, ...]) -> "QTensor":
        return self.map(lambda tensor: tensor[index])

    def to(self, device: torch.device | str) -> "QTensor":
        return self.map(lambda tensor: tensor.to(device))


def join_rows(parts: Sequence[QTensor]) -> QTensor:
    codes, *params = (
        torch.cat(pieces, -2) for pieces in zip(*((part.codes, *part.params) for part in parts), strict=True)
    )
    return QTensor(parts[0].scheme, codes, tuple(params))


@dataclass(frozen=True)
class Packed:
    """A rounded matrix as the tensors that are stored."""

    parts: Mapping[str, Tensor]
    scheme: Scheme
    packing: Packing

    @classmethod
    def of(cls, matrix: QTensor, packing: Packing | None = None) -> "Packed":
        packing = (packing or matrix.scheme.packing).for_columns(matrix.scheme, matrix.codes.shape[-1])
        return cls(packing.pack(matrix), matrix.scheme, packing)

    @property
    def size(self) -> tuple[int, int]:
        return self.packing.size(self.parts, self.scheme)

    @property
    def codes(self) -> Tensor:
        return self.parts[self.packing.parts[0]]

    def matrix(self) -> QTensor:
        return self.packing.unpack(self.parts, self.scheme)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        return replace(self, parts={name: change(part) for name, part in self.parts.items()})

    def repacked(self, packing: Packing) -> "Packed":
        packing = packing.for_columns(self.scheme, self.size[1])
        return self if packing == self.packing else Packed(packing.repack(self), self.scheme, packing)
