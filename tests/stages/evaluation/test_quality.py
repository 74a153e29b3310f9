import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_mixq import MixqError
from hf_mixq.api import pipeline
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.tokenize import packaged_lines
from hf_mixq.hf.model.variant import Variant
from hf_mixq.hf.nn.qlinear import PackedLinear
from hf_mixq.publish.quality import compared
from hf_mixq.spec.settings import EvaluationSettings
from hf_mixq.stages.evaluation.data import OWN_SAMPLES, held_out
from hf_mixq.stages.evaluation.metrics import Comparison
from tests import tiny

HELD_OUT = {"evaluate": True, "eval_dataset": tiny.texts(seed=1), "eval_samples": 4}


@pytest.fixture(scope="module")
def judged(quantize, tmp_path_factory):
    model = quantize("llama", load={"dtype": torch.float32}, target_bpw=5, overrides={"lm_head": 4}, **HELD_OUT)
    folder = tmp_path_factory.mktemp("judged") / "out"
    model.save_pretrained(folder)
    return model, folder, json.loads((folder / "quantization_report.json").read_text())


@torch.no_grad()
def test_figures_equal_a_direct_computation(judged, source):
    model, _, report = judged
    quality, base = report["summary"]["quality"], AutoModelForCausalLM.from_pretrained(source("llama"), dtype="float32")
    encoder = Encoder(tiny.tokenizer(), tiny.VOCABULARY, context=256, length=64)
    text = held_out(encoder, EvaluationSettings(HELD_OUT["eval_dataset"], None, 4, None, False))
    ids = torch.stack(text.samples)
    exact, actual = base(ids, labels=ids), model(ids, labels=ids)
    p, q = exact.logits.log_softmax(-1), actual.logits.log_softmax(-1)
    divergence = (p.exp() * (p - q)).sum(-1)
    expected = {
        "tokens_compared": 256,
        "mean_kl_divergence": divergence.mean(),
        "p99_kl_divergence": divergence.quantile(0.99),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).float().mean(),
        "top5_agreement": (p.topk(5).indices == q.argmax(-1, keepdim=True)).any(-1).float().mean(),
        "reference_perplexity": exact.loss.exp(),
        "candidate_perplexity": actual.loss.exp(),
    }
    assert {key: quality[key] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-3
    )
    assert quality["mean_kl_ci95"][0] < quality["mean_kl_divergence"] < quality["mean_kl_ci95"][1]

    prompt = torch.tensor(text.prompts[:1])
    answer = base.generate(prompt, max_new_tokens=24, do_sample=False, eos_token_id=None)
    agree = model(answer[:, :-1]).logits[0, -24:].argmax(-1) == answer[0, -24:]
    assert quality["greedy_identical_prefix"][0] == agree.long().cumprod(0).sum()


def test_the_report_lists_every_tensor_with_its_true_error(judged, source):
    model, _, report = judged
    base = AutoModelForCausalLM.from_pretrained(source("llama"), dtype="float32").state_dict()
    tensors = {tensor["name"]: tensor for tensor in report["tensors"]}
    assert {name: tuple(tensor["shape"]) for name, tensor in tensors.items()} == {k: v.shape for k, v in base.items()}
    name = "model.layers.1.mlp.down_proj"
    exact, actual = base[f"{name}.weight"], model.get_submodule(name).matrix().dequantize()
    assert tensors[f"{name}.weight"]["relative_error"] == pytest.approx(
        float((exact - actual).norm() / exact.norm()), abs=1e-5
    )
    assert tensors[f"{name}.weight"]["zero_fraction"] == pytest.approx(float((actual == 0).float().mean()), abs=1e-5)
    assert tensors["model.norm.weight"]["reason"] == "not a matrix"


def test_the_eval_command_agrees_with_the_run(judged, source, cli, tmp_path):
    _, folder, report = judged
    (tmp_path / "text.json").write_text(json.dumps(HELD_OUT["eval_dataset"]))
    options = ["--eval-dataset", tmp_path / "text.json", "--eval-samples", 4, "--seq-len", 64, "--json"]
    found = json.loads(cli("eval", folder, "--base", source("llama"), *options)[1])
    assert found["mean_kl_divergence"] == pytest.approx(report["summary"]["quality"]["mean_kl_divergence"], rel=1e-4)
    same = json.loads(cli("eval", source("llama"), "--base", source("llama"), *options)[1])
    assert (same["mean_kl_divergence"], same["greedy_identical_answers"]) == (0, "8/8")


def test_held_out_text_must_not_be_the_calibration_text(quantize):
    with pytest.raises(MixqError, match="same text"):
        quantize("llama", evaluate=True, eval_dataset=tiny.texts())


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_each_rounding_method_beats_the_simpler_one(quantize, family):
    uniform = {"bits": [3], "group_sizes": [64], "num_samples": 24, **HELD_OUT}
    runs = (quantize(family, rounding=rounding, **uniform) for rounding in ("rtn", "imatrix", "gptq"))
    plain, searched, gptq = (run.hf_quantizer.outcome.summary["quality"]["mean_kl_divergence"] for run in runs)
    assert gptq < 0.5 * min(searched, plain)
    assert searched < plain


