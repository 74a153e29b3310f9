"""`hf-mixq check` says which loaders it ran, and believes them over its tables."""

import json
import shutil

import pytest
import transformers as tf
from safetensors.torch import load_file, save_file

from hf_mixq.api import check as examining
from hf_mixq.api.check import examine
from hf_mixq.api.export import export
from hf_mixq.api.load import OUR_LOADER
from hf_mixq.formats import FORMATS, check
from hf_mixq.hf.trial import STOCK_LOADER
from tests import tiny

PLAIN = {"rounding": "rtn", "bits": 4, "group_sizes": 32, "target_bpw": 9}


@pytest.fixture(scope="module")
def sound(quantize, tmp_path_factory):
    FORMATS["auto-round"].loader()
    folder = tmp_path_factory.mktemp("sound") / "llama"
    quantize("llama", overrides={"0.self_attn": "8:64"}, **PLAIN).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "copy")


def edit(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def test_it_says_what_it_ran_and_what_it_read(cli, sound):
    status, out, _ = cli("check", sound)
    assert status == 0
    assert (
        f"Loaded and run on the CPU: {OUR_LOADER.name} and {STOCK_LOADER}, which agree" in out
        and "vLLM was not run" in out
    )


def test_a_gptq_export_is_run_as_its_card_says(sound, tmp_path):
    export(sound, tmp_path / "gptq", "gptq")
    assert examine(str(tmp_path / "gptq"), None, None).ran == (OUR_LOADER.name, STOCK_LOADER)


def test_a_large_checkpoint_is_run_only_on_request(sound, monkeypatch):
    monkeypatch.setattr(examining, "RUN_BYTES", 1000)
    verdict = examine(str(sound), None, None)
    assert verdict.ran == () and "Pass --run" in verdict.notes[0]
    assert examine(str(sound), None, None, run=True).ran == (OUR_LOADER.name, STOCK_LOADER)


def test_a_fault_that_no_table_knows_is_found_by_running(folder):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"][0] = float("nan")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert check(folder).faults == []
    assert examine(str(folder), None, None).faults == [
        f"{name}: its logits are not finite" for name in (OUR_LOADER.name, STOCK_LOADER)
    ]
    for_vllm = examine(str(folder), "vllm", None)
    assert for_vllm.faults == [] and f"It fails in {STOCK_LOADER}" in for_vllm.notes[1]


@pytest.mark.parametrize("runtime", ["vllm", "transformers", "hf-mixq"])
def test_float_experts_pass(quantize, tmp_path, runtime):
    quantize("qwen3_moe", modules_to_not_convert="experts", runtime=runtime, **PLAIN).save_pretrained(tmp_path)
    verdict = examine(str(tmp_path), None, None)
    assert verdict.faults == [] and OUR_LOADER.name in verdict.ran


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}, "encoder-decoder"),
        ({"model_type": "whisper", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "unheard_of"}, "can't build a 'unheard_of' model"),
        ({"model_type": "vit"}, "no causal language model"),
    ],
)
def test_a_model_that_we_do_not_support_fails(cli, folder, fields, cause):
    edit(folder, **fields)
    status, out, _ = cli("check", folder)
    assert status == 1 and out.startswith("hf-mixq doesn't support this model") and cause in out


def test_whisper_is_refused_before_anything_is_written(cli, tmp_path):
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 1}
    config = tf.WhisperConfig(**tiny.TOKENS, **sizes, encoder_attention_heads=2, decoder_attention_heads=2)
    tf.WhisperForConditionalGeneration(config).save_pretrained(tmp_path / "whisper")
    status, _, err = cli("quantize", tmp_path / "whisper", "-o", tmp_path / "out")
    assert status == 1 and "encoder-decoder" in err and not (tmp_path / "out").exists()
