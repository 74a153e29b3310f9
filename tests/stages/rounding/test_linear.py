from dataclasses import replace

import pytest
import torch

from hf_mixq.hf.model import activation_cache, staging, tracing
from hf_mixq.stages.rounding.linear import Pair, _moments
from hf_mixq.utils.distributed import ProcessGroup
from tests import tiny


@pytest.mark.parametrize("owes", [True, False])
def test_the_float_streams_product_gives_the_same_drift(owes):
    torch.manual_seed(0)
    weight, exact = torch.randn(32, 96), torch.randn(2, 512, 96) * torch.rand(96).pow(-1)
    owed = 0.1 * torch.randn(512, 32) if owes else None
    pairs = [Pair(rows, rows * (1 + 0.01 * torch.randn(512, 96)), (), owed, torch.rand(512, 1)) for rows in exact]
    plain = _moments(weight, pairs, ProcessGroup())[1]
    quick = _moments(weight, [replace(pair, product=pair.exact @ weight.T) for pair in pairs], ProcessGroup())[1]
    assert ((quick - plain).norm(dim=0) < 0.01 * plain.norm(dim=0)).all()


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gemma3"])
def test_ten_times_the_text_stores_two_more_streams_and_no_more(quantize, monkeypatch, family):
    def keep(cache, tensor, real=activation_cache.ActivationCache._keep):
        held = real(cache, tensor)
        rooms.append(cache._room[tensor.device])
        return held

    monkeypatch.setattr(activation_cache.ActivationCache, "_keep", keep)
    monkeypatch.setattr(staging, "KEPT_TOKENS", 4 * 64)
    peaks = []
    for count in (4, 40):
        rooms = []
        quantize(
            family, dataset=tiny.texts(80), num_samples=count, gradient_samples=2, batch_size=1, bits=4, group_sizes=64
        )
        peaks.append(max(rooms) - min(rooms))
    a_sample = 64 * tiny.TEXT["hidden_size"] * 4  # in one stream; the one that is being replaced counts twice
    assert (peaks[1] - peaks[0]) / a_sample == pytest.approx(2 * 36, abs=1)


def test_running_modules_again_gives_the_same_weights_as_keeping_their_inputs(quantize, monkeypatch, tmp_path):
    kept = quantize("gemma4", cache_dir=tmp_path / "kept", batch_size=2).state_dict()
    monkeypatch.setattr(staging, "KEPT_TOKENS", 128)
    again = quantize("gemma4", cache_dir=tmp_path / "again", batch_size=2).state_dict()
    assert all(tensor.equal(again[key]) for key, tensor in kept.items())


def test_a_layer_before_a_norm_makes_up_for_the_residual_streams_error(quantize, source, monkeypatch, tmp_path):
    ids = torch.tensor(tiny.tokenizer()(" ".join(tiny.texts(seed=1))).input_ids[:512]).view(8, 64)
    expected = tiny.auto_class("gemma3").from_pretrained(source("gemma3"), dtype=torch.float32)(ids).logits

    def error(name):
        options = {"bits": 3, "group_sizes": 32, "num_samples": 32, "cache_dir": tmp_path / name}
        model = quantize("gemma3", {"dtype": torch.float32}, **options)
        return (model(ids).logits - expected).square().mean()

    corrected = error("with")
    monkeypatch.setattr(tracing, "_with_normalized_residual", lambda stage, *_: stage)
    plain = error("without")
    assert corrected < 0.97 * plain
