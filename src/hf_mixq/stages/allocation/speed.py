"""What a plan costs in decoding time, for a runtime whose kernels differ far more than its types' sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hf_mixq.quant.knapsack import Costs, Integers, Solution, solve
from hf_mixq.stages.allocation.units import Unit

FAST_ENOUGH = 1.18  # against Q4_0. llama-quantize's 3- and 4-bit files take 1.08 to 1.29
KL_FOR_TIME = 0.1  # the most percent of KL to give for 1% of a CPU's time. It is little, since most users have a GPU
_STEPS, _HALVINGS = 4, 7


@dataclass(frozen=True)
class SpeedTrade:
    """Estimates, against the plan that ignores speed."""

    time_ratio: float
    kl_ratio: float


def kernel_times(units: Sequence[Unit], a_weight: Mapping[str, float], top_k: int, tied: bool) -> Costs:
    """[units, options], as shares of a token's time at Q4_0. It runs `top_k` experts, and no untied embedding."""
    times, total = np.zeros((len(units), max(len(unit.options) for unit in units))), 0
    for row, unit in enumerate(units):
        run = (layer for layer in unit.layers if layer.counts_as_active(top_k))
        total += (
            weights := sum(
                layer.weights for layer in run if layer.role != "embedding" or (tied and "per_layer" not in layer.name)
            )
        )
        times[row, : len(unit.options)] = [weights * a_weight[str(scheme)] for scheme in unit.options]
    return times / max(total, 1)


def _total(values: Costs, solution: Solution) -> float:
    return float(values[np.arange(len(values)), solution.choices].sum())


def solve_with_times(
    costs: Costs, sizes: Integers, budget: int, times: Costs, losses: Costs, usual: float
) -> tuple[Solution, SpeedTrade]:
    """`costs` are the losses, plus any penalties. `usual` is the time that other tools' files of this kind take."""
    plain, limit = solve(costs, sizes, budget), max(FAST_ENOUGH, usual)
    found = plain if _total(times, plain) <= limit else _hastened(plain, costs, sizes, budget, times, losses, limit)
    ratios = (_total(one, found) / before if (before := _total(one, plain)) else 1.0 for one in (times, losses))
    return found, SpeedTrade(*ratios)


def _hastened(
    best: Solution, costs: Costs, sizes: Integers, budget: int, times: Costs, losses: Costs, limit: float
) -> Solution:
    """Puts the lowest price on time that makes the plan fast enough."""
    low = high = 0.0
    # The highest price is the slope of loss × time ** KL_FOR_TIME. Its logarithm is concave, so each step lowers it.
    for _ in range(_STEPS):
        high = KL_FOR_TIME * _total(losses, best) / _total(times, best)
        best = solve(costs + high * times, sizes, budget)
        if _total(times, best) <= limit:
            break
    else:
        return best
    for _ in range(_HALVINGS):
        found = solve(costs + (price := (low + high) / 2) * times, sizes, budget)
        best, low, high = (found, low, price) if _total(times, found) <= limit else (best, price, high)
    return best
