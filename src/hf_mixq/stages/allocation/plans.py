"""The allocator's inputs, which are a problem, a budget and sensitivities, and the plan that it makes of them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from hf_mixq.quant import FLOAT, Layer, Scheme
from hf_mixq.quant.spill import Overheads, Spill
from hf_mixq.spec import GROUP_SIZES, MixqError, Target, format_size
from hf_mixq.spec.sizes import size_argument
from hf_mixq.stages.allocation.sides import Budgets, TwoSides
from hf_mixq.stages.allocation.speed import SpeedTrade
from hf_mixq.stages.allocation.units import Rules, Unit

_SIDE = 1024  # schemes' sizes are compared on a square matrix of this side, which all of them fit


@dataclass(frozen=True)
class Sensitivities:
    """Holds the cost of each scheme for each layer. Float costs nothing."""

    source: str
    costs: Mapping[str, Mapping[Scheme, float]]
    proxied: frozenset[str] = frozenset()  # layers without a measurement of their own
    scale: float = 1.0  # the factor that put the estimates for the `proxied` layers on the scale of the measured costs

    def of(self, unit: Unit, scheme: Scheme) -> float:
        return 0.0 if unit.is_lossless(scheme) else sum(self.costs[layer.name][scheme] for layer in unit.layers)


@dataclass(frozen=True)
class Plan:
    units: Sequence[Unit]
    choices: Sequence[Scheme]  # one for each unit
    other_bytes: int  # what the weight files hold besides the units' layers, headers included
    target: Mapping[str, Any] = field(default_factory=dict)
    gap: float = 0.0
    changes: Sequence[Mapping[str, Any]] = ()  # what was altered in an imported map
    speed_trade: SpeedTrade | None = None
    spill: Spill | None = None  # what stays in RAM, if the plan is for two budgets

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
    def padded_expert_width(self) -> int | None:
        """The experts' inner width with the all-zero neurons that the file pads them with, or None if it adds none."""
        return next(
            (layer.columns + layer.dead_columns for layer, _ in self if layer.expert and layer.dead_columns), None
        )

    @property
    def histogram(self) -> dict[str, int]:
        return dict(Counter(str(scheme.width) for scheme in sorted(self.packed.values())))

    def cost(self, sensitivities: Sensitivities) -> float:
        return sum(map(sensitivities.of, self.units, self.choices))

    def violations(self, floors: Mapping[str, int]) -> list[dict[str, Any]]:
        """Lists the layers under the user's floors. No unit has an option under its hard floor."""
        return [
            {
                "name": layer.name,
                "role": layer.role,
                "floor_bits": floors[layer.role],
                "assigned_bits": scheme.width,
                "num_params": layer.weights,
            }
            for layer, scheme in self
            if scheme.bits < floors.get(layer.role, 0)
        ]


@dataclass(frozen=True)
class Problem:
    """Holds everything about an allocation that is known before measuring."""

    units: Sequence[Unit]
    rules: Rules
    other_bytes: int
    top_k: int = 1  # experts that a token runs
    tied: bool = False
    # The units with the options that they would have without tensor parallelism. It is set only if the default number
    # of ranks rules some options out.
    unsplit: Sequence[Unit] = ()
    # Gives the decoding time that is usual for other tools' files, from the file's size and its preset.
    usual_time: Callable[[int, str | None], float] | None = None
    # Takes the bytes of serving memory and the smallest possible file size, and gives the largest file size that the
    # memory can serve. It raises if even the smallest file doesn't fit.
    largest_file: Callable[[int, int], int] | None = None
    overheads: Overheads = field(default_factory=dict)  # empty unless the runtime can serve from a card and RAM at once
    # The same problem with the experts padded by all-zero neurons, so that more schemes fit their width.
    padded: "Problem | None" = None

    @cached_property
    def budgeted(self) -> list[Unit]:
        return [unit for unit in self.units if not unit.float_reason]

    @cached_property
    def weights(self) -> int:
        return sum(unit.weights for unit in self.budgeted)

    @cached_property
    def fixed_bytes(self) -> int:
        return self.other_bytes + sum(unit.stored_bytes(FLOAT) for unit in self.units if unit.float_reason)

    @cached_property
    def sides(self) -> TwoSides:
        return TwoSides(self.units, self.overheads, self.top_k, self.tied)

    @property
    def variants(self) -> list["Problem"]:
        return [self, self.padded] if self.padded else [self]

    @cached_property
    def unpadded_range(self) -> tuple[int, int]:
        sizes = [[unit.stored_bytes(scheme) for scheme in unit.options] for unit in self.budgeted]
        return sum(map(min, sizes)), sum(map(max, sizes))

    @property
    def byte_range(self) -> tuple[int, int]:
        """The least and the most bytes that the budgeted units can take."""
        least, most = self.unpadded_range
        if self.padded:
            least = min(least, self.padded.byte_range[0] + self.padded.fixed_bytes - self.fixed_bytes)
        return least, most

    @property
    def freest_units(self) -> Sequence[Unit]:
        """The units with the most options: with padded experts if possible, or else without tensor-parallel limits."""
        return self.padded.units if self.padded else self.unsplit or self.units

    @property
    def has_choices(self) -> bool:
        return any(len(unit.options) > 1 for unit in (self.padded or self).units)

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for unit in (self.padded or self).units for scheme in unit.options}

    def budget_for_bpw(self, bpw: float) -> int:
        budget = math.floor(Fraction(str(bpw)) * self.weights / 8)
        if budget < self.byte_range[0]:
            least, most = (math.ceil(8000 * size / self.weights) / 1000 for size in self.byte_range)
            raise MixqError(
                f"target_bpw={bpw:g} is below the smallest possible: the range is {least:g} to {most:g}. "
                + self._way_out
            )
        return budget

    def budget_for_size(self, size: int, preset: str | None = None) -> int:
        if size - self.fixed_bytes < self.byte_range[0]:
            least, most = (self.fixed_bytes + size for size in self.byte_range)
            raise MixqError(
                f"{f'preset={preset}, at ' if preset else 'target_size='}{format_size(size)} is below the smallest "
                f"possible: the range is {format_size(least)} ({least} bytes) to {format_size(most)}. {self._way_out}"
            )
        return size - self.fixed_bytes

    def least_ram(self, vram: int, bits: float = 0) -> int | None:
        """Returns the RAM that the smallest file with at least `bits` needs beside a card, or None if none would do."""
        every = (variant.sides.least_ram(Budgets(vram, 0), variant.sides.with_bits(bits)) for variant in self.variants)
        return min((ram for ram in every if ram is not None), default=None)

    def budget_for_sides(self, budgets: Budgets) -> int:
        """Returns an upper bound on the budgeted units' bytes, within the memory of a card and RAM."""
        fitting = [variant for variant in self.variants if variant.sides.fits(budgets)]
        if fitting:
            most = max(variant.sides.most_bytes(budgets) + variant.other_bytes for variant in fitting)
            return min(most - self.fixed_bytes, self.byte_range[1])
        least = self.least_ram(budgets.card)
        if least is None:
            sides = self.sides
            card = min(sides.needs(spill, sides.smallest()).card for spill in sides.spills(budgets))
            raise MixqError(
                f"target_vram={format_size(budgets.card)} (--vram) is too little: even with all blocks in RAM, the "
                f"head and the working memory take {format_size(card)}. Leave it out, to serve from RAM alone."
            )
        beside = f"beside {format_size(budgets.card)} on the card" if budgets.card else "without a card"
        raise MixqError(
            f"target_ram={format_size(budgets.ram)} (--ram) is too little: {beside}, the smallest file needs "
            f"--ram {size_argument(least)}. Give more, or a shorter context."
        )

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
        way = rules.runtime.to_go_smaller
        return f"Raise it, or {way}." if way else "Raise it."

    def plan(self, choices: Sequence[Scheme], **details: Any) -> Plan:
        return Plan(self.units, choices, self.other_bytes, **details)

    def uniform(self, scheme: Scheme) -> Plan:
        """Gives every unit its option nearest to `scheme`, and a narrower one only if it has no other."""

        def distance(option: Scheme) -> tuple[bool, bool, float, int, bool]:
            apart = abs(option.group_size - scheme.group_size)
            return option != scheme, option.bits < scheme.bits, abs(option.bits - scheme.bits), apart, not option.sym

        return self.plan([min(unit.options, key=distance) for unit in self.units])


