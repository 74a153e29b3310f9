"""The saved config describes the model that was in memory, whichever class held it. Stock Transformers judges."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import hf_mixq
from hf_mixq import MixedQuantConfig
from tests import tiny
from tests.real_loaders import open_all
from tests.sweep import judge
from tests.test_families import exact_logits

pytestmark = pytest.mark.xdist_group("settings")
PLAIN = {"bits": 4, "group_sizes": 32, "rounding": "rtn", "target_bpw": 5, "evaluate": False}
FP32, CAUSAL, WHOLE = {"dtype": torch.float32}, "AutoModelForCausalLM", "AutoModelForImageTextToText"
MULTIMODAL = {
    f"{kind}-{made_by}-{format}": (kind, made_by, format)
    for kind, made_by, format in [
        ("qwen3_5", CAUSAL, "auto-round"),
        ("qwen3_5", CAUSAL, "compressed-tensors"),
        ("qwen3_5", WHOLE, "compressed-tensors"),
        ("qwen3_5_moe", CAUSAL, "auto-round"),
        ("mllama", WHOLE, "auto-round"),
    ]
}
EDITS = ("untied in memory", "tied in memory", "stored head", "rope at loading")


def edited(case, source, quantize, root):
    if case == "rope at loading":
        tiny.edit_json((folder := tiny.build("llama", root / "old")) / "config.json", rope_theta=1e4, rope_scaling=None)
        rope = {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0}
        return quantize(folder, FP32 | {"rope_parameters": rope}, **PLAIN)
    if case == "stored head":  # as after merging an adapter into one of the two
        file = tiny.build("llama_tied", root / "merged") / "model.safetensors"
        save_file(load_file(file) | {"lm_head.weight": 0.1 * torch.randn(320, 64)}, file, {"format": "pt"})
        return quantize(file.parent, FP32, **PLAIN)
    is_tied = case == "tied in memory"
    model = tf.AutoModelForCausalLM.from_pretrained(source("llama" if is_tied else "llama_tied"), **FP32)
    model.lm_head.weight = model.model.embed_tokens.weight if is_tied else torch.nn.Parameter(-model.lm_head.weight)
    return hf_mixq.quantize(model, MixedQuantConfig(**PLAIN, cache_dir=root / "cache"))


@pytest.fixture(scope="module")
def saved(source, quantize, tmp_path_factory):
    root = tmp_path_factory.mktemp("settings")
    models = {case: edited(case, source, quantize, root) for case in EDITS}
    for case, (kind, made_by, format) in MULTIMODAL.items():
        if not (root / kind).exists():
            judge.build(kind, root / kind)
        config = MixedQuantConfig(**PLAIN, format=format, cache_dir=root / "cache")
        models[case] = getattr(tf, made_by).from_pretrained(root / kind, quantization_config=config, **FP32)
    for case, model in models.items():
        model.save_pretrained(root / case)
    jobs = {(case, CAUSAL): (root / case, "float16", CAUSAL) for case in models}
    jobs |= {(case, WHOLE): (root / case, "float16", WHOLE) for case in MULTIMODAL}
    return root, {case: exact_logits(model) for case, model in models.items()}, open_all("transformers", jobs)


def assert_close(found, expected):
    assert "logits" in found, found["problems"]
    assert ((found["logits"] - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.01


@pytest.mark.parametrize("case", EDITS)
def test_what_was_changed_in_memory_is_what_loads(saved, case):
    root, logits, theirs = saved
    assert theirs[case, CAUSAL]["problems"] == []
    assert_close(theirs[case, CAUSAL], logits[case])
    assert not json.loads((root / case / "config.json").read_text())["tie_word_embeddings"]  # vLLM goes by this


@pytest.mark.parametrize("case", MULTIMODAL)
def test_a_multimodal_checkpoint_loads_in_both_classes_whichever_made_it(saved, case):
    _, logits, theirs = saved
    assert theirs[case, WHOLE]["problems"] == []
    for opener in (CAUSAL, WHOLE):
        assert_close(theirs[case, opener], logits[case])


def test_the_readmes_call_passes_its_rehearsal_on_a_multimodal_model(source, rehearsing, tmp_path):
    config = MixedQuantConfig(**PLAIN, cache_dir=tmp_path)
    model = tf.AutoModelForCausalLM.from_pretrained(source("qwen3_5_moe_vision"), quantization_config=config)
    assert "stock Transformers" in model.hf_quantizer.outcome.summary["requirements"]["rehearsed_in"]


def test_values_that_the_source_leaves_to_transformers_are_written_out(own_source, quantize, tmp_path):
    file = own_source("gemma3") / "config.json"
    whole, left = json.loads(file.read_text()), ("tie_word_embeddings", "rms_norm_eps", "query_pre_attn_scalar")
    file.write_text(json.dumps({key: value for key, value in whole.items() if key not in left}))
    quantize(file.parent, **PLAIN).save_pretrained(tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert [written[key] for key in left] == [getattr(tf.Gemma3TextConfig(), key) for key in left]
