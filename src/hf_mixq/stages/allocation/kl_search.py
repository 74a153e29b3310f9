"""Finds the smallest plan whose measured KL stays under a limit, in a few measured runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hf_mixq.spec import MixqError, format_size
from hf_mixq.stages.allocation.allocator import Allocator
from hf_mixq.stages.allocation.plans import Plan, Sensitivities

MOST_RUNS = 3
_AIM = 0.9  # a run aims at this share of the limit, since the KL differs from one text to another
_NEAR_ENOUGH = 0.8  # a KL between this share of the limit and the limit ends the search
_LAST_AIM = 0.75  # the last run aims at this lower share of the limit if no earlier run stayed within the limit
_FIRST_RATIO = 1.1  # the assumed ratio of measured to predicted KL, until a run has measured it
_PRECISION = 1e-4


@dataclass(frozen=True)
class Trial:
    plan: Plan
    predicted: float
    measured: float


def search_for_kl(
    allocator: Allocator, predicted: Sensitivities, limit: float, run: Callable[[Plan], float]
) -> tuple[Plan, list[Trial]]:
    """Returns the smallest plan found within `limit`, and all trials. `run` rounds by a plan and measures its KL."""
    trials: list[Trial] = []

    def attempt(forecast: float) -> Trial | None:
        """Runs the smallest plan whose predicted KL is within `forecast`, unless that plan has been run."""
        plan = _smallest(allocator, predicted, forecast, limit)
        if any(trial.plan.choices == plan.choices for trial in trials):
            return None
        trials.append(Trial(plan, plan.cost(predicted), run(plan)))
        return trials[-1]

    def passing() -> list[Plan]:
        return [trial.plan for trial in trials if trial.measured <= limit]

    for number in range(1, MOST_RUNS + 1):
        aim = limit * (_LAST_AIM if number == MOST_RUNS and not passing() else _AIM)
        trial = attempt(_forecast(trials, aim))
        if not trial or _NEAR_ENOUGH * limit <= trial.measured <= limit:
            break
    if not passing():  # a forecast can be far off, so the largest plan is tried too
        attempt(-math.inf)
    if passing():
        return min(passing(), key=lambda plan: plan.file_bytes), trials
    best = min(trials, key=lambda trial: trial.measured)
    raise MixqError(
        f"max_kl={limit:g} was not reached. The best reachable KL found is {best.measured:.3g}, at "
        f"{format_size(best.plan.file_bytes)}. Raise max_kl, or allow wider `bits`. The measurement and each "
        "rounded plan stay in the cache, for the next run."
    )


def _forecast(trials: list[Trial], aim: float) -> float:
    """Returns the predicted KL that should measure as `aim`, by a power law through the two nearest trials."""
    usable = [trial for trial in trials if trial.predicted > 0 and trial.measured > 0]
    if not usable:
        return aim / _FIRST_RATIO
    nearest, *others = sorted(usable, key=lambda trial: abs(math.log(trial.measured / aim)))
    slope = 1.0
    if others and others[0].predicted != nearest.predicted:
        slope = math.log(others[0].measured / nearest.measured) / math.log(others[0].predicted / nearest.predicted)
    return nearest.predicted * (aim / nearest.measured) ** (1 / min(max(slope, 0.5), 1.5))


def _smallest(allocator: Allocator, predicted: Sensitivities, forecast: float, limit: float) -> Plan:
    """Bisects the budget for the smallest plan whose predicted KL is within `forecast`, or gives the largest."""
    target = {"label": f"KL {limit:g}", "max_kl": limit}
    low, high = allocator.problem.byte_range
    best = allocator.allocate(low, target)
    if best.cost(predicted) <= forecast:
        return best
    best = allocator.allocate(high, target)
    while high - low > max(_PRECISION * high, 1) and best.cost(predicted) <= forecast:
        middle = (low + high) // 2
        plan = allocator.allocate(middle, target)
        if plan.cost(predicted) <= forecast:
            high = middle
            best = plan
        else:
            low = middle
    return best
