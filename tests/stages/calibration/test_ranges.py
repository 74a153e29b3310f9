"""Large activations bar what would overflow or clip, and a runtime's rounding of activations counts."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from hf_mixq import MixqError
from tests import tiny
from tests.llama_cpp import tensors_of

IDS = torch.arange(5, 45)[None]
DOWN = "model.layers.1.mlp.down_proj"


def edited(folder, change, dtype=torch.bfloat16, **shape):
    model = tf.AutoModelForCausalLM.from_pretrained(tiny.build("llama", folder, **shape), dtype=torch.float32)
    with torch.no_grad():
        change(model)
    model.to(dtype).save_pretrained(folder)
    return folder


def with_massive_neuron(model):
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight[0] *= 400
    mlp.up_proj.weight[0] *= 400


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_overflows_fp16_loads_finite_with_no_dtype_given(quantize, tmp_path, dtype):
    quantize(edited(tmp_path / "llama", with_massive_neuron, dtype)).save_pretrained(tmp_path / "out")
    assert "vllm serve . --dtype bfloat16" in (tmp_path / "out/README.md").read_text()
    assert tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits.isfinite().all()


def test_types_with_sums_in_fp16_are_barred_where_the_sums_overflow(quantize, tmp_path):
    folder = edited(tmp_path / "llama", with_massive_neuron)
    quantize(folder, bits=["Q4_0", "IQ4_NL", "Q5_0"], target_bpw=5.5).save_pretrained(tmp_path / "out")
    assert tensors_of(*tmp_path.glob("out/*.gguf"))["blk.1.ffn_down.weight"][0] == "IQ4_NL"
    with pytest.raises(MixqError, match=DOWN):
        quantize(folder, bits="Q4_0", rounding="rtn")


def test_a_static_scale_covers_an_activation_that_only_one_sample_has(quantize, tmp_path):
    def with_rare_neuron(model):
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[300, 0] = 2
        for layer in (model.model.layers[0].mlp.gate_proj, model.model.layers[0].mlp.up_proj):
            layer.weight[0] = 0
            layer.weight[0, 0] = 3

    folder = edited(tmp_path / "llama", with_rare_neuron)
    rows = torch.randint(5, 260, (64, 256), generator=torch.Generator().manual_seed(0))
    rows[37, 50:250:20] = 300
    model, peaks = tf.AutoModelForCausalLM.from_pretrained(folder), []
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, args: peaks.append(args[0].abs().max()))
    model(rows[37:38])
    quantize(
        folder, preset="NVFP4", rounding="rtn", dataset=rows.tolist(), num_samples=64, seq_len=256
    ).save_pretrained(tmp_path / "out")
    scale = load_file(tmp_path / "out/model.safetensors")["model.layers.0.mlp.down_proj.input_global_scale"]
    assert 448 * 6 / scale > 0.9 * peaks[0]


def test_the_cards_kl_counts_llama_cpps_rounding_of_activations(quantize, tmp_path):
    def with_outlier_channel(model):  # the float model computes the same, and each weight keeps its relative error
        for block in model.model.layers:
            block.post_attention_layernorm.weight[0] *= 256
            block.mlp.gate_proj.weight[:, 0] = 0
            block.mlp.up_proj.weight[:, 0] = 0

    def divergence(name, change):
        folder = edited(tmp_path / name, change, hidden_size=256, intermediate_size=256, head_dim=128)
        quantize(folder, bits="Q6_K", rounding="rtn", evaluate=True, eval_samples=2).save_pretrained(folder / "out")
        summary = json.loads((folder / "out/quantization_report.json").read_text())["summary"]
        return summary["quality"]["mean_kl_divergence"]

    assert divergence("outlier", with_outlier_channel) > 5 * divergence("plain", lambda _: None)
