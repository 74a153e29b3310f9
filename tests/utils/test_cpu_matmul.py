import os

import pytest
import torch

from hf_mixq import MixqError
from hf_mixq.utils import cpu_matmul
from hf_mixq.utils.devices import cuda_precision, matmul_precision


def precision():
    return torch.backends.mkldnn.matmul.fp32_precision


@pytest.fixture
def on_amd(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_is_wide_amd", lambda: True)
    cpu_matmul._prefers_onednn.cache_clear()
    yield
    cpu_matmul._prefers_onednn.cache_clear()


@pytest.fixture
def switched(on_amd, monkeypatch):
    """Takes the switch on any machine."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(cpu_matmul, "_onednn_keeps_precision", lambda: True)


def product_and_library(capfd):
    """The relative error of an fp32 product, and whether oneDNN logged it as its own."""
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(256, 576, generator=generator), torch.randn(576, 384, generator=generator)
    exact = left.double() @ right.double()
    capfd.readouterr()
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        product = left @ right
    return float((product - exact).norm() / exact.norm()), ",matmul," in capfd.readouterr().out


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="torch ignores the switch on this CPU")
def test_products_go_to_onednn_only_within_the_switch(switched, capfd):
    assert not product_and_library(capfd)[1]
    with cpu_matmul.fast_matmuls():
        assert product_and_library(capfd)[1]
        with cpu_matmul.small_matmuls():
            assert not product_and_library(capfd)[1]
        assert product_and_library(capfd)[1]
    assert not product_and_library(capfd)[1]


def test_the_switch_is_taken_exactly_where_it_keeps_fp32_precision(on_amd, monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with matmul_precision("ieee", "bf16"):
        is_safe = product_and_library(capfd)[0] < 1e-5
    with cpu_matmul.fast_matmuls():
        assert (precision() == "bf16") == is_safe
        assert product_and_library(capfd)[0] < 1e-5


def test_a_cpu_that_would_lose_precision_is_left_alone(on_amd, monkeypatch):
    exact = torch.Tensor.__matmul__

    def as_with_amx(left, right):
        is_rounded = precision() == "bf16" and left.dtype == torch.float32
        return exact(left.bfloat16().float(), right.bfloat16().float()) if is_rounded else exact(left, right)

    monkeypatch.setattr(torch.Tensor, "__matmul__", as_with_amx)
    before = precision()
    with cpu_matmul.fast_matmuls():
        assert precision() == before != "bf16"


def test_a_run_takes_the_switch_and_restores_the_users_setting_even_after_an_error(switched, quantize):
    before, seen = (precision(), torch.get_float32_matmul_precision()), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(precision())):
        quantize("llama", rounding="rtn")
    assert "bf16" in seen
    assert (precision(), torch.get_float32_matmul_precision()) == before
    with pytest.raises(MixqError):
        quantize("llama", target_bpw=0.5)
    assert (precision(), torch.get_float32_matmul_precision()) == before


def test_the_probe_leaves_the_environment_as_it_was(on_amd, monkeypatch):
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "500")
    before = dict(os.environ)
    with cpu_matmul.fast_matmuls():
        assert dict(os.environ) == before


@pytest.mark.parametrize("name", ["tf32", "ieee"])
def test_torchs_older_switches_stay_readable_under_our_precision(name):
    """Inductor reads them, and torch raises if they disagree with the newer ones."""
    before = torch.backends.cuda.matmul.fp32_precision, torch.get_float32_matmul_precision()
    with cuda_precision(name):
        assert torch.backends.cuda.matmul.allow_tf32 == (name == "tf32")
        assert torch.get_float32_matmul_precision() == {"tf32": "high", "ieee": "highest"}[name]
    assert (torch.backends.cuda.matmul.fp32_precision, torch.get_float32_matmul_precision()) == before
