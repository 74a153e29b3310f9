"""The search for scales over a block of columns, as one GPU launch. A Triton program tries all candidates of a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mixq.quant.levels import IQ4_CODES, IQ4_NEAREST
from hf_mixq.quant.steps import COLUMN_BLOCK
from hf_mixq.quant.tensors import constants

_VALUES_A_WARP = 1024  # that is 32 registers of each thread

# Triton reads annotations as its own types, so the kernels have none.


@triton.jit
def _level(aims, inverse, lowest, highest, offset, table, has_table: tl.constexpr):  # type: ignore[no-untyped-def]
    steps = tl.minimum(tl.maximum((aims - offset) * inverse, lowest), highest)
    return tl.load(table + (2 * steps + 256).to(tl.int32)) if has_table else tl.floor(steps + 0.5)


@triton.jit(do_not_specialize=["columns", "rows", "operand_step", "is_sweep"])
def _search(  # type: ignore[no-untyped-def]
    targets, shares, variances, operands, values, codes, best, table, table_codes, columns, rows, operand_step,
    is_sweep, has_table: tl.constexpr, size: tl.constexpr, candidates: tl.constexpr, lanes: tl.constexpr,
    most: tl.constexpr,
):  # fmt: skip
    row, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    every, within, lane = tl.arange(0, most), tl.arange(0, size), tl.arange(0, lanes)
    step = operand_step.to(tl.int64)
    moves = tl.zeros((most,), tl.float32)
    for first in range(0, columns, size):
        own = matrix * columns + first + within
        at = own * rows + row
        old, weights = tl.load(values + at), tl.load(variances + own)
        starts = tl.load(targets + at)
        if size < most:
            earlier = tl.load(shares + own[:, None] * columns + every[None, :], every[None, :] < first, 0)
            starts -= tl.sum(earlier * moves[None, :], 1)
        group = (matrix * columns + first) // size
        # The spare lanes repeat the last candidate, and so never win.
        grid = operands + (group * candidates + tl.minimum(lane, candidates - 1)) * rows + row
        scale, inverse, offset = tl.load(grid), tl.load(grid + step), tl.load(grid + 4 * step)
        lowest, highest = tl.load(grid + 2 * step), tl.load(grid + 3 * step)

        aims = (old + starts)[None, :] + tl.zeros((lanes, size), tl.float32)
        for column in range(size):
            aim = tl.sum(tl.where(within[None, :] == column, aims, 0.0), 1)
            value = _level(aim, inverse, lowest, highest, offset, table, has_table) * scale + offset
            move = value - tl.sum(tl.where(within == column, old, 0.0), 0)
            aims -= move[:, None] * tl.load(shares + own * columns + first + column)[None, :]
        # A column's aim no longer changes after its own step, so all can be rounded again at once.
        levels = _level(aims, inverse[:, None], lowest[:, None], highest[:, None], offset[:, None], table, has_table)
        tried = levels * scale[:, None] + offset[:, None]
        costs = tl.sum((aims - tried) * (aims - tried) * weights[None, :], 1)
        winner = tl.argmin(costs, 0)
        if is_sweep:
            winner = tl.where(tl.min(costs, 0) < tl.sum(starts * starts * weights, 0), winner, -1)

        has_won = (lane == winner)[:, None]
        new = tl.where(winner >= 0, tl.sum(tl.where(has_won, tried, 0.0), 0), old)
        if has_table:
            code = tl.load(table_codes + (2 * tl.sum(tl.where(has_won, levels, 0.0), 0) + 256).to(tl.int32))
        else:
            code = tl.sum(tl.where(has_won, levels - lowest[:, None], 0.0), 0)
        tl.debug_barrier()  # another warp may not have read the old values yet
        tl.store(values + at, new)
        tl.store(codes + at, code.to(tl.int32).to(tl.uint8), tl.zeros_like(within) + winner >= 0)
        tl.store(best + group * rows + row, winner.to(tl.int64))
        if size < most:
            moves += tl.sum(tl.where(every[None, :] == (first + within)[:, None], (new - old)[:, None], 0.0), 0)


def search(tensors: tuple[Tensor, ...], is_sweep: bool, has_table: bool) -> None:
    targets, _, _, operands, *_ = tensors
    matrices, columns, rows = targets.shape
    groups, candidates = operands.shape[2:4]
    size = columns // groups
    lanes = triton.next_power_of_2(candidates)
    tables = (constants(table, targets.device) for table in (IQ4_NEAREST, IQ4_CODES))
    with torch.cuda.device_of(targets):
        _search[rows, matrices](
            *tensors, *tables, columns, rows, operands.stride(0), int(is_sweep), has_table, size, candidates, lanes,
            COLUMN_BLOCK, num_warps=max(size * lanes // _VALUES_A_WARP, 1),
        )  # fmt: skip
