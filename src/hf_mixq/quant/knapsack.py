"""Solves the multiple-choice knapsack problem, given a table of costs and a table of sizes.

It chooses one column in each row, so that the total cost is least and the total size is within a budget.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Costs = NDArray[np.float64]
Integers = NDArray[np.int64]

# Past the next two limits, the exact search is given up. The answer is then the one from the Lagrange multiplier, with
# a bound on how far that is from the optimum.
_MOST_EXACT_ROWS = 3000
_MOST_STATES = 20_000_000
_TOP_UPS = 16
_WIDE_GAP = 0.002
_MOST_BRANCHINGS = 3


@dataclass(frozen=True)
class Solution:
    choices: Integers
    gap: float  # the cost is at most this share above the optimum; 0 when it is proven optimal


def solve(costs: Costs, sizes: Integers, budget: int, branchings: int = _MOST_BRANCHINGS) -> Solution:
    """Chooses a column for each row of `costs` and `sizes`, with the least total cost within `budget`.

    An infinite cost marks a column that its row may not take. The rows' smallest choices together must fit the budget.
    """
    rows = np.arange(len(costs))
    allowed = np.isfinite(costs)
    cheapest = _least(sizes, costs == costs.min(1, keepdims=True))
    if sizes[rows, cheapest].sum() <= budget:
        return Solution(cheapest, 0.0)

    # A Lagrange multiplier on the bytes makes the rows independent. Find the lowest at which their choices fit.
    extra, spare = _above_smallest(sizes, budget, allowed)
    fitting = _least(costs, allowed & (extra == 0))
    overflowing = cheapest
    high = 2 * float(np.ptp(costs[allowed])) + 1e-300
    low = high * 1e-40
    for _ in range(40):
        multiplier = float(np.sqrt(low) * np.sqrt(high))
        choices = (costs + multiplier * extra).argmin(1)
        if extra[rows, choices].sum() <= spare:
            high = multiplier
            fitting = choices
        else:
            low = multiplier
            overflowing = choices

    choices = _top_up(costs, extra, spare, fitting, overflowing)
    penalized = costs + high * extra
    lowest = penalized.min(1)
    total = costs[rows, choices].sum()
    gap = max(total - (lowest.sum() - high * spare), 0.0)  # how far the cost is above the Lagrangian lower bound
    if branchings and gap > _WIDE_GAP * total:
        torn = int((extra[rows, overflowing] - extra[rows, fitting]).argmax())
        return _branch(costs, extra, spare, torn, extra[torn] > extra[torn, fitting[torn]], branchings - 1)
    exact = _search(costs, extra, spare, penalized - lowest[:, None], gap + 1e-9 * lowest.sum())
    return Solution(choices, gap / total) if exact is None else Solution(exact, 0.0)


def _branch(
    costs: Costs, sizes: Integers, budget: int, row: int, is_larger: NDArray[np.bool_], branchings: int
) -> Solution:
    """Solves twice, with only the smaller choices of `row` and with only its larger ones, and keeps the better answer.

    `sizes` are counted from each row's smallest choice. This is needed when one row's choices differ hugely in size: an
    embedding's next larger scheme can take the bytes of dozens of layers. No Lagrange multiplier then fills the budget,
    and the lower bound on the cost is too loose for the exact search.
    """
    branches = []
    for barred in (is_larger, ~is_larger):
        part = costs.copy()
        part[row, barred] = np.inf
        if (sizes[row, np.isfinite(part[row])] <= budget).any():
            solution = solve(part, sizes, budget, branchings)
            branches.append((costs[np.arange(len(costs)), solution.choices].sum(), solution))
    total, best = min(branches, key=lambda pair: pair[0])
    bound = min(cost * (1 - solution.gap) for cost, solution in branches)
    return Solution(best.choices, 1 - bound / total if bound < total else 0.0)


def _least(values: Costs | Integers, among: NDArray[np.bool_]) -> Integers:
    return np.where(among, values, np.inf).argmin(1)


def _above_smallest(sizes: Integers, budget: int, among: NDArray[np.bool_]) -> tuple[Integers, int]:
    """Returns the sizes counted from each row's smallest choice, and the budget that those choices leave."""
    smallest = sizes.min(1, keepdims=True, where=among, initial=sizes.max())
    return np.where(among, sizes - smallest, 0), budget - int(smallest.sum())


