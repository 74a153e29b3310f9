import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_mixq.quant import knapsack


@st.composite
def tables(draw):
    chance = np.random.default_rng(draw(st.integers(0, 10**6)))
    shape = draw(st.integers(1, 5)), draw(st.integers(1, 4))
    sizes = chance.integers(1, draw(st.sampled_from([4, 50, 10**11])), shape)
    costs = chance.integers(0, 4, shape) * 1.0 if draw(st.booleans()) else 10 ** chance.uniform(-9, 2, shape)
    costs[:, 1:][chance.random((shape[0], shape[1] - 1)) < 0.2] = np.inf
    least = np.where(np.isfinite(costs), sizes, sizes.max()).min(1).sum()
    return costs, sizes, int(least + draw(st.floats(0, 1)) * (sizes.max(1).sum() - least))


def total(table, choices):
    return table[np.arange(len(table)), list(choices)].sum()


@given(tables())
def test_equals_brute_force_within_the_budget(table):
    costs, sizes, budget = table
    solution = knapsack.solve(costs, sizes, budget)
    every = itertools.product(range(costs.shape[1]), repeat=len(costs))
    best = min(total(costs, choices) for choices in every if total(sizes, choices) <= budget)
    assert total(sizes, solution.choices) <= budget
    assert total(costs, solution.choices) == pytest.approx(best, rel=1e-9)
    assert solution.gap == 0


@given(tables())
def test_never_worse_than_a_uniform_choice_that_fits(table):
    costs, sizes, budget = table
    cost = total(costs, knapsack.solve(costs, sizes, budget).choices)
    assert all(cost <= costs[:, c].sum() * (1 + 1e-9) for c in range(costs.shape[1]) if sizes[:, c].sum() <= budget)


@given(tables(), st.integers(0, 100))
def test_more_bytes_never_hurt(table, more):
    costs, sizes, budget = table
    tight, loose = (total(costs, knapsack.solve(costs, sizes, limit).choices) for limit in (budget, budget + more))
    assert loose <= tight * (1 + 1e-9)


def test_the_reported_gap_bounds_the_lagrangian_answer(monkeypatch):
    chance, bits = np.random.default_rng(0), np.array([2, 3, 4, 6, 8])
    sizes, costs = chance.integers(50, 90, (300, 1)) * bits, chance.lognormal(0, 2, (300, 1)) * 4.0**-bits
    budget = int(sizes[:, 2].sum())
    best = total(costs, knapsack.solve(costs, sizes, budget).choices)
    monkeypatch.setattr(knapsack, "_MOST_EXACT_ROWS", -1)
    rough = knapsack.solve(costs, sizes, budget)
    assert total(sizes, rough.choices) <= budget
    assert total(costs, rough.choices) * (1 - rough.gap) <= best <= total(costs, rough.choices)
    assert rough.gap < 0.005


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5, 0.7, 0.9])
def test_bytes_that_a_large_embedding_leaves_are_spent_well_without_the_exact_search(monkeypatch, share):
    chance, bits = np.random.default_rng(0), np.array([2, 3, 4, 6, 8])
    sizes, costs = chance.integers(50, 90, (100, 1)) * bits, chance.lognormal(0, 0.3, (100, 1)) * 4.0**-bits
    sizes[0], costs[0] = 3000 * bits, 20 * 4.0**-bits
    budget = int(sizes[1:, 1].sum() + sizes[0, 0] + share * 3000)
    best = total(costs, knapsack.solve(costs, sizes, budget).choices)
    monkeypatch.setattr(knapsack, "_MOST_STATES", 0)
    rough = knapsack.solve(costs, sizes, budget)
    assert total(sizes, rough.choices) <= budget
    assert total(costs, rough.choices) * (1 - rough.gap) <= best * (1 + 1e-9)
    assert total(costs, rough.choices) < 1.005 * best
