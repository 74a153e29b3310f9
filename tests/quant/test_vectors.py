"""GPTQ on vectors of weights, with a type whose best vector can be found by trying."""

import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

from hf_mixq.quant.gptq import ColumnRounder
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.types import codebook
from hf_mixq.quant.types.integer import Integer


@dataclass(frozen=True)
class Pairs(Integer):
    """Rounds two columns together, by trying the four corners around them."""

    vector = 2

    def round_vectors(self, weights, grid, emphasis):
        scales, inverse, lowest, highest = grid
        corners = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])[..., None]
        levels = ((weights * inverse).floor() + corners).clamp(lowest, highest)
        errors = levels * scales - weights
        best = levels.take_along_dim((emphasis[:, None] * errors**2).sum(1, keepdim=True).argmin(0, keepdim=True), 0)[0]
        return self.codes(best, grid), best * scales


def problem():
    torch.manual_seed(0)
    inputs = torch.randn(4096, 256) @ (torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None])
    return torch.randn(48, 256), inputs


def test_gptq_rounds_vectors_as_well_as_single_columns():
    (weight, inputs), pairs, single = problem(), Pairs(3, 32), Integer(3, 32)
    compensation = plan_compensation(inputs.T @ inputs, [pairs])
    assert (compensation.order.view(-1, 2).diff() == 1).all()
    results = ColumnRounder(pairs, compensation)(weight), ColumnRounder(single, compensation)(weight)
    together, alone, nearest = (
        (inputs @ (one.dequantize() - weight).T).square().sum() for one in (*results, round_to_nearest(weight, single))
    )
    assert together < 1.03 * alone < 0.6 * nearest


def test_a_codebook_search_takes_memory_by_the_piece_and_not_by_the_matrix():
    program = """
import resource, torch
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.types.codebook import GGML_TYPES

weight = torch.randn(2048, 2048)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
round_to_nearest(weight, GGML_TYPES["IQ3_XXS"])
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / weight.nbytes)
"""
    assert float(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout) < 4


@pytest.mark.parametrize("scheme", codebook.TYPES, ids=str)
def test_the_compiled_search_finds_entries_as_near_as_the_plain_one(scheme):
    torch.manual_seed(0)
    book = codebook.tables(scheme.name, torch.device("cpu"))
    steps, weights = scheme.typical * torch.randn(1001, scheme.entry).abs(), torch.rand(1001, scheme.entry)
    ours, plain = (
        ((book.grid[way(steps, weights, book)] - steps).square() * weights).sum(1)
        for way in (codebook.compiled_nearest, codebook.plain_nearest)
    )
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-3)
