"""Packs the FP8, INT8 and FP4 types in the layout of compressed-tensors, but with every 8-bit float held as a uint8."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Packing, Scheme, Shapes

_ONE = ((1,), torch.float32)


def _by_row(codes: Tensor, *scales: Tensor) -> Tensor:
    return torch.cat([scale[..., None].expand(*codes.shape[:-1], 1) for scale in scales], -1)


@dataclass(frozen=True)
class BytePacking(Packing):
    has_input_scale: bool
    block: int  # the side of a square of weights that share a scale; 0 for one scale per row

    @property
    def parts(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("codes", "scales", "input_scale") if self.has_input_scale else ("codes", "scales")

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        scales = (-(-rows // self.block), columns // self.block) if self.block else (rows, 1)
        return dict(zip(self.parts, (((rows, columns), torch.uint8), (scales, torch.float32), _ONE), strict=False))

    def size(self, parts: Mapping[str, Any], scheme: Scheme) -> tuple[int, int]:
        rows, columns = parts["codes"].shape[-2:]
        return rows, columns

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        (scales,) = matrix.params
        weight_scales = scales[..., :: self.block or 1, : -1 if self.has_input_scale else None]
        tensors = (matrix.codes, weight_scales, scales[..., 0, -1:])
        return {name: tensor.contiguous() for name, tensor in zip(self.parts, tensors, strict=False)}

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        codes = parts["codes"]
        scales = parts["scales"].repeat_interleave(self.block or 1, -2)[..., : codes.shape[-2], :]
        scales = torch.cat([scales, _by_row(codes, parts["input_scale"])], -1) if self.has_input_scale else scales
        matrix = QTensor(scheme, codes, (scales,))
        return matrix if rows is None else matrix[rows]


@dataclass(frozen=True)
class NibblePacking(Packing):
    """Packs two codes in a byte, the even column in the low nibble.

    `global_scale` is the reciprocal of the whole tensor's scale, so dequantizing divides by it.
    """

    has_input_scale: bool
    has_tensor_scale: bool

    @property
    def parts(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("codes", "scales", "global_scale", "input_scale")[: 2 + self.has_tensor_scale + self.has_input_scale]

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        matrices = (((rows, columns // count), torch.uint8) for count in (2, scheme.group_size))
        return dict(zip(self.parts, (*matrices, _ONE, _ONE), strict=False))

    def size(self, parts: Mapping[str, Any], scheme: Scheme) -> tuple[int, int]:
        rows, pairs = parts["codes"].shape[-2:]
        return rows, 2 * pairs

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        tensors = [matrix.codes[..., ::2] | matrix.codes[..., 1::2] << 4, matrix.params[0]]
        if self.has_tensor_scale:
            tensors += [matrix.params[1][..., 0, :1].reciprocal(), matrix.params[1][..., 0, 1:]]
        return {name: tensor.contiguous() for name, tensor in zip(self.parts, tensors, strict=False)}

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        pairs, scales = (parts[name] if rows is None else parts[name][rows] for name in self.parts[:2])
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
        if not self.has_tensor_scale:
            return QTensor(scheme, codes, (scales,))
        outer = _by_row(codes, parts["global_scale"].reciprocal(), *(parts[name] for name in self.parts[3:]))
        return QTensor(scheme, codes, (scales, outer))
