"""Bad input gets a named error before the long work, at a cost in proportion to the job."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_mixq import MixqError
from hf_mixq.utils import patterns
from tests import tiny

ENDLESS = r"(.|.|..)*(.|.|..)*(.|.|..)*\1\2\3\d{9}"


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr("hf_mixq.api.pipeline.gather_samples", lambda *_: pytest.fail("calibration started"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.embed_tokens.weight", torch.nan),  # in a row that no text reaches
        ("model.layers.1.mlp.experts.3.down_proj.weight", torch.inf),
        ("model.norm.weight", torch.nan),
        ("mtp.fc.weight", torch.nan),
    ],
)
def test_a_weight_that_is_not_finite_is_named(own_source, quantize, no_work, key, value):
    tensors = load_file(file := own_source("qwen3_moe") / "model.safetensors")
    tensors.setdefault(key, torch.ones(64, 64)).view(-1)[-1] = value
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(MixqError, match=".".join(key.split(".")[:2])):
        quantize(file.parent)


def test_of_a_huge_record_only_what_is_needed_is_tokenized(quantize, monkeypatch):
    lengths, kind = [], transformers.PreTrainedTokenizerFast
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, text, **more: lengths.append(len(text)) or call(self, text, **more)
    )
    text = " ".join(tiny.texts()) * 7000
    quantize("llama", dataset=[text], eval_dataset=[text[::-1]], evaluate=True, eval_samples=2, rounding="rtn")
    assert len(text) > 20e6 and 0 < sum(lengths) < 1e5


def test_a_pattern_that_never_ends_is_stopped(quantize, no_work, monkeypatch, tmp_path):
    monkeypatch.setattr(patterns, "_SECONDS", 0.2)
    settings = {"quant_method": "auto-round", "extra_config": {ENDLESS: {"bits": 8}}}
    tiny.edit_json(plan := tmp_path / "plan.json", bits=4, group_size=32, sym=True, **settings)
    with pytest.raises(MixqError, match="takes too long"):
        quantize("llama", plan=plan)


def test_such_a_pattern_in_a_checkpoint_is_stopped(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(patterns, "_SECONDS", 0.2)
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/0.3.0/gptq", tmp_path / "gptq")
    stored = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=stored | {"dynamic": {f"-:{ENDLESS}": {}}})
    assert "takes too long" in cli("check", folder)[2]


def test_a_disk_without_room_for_the_result_is_refused(quantize, no_work, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000))
    with pytest.raises(MixqError, match=r"disk space .* only 10\.00 kB is free"):
        quantize("llama", cache_dir=tmp_path)
