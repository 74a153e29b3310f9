"""Packs the FP8, INT8 and FP4 types in the layout of compressed-tensors, but with every 8-bit float held as a uint8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import ALL_ROWS, Packing, RowChoice, Scheme, Shapes

_ONE = ((1,), torch.float32)


@dataclass(frozen=True)
class _TensorCorePacking(Packing):
    """Stores codes and scales by row. Each further part is one number for the whole matrix."""

    has_input_scale: bool
    has_tensor_scale: bool = False

    @property
    def parts(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("codes", "scales") + ("global_scale",) * self.has_tensor_scale + ("input_scale",) * self.has_input_scale

    def size(self, parts: Mapping[str, Any], scheme: Scheme) -> tuple[int, int]:
        rows, length = parts["codes"].shape[-2:]
        return rows, 8 * length // int(scheme.bits)


def _by_row(codes: Tensor, *scales: Tensor) -> Tensor:
    return torch.cat([scale[..., None].expand(*codes.shape[:-1], 1) for scale in scales], -1)


@dataclass(frozen=True)
class BytePacking(_TensorCorePacking):
    block: int = 0  # the side of a square of weights that share a scale; 0 for one scale per row

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        scales = (-(-rows // self.block), columns // self.block) if self.block else (rows, 1)
        return dict(zip(self.parts, (((rows, columns), torch.uint8), (scales, torch.float32), _ONE), strict=False))

    def tensors(self, matrix: QTensor) -> Sequence[Tensor]:
        (scales,) = matrix.scheme.group_scales(matrix.params)
        return matrix.codes, scales[..., :: self.block or 1, :], matrix.params[0][..., 0, -1:]

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: RowChoice = ALL_ROWS) -> QTensor:
        codes = parts["codes"]
        scales = parts["scales"].repeat_interleave(self.block or 1, -2)[..., : codes.shape[-2], :]
        if self.has_input_scale:
            scales = torch.cat([scales, _by_row(codes, parts["input_scale"])], -1)
        return QTensor(scheme, codes, (scales,))[..., rows, :]


class NibblePacking(_TensorCorePacking):
    """Packs two codes in a byte, the even column in the low nibble.

    `global_scale` is the reciprocal of the whole tensor's scale, so dequantizing divides by it.
    """

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        matrices = (((rows, columns // count), torch.uint8) for count in (2, scheme.group_size))
        return dict(zip(self.parts, (*matrices, _ONE, _ONE), strict=False))

    def tensors(self, matrix: QTensor) -> Sequence[Tensor]:
        tensors = [matrix.codes[..., ::2] | matrix.codes[..., 1::2] << 4, matrix.params[0]]
        if self.has_tensor_scale:
            outer = matrix.params[1][..., 0, :]
            tensors += [outer[..., :1].reciprocal(), outer[..., 1:]]
        return tensors

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: RowChoice = ALL_ROWS) -> QTensor:
        pairs, scales = (parts[name][..., rows, :] for name in self.parts[:2])
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
        if not self.has_tensor_scale:
            return QTensor(scheme, codes, (scales,))
        outer = _by_row(codes, parts["global_scale"].reciprocal(), *(parts[name] for name in self.parts[3:]))
        return QTensor(scheme, codes, (scales, outer))
