"""Allocates within two budgets: it chooses what stays in RAM, and solves a knapsack for each side."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_mixq.quant.knapsack import Costs, Integers, Relaxation, Solution, solve
from hf_mixq.quant.spill import CARD_BANDWIDTH, RAM_BANDWIDTH, Held, Holdings, Needs, Overheads, Part, Spill
from hf_mixq.stages.allocation.speed import KL_FOR_TIME
from hf_mixq.stages.allocation.units import Unit, option_table

# RAM is left unused if filling it would lower the predicted KL by less than this.
NOTICEABLE_KL = 0.001
# That holds only once every unit could have this many bits. With fewer, text that is unlike the calibration text may
# lose noticeably, whatever is predicted.
_AMPLE_BITS = 6
# This share of the card stays free, since gaps between the runtime's working tensors can't be foreseen.
_SPARE_SHARE = 0.005
_RAM_STEPS = 129  # how many amounts of RAM are compared
# Spills are solved exactly, the most promising first, until no other could be better than the best by this factor.
_NEAR_ENOUGH = 1.04
_MOST_SOLVED = 24
_MUCH_STAGING = 0.1  # as a share of the card's room beyond the smallest options

# Takes the rows of the units in RAM, their costs and their budget.
RamSolver = Callable[[Integers, Costs, int], Solution]


class Budgets(NamedTuple):
    card: int  # 0 on a machine without one
    ram: int

    def hold(self, needs: Needs) -> bool:
        return needs.card <= self.usable_card and needs.ram <= self.ram

    @property
    def usable_card(self) -> int:
        return int(self.card * (1 - _SPARE_SHARE))


def held(unit: Unit, top_k: int, tied: bool) -> Held:
    layer = unit.layers[0]
    if layer.role == "embedding":
        if not tied or "per_layer" in layer.name:
            return Held(Part.TABLE)
        is_stored_twice = layer.storage is not None and layer.storage.rows >= 2 * layer.rows
        return Held(Part.TIED, copies=1 + is_stored_twice)
    if layer.block is None:
        return Held(Part.HEAD)
    active = sum(member.weights for member in unit.layers if member.counts_as_active(top_k))
    return Held(Part.EXPERTS if layer.expert else Part.BLOCK, layer.block, active / unit.weights)


@dataclass(frozen=True)
class _Candidate:
    spill: Spill
    costs: Costs  # a tied table is on both sides, so it is held to one option here, which makes the sides independent


class _Solved(NamedTuple):
    score: float
    loss: float
    spill: Spill
    solution: Solution


class TwoSides:
    """Knows what each choice of schemes needs on the card and in RAM. Its tables have a row for each unit."""

    def __init__(self, units: Sequence[Unit], overheads: Overheads, top_k: int, tied: bool) -> None:
        self.units = units
        self.overheads = overheads
        self.holdings = Holdings(held(unit, top_k, tied) for unit in units)
        self.sizes = option_table(units, Unit.stored_bytes)
        self.rows = np.arange(len(units))

    def needs(self, spill: Spill, sizes: Integers) -> Needs:
        return self.holdings.needs(spill, sizes, self.overheads[spill])

    def spills(self, budgets: Budgets) -> list[Spill]:
        return [spill for spill in self.overheads if spill.has_card == bool(budgets.card)]

    def smallest(self, costs: Costs | None = None) -> Integers:
        """Returns each unit's least bytes, among its options of finite cost."""
        allowed = option_table(self.units, lambda *_: True, False) if costs is None else np.isfinite(costs)
        return self.sizes.min(1, where=allowed, initial=self.sizes.max())

    def with_bits(self, bits: float) -> Integers:
        """Returns each unit's least bytes with at least `bits`, or its most if it has no such option."""
        is_enough = option_table(self.units, lambda _, scheme: scheme.bits >= bits, False)
        return np.where(is_enough, self.sizes, self.sizes.max(1, keepdims=True)).min(1)

    def least_ram(self, budgets: Budgets, sizes: Integers) -> int | None:
        """Returns the RAM that units of these sizes need beside the card, or None if no spill fits the card."""
        every = (self.needs(spill, sizes) for spill in self.spills(budgets))
        return min((needs.ram for needs in every if needs.card <= budgets.usable_card), default=None)

    def fits(self, budgets: Budgets, costs: Costs | None = None) -> bool:
        if costs is not None and not np.isfinite(costs).any(1).all():
            return False
        least = self.least_ram(budgets, self.smallest(costs))
        return least is not None and least <= budgets.ram

    def most_bytes(self, budgets: Budgets) -> int:
        """Returns an upper bound on the units' bytes. The smallest options must fit."""
        smallest = self.smallest()
        every = (self.needs(spill, smallest) for spill in self.spills(budgets))
        spare = max(
            budgets.usable_card - needs.card + budgets.ram - needs.ram for needs in every if budgets.hold(needs)
        )
        return int(min(smallest.sum() + spare, self.sizes.max(1).sum()))

    def solve(self, costs: Costs, budgets: Budgets, solve_ram: RamSolver) -> tuple[Spill, Solution]:
        """Returns the spill and the options that are best for the KL and the time of a token together.

        Solving every spill exactly would take minutes, so they are first ranked by the knapsacks' relaxations.
        """
        relaxation = Relaxation(costs, self.sizes)
        candidates = list(self._candidates(costs, budgets))
        amounts = self._ram_amounts(budgets, candidates)
        estimates = [self._estimate(relaxation, candidate, budgets, amounts) for candidate in candidates]
        losses, seconds = np.array(estimates).transpose(1, 0, 2)
        scores = _score(losses, seconds)
        best_losses = losses[scores.argmin(0), np.arange(len(amounts))]
        step = int(np.argmax(best_losses <= best_losses[-1] + NOTICEABLE_KL))
        best = self._best(candidates, scores[:, step], Budgets(budgets.card, int(amounts[step])), solve_ram)
        # The relaxations promise too much where single tensors are a large part of a budget.
        if step + 1 < len(amounts) and best.loss > best_losses[step] + NOTICEABLE_KL:
            untrimmed = self._best(candidates, scores[:, -1], budgets, solve_ram)
            if untrimmed.loss + NOTICEABLE_KL < best.loss:
                best = untrimmed
        return best.spill, best.solution

    def _best(self, candidates: Sequence[_Candidate], bounds: Costs, budgets: Budgets, solve_ram: RamSolver) -> _Solved:
        """`bounds` are the scores of the candidates' relaxations."""
        solved: list[_Solved] = []
        for index in bounds.argsort()[:_MOST_SOLVED]:
            best_score = min((entry.score for entry in solved), default=np.inf)
            if bounds[index] == np.inf or (len(solved) > 1 and _NEAR_ENOUGH * bounds[index] >= best_score):
                break
            candidate = candidates[index]
            for solution in self._solutions(candidate, budgets, solve_ram):
                needs = self.needs(candidate.spill, self.sizes[self.rows, solution.choices])
                loss = candidate.costs[self.rows, solution.choices].sum()
                solved.append(_Solved(float(_score(loss, 1 / needs.tokens_a_second)), loss, candidate.spill, solution))
        return min(solved, key=lambda entry: entry.score)

    def _candidates(self, costs: Costs, budgets: Budgets) -> Iterator[_Candidate]:
        tables = [costs]
        if budgets.card:
            for row in np.flatnonzero(self.holdings.parts == Part.TIED).tolist():
                columns = np.flatnonzero(np.isfinite(costs[row])).tolist()
                tables = [_held_to(costs, row, column) for column in columns]
        for table in tables:
            smallest = self.smallest(table)
            for spill in self.spills(budgets):
                if budgets.hold(self.needs(spill, smallest)):
                    yield _Candidate(spill, table)

    def _ram_amounts(self, budgets: Budgets, candidates: Sequence[_Candidate]) -> Integers:
        """Returns the amounts of RAM to choose from, in rising order. The last is all that can be used."""
        spills = {candidate.spill for candidate in candidates}
        most = min(budgets.ram, max(self.needs(spill, self.sizes.max(1)).ram for spill in spills))
        ample = self.least_ram(budgets, self.with_bits(_AMPLE_BITS))
        if ample is None or ample >= most:
            return np.array([most])
        return np.linspace(ample, most, _RAM_STEPS).astype(np.int64)

    def _estimate(
        self, relaxation: Relaxation, candidate: _Candidate, budgets: Budgets, amounts: Integers
    ) -> tuple[Costs, Costs]:
        """Returns the least loss and the seconds for a token, with each amount of RAM. Too little has infinite loss."""
        shares = self.holdings.shares(candidate.spill)
        least = self.needs(candidate.spill, self.smallest(candidate.costs))
        in_ram = shares.card == 0
        on_card = shares.ram == 0
        on_both = ~(in_ram | on_card)

        ram_loss, ram_read = relaxation.at(in_ram, amounts - least.ram, shares.ram_read)
        card_loss, card_read = relaxation.at(on_card, np.array(budgets.usable_card - least.card), shares.card_read)
        loss = ram_loss + card_loss + candidate.costs[on_both].min(1).sum()
        seconds = (least.card_read + card_read) / CARD_BANDWIDTH + (least.ram_read + ram_read) / RAM_BANDWIDTH
        return np.where(amounts >= least.ram, loss, np.inf), seconds

    def _solutions(self, candidate: _Candidate, budgets: Budgets, solve_ram: RamSolver) -> Iterator[Solution]:
        """The largest tensor in RAM takes room on the card too. While that is much, smaller ones are tried as well."""
        is_borrowed = self.holdings.shares(candidate.spill).is_borrowed
        smallest = self.smallest(candidate.costs)
        card_spare = budgets.usable_card - self.needs(candidate.spill, smallest).card
        free = max(smallest[is_borrowed].max(initial=0), self.overheads[candidate.spill].free_staging)
        limit = free + card_spare
        while True:
            costs = np.where(is_borrowed[:, None] & (self.sizes > limit), np.inf, candidate.costs)
            solution = self._solve_sides(_Candidate(candidate.spill, costs), budgets, solve_ram)
            yield solution
            largest = self.sizes[self.rows, solution.choices][is_borrowed].max(initial=0)
            if largest - free <= _MUCH_STAGING * card_spare:
                return
            limit = largest - 1

    def _solve_sides(self, candidate: _Candidate, budgets: Budgets, solve_ram: RamSolver) -> Solution:
        """RAM goes first, since the card must leave room for its largest tensor."""
        spill = candidate.spill
        shares = self.holdings.shares(spill)
        sizes = self.smallest(candidate.costs)
        choices = np.where(np.isfinite(candidate.costs), self.sizes, np.inf).argmin(1)
        gaps = [0.0]

        def take(rows: Integers, solution: Solution) -> None:
            choices[rows] = solution.choices
            sizes[rows] = self.sizes[rows, solution.choices]
            gaps.append(solution.gap)

        least = self.needs(spill, sizes)
        rows = np.flatnonzero(shares.card == 0)
        if len(rows):
            take(rows, solve_ram(rows, candidate.costs[rows], int(sizes[rows].sum()) + budgets.ram - least.ram))
        rows = np.flatnonzero(shares.ram == 0)
        if len(rows):
            spare = budgets.usable_card - self.needs(spill, sizes).card
            take(rows, solve(candidate.costs[rows], self.sizes[rows], int(sizes[rows].sum()) + spare))
        return Solution(choices, max(gaps))


def _held_to(costs: Costs, row: int, column: int) -> Costs:
    held = costs.copy()
    held[row] = np.inf
    held[row, column] = costs[row, column]
    return held


def _score(loss: NDArray[np.float64] | float, seconds: NDArray[np.float64] | float) -> NDArray[np.float64]:
    """Lower is better. Of two choices without any loss, the faster wins."""
    return (np.asarray(loss) + 1e-30) * np.asarray(seconds) ** KL_FOR_TIME
