"""Packed weights laid out for torch's int4 CPU kernel."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.hf.internals import int4_layout, int4_product
from hf_mixq.quant import Integer, QTensor, Scheme
from hf_mixq.quant.types.ternary import Ternary

MOST_KERNEL_TOKENS = 16  # past this, unpacking once and multiplying in fp32 is faster
_KERNEL_GROUPS = (32, 64, 128, 256)
_MIDDLE = 8  # the kernel computes (nibble − 8) × scale + offset


def _interleave(nibbles: Tensor, tile: int) -> Tensor:
    """[rows, columns] to [row tiles, columns, tile/2]: row r of a tile shares a byte with row r + tile/2."""
    halves = nibbles.unflatten(0, (-1, 2, tile // 2)).permute(1, 0, 3, 2)
    return (halves[0] | (halves[1] << 4)).contiguous()


@functools.cache
def _tile() -> int | None:
    """The kernel's layout depends on the CPU. This is its tile of rows, if it is a layout that we can also read."""
    probe = torch.randint(16, (128, 32), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    try:
        theirs = int4_layout(probe).flatten()
    except (AttributeError, RuntimeError):
        return None
    layouts = ((tile, _interleave(probe.to(torch.uint8), tile).flatten()) for tile in (32, 64))
    return next((tile for tile, ours in layouts if torch.equal(ours, theirs)), None)


def supports(scheme: Scheme, rows: int) -> bool:
    is_known = isinstance(scheme, Integer | Ternary) and scheme.group_size in _KERNEL_GROUPS
    return is_known and (tile := _tile()) is not None and rows % tile == 0


@dataclass(frozen=True)
class CpuWeight:
    """Codes in one plane of nibbles, or two planes side by side along the inputs where one is too few."""

    scheme: Scheme
    nibbles: Tensor
    affine: Tensor  # bf16 [groups of all planes, rows, 2]: the kernel's scale and offset
    scales: Tensor  # fp16 [groups, rows], exact
    zeros: Tensor | None  # the same, or None for symmetric integers

    @classmethod
    def of(cls, matrix: QTensor) -> "CpuWeight":
        scheme, (scales, zeros) = matrix.scheme, (param.T.float() for param in matrix.params)
        bits, middle = int(scheme.bits), 2 ** (int(scheme.bits) - 1)
        if isinstance(scheme, Ternary):
            planes = [(matrix.codes == code).to(torch.uint8) + _MIDDLE for code in (2, 0)]
            steps, offsets = [scales, -zeros], [0 * scales] * 2
        elif bits <= 4:
            planes, steps, offsets = [matrix.codes + (_MIDDLE - middle)], [scales], [(middle - zeros) * scales]
        else:
            # Both planes hold signed parts of code − middle, so no large offset has to survive bf16.
            low = bits - 4
            planes = [matrix.codes >> low, (matrix.codes & (2**low - 1)) + (_MIDDLE - 2 ** (low - 1))]
            steps, offsets = [scales * 2**low, scales], [(middle - zeros) * scales, scales * 2 ** (low - 1)]
        affine = torch.stack([torch.cat(steps), torch.cat(offsets)], -1).bfloat16()
        implied = isinstance(scheme, Integer) and bool((zeros == middle).all())
        nibbles = _interleave(torch.cat(planes, 1), _tile() or 0)
        return cls(scheme, nibbles, affine, matrix.params[0].T.contiguous(), None if implied else zeros.half())

    @property
    def planes(self) -> int:
        return len(self.affine) // len(self.scales)

    def matrix(self) -> QTensor:
        """Exactly what `of` was given, with every tensor a transposed view."""
        by_column = self.nibbles.transpose(0, 1).contiguous()
        planes = torch.stack([by_column & 15, by_column >> 4], 2).flatten(1).chunk(self.planes)
        bits, middle = int(self.scheme.bits), 2 ** (int(self.scheme.bits) - 1)
        if isinstance(self.scheme, Ternary):
            codes = planes[0] + 1 - planes[1]
        elif bits <= 4:
            codes = planes[0].sub_(_MIDDLE - middle)
        else:
            codes = planes[1].add_(planes[0], alpha=2 ** (bits - 4)).sub_(_MIDDLE - 2 ** (bits - 5))
        zeros = torch.full_like(self.scales, middle) if self.zeros is None else self.zeros
        return QTensor(self.scheme, codes.T, (self.scales.T, zeros.T))

    def multiply(self, inputs: Tensor) -> Tensor:
        """inputs [tokens, columns] · weightᵀ, in bf16 through the kernel or exactly in fp32."""
        if len(inputs) > MOST_KERNEL_TOKENS:
            return inputs.float() @ self.matrix().dequantize().T
        inputs = inputs.bfloat16()
        inputs = torch.cat([inputs, inputs], 1) if self.planes == 2 else inputs.contiguous()
        nibbles = self.nibbles.view(self.scales.shape[1], -1)
        return int4_product(inputs, nibbles, self.scheme.group_size, self.affine)
