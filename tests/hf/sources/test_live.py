"""`hf_mixq.quantize` on a model in memory."""

import gc
import os
import random

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, conversion_mapping

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.hf.sources.live import live_source
from tests import tiny

IDS = torch.arange(5, 45)[None]
EXACT = {"target_bpw": 9, "bits": 8, "rounding": "rtn"}


@pytest.fixture
def live(tmp_path):
    small = {
        "dataset": tiny.texts(),
        "num_samples": 8,
        "seq_len": 64,
        "evaluate": False,
        "cache_dir": tmp_path / "cache",
    }
    return lambda model, **options: hf_mixq.quantize(model, MixedQuantConfig(**small | options))


@pytest.fixture
def load(source):
    return lambda family, **options: tiny.auto_class(family).from_pretrained(source(family), **options)


def saved(model, folder):
    model.save_pretrained(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "imatrix_report.json"}


@torch.no_grad()
def assert_saves_as_it_is(model, live, folder, **options):
    before = model(input_ids=IDS).logits
    live(model, **EXACT | options).save_pretrained(folder)
    errors = (hf_mixq.load(folder)(input_ids=IDS).logits - before).norm(dim=-1) / before.norm(dim=-1)
    assert errors.median() < 0.03  # even 8 bits send a token or two to another expert


@pytest.mark.parametrize("family", ["llama_tied", "gpt_neox", "mixtral", "granitemoe", "gemma3_vision"])
def test_it_gives_the_files_that_from_pretrained_gives(live, load, quantize, tmp_path, family):
    model = load(family)
    assert live(model) is model
    assert saved(model, tmp_path / "live") == saved(quantize(family), tmp_path / "hook")


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_5_moe_vision"])
def test_edited_weights_are_saved_as_edited(live, load, tmp_path, family):
    model = load(family, dtype=torch.float32)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "layers.1." in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    assert_saves_as_it_is(model, live, tmp_path / "out")
    norm = next(key for key in model.state_dict() if key.endswith("layers.1.input_layernorm.weight"))
    assert load_file(tmp_path / "out" / "model.safetensors")[norm].equal(model.get_parameter(norm))
    assert f"{family}-edited" in ModelCard.load(tmp_path / "out" / "README.md").text


@pytest.mark.parametrize("axis", [0, 1])
def test_reordering_the_experts_or_their_rows_is_an_edit(load, axis):
    model = load("mixtral")
    assert live_source(model).origin.name == "mixtral"
    weight = model.model.layers[1].mlp.experts.down_proj
    weight.data = weight.data.flip(axis)
    assert live_source(model).origin.name == "mixtral-edited"


def test_a_pruned_model_with_a_larger_vocabulary_is_saved_as_it_is(live, load, tmp_path):
    model = load("llama", dtype=torch.float32)
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    model.resize_token_embeddings(352)
    assert_saves_as_it_is(model, live, tmp_path / "out")
    assert not any("layers.1." in key for key in load_file(tmp_path / "out" / "model.safetensors"))


def test_an_adapter_must_be_merged_and_then_counts(live, load, tmp_path):
    adapted = get_peft_model(
        load("llama", dtype=torch.float32), LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    with pytest.raises(MixqError, match="merge_and_unload"):
        live(adapted)
    assert_saves_as_it_is(adapted.merge_and_unload(), live, tmp_path / "out")


def test_statistics_are_shared_only_by_equal_models(live, load):
    def reuses(edit):
        model = load("llama")
        with torch.no_grad():
            edit(model.model.layers[1])
        return live(model, rounding="imatrix").hf_quantizer.outcome.summary["cache_reused"]

    assert [reuses(lambda block: None) for _ in range(2)] == [False, True]
    assert not reuses(lambda block: block.mlp.up_proj.weight[3, 3].add_(1))
    assert not reuses(lambda block: setattr(block.mlp, "act_fn", torch.nn.ReLU()))
    assert not reuses(lambda block: setattr(block.self_attn, "scaling", 0.5))


@pytest.mark.parametrize("family", ["llama_tied", "mixtral"])
def test_a_model_without_a_folder_needs_a_tokenizer(live, tmp_path, family):
    model = AutoModelForCausalLM.from_config(tiny.CONFIGS[family]()).eval()
    with pytest.raises(MixqError, match="tokenizer="):
        live(model)
    assert_saves_as_it_is(model, live, tmp_path / "out", tokenizer=tiny.tokenizer())
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_what_is_no_float_model_is_refused(live, load):
    with pytest.raises(MixqError, match="not a str"):
        live("some/name")
    with pytest.raises(MixqError, match=r"already quantized \(auto-round\)"):
        live(live(load("llama"), **EXACT))


def test_a_failure_leaves_the_model_float_and_the_work_on_disk(live, load, monkeypatch, tmp_path):
    model = load("mixtral")
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("hf_mixq.api.pipeline.describe", lambda *_: 1 / 0)
        live(model, evaluate=True)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    monkeypatch.setattr("hf_mixq.stages.rounding.driver.round_block", lambda *_: pytest.fail("it rounded again"))
    live(model)
    del model
    gc.collect()
    assert list((tmp_path / "cache" / "resume").iterdir()) == []


def test_the_config_and_the_process_are_left_as_they_were(load, tmp_path):
    def state():
        mapping = dict(conversion_mapping._checkpoint_conversion_mapping_cache)
        randomness = random.getstate(), torch.get_rng_state().tolist()
        switches = torch.is_grad_enabled(), torch.backends.mkldnn.matmul.fp32_precision
        return dict(vars(config)), dict(os.environ), mapping, randomness, switches

    model, config = load("mixtral"), MixedQuantConfig(num_samples=2, seq_len=32, cache_dir=tmp_path / "cache")
    before = state()
    hf_mixq.quantize(model, config).save_pretrained(tmp_path / "out")
    assert state() == before


def test_saving_starts_no_process_group(live, load, monkeypatch, tmp_path):
    model = live(load("llama"), **EXACT)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("torch.distributed.rendezvous", lambda *_, **__: pytest.fail("it looked for other processes"))
    for rank in ("0", "1"):
        monkeypatch.setenv("RANK", rank)
        model.save_pretrained(tmp_path / rank)
    assert (tmp_path / "0" / "config.json").exists() and not (tmp_path / "1").exists()


def test_settings_that_were_changed_after_quantizing_are_saved(live, load, tmp_path):
    model = live(load("gemma3_vision"), **EXACT)
    model.generation_config.update(eos_token_id=[2, 4], do_sample=True, temperature=0.6)
    model.config.text_config.max_position_embeddings = 200
    model.save_pretrained(tmp_path / "out")
    loaded = hf_mixq.load(tmp_path / "out")
    assert (loaded.generation_config.eos_token_id, loaded.generation_config.temperature) == ([2, 4], 0.6)
    assert loaded.config.text_config.max_position_embeddings == 200
