"""The default text grows with what rounding would overfit."""

from dataclasses import replace

import pytest
import torch
import transformers as tf

from hf_mixq import MixedQuantConfig
from hf_mixq.api.costs import Workload
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.model.auto import empty_model
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.spec.resolving import resolve
from hf_mixq.spec.settings import EFFORTS
from hf_mixq.stages.calibration.self_generation import reasoning_prompts
from tests import tiny
from tests.first_stages import Stages

ROWS = torch.randint(3, 259, (12, 31), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture
def measure(source, tmp_path, monkeypatch):
    """A tiny default: 4 samples of 32 tokens to start with, and 64 at most."""

    def run(family="llama", overfit=1e-6, **options):
        monkeypatch.setitem(EFFORTS, "default", replace(EFFORTS["default"], samples=4, overfit=overfit))
        config = MixedQuantConfig(**{"dataset": tiny.texts(), "seq_len": 32, "cache_dir": tmp_path} | options)
        with torch.no_grad():
            return Stages(source(family), config).measure()

    return run


def test_text_is_drawn_until_the_overfit_is_small_or_the_cap_is_reached(measure):
    least, most = measure(overfit=1e6), measure()
    some = measure(overfit=least.overfit / 7)
    assert [len(one.given) for one in (some, most)] == [36, 64]
    assert (some.first_round, some.collection["processed_tokens"], some.written) == (36, 36 * 32, 0)
    assert some.overfit == pytest.approx(64 / 36 * most.overfit)
    assert torch.stack(some.given).equal(torch.stack(most.given[:36]))


def test_more_text_lowers_the_predicted_error(measure):
    few, many = (one.of_block(0, [])["model.layers.0.mlp.down_proj"] for one in (measure(num_samples=4), measure()))
    assert many.column_discount.mean() < 0.9 * few.column_discount.mean()


@pytest.mark.parametrize(
    ("options", "samples", "written"),
    [
        ({"num_samples": 6}, 6, 0),
        ({"max_samples": 20}, 20, 0),
        ({"rounding": "imatrix"}, 4, 0),
        ({"dataset": ROWS[:10]}, 64, 54),
        ({"dataset": ROWS[:10], "written_samples": 0}, 10, 0),
        ({"dataset": ROWS[:2], "num_samples": 6}, 6, 4),
    ],
)
def test_given_numbers_win_and_a_short_dataset_is_filled_up(measure, options, samples, written):
    found = measure(**options)
    assert (len(found.given), found.written) == (samples, written)


def test_the_card_names_all_of_the_text_and_the_report_its_overfit(quantize, monkeypatch, tmp_path):
    monkeypatch.setitem(EFFORTS, "default", replace(EFFORTS["default"], samples=4, overfit=1e-6))
    model = quantize("mixtral", dataset=ROWS, seq_len=32, num_samples=None, max_samples=16)
    model.save_pretrained(tmp_path)
    assert "512 tokens in 16 samples (in-memory list and 4 samples written by" in (tmp_path / "README.md").read_text()
    assert 0 < model.hf_quantizer.outcome.summary["overfit"] < 1


def workload(config, **options):
    return Workload(find_structure(empty_model(config)), config, resolve(MixedQuantConfig(**options)), 4.5)


def test_an_8b_gets_over_200_000_tokens_without_more_gradients_or_activations():
    work = workload(tf.LlamaConfig(**LLAMA_8B))
    assert (work.tokens, work.gradients) == (229_376, 16_384)
    assert work.activation_bytes(2) < 8e9
    assert workload(tf.LlamaConfig(**LLAMA_8B), num_samples=32).tokens == 16_384


def test_experts_count_by_the_tokens_that_each_gets():
    shape = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 1, "num_experts_per_tok": 8}
    few, many = (workload(tf.Qwen3MoeConfig(**shape, num_experts=count)).tokens for count in (64, 128))
    assert (few, many) == (16 * 768 * 8, 16 * 768 * 16)


THINKING = "{{ tools[0].function.name if tools }}{{ '<think>' if enable_thinking }}{{ messages[0].content }}"


def test_a_model_that_thinks_or_calls_tools_is_asked_to(own_source, tmp_path):
    assert reasoning_prompts(Encoder(tiny.tokenizer(), tiny.VOCABULARY)) == []
    ((folder := own_source("llama")) / "chat_template.jinja").write_text(THINKING)
    with torch.no_grad():
        stages = Stages(folder, MixedQuantConfig(num_samples=10, seq_len=96, cache_dir=tmp_path / "cache"))
        samples = torch.stack(stages.first_samples())
    texts = stages.encoder.tokenizer.batch_decode(samples)
    assert texts[1].startswith("<s><think>How many three") and texts[9].startswith("<s>forecast<think>Will I need")
    assert sum("<think>" in text for text in texts) == 2
