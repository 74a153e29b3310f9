"""Experts of odd widths are padded with dead neurons where that lowers the KL for the bytes."""

import json

import pytest
import torch
import transformers as tf

import hf_mixq
from hf_mixq import MixedQuantConfig
from hf_mixq.formats.gguf import programs
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.formats.gguf.padding import PADS_SHARED_EXPERTS, live_weights
from hf_mixq.formats.gguf.vocabulary import PROBE
from hf_mixq.quant.gptq import ColumnRounder
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.qtensor import Packed
from hf_mixq.quant.types.codebook import GGML_TYPES
from tests import gguf_families, tiny
from tests.gguf_families import EXPERTS, LINEAR, QWEN35, ROUTED, TEXT
from tests.llama_cpp import run

ODD = {"hidden_size": 256, "moe_intermediate_size": 480}
SHARED = TEXT | ROUTED | ODD | {"num_key_value_heads": 2, "n_shared_experts": 2}
# By model type: the family whose tokenizer it gets, and its config.
MODELS = {
    "deepseek_v2": ("deepseek_v3", lambda: tf.DeepseekV2Config(**SHARED, **tiny.MLA)),
    "deepseek_v3": ("deepseek_v3", lambda: tf.DeepseekV3Config(**SHARED, **tiny.MLA)),
    "glm4_moe": ("glm4_moe", lambda: tf.Glm4MoeConfig(**SHARED, head_dim=32)),
    "qwen2_moe": ("qwen3_moe", lambda: tf.Qwen2MoeConfig(**TEXT | EXPERTS | ODD)),
    "qwen3_5_moe_text": ("qwen3_5_moe", lambda: tf.Qwen3_5MoeTextConfig(**QWEN35 | EXPERTS | ODD)),
    "qwen3_moe": (
        "qwen3_moe",
        lambda: tf.Qwen3MoeConfig(**TEXT | tiny.ROUTED | ODD, num_experts=4, norm_topk_prob=True),
    ),
    "qwen3_next": ("qwen3_next", lambda: tf.Qwen3NextConfig(**LINEAR | EXPERTS | ODD)),
}


def build(model_type, tmp_path):
    family, config = MODELS[model_type]
    return gguf_families.build(family, tmp_path / model_type, config)


def saved(model, folder):
    model.save_pretrained(folder)
    return GgufModel.open(next(folder.glob("*.gguf")))


@pytest.mark.parametrize("name", [name for name, scheme in GGML_TYPES.items() if scheme.has_super_blocks])
def test_rows_that_end_inside_a_super_block_are_rounded_as_well_and_packed_exactly(name):
    torch.manual_seed(0)
    scheme, weight, inputs = GGML_TYPES[name], torch.randn(2, 16, 512), torch.randn(2, 2048, 352)
    whole = round_to_nearest(weight, scheme, torch.ones(2, 512)).dequantize()
    ragged = weight[..., :352]
    compensation = plan_compensation(inputs.mT @ inputs, [scheme])
    for matrix in (round_to_nearest(ragged, scheme, torch.ones(2, 352)), ColumnRounder(scheme, compensation)(ragged)):
        assert (matrix.dequantize() - ragged).square().mean() < 1.3 * (whole - weight).square().mean()
        packed = Packed.of(matrix)
        assert (packed.size, packed.codes.shape[-1]) == ((16, 352), scheme.packed_bytes(1, 512))
        assert torch.equal(packed.matrix().dequantize(), matrix.dequantize())


def test_the_allocator_pads_a_small_file_and_leaves_a_large_one_alone(quantize, cli, tmp_path):
    folder = build("glm4_moe", tmp_path)
    options = {"format": "gguf", "effort": "fast", "num_samples": 2}
    large = saved(quantize(folder, **options, target_bpw=6), tmp_path / "large")
    assert large.get("{}.expert_feed_forward_length") == 480

    size = round(0.5 * large.file_bytes)
    options |= {"evaluate": True, "eval_samples": 2, "eval_dataset": tiny.texts(seed=1)}
    small = saved(quantize(folder, {"dtype": torch.float32}, **options, target_size=size), tmp_path / "small")
    assert small.get("{}.expert_feed_forward_length") == 512
    assert small.tensors["blk.1.ffn_down_shexp.weight"].shape == (256, 1024)
    assert 0.97 * size < small.file_bytes <= size

    summaries = [
        json.loads((tmp_path / name / "quantization_report.json").read_text())["summary"] for name in ("large", "small")
    ]
    assert [summary["padded_expert_width"] for summary in summaries] == [None, 512]
    assert "dead neurons" in (tmp_path / "small/README.md").read_text()
    assert f"{summaries[1]['bpw']:.2f}bpw" in small.files[0].name
    counted = [summary["result_bytes"] / summary["whole_file_bpw"] for summary in summaries]
    assert counted[0] == pytest.approx(counted[1], rel=1e-3)
    assert live_weights(small) == live_weights(large)

    again = saved(quantize(folder, effort="fast", num_samples=2, plan=tmp_path / "small"), tmp_path / "again")
    assert [(t.type, t.shape) for t in again.tensors.values()] == [(t.type, t.shape) for t in small.tensors.values()]

    text = tmp_path / "text.jsonl"
    text.write_text("".join(json.dumps({"text": line}) + "\n" for line in tiny.texts(seed=1)))
    words = ["--base", folder, "--dataset", text, "--num-samples", 2, "--seq-len", 64, "--json"]
    status, printed, errors = cli("eval", tmp_path / "small", *words)
    assert status == 0, errors
    reported = json.loads((tmp_path / "small/quantization_report.json").read_text())["summary"]["quality"]
    assert json.loads(printed)["mean_kl_divergence"] == pytest.approx(reported["mean_kl_divergence"], rel=0.02)


def test_a_dry_run_reaches_the_sizes_that_padding_allows(tmp_path):
    found = hf_mixq.plan(build("qwen3_moe", tmp_path), [2.2], config=MixedQuantConfig(format="gguf"), dry_run=True)
    assert found["bpw_range"][0] < 2.2


def test_every_model_type_that_may_be_padded_is_tried_in_llama_cpp():
    assert MODELS.keys() == PADS_SHARED_EXPERTS.keys()


@pytest.mark.llama_cpp
@pytest.mark.parametrize("model_type", MODELS)
def test_llama_cpp_computes_the_same_with_padded_experts(quantize, tmp_path, model_type):
    pins = {"experts.*.down_proj": "Q6_K"}
    model = quantize(build(model_type, tmp_path), {"dtype": torch.float32}, bits="Q8_0", overrides=pins, num_samples=2)
    gguf = saved(model, tmp_path / "out")
    down = gguf.tensors["blk.1.ffn_down_exps.weight"]
    assert (down.type, down.shape[-1]) == ("Q6_K", 512)
    run("llama-quantize", "--allow-requantize", gguf.files[0], unpacked := tmp_path / "unpacked.gguf", "F32", 1)
    for file, tolerance in ((unpacked, 0.02), (gguf.files[0], 0.1)):
        ids, theirs = programs.log_probabilities(file, PROBE * 3, tmp_path)
        ours = model(ids[None]).logits[0, 32:-1].log_softmax(-1)
        assert ((ours - theirs).std(-1) / ours.std(-1)).median() < tolerance
