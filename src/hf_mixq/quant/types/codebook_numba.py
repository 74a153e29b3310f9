"""Finds the nearest entries of a codebook, compiled for the CPU.

The two halves of an entry take few distinct values. So the errors of those are worked out first, and an entry's error
is then a single sum. The innermost loops run over a tile of vectors, so that they become vector instructions.
"""

import functools
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from hf_mixq.quant.search_numba import COMPILED, in_threads

_TILE = 64
_TILES_A_THREAD = 256  # with fewer, starting a thread takes longer than its work


@numba.njit(cache=True, **COMPILED)
def _nearest(steps: Any, weights: Any, halves: Any, pairs: Any, best: Any, first_tile: int, tile_step: int) -> None:
    """`halves` is [2, values of a half, its width], and `pairs` gives each entry's two rows of those."""
    _, count, width = halves.shape
    aims = np.zeros((2 * width, _TILE), np.float32)
    emphasis = np.zeros((2 * width, _TILE), np.float32)
    errors = np.zeros((2 * count, _TILE), np.float32)
    least = np.zeros(_TILE, np.float32)
    winners = np.zeros(_TILE, np.int32)
    for top in range(first_tile * _TILE, len(steps), tile_step * _TILE):
        size = min(_TILE, len(steps) - top)
        for lane in range(size):
            for place in range(2 * width):
                aims[place, lane] = steps[top + lane, place]
                emphasis[place, lane] = weights[top + lane, place]
        for half in range(2):
            for number in range(count):
                row = half * count + number
                for pair in range(0, width, 2):
                    a, b = halves[half, number, pair], halves[half, number, pair + 1]
                    place = half * width + pair
                    kept = np.float32(pair > 0)
                    for lane in range(_TILE):
                        first, second = aims[place, lane] - a, aims[place + 1, lane] - b
                        error = emphasis[place, lane] * first * first + emphasis[place + 1, lane] * second * second
                        errors[row, lane] = kept * errors[row, lane] + error
        least[:] = np.inf
        winners[:] = 0
        for entry in range(0, len(pairs), 4):  # four at a time saves loads and stores
            a, b, c, d = pairs[entry, 0], pairs[entry + 1, 0], pairs[entry + 2, 0], pairs[entry + 3, 0]
            e, f, g, h = pairs[entry, 1], pairs[entry + 1, 1], pairs[entry + 2, 1], pairs[entry + 3, 1]
            for lane in range(_TILE):
                front = min(errors[a, lane] + errors[e, lane], errors[b, lane] + errors[f, lane])
                lowest = min(front, min(errors[c, lane] + errors[g, lane], errors[d, lane] + errors[h, lane]))
                winners[lane] = np.int32(entry) if lowest < least[lane] else winners[lane]
                least[lane] = min(lowest, least[lane])
        for lane in range(size):
            entry = winners[lane]
            for _ in range(3):
                entry += errors[pairs[entry, 0], lane] + errors[pairs[entry, 1], lane] > least[lane]
            best[top + lane] = entry


@functools.cache
def _halves(grid: Tensor) -> tuple[Any, Any]:
    found = [np.unique(half, axis=0, return_inverse=True) for half in np.split(grid.numpy(), 2, 1)]
    count = max(len(values) for values, _ in found)
    halves = np.stack([np.resize(values, (count, values.shape[1])) for values, _ in found])
    pairs = np.stack([half * count + places.ravel() for half, (_, places) in enumerate(found)], 1)
    return halves, pairs.astype(np.uint32)


def nearest_entries(steps: Tensor, weights: Tensor, grid: Tensor) -> Tensor:
    """Returns the index in `grid` of the entry with the least weighted error, for each row of `steps`."""
    best = torch.empty(len(steps), dtype=torch.long, device=steps.device)
    arrays = [tensor.detach().contiguous().numpy() for tensor in (steps, weights)]
    in_threads(
        functools.partial(_nearest, *arrays, *_halves(grid), best.numpy()), len(steps) // (_TILE * _TILES_A_THREAD)
    )
    return best
