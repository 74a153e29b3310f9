"""Which layers vLLM can split between ranks. `make test-vllm` shows what it does with the others."""

import pytest
import torch

import hf_mixq
from hf_mixq.formats import FORMATS
from hf_mixq.quant.layer import Layer
from hf_mixq.quant.types import parse_scheme
from tests.sweep import judge

VLLM = FORMATS["compressed-tensors"].runtime("vllm")


def objection(name, rows, columns, ways, bits=4, group_size=128, sym=True):
    layer = Layer.named(name if name == "lm_head" else f"model.layers.0.{name}", rows, columns, None)
    return VLLM.objection(layer, parse_scheme(bits, name, group_size, sym), ways)


@pytest.mark.parametrize(
    "name",
    [
        "attention.dense",
        "attention.wo",
        "attn.wo_b",
        "self_attn.o_b_proj",
        "self_attn.o_proj.linear",
        "self_attn.dt_proj",
        "mamba.x_proj",
        "shared_mlp.output_linear",
        "laurel.linear_right",
        "mlp.experts.3.down_proj",
    ],
)
def test_groups_must_not_straddle_ranks(name):
    assert "split 2 ways" in objection(name, 128, 384, 2)
    assert objection(name, 128, 384, 2, group_size=64) is None


@pytest.mark.parametrize("name", ["mamba.dt_proj", "shared_mlp.input_linear", "intermediate.dense", "mlp.up_proj"])
def test_other_layers_keep_all_their_inputs(name):
    assert objection(name, 128, 384, 2) is None


@pytest.mark.parametrize("ways", [1, 2, 4, 8])
def test_a_head_is_padded_before_it_is_split(ways):
    assert objection("lm_head", 151936, 128, ways) is None
    assert "would pad" in objection("lm_head", 151936 + 32, 128, ways)


def test_each_rank_needs_whole_words_of_zero_points():
    assert "zero points" in objection("self_attn.k_proj", 32, 128, 2, bits=3, sym=False)
    assert "zero points" in objection("mlp.gate_up_proj", 64, 128, 2, bits=3, sym=False)
    assert objection("self_attn.k_proj", 32, 128, 2, bits=4, sym=False) is None
    assert objection("self_attn.k_proj", 32, 128, 2, bits=3) is None
    assert objection("self_attn.kv_a_proj_with_mqa", 576, 128, 8, bits=3, sym=False) is None


def test_8_bit_experts_must_be_symmetric():
    assert "no kernel" in objection("mlp.experts.0.up_proj", 128, 128, 1, bits=8, sym=False)
    assert objection("mlp.experts.0.up_proj", 128, 128, 1, bits=7, sym=False) is None
    assert objection("mlp.up_proj", 128, 128, 1, bits=8, sym=False) is None


def test_a_head_that_vllm_never_packs_stays_float_under_a_size(quantize, tmp_path):
    judge.build("qwen3_next", tmp_path)
    size = hf_mixq.plan(tmp_path, 4, dry_run=True)["file_bytes"]["4"]
    for runtime in ("vllm", "transformers"):
        model = quantize(tmp_path, runtime=runtime, target_size=size, rounding="rtn", tensor_parallel=1)
        assert (type(model.lm_head) is torch.nn.Linear) == (runtime == "vllm")
