import pytest
import torch
import transformers as tf

from hf_mixq import MixqError
from hf_mixq.hf.model import activation_cache, memory
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.auto import empty_model
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.utils import devices

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


def reserve_for_405b(monkeypatch, capacity, for_gptq=True):
    shape = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
    config = tf.LlamaConfig(**shape, vocab_size=128256, num_hidden_layers=2)
    monkeypatch.setattr(memory, "total_bytes", lambda _: capacity)
    return memory.device_reserve(find_structure(empty_model(config)), config, 512, torch.bfloat16, for_gptq, GPU)


def test_a_block_of_405b_is_planned_within_80_gb(monkeypatch):
    assert 3 * 4 * 53248**2 < reserve_for_405b(monkeypatch, 80e9) < 72e9


def test_a_device_that_is_too_small_is_refused_with_the_figure_and_a_way_out_that_works(monkeypatch):
    with pytest.raises(MixqError, match=r'about \d\d.*GB.*cuda:0 has 48.*GB.*rounding="imatrix"'):
        reserve_for_405b(monkeypatch, 48e9)
    assert reserve_for_405b(monkeypatch, 48e9, for_gptq=False) < 48e9


def test_on_a_mac_the_reserve_comes_out_of_the_gpus_share():
    assert memory.with_reserve({"mps": 100, "cpu": 50}, lambda _: 30) == {"mps": 70, "cpu": 50}


def test_a_gpu_takes_many_experts_of_real_width_at_once(monkeypatch):
    monkeypatch.setattr(memory, "total_bytes", lambda _: int(80e9))
    assert memory.experts_at_once(2048, 512, GPU) >= 64
    assert memory.experts_at_once(7168, 2048, GPU) >= 4


def test_a_table_past_the_hosts_share_lies_in_an_unnamed_file(monkeypatch, tmp_path):
    monkeypatch.setattr(activation_cache, "free_bytes", lambda _: 0)
    table, rows = ActivationCache(tmp_path).table(5, 3, CPU), torch.randn(5, 3)
    assert table.copy_(rows)[[4, 0]].equal(rows[[4, 0]])
    assert not table.untyped_storage().resizable() and not list(tmp_path.iterdir())


def test_tf32_is_put_back_after_an_error():
    before = torch.backends.cuda.matmul.fp32_precision
    with pytest.raises(KeyError), devices.cuda_precision("tf32"):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        raise KeyError
    assert torch.backends.cuda.matmul.fp32_precision == before
    assert torch.get_float32_matmul_precision() == "highest"
