"""Quantizes a tiny model of one type, and judges the result by the real loaders' logits."""

import json
from dataclasses import dataclass
from functools import partial

import torch
import transformers as tf

import hf_mixq
from hf_mixq.hf.isolation import Unfinished, isolated
from tests import tiny
from tests.sweep.shapes import tiny_config

WORKS, REFUSED, BROKEN, UNTRIED = "works", "refused", "BROKEN", "not tried"
SECONDS = 180
ROWS = torch.randint(3, 259, (10, 48), generator=torch.Generator().manual_seed(0))
ROWS[:, 0] = 1  # the BOS, which hf-mixq would otherwise add
CALIBRATION, HELD_OUT = ROWS[:8], ROWS[8:]


@dataclass(frozen=True)
class Finding:
    verdict: str
    detail: str = ""


def opener(config):
    is_whole = hasattr(config, "text_config") and type(config) in tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return tf.AutoModelForImageTextToText if is_whole else tf.AutoModelForCausalLM


def _open(folder, **options):
    return opener(tf.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


@torch.no_grad()
def _scores(model):
    return model(input_ids=HELD_OUT, use_cache=False).logits.double()


def build(model_type, folder):
    config = tiny_config(model_type)
    with torch.device("meta"):
        assert opener(config).from_config(config).num_parameters() < 20e6, "its config has sizes under other names"
    torch.manual_seed(0)
    model = tiny.randomized(opener(config).from_config(config, dtype=torch.float32))
    model.half().float().save_pretrained(folder)  # values that survive auto-round's loading in fp16
    tiny.tokenizer().save_pretrained(folder)
    model = _open(folder, dtype=torch.float32)
    model.generate(ROWS[:1, :4], max_new_tokens=2, do_sample=False)
    scores = _scores(model)
    assert scores.isfinite().all()
    return scores


def _quantize(source, folder, runtime):
    cache = folder.with_name(f"{folder.name}-cache")
    config = hf_mixq.MixedQuantConfig(
        runtime=runtime, dataset=CALIBRATION.tolist(), num_samples=8, seq_len=48, eval_dataset=HELD_OUT.tolist(),
        tokenizer=tiny.tokenizer(), cache_dir=cache,
    )  # fmt: skip
    try:
        model = _open(source, quantization_config=config, dtype=torch.float32)
    except hf_mixq.MixqError as error:
        is_late = any(cache.rglob("*.safetensors"))
        return Finding(BROKEN, f"refused after measuring: {error}") if is_late else Finding(REFUSED, str(error))
    model.save_pretrained(folder)
    return _scores(model)


def _reload(folder, is_stock):
    torch.use_deterministic_algorithms(True)  # then memory that a loader leaves unset holds NaN
    if not is_stock:
        return _scores(hf_mixq.load(folder))
    model, info = _open(folder, dtype=torch.float16, output_loading_info=True)
    assert not any(info.values()), info
    return _scores(torch.nn.Module.float(model))


def _judge(source, folder, runtime, reference):
    if isinstance(result := isolated(partial(_quantize, source, folder, runtime), SECONDS), Finding):
        return result
    meant = result
    for is_stock in (False,) if runtime == "hf-mixq" else (False, True):
        found = isolated(partial(_reload, folder, is_stock), SECONDS)
        # Not the worst token: a near-tie in a router can send it to another expert.
        gap = ((found - meant).norm(dim=-1) / meant.norm(dim=-1)).quantile(0.95)
        if not gap < 0.01:
            return Finding(BROKEN, f"{'Transformers' if is_stock else 'hf_mixq.load'} is off by {gap:.1%}")
    summary = json.loads((folder / "quantization_report.json").read_text())["summary"]
    kl = (reference.softmax(-1) * (reference.log_softmax(-1) - meant.log_softmax(-1))).sum(-1).mean()
    if abs((reported := summary["quality"]["mean_kl_divergence"]) - kl) > 0.2 * kl + 1e-7:
        return Finding(BROKEN, f"it reports a KL of {reported:.2g}, but has {kl:.2g}")
    return Finding(WORKS)


def judge(model_type, root, runtimes=("vllm", "hf-mixq")):
    """A finding for each runtime. Every step has a process of its own, which may crash or be patched by a loader."""
    try:
        reference = isolated(partial(build, model_type, root / "float"), SECONDS)
    except Unfinished as error:
        return dict.fromkeys(runtimes, Finding(UNTRIED, str(error)))
    findings = {}
    for runtime in runtimes:
        try:
            findings[runtime] = _judge(root / "float", root / runtime, runtime, reference)
        except Unfinished as error:
            findings[runtime] = Finding(BROKEN, str(error))
    return findings