@dataclass(frozen=True)
class Budget:
    nbytes: int  # the bytes for the units that may be quantized
    target: Mapping[str, Any]  # as the user gave it, for reports

    @classmethod
    def of(cls, problem: Problem, target: Target) -> "Budget":
        if target.ram:
            label = "+".join(format_size(size).replace(" ", "") for size in (target.vram, target.ram) if size)
            nbytes = problem.budget_for_sides(Budgets(target.vram or 0, target.ram))
            return cls(nbytes, {"label": label, "target_vram": target.vram, "target_ram": target.ram})
        if target.vram and problem.largest_file:
            fitting = problem.largest_file(target.vram, problem.fixed_bytes + problem.byte_range[0])
            label = format_size(target.vram).replace(" ", "")
            return cls(
                problem.budget_for_size(fitting), {"label": label, "target_size": fitting, "target_vram": target.vram}
            )
        size = target.size
        if size:
            label = target.preset or format_size(size).replace(" ", "")
            return cls(problem.budget_for_size(size, target.preset), {"label": label, "target_size": size})
        assert target.bpw is not None
        return cls(
            problem.budget_for_bpw(target.bpw),
            {"label": target.preset or f"{target.bpw:.10g}", "target_bpw": target.bpw},
        )


def nearest_uniform(
    plan: Plan, rules: Rules, allows: Callable[[Unit, Scheme], bool] = lambda *_: True
) -> tuple[Scheme, Plan] | None:
    """Finds the scheme that is nearest to the plan in size, among those that most of the blocks' weights can take.

    The embedding, the head and the layers that can't take it stay as the plan has them.
    """
    chosen = list(zip(plan.units, plan.choices, strict=True))
    free = [(unit, scheme) for unit, scheme in chosen if not unit.float_reason and unit.in_block]
    weights = sum(unit.weights for unit, _ in free)
    size = sum(unit.stored_bytes(scheme) for unit, scheme in free) / max(weights, 1)

    def takes(unit: Unit, scheme: Scheme) -> bool:
        return allows(unit, scheme) and scheme.bits >= unit.hard_floor and not unit.objection(scheme, rules)

    # Where activations are rounded, weight-only integers would be no fair baseline.
    widths = (rules.bits if any(scheme.inputs for _, scheme in free) else None) or rules.runtime.widths
    schemes = dict.fromkeys(width.grouped(group) for width in widths for group in GROUP_SIZES)
    for scheme in sorted(schemes, key=lambda candidate: abs(candidate.packed_bytes(_SIDE, _SIDE) / _SIDE**2 - size)):
        taking = {unit.name: unit.weights for unit, _ in free if takes(unit, scheme)}
        if 2 * sum(taking.values()) > weights:
            return scheme, replace(
                plan, choices=[scheme if unit.name in taking else planned for unit, planned in chosen]
            )
    return None
