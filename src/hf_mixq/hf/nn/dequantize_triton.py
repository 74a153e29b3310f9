"""Dequantizes packed weights of any width, in one GPU launch and without temporary tensors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mixq.quant import BitPacking, Packed

_COLUMNS, _ROWS = 32, 128  # the size of the tile that one Triton program dequantizes


@triton.jit
def _code(words, step, place, mask, bits: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the code at index `place` of each bitstream, whose 32-bit words start at `words`, `step` apart."""
    at, shift = words + place * bits // 32 * step, place * bits % 32
    both = tl.load(at, mask, 0).to(tl.int64) & 0xFFFFFFFF
    if 32 % bits != 0:
        both |= tl.load(at + step, mask & (shift + bits > 32), 0).to(tl.int64) << 32
    return ((both >> shift) & (2**bits - 1)).to(tl.float32)


@triton.jit(do_not_specialize=["first", "zero_offset"])
def _dequantize(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    codes, scales, others, out, rows, columns, first, count, code_lines, other_width, zero_offset,
    group_size: tl.constexpr, bits: tl.constexpr, column_tile: tl.constexpr, row_tile: tl.constexpr,
):  # fmt: skip
    matrix = tl.program_id(2).to(tl.int64)
    own = (tl.program_id(0) * row_tile + tl.arange(0, row_tile))[None, :].to(tl.int64)
    column = (tl.program_id(1) * column_tile + tl.arange(0, column_tile))[:, None].to(tl.int64)
    mask, row = (own < count) & (column < columns), first + own
    group, lines = matrix * (columns // group_size) + column // group_size, codes + matrix * code_lines * rows + row
    scale = tl.load(scales + group * rows + row, mask, 0).to(tl.float32)
    if bits == 0:  # ternary, with five base-3 digits in a byte
        place = column % 5
        power = tl.where(place < 2, 1 + 2 * place, tl.where(place == 2, 9, tl.where(place == 3, 27, 81)))
        code = tl.load(lines + column // 5 * rows, mask, 0).to(tl.int32) // power % 3
        negative = tl.load(others + group * rows + row, mask, 0).to(tl.float32)
        value = (code - 1).to(tl.float32) * tl.where(code > 1, scale, negative)
    else:
        zero = _code(others + group * other_width, 1, row, mask, bits) + zero_offset
        value = (_code(lines, rows, column, mask, bits) - zero) * scale
    tl.store(out + (matrix * columns + column) * count + own, value.to(out.dtype.element_ty), mask)


def dequantize(packed: Packed, dtype: torch.dtype, rows: range) -> Tensor:
    codes, scales, others = (packed.parts[name].contiguous() for name in packed.packing.parts)
    *batch, groups, height = scales.shape
    size = packed.scheme.group_size
    packing = packed.packing
    bits, offset = (int(packed.scheme.bits), packing.zero_offset) if isinstance(packing, BitPacking) else (0, 0)
    out = scales.new_empty(*batch, groups * size, len(rows), dtype=dtype)
    programs = (triton.cdiv(len(rows), _ROWS), triton.cdiv(groups * size, _COLUMNS), batch[0] if batch else 1)
    sizes = (height, groups * size, rows.start, len(rows), codes.shape[-2], others.shape[-1])
    with torch.cuda.device_of(codes):
        _dequantize[programs](codes, scales, others, out, *sizes, offset, size, bits, _COLUMNS, _ROWS)
    return out.mT
