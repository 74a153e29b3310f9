import sys

import pytest
import torch

from hf_mixq.quant import steps
from hf_mixq.quant.gptq import ColumnRounder, Rows, round_rows
from hf_mixq.quant.hessian import (
    ROUNDING_DAMPING,
    add_gram,
    calibrate_asymmetrically,
    mirror,
    plan_compensation,
    token_scales,
)
from hf_mixq.quant.nearest import choose_params, round_to_nearest
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.quant.types.integer import Integer
from hf_mixq.quant.types.ternary import Ternary
from tests.gpu import kernels

SCHEMES = [Integer(bits, 32) for bits in range(2, 9)] + [Ternary(32), Integer(3, 64, sym=False)]


def correlated(size):
    samples = torch.randn(2000, size) + torch.randn(2000, 8) @ torch.randn(8, size)
    return samples.T @ samples


def loss(error, hessian, covariance=None):
    return float((error @ hessian * (error if covariance is None else covariance @ error)).sum())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_each_method_beats_the_simpler_one(scheme):
    weight, hessian = torch.randn(64, 192), correlated(192)
    plain = round_to_nearest(weight, scheme).dequantize() - weight
    searched = round_to_nearest(weight, scheme, hessian.diag()).dequantize() - weight
    compensated = ColumnRounder(scheme, plan_compensation(hessian, [scheme]))(weight).dequantize() - weight
    assert loss(searched, hessian.diag().diag()) <= 1.001 * loss(plain, hessian.diag().diag())
    assert loss(compensated, hessian) < 0.6 * loss(searched, hessian)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6])
def test_a_large_weight_whose_channel_outweighs_its_group_comes_out_exact(bits):
    weight, importance = torch.randn(16, 64), torch.ones(64)
    weight[:, 5], importance[5] = 10 + torch.rand(16), 1e6
    rounded = round_to_nearest(weight, Integer(bits, 64), importance).dequantize()
    torch.testing.assert_close(rounded[:, 5], weight[:, 5], rtol=1e-3, atol=0)


def test_without_the_search_the_codes_are_those_of_textbook_gptq(monkeypatch):
    monkeypatch.setattr(Integer, "is_searched", False)
    weight, hessian, scheme = torch.randn(8, 192), correlated(192), Integer(4, 32)
    plan = plan_compensation(hessian, [scheme])
    scales = choose_params(weight, scheme, plan.importance)[0].repeat_interleave(32, 1).double()
    order, variances = plan.order, hessian.diag()
    damped = (hessian + (ROUNDING_DAMPING * variances + 0.01 * variances.median()).diag()).double()
    upper = torch.linalg.cholesky(damped[order][:, order].inverse(), upper=True)
    rest, codes = weight[:, order].double(), torch.zeros(8, 192)
    for step, column in enumerate(order):
        level = (rest[:, step] / scales[:, column]).round().clamp(-8, 7)
        codes[:, column] = level + 8
        rest[:, step:] -= ((rest[:, step] - level * scales[:, column]) / upper[step, step])[:, None] * upper[
            step, step:
        ]
    assert ColumnRounder(scheme, plan)(weight).codes.equal(codes.to(torch.uint8))


def test_a_batch_rounds_as_its_members_do():
    weights, batch = torch.randn(3, 32, 64), torch.stack([correlated(64) for _ in range(3)])
    together = ColumnRounder(Integer(3, 32), plan_compensation(batch, [Integer(3, 32)]))(weights)
    for weight, hessian, codes in zip(weights, batch, together.codes, strict=True):
        assert ColumnRounder(Integer(3, 32), plan_compensation(hessian, [Integer(3, 32)]))(weight).codes.equal(codes)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:Triton is unusable")
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_the_gpu_kernel_gives_the_codes_of_the_plain_steps(monkeypatch, scheme, batch):
    weight = torch.randn(*batch, 75, 192, device="cuda")
    weight[..., 0, :] = 0
    plan = plan_compensation(correlated(192).cuda().expand(*batch, -1, -1), [scheme])
    fast = ColumnRounder(scheme, plan)(weight)
    monkeypatch.setattr(steps, "fastest_steps", lambda *_: steps.plain_steps)
    # A near tie may fall the other way, and the rest of its row then differs.
    assert (fast.codes == ColumnRounder(scheme, plan)(weight).codes).all(-1).float().mean() > 0.95


def test_without_triton_rounding_warns_and_takes_the_plain_steps(monkeypatch):
    monkeypatch.setitem(sys.modules, "hf_mixq.quant.steps_triton", None)
    with pytest.warns(UserWarning, match="Triton is unusable"):
        assert steps.fastest_steps.__wrapped__(SCHEMES[0], torch.device("cpu")) is steps.plain_steps


@pytest.mark.parametrize("scheme", kernels.SCHEMES, ids=str)
def test_a_kernel_that_skips_the_compensation_is_not_trusted(scheme):
    def without_gptq(block):
        return steps.plain_steps(block._replace(shares=0 * block.shares))

    assert steps.matches_plain_steps(steps.plain_steps, scheme, torch.device("cpu"))
    assert not steps.matches_plain_steps(without_gptq, scheme, torch.device("cpu"))


