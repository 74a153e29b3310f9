"""MLX checkpoints, judged by mlx-lm."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import hf_mixq
from hf_mixq import MixqError
from hf_mixq.api.export import export
from hf_mixq.formats import check
from hf_mixq.formats.mlx.families import FAMILIES
from tests import tiny
from tests.real_loaders import open_all
from tests.sweep import judge, shapes
from tests.test_families import exact_logits

pytestmark = pytest.mark.xdist_group("mlx")
FP32, QUICK = {"dtype": torch.float32}, {"runtime": "mlx", "rounding": "imatrix"}
EVERY_WIDTH = {"q_proj": "2:32", "k_proj": 3, "v_proj": "5:32", "o_proj": 6, "down_proj": "8:128", "lm_head": 4}
CASES = {
    "every_width": ("llama", {"overrides": EVERY_WIDTH, "target_bpw": 6, "rounding": "gptq"}),
    "tied": ("llama_tied", {"target_size": 70_000}),
    "granitemoe": ("granitemoe", {"overrides": {"layers.0.*.gate_proj": 3, "layers.0.*.up_proj": 5}}),
    "float_experts": ("mixtral", {"modules_to_not_convert": ["layers.0.*.experts", "embed_tokens"]}),
    "qwen3_moe": ("qwen3_moe", {}),
    "gemma4": ("gemma4", {}),
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
LONGROPE |= {"original_max_position_embeddings": 128}
EXPORTS = {
    "from_auto_round": ("qwen3_moe", {"overrides": {"self_attn": 7}, "target_bpw": 6}),
    "from_native": ("llama_tied", {"runtime": "hf-mixq", "overrides": {"*": "3:32"}}),
}


@pytest.fixture(scope="module")
def saved(quantize, tmp_path_factory):
    root, logits = tmp_path_factory.mktemp("mlx"), {}
    for case, (family, options) in (CASES | EXPORTS).items():
        model = quantize(family, FP32, **(QUICK if case in CASES else {"rounding": "rtn"}) | options)
        model.save_pretrained(root / (case if case in CASES else f"{case}-source"))
        logits[case] = exact_logits(model)
        if case in EXPORTS:
            export(root / f"{case}-source", root / case, "mlx")
    jobs = {case: (root / case, "float32") for case in logits}
    jobs |= {f"{case} as stored": (root / case, "auto") for case in ("tied", "from_auto_round")}
    return root, logits, open_all("mlx", jobs)


@pytest.mark.parametrize("case", CASES | EXPORTS)
def test_mlx_lm_and_our_loader_give_the_quantized_models_logits(saved, case):
    root, logits, theirs = saved
    assert theirs[case]["problems"] == []
    torch.testing.assert_close(theirs[case]["logits"], logits[case], atol=1e-3, rtol=0)
    torch.testing.assert_close(exact_logits(hf_mixq.load(root / case)), logits[case])
    assert check(root / case).faults == []


def test_mlx_lm_computes_in_half_precision(saved):
    found = [saved[2][f"{case} as stored"]["dtype"] for case in ("tied", "from_auto_round")]
    assert found == ["mlx.core.bfloat16", "mlx.core.float16"]


def test_bytes_are_counted_exactly_and_the_embedding_is_packed(saved):
    tensors = load_file(file := saved[0] / "tied/model.safetensors")
    (plan,) = json.loads((saved[0] / "tied/allocation.json").read_text())["maps"].values()
    assert plan["nbytes"] == sum(tensor.nbytes for name, tensor in tensors.items() if "norm" not in name)
    assert file.stat().st_size <= plan["file_bytes"] <= 70_000
    assert ("model.embed_tokens.biases" in tensors, "lm_head.weight" in tensors) == (True, False)


def test_the_cards_snippet_runs(saved):
    card = ModelCard.load(saved[0] / "granitemoe/README.md")
    assert (card.data.library_name, "mlx" in card.data.tags) == ("mlx", True)
    (snippet,) = re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)
    subprocess.run([sys.executable, "-c", snippet], cwd=saved[0] / "granitemoe", check=True, capture_output=True)


def test_the_commands_open_it_and_it_saves_again(saved, source, cli, tmp_path):
    folder = saved[0] / "granitemoe"
    assert "hf_mixq.load and mlx-lm, which agree" in cli("check", folder)[1]
    assert "vllm loads no mlx format" in cli("check", folder, "--runtime", "vllm")[1]
    assert json.loads(cli("inspect", folder / "config.json", "--json")[1])["kind"] == "mlx checkpoint"
    printed = cli("eval", folder, "--base", source("granitemoe"), "--num-samples", 2, "--seq-len", 32, "--json")[1]
    assert 0 < json.loads(printed)["mean_kl_divergence"] < 0.1
    hf_mixq.load(folder).save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_mlx_lms_own_checkpoints_are_read_or_said_to_be_beyond_us(source, cli, tmp_path):
    script = f"""
from mlx_lm import convert
convert({str(source("llama"))!r}, "mixed", quantize=True, quant_predicate="mixed_3_6")
convert({str(source("llama"))!r}, "fp4", quantize=True, q_mode="mxfp4")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert "hf_mixq.load and mlx-lm, which agree" in cli("check", tmp_path / "mixed")[1]
    assert "can't say that it will load" in cli("check", tmp_path / "fp4")[1]
    assert "its mode is 'mxfp4'" in cli("eval", tmp_path / "fp4", "--base", source("llama"))[2]


