"""Trades KL for decoding time, for a runtime whose types differ far more in speed than in size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hf_mixq.quant.knapsack import Costs, Integers, Solution, solve
from hf_mixq.stages.allocation.units import Unit

# A plan is fast enough if its decoding time is within this many times Q4_0's. For comparison, llama-quantize's 3- and
# 4-bit files take 1.08 to 1.29 times Q4_0's.
FAST_ENOUGH = 1.18
KL_FOR_TIME = 0.1  # the most KL, in percent, to give up for 1% of CPU time. It is small, since most users have a GPU
_STEPS = 4
_HALVINGS = 7


@dataclass(frozen=True)
class SpeedTrade:
    """Holds the estimated time and KL, relative to the plan that ignores speed."""

    time_ratio: float
    kl_ratio: float


def kernel_times(units: Sequence[Unit], time_per_weight: Mapping[str, float], top_k: int, tied: bool) -> Costs:
    """Returns decoding times as [units, options], in shares of the whole model's time for a token at Q4_0.

    A token runs `top_k` experts. An embedding is only looked up, so it counts only if it is also the head.
    """
    times = np.zeros((len(units), max(len(unit.options) for unit in units)))
    total = 0
    for row, unit in enumerate(units):
        active = (layer for layer in unit.layers if layer.counts_as_active(top_k))
        weights = sum(
            layer.weights for layer in active if layer.role != "embedding" or (tied and "per_layer" not in layer.name)
        )
        total += weights
        times[row, : len(unit.options)] = [weights * time_per_weight[str(scheme)] for scheme in unit.options]
    return times / max(total, 1)


def _total(values: Costs, solution: Solution) -> float:
    return float(values[np.arange(len(values)), solution.choices].sum())


def solve_with_times(
    costs: Costs, sizes: Integers, budget: int, times: Costs, losses: Costs, usual: float
) -> tuple[Solution, SpeedTrade]:
    """Chooses the units' options within `budget`, and gives up some KL for speed if decoding would be too slow.

    `losses` are the options' sensitivities, and `costs` are those plus any penalties. `usual` is the decoding time of
    other tools' comparable files, relative to Q4_0.
    """
    plain = solve(costs, sizes, budget)
    limit = max(FAST_ENOUGH, usual)
    chosen = plain if _total(times, plain) <= limit else _hastened(plain, costs, sizes, budget, times, losses, limit)

    def ratio(values: Costs) -> float:
        before = _total(values, plain)
        return _total(values, chosen) / before if before else 1.0

    return chosen, SpeedTrade(ratio(times), ratio(losses))


def _hastened(
    best: Solution, costs: Costs, sizes: Integers, budget: int, times: Costs, losses: Costs, limit: float
) -> Solution:
    """Solves again with price × time added to the costs, at the lowest price that brings the time within `limit`.

    If no price that `KL_FOR_TIME` allows does so, it returns the solution at the highest such price.
    """
    low = high = 0.0
    # At the highest price, 1% of the time is worth KL_FOR_TIME percent of the loss. That price depends on the solution,
    # so it is found in steps. Each step lowers loss × time ** KL_FOR_TIME, whose logarithm is concave.
    for _ in range(_STEPS):
        high = KL_FOR_TIME * _total(losses, best) / _total(times, best)
        best = solve(costs + high * times, sizes, budget)
        if _total(times, best) <= limit:
            break
    else:
        return best
    for _ in range(_HALVINGS):
        price = (low + high) / 2
        solution = solve(costs + price * times, sizes, budget)
        if _total(times, solution) <= limit:
            best = solution
            high = price
        else:
            low = price
    return best