@pytest.mark.parametrize("scheme", [one for one in kernels.SCHEMES if one.vector == 1], ids=str)
def test_numpys_steps_give_the_codes_of_torchs(scheme):
    def one_by_one(block):
        parts = zip(block.targets, block.shares, block.variances, *block.grid, strict=True)
        found = [
            steps.round_block(steps.Block(targets, shares, scheme, tuple(grid), variances))
            for targets, shares, variances, *grid in parts
        ]
        return map(torch.stack, zip(*found, strict=True))

    assert steps.matches_plain_steps(one_by_one, scheme, torch.device("cpu"))


def test_row_compensation_lowers_the_two_sided_error():
    weight, hessian, covariance = torch.randn(96, 64), correlated(64), correlated(96)
    kept = weight.clone()
    alone, coupled = round_rows(
        [Rows(weight), Rows(weight, covariance)], Integer(4, 32), plan_compensation(hessian, [Integer(4, 32)])
    )
    assert loss(coupled.dequantize() - weight, hessian, covariance) < 0.5 * loss(
        alone.dequantize() - weight, hessian, covariance
    )
    assert weight.equal(kept)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("dead", [slice(0, 70), slice(None)])
def test_dead_channels_and_zero_groups_stay_finite(scheme, dead):
    weight, hessian = torch.randn(32, 128), correlated(128)
    weight[:, 64:], weight[0], weight[1] = 0, 1e-12, 1e7
    hessian[dead], hessian[:, dead] = 0, 0
    moved = calibrate_asymmetrically(weight, hessian, torch.zeros_like(weight))
    assert moved.equal(weight)
    for matrix in (
        round_to_nearest(weight, scheme, hessian.diag()),
        ColumnRounder(scheme, plan_compensation(hessian, [scheme]))(moved),
    ):
        assert matrix.dequantize().isfinite().all()
        assert not matrix.dequantize()[2:, 64:].any()


def test_moving_weights_brings_outputs_nearer_to_float():
    weight, exact = torch.randn(16, 64), torch.randn(4000, 64)
    actual = exact @ (torch.eye(64) + 0.02 * torch.randn(64, 64))
    moved = calibrate_asymmetrically(weight, actual.T @ actual, weight @ (exact - actual).T @ actual)
    assert (actual @ moved.T - exact @ weight.T).norm() < 0.7 * ((actual - exact) @ weight.T).norm()


def test_int8_in_groups_of_64_has_the_known_error_on_gaussian_weights():
    weight = torch.randn(384, 384)
    error = (round_to_nearest(weight, Integer(8, 64)).dequantize() - weight).norm() / weight.norm()
    assert float(error) == pytest.approx(0.006, abs=0.0003)


def test_ternary_has_separate_scales_for_each_sign():
    weight = torch.tensor([[3.0, -1.0, 0.0, 0.0] * 8])
    assert round_to_nearest(weight, Ternary(32)).dequantize().equal(weight)


def test_massive_tokens_are_scaled_down_and_on_request_all_are_evened_out():
    inputs, residual = torch.ones(9, 4), torch.ones(9, 4)
    inputs[0], residual[1], inputs[2], inputs[3] = 300, 30, 2, 0.01
    assert token_scales(inputs, residual)[:, 0].tolist() == pytest.approx([0.01, 0.1] + [1] * 7)
    assert token_scales(inputs, evens=True)[:, 0].tolist() == pytest.approx([0.01, 1, 0.5, 3] + [1] * 5)
    assert token_scales(torch.zeros(3, 4)).equal(torch.ones(3, 1))


def test_gram_of_bands_is_the_whole_gram():
    rows, total = torch.randn(50, 900), torch.zeros(900, 900)
    add_gram(total, rows)
    torch.testing.assert_close(mirror(total), rows.T @ rows, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scheme", [Integer(4, 32), GGML_TYPES["IQ3_XXS"], GGML_TYPES["Q4_K"]], ids=str)
def test_a_batch_that_shares_a_covariance_is_rounded_as_well_as_each_matrix_alone(scheme):
    weights, hessians, covariance = (
        torch.randn(3, 50, 256),
        torch.stack([correlated(256) for _ in range(3)]),
        correlated(50),
    )
    (batch,) = round_rows([Rows(weights, covariance)], scheme, plan_compensation(hessians, [scheme]))
    for weight, hessian, found in zip(weights, hessians, batch.dequantize(), strict=True):
        alone, coupled = round_rows(
            [Rows(weight), Rows(weight, covariance)], scheme, plan_compensation(hessian, [scheme])
        )
        errors = [loss(one - weight, hessian, covariance) for one in (found, coupled.dequantize(), alone.dequantize())]
        assert errors[0] == pytest.approx(errors[1], rel=0.25) and errors[0] < 0.7 * errors[2]