def test_stored_attention_masks_are_left_out(source, quantize, tmp_path):
    folder = shutil.copytree(source("gpt_neox"), tmp_path / "gpt_neox")
    mask = {"gpt_neox.layers.0.attention.bias": torch.ones(1, 1, 256, 256, dtype=torch.uint8)}
    save_file(load_file(folder / "model.safetensors") | mask, folder / "model.safetensors", {"format": "pt"})
    quantize(folder, **QUICK, target_size=90_000).save_pretrained(tmp_path / "out")
    assert not [key for key in load_file(tmp_path / "out/model.safetensors") if key.endswith("attention.bias")]


def test_what_mlx_cant_take_is_refused(quantize, cli, tmp_path):
    for family, options, message in [
        ("gpt_oss", {}, "gpt_oss model|mlx loads no packed"),
        ("qwen3_5", {}, "qwen3_5_text model"),
        ("llama", {"bits": 7}, "mlx runs 2, 3, 4, 5, 6, 8"),
        ("llama", {"format": "gptq"}, "hf-mixq writes mlx"),
    ]:
        with pytest.raises(MixqError, match=message):
            quantize(family, **QUICK | options)
    pins = {"layers.1.*.up_proj": "4:32:asym"}
    quantize("llama", runtime="transformers", rounding="rtn", overrides={"*_proj": 3} | pins).save_pretrained(
        tmp_path / "a"
    )
    status, _, errors = cli("export", tmp_path / "a", "--format", "mlx", "-o", tmp_path / "out")
    assert (status, "layers.1.mlp.up_proj (4-bit g32 asym)" in errors, (tmp_path / "out").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("family", "settings", "ignored"),
    [
        ("qwen3_moe", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, "yarn rope"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 2.0, "rope_theta": 1e4}},
            "YaRN's",
        ),
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("phi3", {"rope_parameters": LONGROPE}, "LongRoPE's short_factor"),
    ],
)
def test_a_setting_that_mlx_lm_ignores_is_refused(quantize, family, settings, ignored):
    with pytest.raises(MixqError, match=f"mlx-lm ignores {ignored}"):
        quantize(family, settings, **QUICK)


def test_the_card_gives_the_context_past_which_mlx_lm_is_wrong(quantize, tmp_path):
    quantize("mixtral", {"sliding_window": 128}, **QUICK).save_pretrained(tmp_path)
    assert "keep to 128 tokens" in (tmp_path / "README.md").read_text()


def test_mlx_lm_follows_settings_given_at_loading_and_meets_no_mtp_block(quantize, own_source, tmp_path):
    tiny.edit_json((llama := own_source("llama")) / "config.json", rope_theta=1e4, rope_scaling=None)
    tiny.edit_json((spare := own_source("deepseek_v3")) / "config.json", num_nextn_predict_layers=1)
    block = {"model.layers.2.eh_proj.weight": torch.ones(64, 128), "model.layers.2.enorm.weight": torch.ones(64)}
    save_file(load_file(spare / "model.safetensors") | block, spare / "model.safetensors", {"format": "pt"})
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0}}
    models = {"rope": quantize(llama, FP32 | rope, **QUICK), "mtp": quantize(spare, FP32, **QUICK)}
    for case, model in models.items():
        model.save_pretrained(tmp_path / case)
    for case, found in open_all("mlx", {case: (tmp_path / case, "float32") for case in models}).items():
        assert found["problems"] == []
        torch.testing.assert_close(found["logits"], exact_logits(models[case]), atol=1e-3, rtol=0)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
SCALED = {
    "llama": LLAMA3,
    "qwen3": YARN,
    "qwen2": YARN,
    "olmo3": YARN,
    "gemma3_text": {"rope_type": "linear", "factor": 8.0},
}


def change_rope(folder, kind):
    """To values that no default of mlx-lm's could match by chance."""
    settings = json.loads((folder / "config.json").read_text())
    rope = settings.get("text_config", settings).get("rope_parameters") or {}
    if kind == "olmo3":  # mlx-lm has one base for both kinds of block, as the released models do
        rope["sliding_attention"]["rope_theta"] = 300.0
    if (rope := rope.get("full_attention", rope)).get("rope_theta"):
        rope |= {"rope_theta": 300.0} | (
            {**SCALED[kind], "original_max_position_embeddings": 64} if kind in SCALED else {}
        )
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.mlx_families
def test_every_listed_model_type_gives_our_logits_in_mlx_lm(quantize, tmp_path, monkeypatch):
    # mlx-lm takes for granted what all real models of these types have.
    monkeypatch.setitem(shapes.SPECIAL, "cohere2|olmo3", shapes.SPECIAL["exaone4|gemma3(_text)?"])
    monkeypatch.setitem(shapes.SPECIAL, "gpt_neox", {"intermediate_size": 256})
    logits, window = {}, slice(16)  # mlx-lm ignores the sliding window of Mistral, Phi-3 and a few more
    for kind in sorted(FAMILIES):
        judge.build(kind, folder := tmp_path / (f"{kind}_vision" if kind in shapes.MULTIMODAL.split() else kind))
        change_rope(folder, kind)
        model = quantize(folder, FP32, runtime="mlx", rounding="rtn", bits=8, group_sizes=32, target_bpw=9)
        model.save_pretrained(tmp_path / f"{kind}-mlx")
        logits[kind] = exact_logits(model)[0, window]
        torch.testing.assert_close(exact_logits(hf_mixq.load(tmp_path / f"{kind}-mlx"))[0, window], logits[kind])
    theirs = open_all("mlx", {kind: (tmp_path / f"{kind}-mlx", "float32") for kind in logits})
    faults = {kind: found["problems"][0][-200:] for kind, found in theirs.items() if found["problems"]}
    for kind in logits.keys() - faults.keys():
        if not (gap := (theirs[kind]["logits"][0, window] - logits[kind]).norm() / logits[kind].norm()) < 0.002:
            faults[kind] = f"off by {gap:.3f}"
    assert not faults, json.dumps(faults, indent=1)
