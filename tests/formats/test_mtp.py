"""Blocks for multi-token prediction stay float under vLLM's names for them. `make test-vllm` asks vLLM itself."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoRoundConfig

import hf_mixq
from hf_mixq.formats import check, open_checkpoint
from hf_mixq.formats.common.mtp import MtpBlocks, find_mtp
from hf_mixq.quant.types.integer import Integer
from tests import mtp

EXPERTS = ("mlp.experts", "mlp.experts.0.down_proj")
IN_VLLM = {
    "qwen3_next": ["mtp.fc"]
    + [f"mtp.layers.0.{name}" for name in ("self_attn.qkv_proj", "mlp.shared_expert.gate_up_proj", *EXPERTS)],
    "deepseek_v3": [f"model.layers.2.{name}" for name in ("head", "self_attn.fused_qkv_a_proj", *EXPERTS)],
    "ernie4_5_moe": ["model.layers.2.self_attn.qkv_proj", "model.layers.2.mlp.down_proj"],
}
# Transformers needs symmetric experts of one scheme in the compressed-tensors format, as those in GPTQ's are.
ROUTES = {"auto-round": ("auto-round",), "gptq": ("gptq",), "compressed-tensors": ("gptq", "compressed-tensors")}
PACKED = {f"model.layers.{block}.mlp.down_proj": Integer(4, 32) for block in (0, 1)}
OWN = [f"{name}.weight" for name in PACKED]


@pytest.fixture(scope="module")
def made(quantize, tmp_path_factory):
    return mtp.checkpoints(quantize, tmp_path_factory.mktemp("mtp"))


def is_float(stored, name):
    """In the auto-round format, vLLM tries the whole name, then any key that it ends in, and only then the patterns."""
    entries = stored.fields.get("extra_config", {})
    endings = [key for key in entries if name.endswith(f".{key}") and name not in entries]
    return all(stored.scheme(key).is_float for key in endings or [name])


@pytest.mark.parametrize("route", mtp.ROUTES, ids=" to ".join)
@pytest.mark.parametrize("family", IN_VLLM)
def test_the_config_calls_them_float_and_nothing_else(made, family, route):
    folder, added = made(family, route)
    checkpoint, verdict = open_checkpoint(folder), check(folder)
    assert [name for name in IN_VLLM[family] if not is_float(checkpoint.format, name)] == []
    assert [name for name in checkpoint.model.layers if is_float(checkpoint.format, name)] == []
    assert all(checkpoint.tensors[key].read().equal(tensor) for key, tensor in added.items())
    assert verdict.faults == []
    assert route != ("gptq",) or not any("ROCm" in note for note in verdict.notes)


@pytest.mark.parametrize("format", ROUTES)
@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3"])
def test_stock_transformers_still_loads_the_model(made, family, format):
    folder, tokens = made(family, ROUTES[format])[0], torch.arange(3, 27)[None]
    options = {"quantization_config": AutoRoundConfig()} if format == "gptq" else {}
    with torch.no_grad():
        ours = hf_mixq.load(folder, dtype=torch.float32)(tokens).logits
        stock, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
        assert not loading["missing_keys"]
        assert (stock(tokens).logits - ours).norm() < 0.05 * ours.norm()


@pytest.mark.parametrize(
    ("stored", "in_vllm"),
    [
        ("model.mtp_layers.0.self_attn.q_proj", "model.layers.2.self_attn.qkv_proj"),  # MiMo
        ("model.mtp.layers.0.mlp.up_proj", "model.mtp.layers.0.mlp.gate_up_proj"),  # MiMo-V2
        ("mtp.0.e_proj", "model.layers.2.e_proj"),  # DeepSeek-V4
        ("model.layers.3.mlp.up_proj", "model.layers.3.mtp_block.mlp.gate_up_proj"),  # Step-3.5
        ("model.mtp.layers.0.transformer_block.attn.wo_ud", "model.layers.0.transformer_block.attn.wo_ud"),  # Inkling
    ],
)
def test_other_namings(stored, in_vllm):
    patterns = find_mtp([*OWN, f"{stored}.weight"], PACKED, 2).patterns
    assert [name for name in (*PACKED, in_vllm) if any(re.match(one, name) for one in patterns)] == [in_vllm]


def test_a_tower_or_a_float_last_block_is_no_mtp_block():
    others = ["model.visual.layers.5.mlp.fc1.weight", "model.layers.2.mlp.down_proj.weight"]
    assert find_mtp([*OWN, *others], PACKED, 3) == MtpBlocks()


@pytest.mark.parametrize("name", ["mtp.layers.0.mlp.down_proj", "model.layers.2.mlp.down_proj"])
def test_blocks_that_another_tool_packed_are_not_called_float(name):
    found = find_mtp([*OWN, f"{name}.qweight"], PACKED | {name: Integer(4, 32)}, 2)
    assert not any(re.match(pattern, name) for pattern in found.patterns)
    assert found.blocks == ()
