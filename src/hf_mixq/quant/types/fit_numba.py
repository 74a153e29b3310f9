"""Tries several grids on each group of weights, compiled for the CPU. The innermost loops run over a group."""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from hf_mixq.quant.search_numba import COMPILED, in_threads, iq4_level

_WEIGHTS_A_THREAD = 1 << 16  # with fewer, starting a thread takes longer than its work


@numba.njit(cache=True, **COMPILED | {"fastmath": {"contract", "reassoc"}})
def _best_tries(
    steps: Any, emphasis: Any, tries: Any, top: Any, best: Any, first_row: int, row_step: int
) -> None:  # fmt: skip
    matrices, rows, groups, size = steps.shape
    levels = np.zeros(size, np.float32)
    weighted = np.zeros(size, np.float32)
    zero = np.float32(0)
    for number in range(first_row, matrices * rows, row_step):
        matrix, row = number // rows, number % rows
        for group in range(groups):
            given, weights = steps[matrix, row, group], emphasis[matrix, group]
            total = mean = zero
            for place in range(size):
                total += weights[place]
                mean += weights[place] * given[place]
            mean = mean / total if top else zero
            for place in range(size):
                weighted[place] = weights[place] * (given[place] - mean)
            most = np.float32(-1)
            winner = 0
            for candidate in range(len(tries)):
                factor, shift = tries[candidate, 0], tries[candidate, 1]
                middle = overlap = energy = zero
                if top:
                    for place in range(size):
                        levels[place] = min(max(np.rint(given[place] * factor + shift), zero), top)
                        middle += weights[place] * levels[place]
                    middle /= total
                else:
                    for place in range(size):
                        levels[place] = iq4_level(given[place] * factor)
                for place in range(size):
                    level = levels[place] - middle
                    overlap += weighted[place] * level
                    energy += weights[place] * level * level
                gain = overlap * overlap / max(energy, np.float32(1e-12) * total)
                winner = candidate if gain > most else winner
                most = max(gain, most)
            best[matrix, row, group] = winner


def best_tries(steps: Tensor, emphasis: Tensor, tries: Tensor, top: int) -> Tensor:
    best = torch.empty(steps.shape[:-1], dtype=torch.long, device=steps.device)
    by_matrix = emphasis.expand_as(steps[..., :1, :, :]).reshape(-1, *steps.shape[-2:])
    arrays = [
        tensor.detach().contiguous().numpy() for tensor in (steps.reshape(-1, *steps.shape[-3:]), by_matrix, tries)
    ]
    kernel = partial(_best_tries, *arrays, np.float32(top), best.view(-1, *best.shape[-2:]).numpy())
    in_threads(kernel, steps.numel() // _WEIGHTS_A_THREAD)
    return best
