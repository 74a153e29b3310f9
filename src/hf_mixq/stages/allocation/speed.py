"""Trades KL for decoding time, for a runtime whose types differ far more in speed than in size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hf_mixq.quant import Layer
from hf_mixq.quant.knapsack import Costs, Integers, Solution, solve
from hf_mixq.stages.allocation.units import Unit, option_table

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

    def is_multiplied(layer: Layer) -> bool:
        return layer.counts_as_active(top_k) and (layer.role != "embedding" or (tied and "per_layer" not in layer.name))

    weights = np.array([[sum(layer.weights for layer in unit.layers if is_multiplied(layer))] for unit in units])
    return weights * option_table(units, lambda _, scheme: time_per_weight[str(scheme)]) / max(weights.sum(), 1)


def _total(values: Costs, solution: Solution) -> float:
    return float(values[np.arange(len(values)), solution.choices].sum())


def solve_with_times(
    costs: Costs, sizes: Integers, budget: int, times: Costs, losses: Costs, usual: float
) -> tuple[Solution, SpeedTrade]:
    """Chooses the units' options within `budget`, and gives up some KL for speed if decoding would be too slow.

    It then adds price × time to the costs, at the lowest price that makes decoding fast enough, or else at the highest
    that `KL_FOR_TIME` allows. `losses` are the options' sensitivities, and `costs` are those plus any penalties.
    `usual` is the decoding time of other tools' comparable files, relative to Q4_0.
    """

    def is_fast(solution: Solution) -> bool:
        return _total(times, solution) <= max(FAST_ENOUGH, usual)

    plain = best = solve(costs, sizes, budget)
    low = high = 0.0
    # At the highest price, 1% of the time is worth KL_FOR_TIME percent of the loss. That price depends on the solution,
    # so it is found in steps. Each step lowers loss × time ** KL_FOR_TIME, whose logarithm is concave.
    for _ in range(_STEPS):
        if is_fast(best):
            break
        high = KL_FOR_TIME * _total(losses, best) / _total(times, best)
        best = solve(costs + high * times, sizes, budget)
    if high and is_fast(best):
        for _ in range(_HALVINGS):
            price = (low + high) / 2
            solution = solve(costs + price * times, sizes, budget)
            if is_fast(solution):
                best = solution
                high = price
            else:
                low = price

    def ratio(values: Costs) -> float:
        before = _total(values, plain)
        return _total(values, best) / before if before else 1.0

    return best, SpeedTrade(ratio(times), ratio(losses))
