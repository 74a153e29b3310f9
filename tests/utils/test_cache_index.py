"""The cache never gives what is stale, drops what can't be used again, and shows what it holds."""

import json
import os
import shutil

from hf_mixq.utils.cache_index import UNUSED_DAYS, contents, prune
from tests import tiny

CODE = """from transformers import LlamaForCausalLM


class Sharper(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].self_attn.scaling *= {}
"""


def test_a_models_own_code_is_part_of_the_key(quantize, own_source, tmp_path):
    folder = own_source("llama")
    tiny.edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "sharper.Sharper"})

    def divergence(factor):
        (folder / "sharper.py").write_text(CODE.format(factor))
        options = {"bits": 8, "target_bpw": 9, "evaluate": True, "eval_samples": 2, "cache_dir": tmp_path / "cache"}
        summary = quantize(folder, {"trust_remote_code": True}, **options).hf_quantizer.outcome.summary
        return summary["quality"]["mean_kl_divergence"]

    assert divergence(1) < 1e-3
    assert divergence(4) < 1e-3


def test_a_source_keeps_one_float_gguf_and_none_once_it_is_gone(quantize, own_source, tmp_path):
    folder, cache = own_source("llama"), tmp_path / "cache"
    for licence in ("mit", "apache-2.0"):
        (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
        quantize(folder, bits="Q8_0", rounding="rtn", cache_dir=cache)
    assert len(list(cache.glob("gguf/*.gguf"))) == 1
    shutil.rmtree(folder)
    quantize("qwen2", cache_dir=cache)
    assert (list(contents(cache)), list(cache.glob("gguf/*"))) == (["qwen2"], [])


def test_what_has_long_been_unused_is_dropped(quantize, tmp_path):
    quantize("llama", cache_dir=tmp_path)
    prune(tmp_path)
    (entry,) = tmp_path.glob("measurements/*")
    then = entry.stat().st_mtime - (UNUSED_DAYS + 1) * 86_400
    os.utime(entry, (then, then))
    prune(tmp_path)
    assert not entry.exists()


def test_the_command_shows_the_cache_and_clears_only_what_is_ours(quantize, cli, tmp_path):
    cache = tiny.add_files(tmp_path / "cache", {"notes.txt": "mine", "gguf/mine.gguf": "mine"})
    quantize("llama", cache_dir=cache)
    status, printed, _ = cli("cache", "--cache-dir", cache)
    assert (status, "llama" in printed) == (0, True)
    assert "measurements" in json.dumps(json.loads(cli("cache", "--cache-dir", cache, "--json")[1]))
    assert cli("cache", "--cache-dir", cache, "--clear")[0] == 0
    assert tiny.contents(cache) == {"notes.txt": b"mine", "gguf/mine.gguf": b"mine"}
