"""Packed weights laid out for torch's int4 CPU kernel."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.hf.internals import int4_layout, int4_product
from hf_mixq.quant import Integer, QTensor, Scheme
from hf_mixq.quant.types.ternary import Ternary

MOST_KERNEL_TOKENS = 16  # with more tokens than this, unpacking once and multiplying in fp32 is faster
_KERNEL_GROUPS = (32, 64, 128, 256)
_MIDDLE = 8  # the kernel computes (nibble − 8) × scale + offset


def _interleave(nibbles: Tensor, tile: int) -> Tensor:
    """Packs [rows, columns] into [row tiles, columns, tile/2]: row r of a tile shares a byte with row r + tile/2."""
    halves = nibbles.unflatten(0, (-1, 2, tile // 2)).permute(1, 0, 3, 2)
    return (halves[0] | (halves[1] << 4)).contiguous()


@functools.cache
def _tile() -> int | None:
    """Returns the rows in a tile of the kernel's layout, which depends on the CPU, or None if we can't reproduce it."""
    probe = torch.randint(16, (128, 32), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    try:
        theirs = int4_layout(probe).flatten()
    except (AttributeError, RuntimeError):
        return None
    layouts = ((tile, _interleave(probe.to(torch.uint8), tile).flatten()) for tile in (32, 64))
    return next((tile for tile, ours in layouts if torch.equal(ours, theirs)), None)


def supports(scheme: Scheme, rows: int) -> bool:
    if not isinstance(scheme, Integer | Ternary) or scheme.group_size not in _KERNEL_GROUPS:
        return False
    tile = _tile()
    return tile is not None and rows % tile == 0


@dataclass(frozen=True)
class CpuWeight:
    """Holds a matrix's codes as the 4-bit values that the kernel reads.

    Integers of up to 4 bits take one matrix of nibbles, called a plane. Wider and ternary codes are split into two
    planes, side by side along the input axis, whose products add up.
    """

    scheme: Scheme
    nibbles: Tensor
    affine: Tensor  # bf16 [groups of all planes, rows, 2]: the kernel's scale and offset
    scales: Tensor  # fp16 [groups, rows], exact
    zeros: Tensor | None  # fp16 [groups, rows], or None for symmetric integers

    @classmethod
    def of(cls, matrix: QTensor) -> "CpuWeight":
        scheme = matrix.scheme
        scales, zeros = (param.T.float() for param in matrix.params)
        bits = int(scheme.bits)
        middle = 2 ** (bits - 1)
        if isinstance(scheme, Ternary):
            planes = [(matrix.codes == code).to(torch.uint8) + _MIDDLE for code in (2, 0)]
            steps = [scales, -zeros]
            offsets = [0 * scales] * 2
        elif bits <= 4:
            planes = [matrix.codes + (_MIDDLE - middle)]
            steps = [scales]
            offsets = [(middle - zeros) * scales]
        else:
            # One plane holds the codes' top four bits and the other the rest. Each is centred on zero, which keeps the
            # offsets small: a large offset would lose too much when it is rounded to bf16.
            low = bits - 4
            planes = [matrix.codes >> low, (matrix.codes & (2**low - 1)) + (_MIDDLE - 2 ** (low - 1))]
            steps = [scales * 2**low, scales]
            offsets = [(middle - zeros) * scales, scales * 2 ** (low - 1)]
        affine = torch.stack([torch.cat(steps), torch.cat(offsets)], -1).bfloat16()
        is_symmetric = isinstance(scheme, Integer) and bool((zeros == middle).all())
        nibbles = _interleave(torch.cat(planes, 1), _tile() or 0)
        return cls(scheme, nibbles, affine, matrix.params[0].T.contiguous(), None if is_symmetric else zeros.half())

    @property
    def planes(self) -> int:
        return len(self.affine) // len(self.scales)

    def matrix(self) -> QTensor:
        """Rebuilds exactly the matrix that `of` was given. Every tensor in it is a transposed view."""
        by_column = self.nibbles.transpose(0, 1).contiguous()
        planes = torch.stack([by_column & 15, by_column >> 4], 2).flatten(1).chunk(self.planes)
        bits = int(self.scheme.bits)
        middle = 2 ** (bits - 1)
        if isinstance(self.scheme, Ternary):
            codes = planes[0] + 1 - planes[1]
        elif bits <= 4:
            codes = planes[0].sub_(_MIDDLE - middle)
        else:
            codes = planes[1].add_(planes[0], alpha=2 ** (bits - 4)).sub_(_MIDDLE - 2 ** (bits - 5))
        zeros = torch.full_like(self.scales, middle) if self.zeros is None else self.zeros
        return QTensor(self.scheme, codes.T, (self.scales.T, zeros.T))

    def multiply(self, inputs: Tensor) -> Tensor:
        """Returns inputs [tokens, columns] · weightᵀ: in bf16 through the kernel for few tokens, or exactly in fp32."""
        if len(inputs) > MOST_KERNEL_TOKENS:
            return inputs.float() @ self.matrix().dequantize().T
        inputs = inputs.bfloat16()
        inputs = torch.cat([inputs, inputs], 1) if self.planes == 2 else inputs.contiguous()
        nibbles = self.nibbles.view(self.scales.shape[1], -1)
        return int4_product(inputs, nibbles, self.scheme.group_size, self.affine)