def test_gradients_on_some_rows_still_give_gptq(quantize):
    uniform = {"bits": [3], "group_sizes": [64], "num_samples": 24, **HELD_OUT}
    runs = quantize("granitemoe", gradient_samples=4, **uniform), quantize("granitemoe", rounding="rtn", **uniform)
    gptq, plain = (run.hf_quantizer.outcome.summary["quality"]["mean_kl_divergence"] for run in runs)
    assert gptq < 0.5 * plain


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_max_kl_meets_its_limit_on_text_that_the_search_did_not_use(quantize, seed):
    summary = quantize(
        "llama", max_kl=0.004, evaluate=True, eval_dataset=tiny.texts(seed=seed)
    ).hf_quantizer.outcome.summary
    assert 1 <= len(summary["max_kl_search"]) <= 3
    assert summary["quality"]["mean_kl_divergence"] not in [run["measured_kl"] for run in summary["max_kl_search"]]
    assert 0.002 < summary["quality"]["mean_kl_divergence"] <= 0.004


def test_max_kl_holds_even_if_half_of_the_text_misleads_the_search(quantize):
    # Every other sample is searched with. Those are one token over and over, which rounding harms less.
    text = [[7] * 64 if number % 2 == 0 else list(range(3 + number, 67 + number)) for number in range(8)]
    summary = quantize("llama", max_kl=0.004, evaluate=True, eval_dataset=text).hf_quantizer.outcome.summary
    assert summary["quality"]["mean_kl_divergence"] <= 0.004


def test_a_max_kl_out_of_reach_is_refused(quantize):
    with pytest.raises(MixqError, match="best reachable"):
        quantize("llama", max_kl=1e-9, **HELD_OUT)


def test_eval_samples_limits_the_packages_own_text(quantize):
    def tokens(count):
        model = quantize("llama", evaluate=True, eval_samples=count, rounding="rtn", bits=4, group_sizes=64)
        return model.hf_quantizer.outcome.summary["quality"]["tokens_compared"]

    assert 0 < tokens(2) < tokens(4)


def test_a_kl_far_above_its_prediction_is_on_the_card(quantize, monkeypatch, tmp_path):
    def evaluate(*arguments, real=pipeline.Evaluation.figures):
        return real(*arguments)[0] | {"mean_kl_divergence": 3.0}, None

    monkeypatch.setattr(pipeline.Evaluation, "figures", evaluate)
    with pytest.warns(UserWarning, match="far above the predicted"):
        quantize("llama", evaluate=True, eval_samples=1).save_pretrained(tmp_path)
    assert "**The measured KL, 3, is far above" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("evaluate", [True, False])
def test_packed_modules_that_give_nan_are_never_saved(quantize, monkeypatch, evaluate):
    monkeypatch.setattr(PackedLinear, "forward", lambda self, x: x.new_full((*x.shape[:-1], self.rows), torch.nan))
    with pytest.raises(MixqError, match="finite"):
        quantize("llama", evaluate=evaluate, eval_samples=1)


def test_the_interval_leaves_out_the_differences_between_domains():
    generator = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, 2, 1024, 8, generator=generator)
    apart, together = Comparison(), Comparison()
    for comparison, names in ((apart, ("easy", "hard")), (together, ("", ""))):
        for name, exact, error in zip(names, logits, (0.1 * noise[0], noise[1]), strict=True):
            comparison.add(exact, exact + error, torch.zeros(1024, dtype=torch.long), torch.arange(1024), name)
    (low, high), (wide_low, wide_high) = (one.summary()["mean_kl_ci95"] for one in (apart, together))
    assert high - low < 0.5 * (wide_high - wide_low)
    means = [own["mean_kl_divergence"] for own in apart.summary()["by_domain"].values()]
    assert sum(means) / 2 == pytest.approx(together.summary()["mean_kl_divergence"])


def test_the_packages_own_text_is_as_long_as_the_estimates_assume():
    assert len(packaged_lines("held_out.jsonl")) == OWN_SAMPLES


PLAIN = {"evaluate": True, "rounding": "rtn", "bits": 4, "group_sizes": 64}


def test_every_size_and_the_baseline_are_judged_on_the_same_text(quantize, whole_text):
    narrow, wide = (
        quantize("llama", **PLAIN | {"bits": bits}, target_bpw=9).hf_quantizer.outcome.summary for bits in (2, 8)
    )
    qualities = narrow["quality"], narrow["uniform"]["quality"], wide["quality"]
    assert len({quality["tokens_compared"] for quality in qualities}) == 1
    assert len(wide["quality"]["by_domain"]) == 5
    assert "other text" not in compared(narrow["quality"], wide["quality"])


def test_a_second_size_runs_no_float_pass(quantize, monkeypatch, tmp_path):
    are_float, real = [], Variant.walk
    monkeypatch.setattr(Variant, "walk", lambda own, batches: are_float.append(not own.opener) or real(own, batches))
    runs = (quantize("llama", **PLAIN, eval_samples=2, cache_dir=tmp_path) for _ in range(2))
    first, second = (run.hf_quantizer.outcome.summary["quality"] for run in runs)
    assert (are_float.count(True), are_float.count(False), first) == (1, 2, second)


def test_the_kl_is_given_by_position():
    logits, comparison = torch.randn(600, 8, generator=torch.Generator().manual_seed(0)), Comparison()
    errors = (torch.arange(600) >= 128)[:, None] * logits.flip(1)
    comparison.add(logits, logits + errors, torch.zeros(600, dtype=torch.long), torch.arange(600))
    found = comparison.summary()["by_position"]
    assert [(one["first"], one["last"], one["mean_kl_divergence"] > 0.1) for one in found] == [
        (1, 128, False),
        (129, 512, True),
        (513, 600, True),
    ]
