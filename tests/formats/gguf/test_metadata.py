"""A given float GGUF's metadata is held against the model. Tests marked llama_cpp ask llama.cpp itself."""

import json
import re
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from tokenizers import Regex, pre_tokenizers

import hf_mixq
from hf_mixq import MixqError
from hf_mixq.formats.gguf import converter, metadata, programs
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.formats.gguf.vocabulary import _PRE_TOKENIZERS, PROBE
from tests import gguf_families, tiny
from tests.llama_cpp import run, write_gguf_model

OPTIONS = {"bits": "Q8_0", "rounding": "rtn"}


@pytest.fixture
def folder(tmp_path):
    """A model whose float GGUF is made now, before a test changes it."""
    write_gguf_model(tiny.build("llama", tmp_path / "llama"), tmp_path / "float.gguf", "BF16")
    return tmp_path / "llama"


@pytest.fixture
def saved(folder, quantize, tmp_path):
    def run():
        quantize(folder, **OPTIONS, base_gguf=tmp_path / "float.gguf").save_pretrained(tmp_path / "out")
        return GgufModel.open(next((tmp_path / "out").glob("*.gguf")))

    return run


def with_stops(folder, count):
    tokenizer, markers = tiny.tokenizer(), [f"<|stop {number}|>" for number in range(count)]
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained(folder)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=(ids := tokenizer.convert_tokens_to_ids(markers)))
    return ids


def test_a_stale_file_gets_the_models_tokens_templates_and_rope(folder, saved, capsys):
    stops = with_stops(folder, 2)
    tiny.add_files(folder, {"chat_template.jinja": "NEW", "additional_chat_templates/tool_use.jinja": "TOOLS"})
    tiny.edit_json(folder / "config.json", rope_parameters=gguf_families.YARN | {"rope_theta": 5e5})
    file = saved()
    assert [file.get("tokenizer.ggml.tokens")[token] for token in stops] == ["<|stop 0|>", "<|stop 1|>"]
    assert [file.get(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot", "eom")] == [2, *stops]
    assert [file.get(f"tokenizer.chat_template{end}") for end in ("", "s", ".tool_use")] == [
        "NEW",
        ["tool_use"],
        "TOOLS",
    ]
    rope = [file.get(f"llama.rope.{key}") for key in ("freq_base", "scaling.type", "scaling.factor")]
    assert rope == [5e5, "yarn", 4]
    assert "llama.rope.freq_base" in capsys.readouterr().err


def test_more_stop_tokens_than_llama_cpp_has_room_for_are_refused(folder, saved):
    with_stops(folder, 6)
    with pytest.raises(MixqError, match="no room for the stop tokens 264"):
        saved()


def split_by(folder, patterns, **options):
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=gguf_families.GPT2().backend_tokenizer, **gguf_families.NAMES
    )
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    tokenizer.backend_tokenizer.model.ignore_merges = options.get("ignore_merges", False)
    tiny.build("llama", folder, vocab_size=gguf_families.SIZE)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", _PRE_TOKENIZERS)
def test_a_pre_tokenizer_is_named_by_how_it_splits(folder, saved, tmp_path, name):
    tokenizer = split_by(folder, _PRE_TOKENIZERS[name][1], ignore_merges=_PRE_TOKENIZERS[name][0])
    write_gguf_model(folder, tmp_path / "float.gguf", "BF16")
    assert (file := saved()).get("tokenizer.ggml.pre") == name
    assert programs.token_ids(file.files[0], PROBE, tmp_path) == tokenizer(PROBE, add_special_tokens=False).input_ids


def test_a_pre_tokenizer_that_llama_cpp_lacks_is_refused(folder, saved, tmp_path):
    split_by(folder, ["[aeiou]"])
    write_gguf_model(folder, tmp_path / "float.gguf", "BF16")
    with pytest.raises(MixqError, match="no pre-tokenizer that splits text as"):
        saved()


@pytest.mark.llama_cpp
def test_llama_cpp_stops_at_every_stop_token(folder, saved):
    stops = with_stops(folder, 5)
    printed = run("llama-tokenize", "-m", saved().files[0], "-p", "a")
    assert {*map(int, re.findall(r"EOG token += (\d+)", printed))} == {2, *stops}


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("keys", "fault"), [("vocabulary_keys", "where Transformers reads"), ("_rope_keys", "off by a KL")]
)
def test_the_rehearsal_in_llama_cpp_finds_what_was_not_mended(folder, saved, tmp_path, monkeypatch, keys, fault):
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data *= 4
    model.save_pretrained(folder)
    write_gguf_model(folder, tmp_path / "float.gguf", "BF16")
    with_stops(folder, 1)
    tiny.edit_json(folder / "config.json", rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0})
    monkeypatch.setattr(metadata, keys, lambda *_, **__: {})
    with pytest.raises(MixqError, match=fault):
        saved()


def test_an_embedding_model_keeps_its_pooling_and_one_with_a_module_that_would_be_lost_is_refused(folder, tmp_path):
    def quantized(*kinds):
        modules = [{"path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"} for n, kind in kinds]
        (folder / "modules.json").write_text(json.dumps(modules))
        given = {"base_gguf": tmp_path / "float.gguf", "cache_dir": tmp_path / "cache", "evaluate": False}
        return tf.AutoModel.from_pretrained(folder, quantization_config=hf_mixq.MixedQuantConfig(**OPTIONS, **given))

    tiny.add_files(folder, {"1_Pooling/config.json": '{"pooling_mode_mean_tokens": true}', "2_Dense/config.json": "{}"})
    save_file({"linear.weight": torch.eye(64)}, folder / "2_Dense/model.safetensors")
    quantized((1, "Pooling")).save_pretrained(tmp_path / "out")
    assert GgufModel.open(next((tmp_path / "out").glob("*.gguf"))).get("llama.pooling_type") == 1
    with pytest.raises(MixqError, match="doesn't run the module 2_Dense"):
        quantized((1, "Pooling"), (2, "Dense"))


def test_a_damaged_file_in_the_cache_is_made_again(folder, quantize, tmp_path, monkeypatch):
    monkeypatch.setattr(
        converter.Converter, "run", lambda _, __, output, *___, **____: shutil.copy(tmp_path / "float.gguf", output)
    )
    quantize(folder, **OPTIONS, cache_dir=tmp_path / "cache")
    whole = (file := next((tmp_path / "cache/gguf").glob("*.gguf"))).read_bytes()
    file.write_bytes(whole[:-64] + bytes(64))
    quantize(folder, **OPTIONS, cache_dir=tmp_path / "cache")
    assert file.read_bytes() == whole
