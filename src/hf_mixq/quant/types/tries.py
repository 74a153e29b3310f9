"""Chooses, for each group of weights, the best of several ways to lay a type's levels over it."""

import functools

import torch
from torch import Tensor

from hf_mixq.quant.levels import IQ4_LEVELS
from hf_mixq.utils.devices import kernel_works

Tries = tuple[tuple[float, float], ...]  # each is a factor and a shift, which map a weight to a level


def best_levels(steps: Tensor, emphasis: Tensor, tries: Tries, top: int = 0) -> Tensor:
    """Returns the levels of the try that leaves the least error, once a scale has been fitted to them.

    The levels are 0 to `top`, and get an offset too. With a `top` of 0 they are those of IQ4, and get none.
    `steps` is [..., rows, groups, group size], and `emphasis` the same with one row.
    """
    table = _table(tries, steps.device)
    choose = compiled_choice if steps.is_cpu and _has_compiled_choice() else plain_choice
    factors, shifts = table[choose(steps, emphasis, table, top)].split(1, -1)
    return _levels(torch.addcmul(shifts, steps, factors), top)


@functools.cache
def _table(tries: Tries, device: torch.device) -> Tensor:
    return torch.tensor(tries, dtype=torch.float32, device=device)


def _levels(mapped: Tensor, top: int) -> Tensor:
    return mapped.round_().clamp_(0, top) if top else IQ4_LEVELS.round_(mapped)


def plain_choice(steps: Tensor, emphasis: Tensor, tries: Tensor, top: int) -> Tensor:
    shares = emphasis / emphasis.sum(-1, keepdim=True)

    def centred(values: Tensor) -> Tensor:
        return values - (values * shares).sum(-1, keepdim=True) if top else values

    weighted = centred(steps) * shares
    gains = []
    for factor, shift in tries:
        levels = centred(_levels(torch.addcmul(shift, steps, factor), top))
        overlap = (levels * weighted).sum(-1)
        gains.append(overlap.square_() / levels.square_().mul_(shares).sum(-1).clamp_min_(1e-12))
    return torch.stack(gains).max(0).indices


def compiled_choice(steps: Tensor, emphasis: Tensor, tries: Tensor, top: int) -> Tensor:
    from hf_mixq.quant.types.fit_numba import best_tries

    return best_tries(steps, emphasis, tries, top)


@functools.cache
def _has_compiled_choice() -> bool:
    steps = torch.arange(64.0, device="cpu").sin().view(2, 2, 16)
    given = (steps, torch.ones_like(steps[:1]), _table(((1, 7.5), (7, 7.5), (3, 7.5)), steps.device), 15)
    return kernel_works("Numba", lambda: compiled_choice(*given).equal(plain_choice(*given)), "fitting is slower")
