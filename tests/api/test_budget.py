"""Budgets of memory, and what else is packed for a budget of bytes. Real runtimes judge the figures elsewhere."""

import json
import re

import pytest
import torch
import transformers as tf

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.formats import check, open_checkpoint
from hf_mixq.spec.names import RUNTIMES
from tests import mtp, shapes, tiny, towers
from tests.quality import gap, kl
from tests.versions import needs

pytestmark = pytest.mark.filterwarnings("ignore:The weight files' headers")
IDS = torch.arange(3, 35)[None]
COMPRESSED = {"format": "compressed-tensors"}


def dry(folder, **options):
    return hf_mixq.plan(folder, config=MixedQuantConfig(**options), dry_run=True)


def only(figures):
    (value,) = figures.values()
    return value


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    config = tf.Qwen3Config(**sizes, max_position_embeddings=40960, dtype="bfloat16")
    config.save_pretrained(folder := tmp_path_factory.mktemp("qwen3"))
    return folder


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_every_runtime_gets_the_largest_file_that_its_memory_serves(tmp_path, runtime):
    folder, options = shapes.write_config("qwen3", tmp_path / "model"), {"runtime": runtime, "context": 4096}
    wanted = dry(folder, target_size=sum(dry(folder, **options)["file_bytes_range"]) // 2, **options)
    found = dry(folder, target_vram=(vram := only(wanted["serving_bytes"])), **options)
    assert only(found["serving_bytes"]) == vram > only(found["file_bytes"]) + only(found["kv_cache_bytes"])
    assert only(found["file_bytes"]) == pytest.approx(only(wanted["file_bytes"]), abs=1)
    assert only(found["kv_cache_bytes"]) == 4096 * 4 * 2 * 4 * 128 * 2  # blocks, keys and values, heads, width, bytes


def test_if_nothing_fits_the_error_gives_the_longest_context_that_would(qwen3_8b):
    with pytest.raises(MixqError, match="longest context") as error:
        dry(qwen3_8b, target_vram="8GB", context=32768)
    longest = int(re.search(r"fits is (\d+)", str(error.value))[1])
    assert only(dry(qwen3_8b, target_vram="8GB", context=longest)["serving_bytes"]) <= 8e9
    for options, message in [
        ({"target_vram": "8GB", "context": longest + 1}, "too little"),
        ({"target_vram": "2GB"}, "No context would fit"),
        ({"target_vram": "80GB", "context": 65536}, "past the model's own, 40960"),
        ({"target_vram": "80GB", "runtime": "transformers", **COMPRESSED}, "unpacks this format"),
    ]:
        with pytest.raises(MixqError, match=message):
            dry(qwen3_8b, **options)


def test_a_smaller_cache_and_more_ranks_leave_more_for_the_weights(qwen3_8b):
    given = {"target_vram": "12GB", "context": 32768, **COMPRESSED}
    plain, cached, split = (
        dry(qwen3_8b, **given, **more) for more in ({}, {"kv_cache": "fp8"}, {"tensor_parallel": 2})
    )
    assert only(plain["kv_cache_bytes"]) == 2 * only(cached["kv_cache_bytes"]) == 2 * only(split["kv_cache_bytes"])
    assert only(cached["file_bytes"]) - only(plain["file_bytes"]) == pytest.approx(
        only(cached["kv_cache_bytes"]), abs=2
    )
    assert only(split["file_bytes"]) > only(cached["file_bytes"])


def test_a_dry_run_answers_for_each_target_and_names_a_better_format(qwen3_8b, cli, tmp_path):
    words = ["quantize", qwen3_8b, "--vram", "12GB,16GB", "--context", "32k", "-o", tmp_path / "out", "--dry-run"]
    printed, found = cli(*words)[1], json.loads(cli(*words, "--json")[1])
    for phrase in (
        "To serve 32,768 tokens",
        "the embedding: vllm loads no packed",
        "To quantize with",
        "--format compressed-tensors",
    ):
        assert phrase in printed
    assert [*found["bpw"]] == [*found["float_bytes"]] == [*found["serving_bytes"]] == ["12.00GB", "16.00GB"]
    assert found["float_bytes"]["12.00GB"] == pytest.approx(151936 * 4096 * 2, rel=0.01)
    assert "--format" not in cli(*words, "--format", "compressed-tensors")[1]
    assert not (tmp_path / "out").exists()


def test_a_family_fits_its_memory_and_each_card_sets_the_context(source, cli, tmp_path):
    sizes = [only(dry(source("llama"), target_size=size, context=200)["serving_bytes"]) for size in (125_000, 155_000)]
    words = [
        "--vram",
        f"{sizes[0]},{sizes[1] + 10**6}",
        "--context",
        200,
        "--num-samples",
        2,
        "--seq-len",
        32,
        "--no-eval",
    ]
    status, printed, errors = cli("quantize", source("llama"), *words, "-o", tmp_path / "out", "--json")
    assert status == 0, errors
    label, summary = next(iter(json.loads(printed)["sizes"].items()))
    assert summary["serving"]["total_bytes"] <= sizes[0]
    assert 110_000 < (tmp_path / "out" / label / "model.safetensors").stat().st_size <= 125_001
    assert "vllm serve . --max-model-len 200 " in (tmp_path / "out" / label / "README.md").read_text()


@torch.no_grad()
def test_a_tied_table_is_untied_where_two_packed_copies_leave_the_blocks_more(quantize, rehearsing, tmp_path):
    folder = tiny.build("llama_tied", tmp_path / "llama", vocab_size=1024)
    options = {"target_size": 175_000, "evaluate": True, "eval_samples": 8, **COMPRESSED}
    model, tied = (
        quantize(folder, {"dtype": torch.float32}, **options, modules_to_not_convert=skip) for skip in (None, "lm_head")
    )
    assert kl(model) < 0.6 * kl(tied)
    for one, out in ((model, tmp_path / "untied"), (tied, tmp_path / "tied")):
        one.save_pretrained(out)
        checkpoint = open_checkpoint(out)
        assert (checkpoint.config["tie_word_embeddings"], "lm_head" in checkpoint.model.layers) == (
            one is tied,
            one is model,
        )
        assert (out / "model.safetensors").stat().st_size <= 175_000
        assert gap(hf_mixq.load(out)(IDS).logits, one(IDS).logits) < 0.01
    again = quantize(folder, {"dtype": torch.float32}, plan=tmp_path / "untied", **COMPRESSED)
    assert again(IDS).logits.equal(model(IDS).logits)
    assert quantize(folder, target_size="1GB", rounding="rtn", **COMPRESSED).config.tie_word_embeddings


@pytest.mark.parametrize("runtime", ["vllm", "transformers"])
@needs("compressed-tensors", "0.21")
def test_towers_are_packed_for_a_size_only_and_survive_every_way_of_opening(
    quantize, rehearsing, cli, tmp_path, runtime
):
    folder, options = towers.build("qwen3_5", tmp_path / "qwen3_5_vision"), {"runtime": runtime, **COMPRESSED}
    assert "towers: they are packed only" in str(dry(folder, **options)["float_reasons"])
    size = dry(folder, target_size="1GB", **options)["file_bytes_range"][0] + 60_000
    quantize(folder, target_size=size, rounding="rtn", **options).save_pretrained(out := tmp_path / "out")
    assert [one.bits for name, one in open_checkpoint(out).model.schemes.items() if "visual" in name] == [8] * 8
    assert (out / "model.safetensors").stat().st_size <= size
    status, printed, _ = cli("check", out)
    assert (status, "stock Transformers, which agree" in printed) == (0, True), printed
    hf_mixq.load(out).save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm4_moe"])
def test_mtp_blocks_get_eight_bits_under_a_size_and_outlast_loading(quantize, cli, tmp_path, family):
    added, options = mtp.build(family, tmp_path / family), {"tensor_parallel": 1, **COMPRESSED}
    size = dry(tmp_path / family, target_size="1GB", **options)["file_bytes_range"][0] + 90_000
    quantize(tmp_path / family, target_size=size, rounding="rtn", **options).save_pretrained(out := tmp_path / "out")
    layers = open_checkpoint(out).model.layers
    for key, weight in added.items():
        if re.search(r"(self_attn|mlp)\..*_proj\.weight", key):
            assert (layers[key.removesuffix(".weight")].matrix().dequantize() - weight).norm() < 0.01 * weight.norm()
    assert (check(out).faults, (out / "model.safetensors").stat().st_size <= size) == ([], True)
    assert cli("check", out)[0] == 0
    hf_mixq.load(out).save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


def test_an_embedding_keeps_three_bits_for_its_rare_tokens_where_the_budget_allows(quantize, tmp_path):
    folder = tiny.build("llama", tmp_path / "llama", vocab_size=4096)
    bits = [quantize(folder, runtime="hf-mixq", target_bpw=bpw).model.embed_tokens.scheme.bits for bpw in (2.4, 3.1)]
    assert bits[0] < 3 <= bits[1]
