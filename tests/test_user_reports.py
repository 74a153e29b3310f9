"""Faults that users of other quantizers have reported."""

import json
import re

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import hf_mixq
from hf_mixq import MixqError
from hf_mixq.api.export import export
from hf_mixq.formats import check
from hf_mixq.formats.auto_round.gptq import GptqFormat
from tests import tiny
from tests.sweep.shapes import tiny_config

IDS = torch.arange(5, 45)[None]
PLAIN = {"rounding": "rtn", "bits": 4, "group_sizes": 64}


def saved(config, folder):
    torch.manual_seed(0)
    tiny.randomized(tf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def change_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def quantization(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_a_model_with_a_huge_channel_still_runs_in_fp16(quantize, tmp_path):
    folder = tiny.build("llama", tmp_path / "llama", torch.float16)
    change_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"][3].mul_(10_000))
    quantize(folder).save_pretrained(out := tmp_path / "out")
    assert json.loads((out / "quantization_report.json").read_text())["summary"]["worst_relative_error"] < 2
    assert tf.AutoModelForCausalLM.from_pretrained(out)(IDS).logits.isfinite().all()


def test_attention_without_v_proj_has_the_entries_that_vllm_needs(quantize, tmp_path):
    shape = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
    source = saved(tf.Gemma4TextConfig(**tiny.GEMMA4 | shape), tmp_path / "gemma4")
    attention, out = "model.layers.1.self_attn", tmp_path / "out"
    quantize(source, overrides={attention: "8:32"}, target_bpw=9, **PLAIN).save_pretrained(out)
    assert f"{attention}.v_proj.qweight" not in load_file(out / "model.safetensors")
    assert quantization(out)["extra_config"][f"{attention}.qkv_proj"]["bits"] == 8
    export(out, tmp_path / "gptq", "gptq")
    assert f"{attention}.v_proj" in quantization(tmp_path / "gptq")["modules_in_block_to_quantize"][0]

    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]["extra_config"][f"{attention}.qkv_proj"]
    (out / "config.json").write_text(json.dumps(config))
    assert [fault.partition(":")[0] for fault in check(out).faults] == [f"{attention}.qkv_proj"]


def test_an_attention_indexer_stays_float_where_vllm_needs_it(quantize, tmp_path):
    shape = {"num_key_value_heads": 2, "index_n_heads": 32, "index_head_dim": 64, "first_k_dense_replace": 2}
    source = saved(tf.GlmMoeDsaConfig(**tiny.TEXT | shape, **tiny.MLA), tmp_path / "glm")
    quantize(source, target_bpw=5).save_pretrained(tmp_path / "out")
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert {f"model.layers.0.self_attn.indexer.{part}.weight" for part in ("wk", "weights_proj")} <= tensors.keys()


def test_overwriting_leaves_no_file_of_the_other_model(quantize, tmp_path):
    quantize("llama", **PLAIN).save_pretrained(out := tmp_path / "out")
    (tiny.build("llama", tmp_path / "base") / "chat_template.jinja").unlink()
    quantize(tmp_path / "base", **PLAIN).save_pretrained(out, overwrite=True)
    assert tf.AutoTokenizer.from_pretrained(out).chat_template is None


@pytest.mark.parametrize("runtime", ["vllm", "hf-mixq"])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_that_is_stored_too_reloads(quantize, tmp_path, runtime, factor):
    def store_head(tensors):
        tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]

    source = change_tensors(tiny.build("llama_tied", tmp_path / "tied", torch.float32), store_head)
    model = quantize(source, runtime=runtime, target_size=230_000)
    model.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(hf_mixq.load(tmp_path / "out")(IDS).logits, model(IDS).logits)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"] == (factor == 1)


@pytest.mark.parametrize("runtime", ["vllm", "transformers", "hf-mixq"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gemma3_vision"])
def test_auto_model_gets_the_same_hidden_states(quantize, tmp_path, family, runtime):
    model = quantize(family, load={"dtype": torch.float32}, runtime=runtime, target_bpw=4, rounding="rtn")
    model.save_pretrained(tmp_path)
    base = torch.nn.Module.float(tf.AutoModel.from_pretrained(tmp_path, dtype=torch.float16))
    found, meant = (part(input_ids=IDS).last_hidden_state for part in (base, model.base_model))
    assert (found - meant).norm() < 0.01 * meant.norm()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3_vision"])
def test_a_checkpoints_config_serves_as_its_plan(quantize, tmp_path, family):
    quantize(family, rounding="rtn").save_pretrained(tmp_path / "first")
    quantize(family, rounding="rtn", plan=tmp_path / "first" / "config.json").save_pretrained(tmp_path / "second")
    assert quantization(tmp_path / "first") == quantization(tmp_path / "second")


def test_gptq_rules_match_vllms_names_for_a_multimodal_model(quantize, tmp_path):
    model = quantize("qwen3_5_moe_vision", overrides={"1.self_attn": "8:32"}, target_bpw=9, **PLAIN)
    model.save_pretrained(tmp_path / "out")
    export(tmp_path / "out", tmp_path / "gptq", "gptq")
    rules = GptqFormat(quantization(tmp_path / "gptq"))
    assert rules.entry("language_model.model.layers.1.self_attn.qkv_proj") == {"bits": 8, "group_size": 32}


def test_sglang_finds_each_layers_scheme_under_its_own_module_name(quantize, tmp_path):
    """SGLang 1.0.1 looks up a module's exact name, less any "model.", and otherwise may take the default."""
    quantize("deepseek_v3", runtime="sglang", target_bpw=6).save_pretrained(tmp_path)
    config, tensors = quantization(tmp_path), load_file(tmp_path / "model.safetensors")
    assert (config["data_type"], config["packing_format"]) == ("int", "auto_round:auto_gptq")
    assert config["bits"] in (4, 8) and config["group_size"] > 0 and config["sym"] is True
    assert not config.keys() & {"config_groups", "desc_act", "backend"}
    entries = {}
    for name, entry in config["extra_config"].items():  # it refuses two spellings of a name that disagree
        assert entries.setdefault(name.removeprefix("model."), entry) == entry
    modules = {
        r"(q_a_proj|kv_a_proj_with_mqa)$": "fused_qkv_a_proj_with_mqa",
        r"\.experts\.\d+\..*": ".experts",
        r"(gate|up)_proj$": "gate_up_proj",
    }
    widths = set()
    for layer in (key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")):
        name = layer.removeprefix("model.")
        for parts, whole in modules.items():
            name = re.sub(parts, whole, name)
        (groups, rows), words = tensors[f"{layer}.scales"].shape, len(tensors[f"{layer}.qweight"])
        entry = config | entries[name]
        assert entry["sym"] and 32 * words == entry["bits"] * entry["group_size"] * groups, layer
        assert 32 * tensors[f"{layer}.qzeros"].shape[1] == entry["bits"] * rows, layer
        widths.add(entry["bits"])
    assert widths == {4, 8}  # all that its Marlin kernels take
    assert "sglang.launch_server" in (tmp_path / "README.md").read_text()


def test_a_model_with_rearranged_tensors_is_not_promised_to_vllm(quantize, tmp_path):
    source = saved(tiny_config("olmo_hybrid"), tmp_path / "source")
    with pytest.raises(MixqError, match="joins or splits"):
        quantize(source, runtime="vllm")
    with pytest.warns(UserWarning, match='made for runtime="transformers"'):
        quantize(source).save_pretrained(tmp_path / "out")
    assert "vllm serve" not in (tmp_path / "out/README.md").read_text()
    assert check(tmp_path / "out", "transformers").faults == []
