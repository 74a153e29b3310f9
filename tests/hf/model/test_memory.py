from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers as tf

from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.api import source as api_source
from hf_mixq.hf.model import activation_cache, memory
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.auto import empty_model
from hf_mixq.hf.model.materialize import unpacked
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.nn import qlinear
from hf_mixq.quant import Packed, QTensor, round_to_nearest
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.spec import resolve
from hf_mixq.utils import devices

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


def reserve_for_405b(monkeypatch, capacity, for_gptq=True):
    shape = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
    config = tf.LlamaConfig(**shape, vocab_size=128256, num_hidden_layers=2)
    for module in (memory, devices):
        monkeypatch.setattr(module, "total_bytes", lambda _: capacity)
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
    monkeypatch.setattr(devices, "total_bytes", lambda _: int(80e9))
    assert memory.experts_at_once(2048, 512, GPU) >= 64
    assert memory.experts_at_once(7168, 2048, GPU) >= 4


def test_a_table_past_the_hosts_share_lies_in_an_unnamed_file(monkeypatch, tmp_path):
    monkeypatch.setattr(activation_cache, "free_bytes", lambda _: 0)
    table, rows = ActivationCache(tmp_path).table(5, 3, torch.empty(0)), torch.randn(5, 3)
    assert table.copy_(rows)[[4, 0]].equal(rows[[4, 0]])
    assert not table.untyped_storage().resizable() and not list(tmp_path.iterdir())


def test_tf32_is_put_back_after_an_error():
    before = torch.backends.cuda.matmul.fp32_precision
    with pytest.raises(KeyError), devices.cuda_precision("tf32"):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        raise KeyError
    assert torch.backends.cuda.matmul.fp32_precision == before
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.fixture
def container(monkeypatch, tmp_path):
    """container(limit, version): makes this process seem to run under that limit, with 100 MB of its own in use."""
    files = (tmp_path / "memory.max", tmp_path / "memory.limit_in_bytes")
    monkeypatch.setattr(devices, "_CONTAINER_LIMITS", files)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=9 * 10**8, shared=8 * 10**8))
    return lambda limit, version=2: files[2 - version].write_text(f"{limit}\n")


@pytest.mark.parametrize("version", [1, 2])
def test_loading_keeps_inside_a_containers_limit(container, version):
    container(3 * 10**8, version)
    assert (devices.free_bytes(CPU), devices.total_bytes(CPU)) == (2 * 10**8, 3 * 10**8)
    assert memory.with_reserve({"cpu": 10**12}, lambda _: 10**7) == {"cpu": 17 * 10**7}
    assert memory.with_reserve({"cpu": 10**8}, lambda _: 10**7) == {"cpu": 9 * 10**7}


@pytest.mark.parametrize("unlimited", ["max", 2**63 - 4096])
def test_a_container_without_a_limit_changes_nothing(container, unlimited):
    container(unlimited)
    assert memory.with_reserve({"cpu": 10**12}, lambda _: 0) == {"cpu": 10**12}


def test_a_container_that_is_too_small_is_refused_before_the_work(container, quantize):
    container(10**6)
    with pytest.raises(MixqError, match=r"cpu has 1\.00 MB"):
        quantize("mixtral")


def test_the_command_leaves_transformers_margin_of_host_memory(monkeypatch, source):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**10, total=10**11))
    monkeypatch.setattr(api_source, "open_source", lambda _, **options: options["max_memory"])
    limits = api_source.open_float(str(source("llama")), resolve(MixedQuantConfig()), device_map="auto")
    assert 0.85e10 < limits["cpu"] < 0.9e10


@pytest.mark.parametrize("name", ["IQ4_XS", "Q6_K", "IQ3_XXS"])
def test_a_head_is_unpacked_in_slices_to_the_same_values(monkeypatch, name):
    matrix = round_to_nearest(torch.randn(100, 256, generator=torch.Generator().manual_seed(0)), GGML_TYPES[name])
    real, heights = QTensor.dequantize, []
    monkeypatch.setattr(qlinear, "_WEIGHTS_AT_ONCE", 32 * 256)
    monkeypatch.setattr(QTensor, "dequantize", lambda part: heights.append(len(part.codes)) or real(part))
    head = unpacked(qlinear.PackedLinear(Packed.of(matrix), None), torch.float32)
    assert head.weight.equal(real(matrix)) and heights == [32, 32, 32, 4]
