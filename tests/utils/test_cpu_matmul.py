import os

import pytest
import torch

from hf_mixq import MixqError
from hf_mixq.utils import cpu_matmul
from hf_mixq.utils.devices import cuda_precision


def precision():
    return torch.backends.mkldnn.matmul.fp32_precision


@pytest.fixture
def on_amd(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_is_wide_amd", lambda: True)
    cpu_matmul._prefers_onednn.cache_clear()
    yield
    cpu_matmul._prefers_onednn.cache_clear()


@pytest.mark.parametrize("shape", [(1, 128, 900), (40, 64, 40), (1024, 576, 1536)])
def test_fast_products_keep_fp32_precision(on_amd, shape):
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(2, *shape[:2], generator=generator), torch.randn(2, *shape[1:], generator=generator)
    exact = left.double() @ right.double()
    with cpu_matmul.fast_matmuls():
        found = [left @ right, torch.stack([one @ other for one, other in zip(left, right, strict=True)])]
    assert all((product - exact).norm() < 1e-5 * exact.norm() for product in found)


def test_a_cpu_that_would_lose_precision_is_left_alone(on_amd, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_onednn_keeps_precision", lambda: False)
    before = precision()
    with cpu_matmul.fast_matmuls():
        assert precision() == before


def test_the_users_setting_is_back_after_a_run_and_after_an_error(on_amd, quantize):
    before = precision(), torch.get_float32_matmul_precision()
    quantize("llama")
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
