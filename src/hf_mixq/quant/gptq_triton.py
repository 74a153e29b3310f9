"""The sequential steps of GPTQ as one GPU launch for a block of columns, not five for each column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mixq.quant.scheme import Grid, Scheme
from hf_mixq.quant.types.ternary import Ternary

_ROWS_A_PROGRAM = 8  # one warp then holds a whole block in its registers


@triton.jit(do_not_specialize=["count", "rows", "top"])
def _steps(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    targets, shares, scales, zeros, rounded, count, rows, top, ternary: tl.constexpr, most: tl.constexpr,
    tile: tl.constexpr,
):  # fmt: skip
    matrix = tl.program_id(1).to(tl.int64)
    columns, mine = tl.arange(0, most), tl.program_id(0) * tile + tl.arange(0, tile)
    real, first = mine < rows, matrix * count * rows + mine
    waiting = tl.load(targets + first[None, :] + columns[:, None] * rows, (columns < count)[:, None] & real[None, :], 0)
    for column in range(count):
        at = first + column * rows
        target = tl.sum(tl.where(columns[:, None] == column, waiting, 0.0), 0)
        scale, zero = tl.load(scales + at, real, 0), tl.load(zeros + at, real, 0)
        if ternary:
            level = tl.where(target > scale / 2, 1.0, 0.0) - tl.where(target < -zero / 2, 1.0, 0.0)
            value, code = level * tl.where(level > 0, scale, zero), level + 1
        else:
            level = tl.floor(tl.where(scale == 0, 0.0, target / scale) + 0.5)
            level = tl.minimum(tl.maximum(level, -zero), top - zero)
            value, code = level * scale, level + zero
        tl.store(targets + at, code, real)
        tl.store(rounded + at, value, real)
        share = tl.load(shares + (matrix * count + column) * count + columns, columns < count, 0)
        waiting -= share[:, None] * value[None, :]


def round_block(targets: Tensor, shares: Tensor, scheme: Scheme, grid: Grid, most: int) -> tuple[Tensor, Tensor]:
    """Codes and rounded values for at most `most` columns. Tensors are [..., columns, rows]."""
    codes = targets.clone(memory_format=torch.contiguous_format)
    rounded, (count, rows) = torch.empty_like(codes), codes.shape[-2:]
    programs = (triton.cdiv(rows, _ROWS_A_PROGRAM), codes.numel() // (count * rows))
    is_ternary = isinstance(scheme, Ternary)
    scales, zeros = grid[0], grid[1] if is_ternary else -grid[1]
    given = (codes, shares.mT.contiguous(), scales.contiguous(), zeros.contiguous(), rounded)
    with torch.cuda.device(codes.device if codes.is_cuda else -1):
        _steps[programs](*given, count, rows, 2 ** int(scheme.bits) - 1, is_ternary, most, _ROWS_A_PROGRAM, num_warps=1)
    return codes, rounded
