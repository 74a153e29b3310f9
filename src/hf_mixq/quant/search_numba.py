"""The search for scales over a block of columns, compiled for the CPU.

The innermost loops run over lanes, so that they become vector instructions. A lane is one row with one candidate.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from hf_mixq.quant.levels import IQ4_TABLE

_TILE = 32  # rows at a time; their lanes then fit in the first-level cache
_TILES_A_THREAD = 16  # with fewer, starting a thread takes longer than its work
_IQ4 = np.array(IQ4_TABLE, np.float32)
_IQ4_MIDDLES = (_IQ4[1:] + _IQ4[:-1]) / 2
COMPILED: dict[str, Any] = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}


@numba.njit(inline="always", **COMPILED)
def iq4_level(steps: Any) -> Any:
    level = _IQ4[0]
    for place in range(15):  # comparisons are vectorized, and a lookup would not be
        level = _IQ4[place + 1] if steps >= _IQ4_MIDDLES[place] else level
    return level


@numba.njit(inline="always", **COMPILED)
def _subtract_shares(aims: Any, shares: Any, first: int, moves: Any, count: int) -> None:
    """Subtracts from `aims` the first `count` rows of `moves`, each times its entry of `shares` from `first` on.

    Rows go four at a time, which saves loads and stores. The shares past `count` are zero.
    """
    for row in range(0, count, 4):
        a, b, c, d = shares[first + row], shares[first + row + 1], shares[first + row + 2], shares[first + row + 3]
        for lane in range(len(aims)):
            aims[lane] -= (a * moves[row, lane] + b * moves[row + 1, lane]) + (
                c * moves[row + 2, lane] + d * moves[row + 3, lane]
            )


@numba.njit(inline="always", **COMPILED)
def _try_candidates(
    starts: Any, old: Any, shares: Any, variances: Any, first: int, grids: Any, has_table: bool, work: Any
) -> None:
    """Runs GPTQ's steps over one group in every lane. `work` gets each column's move, and in its last row the cost."""
    size, lanes = len(starts), work.shape[1]
    aims, before, costs = work[size], work[size + 1], work[size + 2]
    costs[:] = 0
    for column in range(size):
        for lane in range(0, lanes, _TILE):
            some_aims, some_before = aims[lane : lane + _TILE], before[lane : lane + _TILE]
            for row in range(_TILE):
                some_before[row] = old[column, row]
                some_aims[row] = old[column, row] + starts[column, row]
        _subtract_shares(aims, shares[first + column], first, work, column)
        variance = variances[first + column]
        moves = work[column]
        for lane in range(lanes):
            moves[lane] = (aims[lane] - grids[4, lane]) * grids[1, lane]
        if has_table:
            for lane in range(lanes):
                moves[lane] = iq4_level(moves[lane])
        else:
            for lane in range(lanes):
                moves[lane] = min(max(np.rint(moves[lane]), grids[2, lane]), grids[3, lane])
        for lane in range(lanes):
            value = moves[lane] * grids[0, lane] + grids[4, lane]
            costs[lane] += variance * (aims[lane] - value) * (aims[lane] - value)
            moves[lane] = value - before[lane]


@numba.njit(cache=True, **COMPILED)
def _search(
    targets: Any, shares: Any, variances: Any, operands: Any, values: Any, codes: Any, best: Any,
    is_sweep: bool, has_table: bool, first_tile: int, tile_step: int,
) -> None:  # fmt: skip
    matrices, columns, rows = targets.shape
    groups, candidates = operands.shape[2:4]
    size = columns // groups
    tiles = (rows + _TILE - 1) // _TILE
    grids = np.zeros((5, candidates * _TILE), np.float32)
    work = np.zeros((size + 3, candidates * _TILE), np.float32)
    moves = np.zeros((columns, _TILE), np.float32)
    starts = np.zeros((size, _TILE), np.float32)
    old = np.zeros((size, _TILE), np.float32)
    least = np.zeros(_TILE, np.float32)
    for tile in range(first_tile, matrices * tiles, tile_step):
        matrix, top = tile // tiles, tile % tiles * _TILE
        count = min(_TILE, rows - top)
        for group in range(groups):
            first = group * size
            least[:] = 0 if is_sweep else np.inf
            for column in range(size):
                given, held = targets[matrix, first + column, top:], values[matrix, first + column, top:]
                for row in range(count):
                    starts[column, row] = given[row]
                    old[column, row] = held[row]
                _subtract_shares(starts[column], shares[matrix, first + column], 0, moves, first)
                for row in range(_TILE):
                    least[row] += variances[matrix, first + column] * starts[column, row] * starts[column, row]
            for operand in range(5):
                for candidate in range(candidates):
                    given, lanes = (
                        operands[operand, matrix, group, candidate, top:],
                        grids[operand, candidate * _TILE :],
                    )
                    for row in range(count):
                        lanes[row] = given[row]
            _try_candidates(starts, old, shares[matrix], variances[matrix], first, grids, has_table, work)

            for row in range(count):
                winner = -1 if is_sweep else 0
                for candidate in range(candidates):
                    cost = work[size + 2, candidate * _TILE + row]
                    winner = candidate if cost < least[row] else winner
                    least[row] = min(cost, least[row])
                best[matrix, group, top + row] = winner
                if winner < 0:
                    moves[first : first + size, row] = 0
                    continue
                lane = winner * _TILE + row
                scale, inverse, lowest, highest, offset = grids[:, lane]
                for column in range(size):
                    moves[first + column, row] = work[column, lane]
                    steps = (old[column, row] + work[column, lane] - offset) * inverse
                    if has_table:
                        code = 0
                        for middle in _IQ4_MIDDLES:
                            code += steps >= middle
                        level = _IQ4[code]
                    else:
                        level = min(max(np.rint(steps), lowest), highest)
                        code = int(level - lowest)
                    codes[matrix, first + column, top + row] = code
                    values[matrix, first + column, top + row] = level * scale + offset


def search(tensors: tuple[Tensor, ...], is_sweep: bool, has_table: bool) -> None:
    matrices, _, rows = tensors[0].shape
    arrays = [tensor.numpy() for tensor in tensors]
    in_threads(partial(_search, *arrays, is_sweep, has_table), matrices * rows // (_TILE * _TILES_A_THREAD))


def in_threads(kernel: Callable[[int, int], None], most: int) -> None:
    """Calls `kernel` with each thread's number and the number of threads, which is torch's, up to `most`."""
    threads = min(torch.get_num_threads(), most)
    if threads <= 1:
        kernel(0, 1)
        return
    # Numba's own pool of threads would not survive the forks in which rehearsals run.
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(kernel, range(threads), [threads] * threads))
