import json

import peft
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    GenerationConfig,
)

import hf_mixq
from hf_mixq import MixqError
from hf_mixq.hf.sources.loading import open_source
from tests import tiny

IDS = torch.arange(5, 45)[None]
ADAPTERS = {
    "lora": ("llama", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 2}}),
    "dora": ("qwen2", {"use_dora": True, "bias": "all", "modules_to_save": ["lm_head"]}),
    "conv1d": ("gpt2", {"fan_in_fan_out": True}),
    "experts": (
        "qwen3_moe",
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


def trained(base, folder, dtype=None, opener=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(opener.from_pretrained(base, dtype=dtype), peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("case", "offloaded"), [*((case, False) for case in ADAPTERS), ("lora", True), ("experts", True)]
)
def test_an_adapter_gives_what_its_merged_model_gives(source, quantize, tmp_path, case, offloaded):
    family, options = ADAPTERS[case]
    trained(source(family), tmp_path / "adapter", **options).merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny.tokenizer().save_pretrained(tmp_path / "merged")
    load = {"device_map": "auto", "max_memory": {"cpu": 1}, "offload_folder": tmp_path / "offload"} if offloaded else {}
    model = quantize(tmp_path / "adapter", load=load, bits=(3, 5))
    assert not any("lora" in name for name, _ in model.named_modules())
    model.save_pretrained(tmp_path / "first")
    quantize(tmp_path / "merged", bits=(3, 5)).save_pretrained(tmp_path / "second")
    assert (tmp_path / "first/model.safetensors").read_bytes() == (tmp_path / "second/model.safetensors").read_bytes()
    assert not list(tmp_path.glob("first/adapter*"))
    assert "hf-mixq quantize adapter " in (tmp_path / "first/README.md").read_text()


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_of_two_tied_layers_unties_them(source, quantize, tmp_path, target):
    expected = trained(source("llama_tied"), tmp_path / "adapter", torch.float32, target_modules=[target])(IDS).logits
    merged, _ = open_source(str(tmp_path / "adapter"), dtype=torch.float32)
    torch.testing.assert_close(merged(IDS).logits, expected)
    quantize(tmp_path / "adapter", target_bpw=8.5).save_pretrained(tmp_path / "out")
    assert (hf_mixq.load(tmp_path / "out")(IDS).logits - expected).norm() < 0.03 * expected.norm()


def test_the_command_takes_the_adapters_own_tokenizer(source, cli, tmp_path):
    trained(source("llama"), tmp_path / "adapter")
    words = tiny.tokenizer()
    words.chat_template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    words.save_pretrained(tmp_path / "adapter")
    status, _, errors = cli(
        "quantize", tmp_path / "adapter", "-o", tmp_path / "out", "--num-samples", 2, "--seq-len", 32
    )
    assert status == 0, errors
    assert (tmp_path / "out/chat_template.jinja").read_text() == words.chat_template
    assert cli("eval", tmp_path / "out", "--base", tmp_path / "adapter")[0] == 0


@pytest.mark.parametrize("other", [{"hidden_size": 128}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}, "gpt2"])
def test_an_adapter_for_another_base_is_refused(source, quantize, cli, tmp_path, other):
    trained(source("llama"), tmp_path / "adapter")
    base = source(other) if other == "gpt2" else tiny.build("llama", tmp_path / "other", **other)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(base)}))
    with pytest.raises(MixqError, match="made for another base"):
        quantize(tmp_path / "adapter")
    assert "made for another base" in cli("quantize", tmp_path / "adapter", "-o", tmp_path / "out")[2]


@pytest.mark.parametrize("labels", [1, 2])
def test_a_reward_adapter_on_a_language_model_gives_what_its_merged_model_gives(source, cli, tmp_path, labels):
    base = AutoModelForSequenceClassification.from_pretrained(source("llama"), num_labels=labels)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny.tokenizer().save_pretrained(tmp_path / "merged")
    for name in ("adapter", "merged"):
        status, _, errors = cli(
            "quantize", tmp_path / name, "-o", tmp_path / f"{name}-out", "--num-samples", 4, "--seq-len", 32
        )
        assert status == 0, errors
    assert len({path.read_bytes() for path in tmp_path.glob("*-out/model.safetensors")}) == 1
    saved = hf_mixq.load(tmp_path / "adapter-out")
    assert (saved.config.architectures, saved(IDS).logits.shape) == (["LlamaForSequenceClassification"], (1, labels))


@pytest.mark.parametrize("trained_as", [AutoModelForCausalLM, AutoModelForImageTextToText])
@pytest.mark.parametrize("opened_as", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_a_multimodal_bases_adapter_works_through_either_class(source, tmp_path, trained_as, opened_as):
    model = trained(
        source("qwen3_5_moe_vision"),
        tmp_path / "adapter",
        torch.float32,
        trained_as,
        target_modules=["q_proj", "o_proj"],
    )
    options = {"bits": 8, "group_sizes": 32, "target_bpw": 9, "rounding": "rtn", "evaluate": False}
    options["modules_to_not_convert"] = ["linear_attn", "mlp"]  # whose rounding would drown the adapter
    config = hf_mixq.MixedQuantConfig(**options, cache_dir=tmp_path / "cache")
    opened_as.from_pretrained(tmp_path / "adapter", quantization_config=config, dtype=torch.float32).save_pretrained(
        tmp_path / "out"
    )
    found, expected = (
        hf_mixq.load(tmp_path / "out", dtype=torch.float32)(input_ids=IDS).logits,
        model(input_ids=IDS).logits,
    )
    with model.disable_adapter():
        unadapted = model(input_ids=IDS).logits
    assert (found - expected).norm(dim=-1).median() < 0.3 * (unadapted - expected).norm(dim=-1).median()


def test_an_adapters_stop_token_ends_generation_and_its_card_names_both_parts(source, quantize, tmp_path):
    trained(source("llama"), tmp_path / "adapter")
    (words := tiny.tokenizer()).add_special_tokens({"eos_token": "<end>"})
    words.save_pretrained(tmp_path / "adapter")
    quantize(tmp_path / "adapter", rounding="rtn").save_pretrained(tmp_path / "out")
    for kind in (GenerationConfig, AutoConfig):
        assert words.eos_token_id in kind.from_pretrained(tmp_path / "out").eos_token_id
    assert "The adapter adapter, merged into llama" in (tmp_path / "out/README.md").read_text()


def test_neither_the_adapter_nor_its_base_is_ever_overwritten(own_source, cli, tmp_path):
    trained(base := own_source("llama"), adapter := tmp_path / "adapter")
    for folder in (base, adapter):
        before = tiny.contents(folder)
        status, _, errors = cli("quantize", adapter, "-o", folder, "--overwrite")
        assert (status, "never overwritten" in errors, tiny.contents(folder)) == (1, True, before)


def test_eval_finds_a_local_adapter_and_warns_of_its_bare_base(source, quantize, cli, tmp_path):
    trained(source("llama"), tmp_path / "adapter")
    quantize(tmp_path / "adapter", rounding="rtn", bits=8, target_bpw=9).save_pretrained(tmp_path / "out")
    assert cli("eval", tmp_path / "out", "--num-samples", 2)[1].split()[:2] == ["Base", "adapter"]
    assert "lacks the adapter" in cli("eval", tmp_path / "out", "--num-samples", 2, "--base", source("llama"))[2]
