import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_mixq
from hf_mixq.hf.nn.qlinear import PackedEmbedding, PackedLinear
from tests import tiny

IDS = torch.arange(5, 45)[None]
EVERY_SCHEME = {"0.*.q_proj": "ternary", "0.*.k_proj": 2, "0.*.v_proj": "3:32:asym", "0.*.o_proj": 4, "0.mlp": 5}
EVERY_SCHEME |= {"1.self_attn": 6, "1.*.up_proj": 7, "1.*.gate_proj": 8, "1.*.down_proj": 16}
CASES = {
    "every_scheme": ("llama", {"target_bpw": 6, "overrides": EVERY_SCHEME}),
    "tied": ("llama_tied", {"target_bpw": 4}),
    "ternary": ("llama_tied", {"target_bpw": 2.2, "bits": ["ternary"]}),
    "scaled_embedding": ("gemma3", {"target_size": 60_000}),
    "experts": ("granitemoe", {"target_bpw": 2.4}),
    "learned_positions": ("gpt2", {"target_bpw": 4, "rounding": "imatrix"}),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_save_load_and_save_again_gives_the_same_bytes(quantize, tmp_path, case):
    family, options = CASES[case]
    model = quantize(family, load={"dtype": torch.float32}, runtime="hf-mixq", **options)
    model.save_pretrained(tmp_path / "first")
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path / "first", dtype="float32", output_loading_info=True)
    assert not any(info.values())
    assert isinstance(loaded.get_input_embeddings(), PackedEmbedding)
    assert isinstance(loaded.get_output_embeddings(), PackedLinear)
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)
    loaded.generate(IDS, max_new_tokens=2)
    loaded.save_pretrained(tmp_path / "second")
    first, second = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("first", "second")
    )
    assert first == second
    assert (b"lm_head" in first["model.hf-mixq.safetensors"]) != model.config.tie_word_embeddings
    assert len(first["model.hf-mixq.safetensors"]) <= options.get("target_size", 1e9)


@torch.no_grad()
@pytest.mark.parametrize("family", ["gemma3", "llama"])
def test_wide_packed_embeddings_and_heads_stay_close_to_float(quantize, source, family):
    packed = quantize(family, load={"dtype": torch.float32}, runtime="hf-mixq", target_bpw=9, bits=[8])
    exact = AutoModelForCausalLM.from_pretrained(source(family), dtype="float32")(IDS).logits
    assert (packed(IDS).logits - exact).norm() < 0.04 * exact.norm()


def test_an_auto_round_checkpoint_survives_loading_and_saving(quantize, tmp_path):
    quantize("mixtral").save_pretrained(tmp_path / "first")
    hf_mixq.load(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert all(
        path.read_bytes() == (tmp_path / "second" / path.name).read_bytes() for path in (tmp_path / "first").iterdir()
    )


def test_a_vocabulary_of_any_size_packs_and_shards_load(quantize, tmp_path):
    folder = tiny.build("llama_tied", tmp_path / "llama_tied", vocab_size=301)
    model = quantize(folder, load={"dtype": torch.float32}, runtime="hf-mixq")
    model.save_pretrained(tmp_path / "out", max_shard_size="20kB")
    torch.testing.assert_close(hf_mixq.load(tmp_path / "out")(IDS).logits, model(IDS).logits)


def test_it_fails_loudly_without_hf_mixq(quantize, tmp_path):
    quantize("llama_tied", runtime="hf-mixq", target_bpw=4).save_pretrained(tmp_path)
    code = (
        "import gc, sys; gc.disable(); import transformers as tf; tf.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    )
    stock = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert stock.returncode == 1
    assert "no file named model.safetensors" in stock.stderr
