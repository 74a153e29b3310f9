"""Late scales and the sweep."""

import pytest
import torch

from hf_mixq.quant.fused_search import search_kernel
from hf_mixq.quant.gptq import ColumnRounder
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.nearest import choose_params
from hf_mixq.quant.qtensor import Packed
from hf_mixq.quant.search import Sweep
from hf_mixq.quant.types import tries
from hf_mixq.quant.types.affine import Affine
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.quant.types.integer import Integer
from tests.gpu.kernels import searches_agree

SCHEMES = [scheme for scheme in GGML_TYPES.values() if scheme.is_searched]
SCHEMES += [Integer(4, 32), Integer(3, 64, sym=False), Integer(4, 128), Affine(4, 64)]


@pytest.fixture
def layer():
    torch.manual_seed(0)
    inputs = (torch.randn(2000, 256) + 0.2 * torch.randn(2000, 64) @ torch.randn(64, 256)) * torch.rand(256).add(0.5)
    return torch.randn(64, 256), inputs.T @ inputs


def errors_by_row(layer, scheme, plan):
    """Under the damped Hessian that `plan` stands for, and after a round trip through the stored bytes."""
    error = (layer[0] - Packed.of(ColumnRounder(scheme, plan)(layer[0])).matrix().dequantize()).T[plan.order]
    return plan.importance[plan.order] @ (error + plan.shares @ error).square()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_search_lowers_the_error_and_the_sweep_raises_that_of_no_row(layer, scheme, monkeypatch):
    plan = plan_compensation(layer[1], [scheme])
    swept = errors_by_row(layer, scheme, plan)
    monkeypatch.setattr(Sweep, "run", lambda *_: None)
    late = errors_by_row(layer, scheme, plan)
    monkeypatch.setattr(type(scheme), "is_searched", False)
    fixed = errors_by_row(layer, scheme, plan)
    assert (swept <= 1.001 * late).all()
    assert swept.sum() < late.sum() and swept.sum() < 0.98 * fixed.sum()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_groups_own_parameters_are_the_first_that_it_tries(layer, scheme):
    own = tuple(param[:, :1] for param in choose_params(layer[0], scheme, layer[1].diag()))
    assert all(tried[0].equal(param) for tried, param in zip(scheme.nearby(own), own, strict=True))


def test_one_order_keeps_the_groups_of_several_schemes_whole(layer):
    schemes = [GGML_TYPES["Q6_K"], GGML_TYPES["Q4_K"], GGML_TYPES["IQ3_S"]]
    order = plan_compensation(layer[1], schemes).order
    for size in (4, 16, 32):
        runs = order.view(-1, size) // size
        assert (runs == runs[:, :1]).all()


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme.vector == 1], ids=str)
def test_the_compiled_search_chooses_what_the_plain_one_does(scheme, monkeypatch):
    assert search_kernel(scheme, torch.device("cpu"))
    monkeypatch.setattr("hf_mixq.quant.fused_search.piece_size", lambda _: 2 * 37 * 256)  # so the last span is partial
    assert searches_agree(search_kernel(scheme, torch.device("cpu")), scheme, torch.device("cpu"), 37, 768)


def test_threads_change_no_result(layer, monkeypatch):
    scheme = GGML_TYPES["Q4_K"]
    rounder = ColumnRounder(scheme, plan_compensation(layer[1], [scheme]))
    weight = layer[0].tile(30, 1)
    alone = rounder(weight)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert rounder(weight).codes.equal(alone.codes)


def test_without_its_compiler_the_search_runs_in_torch(monkeypatch):
    monkeypatch.setattr("hf_mixq.quant.fused_search._numba_kernel", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="Numba is unusable"):
        assert search_kernel.__wrapped__(Integer(4, 32), torch.device("cpu")) is None


@pytest.mark.parametrize("top", [0, 3, 31])
def test_the_compiled_fit_chooses_what_the_plain_one_does(top):
    torch.manual_seed(0)
    steps, emphasis = torch.randn(2, 50, 4, 32) / 3, torch.rand(2, 1, 4, 32) ** 4 + 1e-4
    table = torch.tensor([(factor * (top or 200) / 2, top / 2) for factor in (0.8, 0.9, 1, 1.1, 1.2)])
    ours, plain = (way(steps, emphasis, table, top) for way in (tries.compiled_choice, tries.plain_choice))
    assert (ours == plain).float().mean() > 0.97 and len(plain.unique()) == 5