def _top_up(costs: Costs, sizes: Integers, budget: int, fitting: Integers, overflowing: Integers) -> Integers:
    """Spends the part of the budget that the choices in `fitting` leave unused.

    Rows first move to their choice in `overflowing`, where that fits. After that, the single change that fits and saves
    the most cost is made, up to `_TOP_UPS` times.
    """
    rows = np.arange(len(costs))
    choices = fitting.copy()
    left = budget - sizes[rows, choices].sum()
    for row in np.flatnonzero(fitting != overflowing):
        step = sizes[row, overflowing[row]] - sizes[row, choices[row]]
        if step <= left:
            choices[row] = overflowing[row]
            left -= step
    for _ in range(_TOP_UPS):
        steps = sizes - sizes[rows, choices][:, None]
        gains = np.where(steps <= left, costs[rows, choices][:, None] - costs, 0.0)
        best = np.unravel_index(gains.argmax(), gains.shape)
        if gains[best] <= 0:
            break
        choices[best[0]] = best[1]
        left -= steps[best]
    return choices


def _search(costs: Costs, sizes: Integers, budget: int, regrets: Costs, margin: float) -> Integers | None:
    """Finds the optimum by dynamic programming over undominated (size, cost) pairs; None if there are too many.

    Sizes are whole bytes, so rounding can't overspend the budget. A choice's regret is how far its cost + Lagrange
    multiplier × size is above the least in its row. Any answer costs at least the Lagrangian lower bound plus its
    regrets, so the regrets of an answer that beats the known one sum to under `margin`.
    """
    open_columns = regrets <= margin
    choices = regrets.argmin(1)
    free = np.flatnonzero(open_columns.sum(1) > 1)
    if len(free) > _MOST_EXACT_ROWS:
        return None
    sizes, budget = _above_smallest(sizes, budget, open_columns)
    size = np.zeros(1, np.int64)
    cost = np.zeros(1)
    regret = np.zeros(1)
    trail = []
    states = 0
    for row in free:
        columns = np.flatnonzero(open_columns[row])
        size = (size[:, None] + sizes[row, columns]).ravel()
        cost = (cost[:, None] + costs[row, columns]).ravel()
        regret = (regret[:, None] + regrets[row, columns]).ravel()
        states += len(size)
        if states > _MOST_STATES:
            return None
        kept = np.flatnonzero((size <= budget) & (regret <= margin))
        kept = kept[np.lexsort((cost[kept], size[kept]))]
        kept = kept[cost[kept] < np.minimum.accumulate(np.r_[np.inf, cost[kept]])[:-1]]
        size, cost, regret = size[kept], cost[kept], regret[kept]
        trail.append((row, columns, kept))
    state = int(cost.argmin())
    for row, columns, kept in reversed(trail):
        state, column = divmod(int(kept[state]), len(columns))
        choices[row] = columns[column]
    return choices


class Relaxation:
    """Bounds the least cost of any set of rows at any budget, by letting a row stop between two of its choices."""

    def __init__(self, costs: Costs, sizes: Integers) -> None:
        self._first_costs = np.zeros(len(costs))
        steps = []
        for row in range(len(costs)):
            hull = _lower_hull(costs[row], sizes[row])
            self._first_costs[row] = hull[0][1]
            for (size, cost), (next_size, next_cost) in itertools.pairwise(hull):
                steps.append((row, next_size - size, cost - next_cost))
        steps.sort(key=lambda step: -step[2] / step[1])
        rows, self._added, self._gains = np.array(steps).reshape(-1, 3).T
        self._rows = rows.astype(np.int64)

    def at(self, among: NDArray[np.bool_], spare: NDArray[Any], weights: Costs) -> tuple[Costs, Costs]:
        """Spends each amount in `spare` on the rows `among`, beyond their smallest choices.

        It returns their cost, and the bytes that were added, with each row's counted `weights` times.
        """
        taken = among[self._rows]
        added = np.r_[0, self._added[taken].cumsum()]
        gains = np.r_[0, self._gains[taken].cumsum()]
        weighted = np.r_[0, (self._added * weights[self._rows])[taken].cumsum()]
        cost = np.maximum(self._first_costs[among].sum() - np.interp(spare, added, gains), 0)
        return cost, np.interp(spare, added, weighted)


def _lower_hull(costs: Costs, sizes: Integers) -> list[tuple[int, float]]:
    """Returns the (size, cost) of the choices that some Lagrange multiplier would take, from the smallest up."""
    hull: list[tuple[int, float]] = []
    allowed = np.isfinite(costs)
    for size, cost in sorted(zip(sizes[allowed].tolist(), costs[allowed].tolist(), strict=True)):
        if hull and cost >= hull[-1][1]:
            continue
        while len(hull) > 1:
            (first_size, first_cost), (last_size, last_cost) = hull[-2:]
            if (first_cost - last_cost) * (size - last_size) > (last_cost - cost) * (last_size - first_size):
                break
            hull.pop()
        hull.append((size, cost))
    return hull
