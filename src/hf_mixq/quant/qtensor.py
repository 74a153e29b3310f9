"""A rounded matrix in two forms: `QTensor` has a code for each weight, and `Packed` has the tensors that are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_mixq.quant.scheme import Packing, Params, Scheme, Shapes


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

    def __getitem__(self, index: int | slice | Tensor | tuple[EllipsisType | slice, ...]) -> "QTensor":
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
        packing = packing_for(packing or matrix.scheme.packing, matrix.scheme, matrix.codes.shape[-1])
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
        packing = packing_for(packing, self.scheme, self.size[1])
        return self if packing == self.packing else Packed(packing.repack(self), self.scheme, packing)


@dataclass(frozen=True)
class RaggedPacking(Packing):
    """Packs rows that end inside a super-block. It fills that super-block with columns whose inputs are always zero."""

    whole: Packing
    columns: int

    parts = ("blocks",)

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        return self.whole.shapes(scheme, rows, columns + -columns % scheme.block)

    def size(self, parts: Mapping[str, Any], scheme: Scheme) -> tuple[int, int]:
        return self.whole.size(parts, scheme)[0], self.columns

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        scheme = matrix.scheme
        dead_columns = -self.columns % scheme.block
        # Only the integer parameters have an entry for each group, and so need padding. The fp16 ones have an entry for
        # each super-block.
        params = tuple(
            param if param.is_floating_point() else F.pad(param, (0, dead_columns // scheme.group_size))
            for param in matrix.params
        )
        return self.whole.pack(QTensor(scheme, F.pad(matrix.codes, (0, dead_columns)), params))

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        matrix = self.whole.unpack(parts, scheme, rows)
        params = tuple(param[..., : self.columns // scheme.group_size] for param in matrix.params)
        return QTensor(scheme, matrix.codes[..., : self.columns], params)


def packing_for(packing: Packing, scheme: Scheme, columns: int) -> Packing:
    """Wraps `packing` in a `RaggedPacking` if rows of this length end inside a super-block."""
    return RaggedPacking(packing, columns) if scheme.has_super_blocks and columns % scheme.block else packing
