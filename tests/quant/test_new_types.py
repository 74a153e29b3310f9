"""What a new type may have beyond scalar codes: vectors, a scale for the tensor, and a rule for activations."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from hf_mixq.hf.nn.qlinear import PackedLinear
from hf_mixq.quant.gptq import round_columns
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.qtensor import Packed, join_rows
from hf_mixq.quant.types.integer import Integer
from hf_mixq.stages.rounding.linear import Pair, round_dense
from hf_mixq.utils.distributed import ProcessGroup


@dataclass(frozen=True)
class Pairs(Integer):
    """Rounds two columns together, by trying the four corners around them."""

    vector = 2

    def round_vectors(self, weights, grid, metric):
        scales, lowest, highest, inverse = grid
        corners = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])[..., None]
        levels = ((weights * inverse).floor() + corners).clamp(lowest, highest)
        errors = levels * scales - weights
        best = levels.take_along_dim((errors * (metric @ errors)).sum(1, keepdim=True).argmin(0, keepdim=True), 0)[0]
        return self.codes(best, grid), best * scales


@dataclass(frozen=True)
class Scaled(Integer):
    def tensor_scale(self, weight):
        return weight.abs().amax((-2, -1), keepdim=True)

    def grid(self, params):
        return super().grid((params[0] * params[2], params[1]))

    def values(self, codes, params):
        return super().values(codes, (params[0] * params[2], params[1]))


@dataclass(frozen=True)
class WholeInputs(Integer):
    def round_inputs(self, inputs):
        return inputs.round()


def problem():
    torch.manual_seed(0)
    inputs = torch.randn(4096, 256) @ (torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None])
    return torch.randn(48, 256), inputs


def test_gptq_rounds_vectors_as_well_as_single_columns():
    (weight, inputs), pairs, single = problem(), Pairs(3, 32), Integer(3, 32)
    compensation = plan_compensation(inputs.T @ inputs, [pairs])
    assert (compensation.order.view(-1, 2).diff() == 1).all()
    results = round_columns(weight, pairs, compensation), round_columns(weight, single, compensation)
    together, alone, nearest = (
        (inputs @ (one.dequantize() - weight).T).square().sum() for one in (*results, round_to_nearest(weight, single))
    )
    assert together < 1.03 * alone < 0.6 * nearest


def test_layers_that_are_rounded_together_share_a_tensor_scale():
    weight, inputs = problem()
    weight *= 1e-9  # far too small for fp16 scales alone
    weights, pairs = dict(zip("ab", weight.chunk(2), strict=True)), [Pair(inputs, inputs, (), None, torch.ones(1))]
    statistics = dict.fromkeys(weights, SimpleNamespace(row_covariance=None))
    parts = round_dense(weights, dict.fromkeys(weights, Scaled(4, 32)), statistics, pairs, ProcessGroup())
    whole = join_rows(list(parts.values()))
    assert (whole.params[2] == weight.abs().max()).all()
    assert (inputs @ (whole.dequantize() - weight).T).norm() < 0.1 * (inputs @ weight.T).norm()


def test_a_packed_layer_follows_its_types_rule_for_activations():
    weight, inputs = problem()
    matrix = round_to_nearest(weight, WholeInputs(8, 32))
    found = PackedLinear(Packed.of(matrix), None)(inputs[:32])
    torch.testing.assert_close(found, inputs[:32].round() @ matrix.dequantize().T, atol=1e-3, rtol=1e-4)
