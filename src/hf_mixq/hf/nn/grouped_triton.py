"""Multiplies each expert's rows by its matrix in one GPU launch, without reading the row counts back to the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS, _DEPTH = 64, 128, 32  # one Triton program's output tile, and its step through the inner dimension


@triton.jit
def _product(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    rows, matrices, ends, out, count, depth, width, matrix_step, depth_step, width_step,
    slots: tl.constexpr, row_tile: tl.constexpr, column_tile: tl.constexpr, depth_tile: tl.constexpr,
):  # fmt: skip
    every = tl.arange(0, slots)
    stops = tl.load(ends + every, every < count, 0)
    starts = tl.load(ends + every - 1, (every > 0) & (every < count), 0)
    tiles = (stops - starts + row_tile - 1) // row_tile
    passed, tile = tl.cumsum(tiles, 0), tl.program_id(0)
    expert = tl.sum((passed <= tile).to(tl.int32), 0)
    if expert < count:  # the grid is sized for the worst case, in which every expert's last tile has one row
        is_own = every == expert
        first = tl.sum(tl.where(is_own, starts + (tile - passed + tiles) * row_tile, 0), 0)
        row = (first + tl.arange(0, row_tile))[:, None].to(tl.int64)
        column = (tl.program_id(1) * column_tile + tl.arange(0, column_tile))[None, :].to(tl.int64)
        has_row, has_column = row < tl.sum(tl.where(is_own, stops, 0), 0), column < width
        matrix = matrices + expert.to(tl.int64) * matrix_step + column * width_step
        total = tl.zeros((row_tile, column_tile), tl.float32)
        for start in range(0, depth, depth_tile):
            inner = start + tl.arange(0, depth_tile)
            left = tl.load(rows + row * depth + inner[None, :], has_row & (inner[None, :] < depth), 0)
            right = tl.load(matrix + inner[:, None] * depth_step, has_column & (inner[:, None] < depth), 0)
            total = tl.dot(left, right, total)
        tl.store(out + row * width + column, total.to(out.dtype.element_ty), has_row & has_column)


def product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    count, depth, width = matrices.shape
    out = rows.new_empty(len(rows), width)
    programs = (len(rows) // _ROWS + min(count, len(rows)), triton.cdiv(width, _COLUMNS))
    sizes = (count, depth, width, *matrices.stride(), triton.next_power_of_2(count), _ROWS, _COLUMNS, _DEPTH)
    with torch.cuda.device_of(rows):
        _product[programs](rows.contiguous(), matrices, ends.contiguous(), out, *sizes)
    return out
