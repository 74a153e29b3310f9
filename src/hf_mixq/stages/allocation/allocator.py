"""Chooses a scheme for each unit."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hf_mixq.quant import FLOAT, Scheme
from hf_mixq.quant.knapsack import Costs, Integers, Solution, solve
from hf_mixq.stages.allocation.plans import Plan, Problem, Sensitivities
from hf_mixq.stages.allocation.sides import NOTICEABLE_KL, Budgets
from hf_mixq.stages.allocation.speed import kernel_times, solve_with_times
from hf_mixq.stages.allocation.units import Unit, option_table

_UNSPENT = 0.001  # the share of its budget that a preset may leave unused
_EMBEDDING_BITS = 3  # with fewer bits, a few rare tokens lose their meaning, which a mean KL hardly shows


class Allocator:
    """Picks one scheme for each unit so that the total cost is least within a budget."""

    def __init__(self, problem: Problem, sensitivities: Sensitivities) -> None:
        self.problem = problem
        self._sensitivities = sensitivities
        self._padded = Allocator(problem.padded, sensitivities) if problem.padded else None
        units = problem.budgeted
        self.costs = option_table(units, sensitivities.of, np.inf)
        self.sizes = option_table(units, Unit.stored_bytes)
        self.are_harsh = option_table(units, self._is_harsh)
        missing = option_table(units, self._bits_under_floors, np.inf)
        self.shortfalls = missing - missing.min(1, keepdims=True)  # a unit's best option counts as no shortfall
        times = problem.rules.runtime.kernel_times
        self.times = kernel_times(units, times, problem.top_k, problem.tied) if problem.rules.weighs_speed else None

    def _is_harsh(self, unit: Unit, scheme: Scheme) -> bool:
        return unit.layers[0].role == "embedding" and not self.problem.tied and scheme.bits < _EMBEDDING_BITS

    def _bits_under_floors(self, unit: Unit, scheme: Scheme) -> int:
        floors = self.problem.rules.floors
        floored = (layer for layer in unit.layers if layer.role in floors)
        return sum(max(floors[layer.role] - int(scheme.bits), 0) * layer.weights for layer in floored)

    def allocate(self, budget_bytes: int, target: Mapping[str, Any]) -> Plan:
        """Returns the plan of least cost within `budget_bytes`, or within the target's two memories if it has those.

        All experts in a file have the same inner width, so it solves once with padded experts and once without.
        """
        plans = []
        if target.get("target_ram"):
            budgets = Budgets(target["target_vram"] or 0, target["target_ram"])
            for allocator in filter(None, (self, self._padded)):
                if allocator.problem.sides.fits(budgets):
                    plans.append(allocator.solve_sides(budgets, budget_bytes, target))
        else:
            if not self._padded or budget_bytes >= self.problem.unpadded_range[0]:
                plans.append(self._solve(budget_bytes, target))
            if self._padded:
                room = budget_bytes + self.problem.fixed_bytes - self._padded.problem.fixed_bytes
                if room >= self._padded.problem.byte_range[0]:
                    plans.append(self._padded.allocate(room, target))
        # Padding makes a LoRA of the experts unusable, so it must gain more than two budgets may leave unused.
        handicap = NOTICEABLE_KL if target.get("target_ram") else 0
        return min(plans, key=lambda plan: plan.cost(self._sensitivities) + handicap * bool(plan.padded_expert_width))

    def _within_floors(self, budget_bytes: int, fits: Callable[[Costs], bool]) -> Costs:
        """Returns the costs, with those options ruled out that are too narrow, as far as the budget allows."""
        costs = np.where(self.shortfalls > 0, np.inf, self.costs)
        without_harsh = np.where(self.are_harsh, np.inf, costs)
        if 8 * budget_bytes >= _EMBEDDING_BITS * self.problem.weights and fits(without_harsh):
            return without_harsh
        if fits(costs):
            return costs
        # The budget is too small for the bit floors. Make the smallest violation of a floor cost more than any loss of
        # quality.
        worst = np.where(np.isfinite(self.costs), self.costs, 0).max(1).sum() or 1.0
        return self.costs + worst * self.shortfalls / self.shortfalls[self.shortfalls > 0].min()

    def solve_sides(self, budgets: Budgets, budget_bytes: int, target: Mapping[str, Any]) -> Plan:
        problem = self.problem
        sides = problem.sides
        is_budgeted = np.array([not unit.float_reason for unit in problem.units])

        def with_floats(costs: Costs) -> Costs:
            """Adds a row for each unit that stays float, since it takes room on its side too."""
            whole = np.full(sides.sizes.shape, np.inf)
            whole[~is_budgeted, 0] = 0
            whole[is_budgeted] = costs
            return whole

        usual = problem.usual_time(problem.fixed_bytes + budget_bytes, None) if problem.usual_time else 0
        losses = with_floats(self.costs)

        def solve_ram(rows: Integers, costs: Costs, room: int) -> Solution:
            if not problem.rules.weighs_speed:
                return solve(costs, sides.sizes[rows], room)
            units = [problem.units[row] for row in rows]
            own_times = kernel_times(units, problem.rules.runtime.kernel_times, problem.top_k, problem.tied)
            times = np.zeros(costs.shape)
            times[:, : own_times.shape[1]] = own_times
            return solve_with_times(costs, sides.sizes[rows], room, times, losses[rows], usual)[0]

        costs = self._within_floors(budget_bytes, lambda costs: sides.fits(budgets, with_floats(costs)))
        spill, solution = sides.solve(with_floats(costs), budgets, solve_ram)
        choices = [unit.options[column] for unit, column in zip(problem.units, solution.choices, strict=True)]
        return problem.plan(choices, target=target, gap=float(solution.gap), spill=spill)

    def _solve(self, budget_bytes: int, target: Mapping[str, Any]) -> Plan:
        problem = self.problem
        costs = self._within_floors(budget_bytes, lambda costs: self._fits(costs, budget_bytes))
        # One byte under the largest size keeps at least one layer packed where float is a choice for all of them.
        if all(FLOAT in unit.options for unit in problem.budgeted):
            budget_bytes = min(budget_bytes, problem.byte_range[1] - 1)
        if self.times is None:
            solution = solve(costs, self.sizes, budget_bytes)
            trade = None
        else:
            preset = target["label"] if problem.rules.fills_budget else None
            usual = problem.usual_time(problem.fixed_bytes + budget_bytes, preset) if problem.usual_time else 0
            solution, trade = solve_with_times(costs, self.sizes, budget_bytes, self.times, self.costs, usual)
        columns = iter(self._filled(solution.choices, costs, budget_bytes))
        choices = [unit.options[0 if unit.float_reason else next(columns)] for unit in problem.units]
        return problem.plan(choices, target=target, gap=float(solution.gap), speed_trade=trade)

    def _fits(self, costs: Costs, budget_bytes: int) -> bool:
        """Whether the smallest options of finite cost fit the budget."""
        return np.where(np.isfinite(costs), self.sizes, np.inf).min(1).sum() <= budget_bytes

    def _filled(self, choices: Integers, costs: Costs, budget_bytes: int) -> Integers:
        """Spends a preset's unused bytes on larger options, best gain per byte first, since a preset promises a size.

        Bytes are left unused when the solver favours fast types. It overwrites `choices`.
        """
        rows = np.arange(len(costs))
        while self.problem.rules.fills_budget:
            room = budget_bytes - self.sizes[rows, choices].sum()
            added = self.sizes - self.sizes[rows, choices, None]
            gains = costs[rows, choices, None] - costs
            worth = np.where((added > 0) & (added <= room) & (gains > 0), gains / np.maximum(added, 1), 0)
            if room <= _UNSPENT * budget_bytes or not worth.any():
                break
            row, column = np.unravel_index(worth.argmax(), worth.shape)
            choices[row] = column
        return choices
