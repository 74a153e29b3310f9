"""Budgets, sensitivities, and the plan that the allocator makes of them."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from hf_mixq_spec.roles import HARD_FLOORS
from hf_mixq.quant.knapsack import solve
from hf_mixq.stages.allocation.speed import SpeedTrade, kernel_times, solve_with_times
from hf_mixq.stages.allocation.units import Rules, Unit
from hf_mixq.quant.layer import Layer
from hf_mixq.quant.scheme import FLOAT, Scheme
from hf_mixq_spec.errors import MixqError
from hf_mixq_spec.sizes import format_size, parse_size


@dataclass(frozen=True)
class Sensitivities:
    """What each scheme costs each layer. Float costs nothing."""

    source: str
    costs: Mapping[str, Mapping[Scheme, float]]
    proxied: frozenset[str] = frozenset()  # layers without a measurement of their own
    scale: float = 1.0  # what put the proxied sensitivities on the scale of the measured ones

    def of(self, unit: Unit, scheme: Scheme) -> float:
        return 0.0 if scheme.is_float else sum(self.costs[layer.name][scheme] for layer in unit.layers)


@dataclass(frozen=True)
class Plan:
    units: Sequence[Unit]
    choices: Sequence[Scheme]  # one a unit
    other_bytes: int  # what the weight files hold besides the units' layers, headers included
    target: Mapping[str, Any] = field(default_factory=dict)
    gap: float = 0.0
    changes: Sequence[Mapping[str, Any]] = ()  # what was altered in an imported map
    speed_trade: SpeedTrade | None = None

    def __iter__(self) -> Iterator[tuple[Layer, Scheme]]:
        for unit, scheme in zip(self.units, self.choices, strict=True):
            for layer in unit.layers:
                yield layer, scheme

    @cached_property
    def packed(self) -> dict[str, Scheme]:
        return {layer.name: scheme for layer, scheme in self if not scheme.is_float}

    @cached_property
    def packed_weights(self) -> int:
        return sum(layer.weights for layer, scheme in self if not scheme.is_float)

    @cached_property
    def packed_bytes(self) -> int:
        return sum(layer.stored_bytes(scheme) for layer, scheme in self if not scheme.is_float)

    @property
    def bpw(self) -> float:
        return 8 * self.packed_bytes / max(self.packed_weights, 1)

    @cached_property
    def file_bytes(self) -> int:
        return self.other_bytes + sum(layer.stored_bytes(scheme) for layer, scheme in self)

    @property
    def histogram(self) -> dict[str, int]:
        counts = Counter(str(scheme.width) for scheme in sorted(self.packed.values()))
        return dict(counts)

    def cost(self, sensitivities: Sensitivities) -> float:
        return sum(sensitivities.of(unit, scheme) for unit, scheme in zip(self.units, self.choices, strict=True))

    def violations(self, floors: Mapping[str, int]) -> list[dict[str, Any]]:
        return [
            {
                "name": layer.name,
                "role": layer.role,
                "floor_bits": floor,
                "assigned_bits": scheme.width,
                "num_params": layer.weights,
            }
            for layer, scheme in self
            if scheme.bits < (floor := max(floors.get(layer.role, 0), HARD_FLOORS.get(layer.role, 0)))
        ]


@dataclass(frozen=True)
class Problem:
    """Everything about an allocation that is known before measuring."""

    units: Sequence[Unit]
    rules: Rules
    other_bytes: int
    top_k: int = 1  # experts that a token runs
    tied: bool = False
    unsplit: Sequence[Unit] = ()  # with the schemes that one rank would allow, if the default split rules some out

    @cached_property
    def budgeted(self) -> list[Unit]:
        return [unit for unit in self.units if not unit.float_reason]

    @cached_property
    def weights(self) -> int:
        return sum(unit.weights for unit in self.budgeted)

    @cached_property
    def fixed_bytes(self) -> int:
        kept = (unit.stored_bytes(unit.options[0]) for unit in self.units if unit.float_reason)
        return self.other_bytes + sum(kept)

    @cached_property
    def byte_range(self) -> tuple[int, int]:
        sizes = [[unit.stored_bytes(scheme) for scheme in unit.options] for unit in self.budgeted]
        return sum(map(min, sizes)), sum(map(max, sizes))

    @property
    def has_choices(self) -> bool:
        return any(len(unit.options) > 1 for unit in self.units)

    def budget_for_bpw(self, bpw: float) -> int:
        budget = math.floor(Fraction(str(bpw)) * self.weights / 8)
        if budget < self.byte_range[0]:
            least, most = (math.ceil(8000 * size / self.weights) / 1000 for size in self.byte_range)
            raise MixqError(
                f"target_bpw={bpw:g} is below the smallest possible: the range is {least:g} to {most:g}. "
                + self._way_out
            )
        return budget

    def budget_for_size(self, size: int) -> int:
        if size - self.fixed_bytes < self.byte_range[0]:
            least, most = (self.fixed_bytes + size for size in self.byte_range)
            raise MixqError(
                f"target_size={format_size(size)} is below the smallest possible: the range is {format_size(least)} "
                f"({least} bytes) to {format_size(most)}. {self._way_out}"
            )
        return size - self.fixed_bytes

    @property
    def _way_out(self) -> str:
        rules = self.rules
        if self.unsplit and replace(self, units=self.unsplit).byte_range[0] < self.byte_range[0]:
            return (
                f"Groups are kept small enough for {rules.tensor_parallel} tensor-parallel ranks. Raise it, or give "
                "tensor_parallel=1 (--tensor-parallel 1) if one device will serve it."
            )
        if rules.bits or rules.overrides:
            return "Raise it, or loosen `bits` and `overrides`."
        if rules.runtime.formats == ("gptq",):
            return 'Raise it, or leave out format="gptq", which has only 4 and 8 bits.'
        if rules.runtime.packs_embedding:
            return "Raise it."
        return 'Raise it, or use runtime="hf-mixq" for ternary layers and packed embeddings.'

    def plan(self, choices: Sequence[Scheme], **details: Any) -> Plan:
        return Plan(self.units, choices, self.other_bytes, **details)

    def uniform(self, scheme: Scheme) -> Plan:
        """Every unit at the option nearest to `scheme`, and no narrower if it can be helped."""

        def distance(option: Scheme) -> tuple[bool, bool, float, int, bool]:
            apart = abs(option.group_size - scheme.group_size)
            return option != scheme, option.bits < scheme.bits, abs(option.bits - scheme.bits), apart, not option.sym

        return self.plan([min(unit.options, key=distance) for unit in self.units])


@dataclass(frozen=True)
class Budget:
    nbytes: int  # for the budgeted units
    target: Mapping[str, Any]  # as the user gave it, for reports

    @classmethod
    def of(cls, problem: Problem, bpw: float | None, size: int | str | None) -> "Budget":
        if size is not None:
            size = parse_size(size, "target_size")
            return cls(
                problem.budget_for_size(size), {"label": format_size(size).replace(" ", ""), "target_size": size}
            )
        assert bpw is not None
        return cls(problem.budget_for_bpw(bpw), {"label": f"{bpw:.10g}", "target_bpw": bpw})


class Allocator:
    """Picks one scheme for each unit so that the total cost is least within a budget."""

    def __init__(self, problem: Problem, sensitivities: Sensitivities) -> None:
        self.problem = problem
        units, floors = problem.budgeted, problem.rules.floors
        shape = (len(units), max(len(unit.options) for unit in units))
        self.costs, self.sizes = np.full(shape, np.inf), np.zeros(shape, np.int64)
        self.shortfalls = np.zeros(shape)
        self.times = kernel_times(units, problem.top_k, problem.tied) if problem.rules.weighs_speed else None
        for row, unit in enumerate(units):
            columns = slice(len(unit.options))
            self.costs[row, columns] = [sensitivities.of(unit, scheme) for scheme in unit.options]
            self.sizes[row, columns] = [unit.stored_bytes(scheme) for scheme in unit.options]
            if floors:
                missing = [
                    sum(max(floors.get(layer.role, 0) - int(scheme.bits), 0) * layer.weights for layer in unit.layers)
                    for scheme in unit.options
                ]
                self.shortfalls[row, columns] = np.array(missing) - min(missing)

    def allocate(self, budget_bytes: int, target: Mapping[str, Any]) -> Plan:
        costs = np.where(self.shortfalls > 0, np.inf, self.costs)
        if np.where(np.isfinite(costs), self.sizes, np.inf).min(1).sum() > budget_bytes:
            # The floors don't fit. Make the smallest breach dearer than any loss of quality.
            worst = np.where(np.isfinite(self.costs), self.costs, 0).max(1).sum() or 1.0
            costs = self.costs + worst * self.shortfalls / self.shortfalls[self.shortfalls > 0].min()
        # One byte under the largest size keeps at least one layer packed where float is a choice for all of them.
        if all(FLOAT in unit.options for unit in self.problem.budgeted):
            budget_bytes = min(budget_bytes, self.problem.byte_range[1] - 1)
        if self.times is None:
            solution, trade = solve(costs, self.sizes, budget_bytes), None
        else:
            solution, trade = solve_with_times(costs, self.sizes, budget_bytes, self.times, self.costs)
        columns = iter(solution.choices)
        choices = [unit.options[0 if unit.float_reason else next(columns)] for unit in self.problem.units]
        return self.problem.plan(choices, target=target, gap=float(solution.gap), speed_trade=trade)
