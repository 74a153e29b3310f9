"""What each part of the method buys: quantize with a part switched off or an option changed, and measure the KL."""

import argparse
import json
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from scoring import DEVICE, Scorer
from transformers import AutoModelForCausalLM

from hf_mixq import MixedQuantConfig
from hf_mixq.hf.model import tracing
from hf_mixq.quant import gptq, hessian
from hf_mixq.spec.options import BUDGETS
from hf_mixq.stages.calibration import collect, rng
from hf_mixq.stages.rounding import linear, moe


def without_row_covariance(weight, covariances, *rest):
    return gptq.split_rows(weight, None, *rest)


def without_gate_weights(pairs, *rest):
    def evenly(pair):
        return replace(
            pair, routing=(pair.routing[0], pair.routing[1].mean(1, keepdim=True).expand_as(pair.routing[1]))
        )

    return moe.RoutedTokens(map(evenly, pairs), *rest)


def measuring_with(module, name, value):
    # Another method version keeps these statistics apart in the cache.
    version = f"{collect.METHOD_VERSION}-{name}"
    return [patch.object(module, name, value), patch.object(collect, "METHOD_VERSION", version)]


PATCHES = {
    "full": list,
    "no-refinement": lambda: [patch("hf_mixq.stages.refine.refine", lambda *_: False)],
    "no-output-compensation": lambda: [patch.object(linear, "split_rows", without_row_covariance)],
    "no-token-weights": lambda: [
        patch.object(linear, "token_scales", lambda state, *_, **__: torch.ones_like(state[:, :1]))
    ],
    "no-sweep": lambda: [patch("hf_mixq.quant.search.Sweep.run")],
    "no-swap": lambda: measuring_with(rng, "SWAPPED_SHARE", 0.0),
    "no-residual": lambda: [patch.object(tracing, "_with_residual", lambda stage, *_: stage)],
    "no-asymmetric": lambda: [patch.object(hessian, "ASYMMETRIC_SHARE", 0.0)],
    "no-expert-pool": lambda: [patch.object(moe, "POOL_TOKENS_A_COLUMN", 1e-3)],
    "no-gate-weights": lambda: [patch("hf_mixq.stages.rounding.rounders.gptq.RoutedTokens", without_gate_weights)],
}


def measure(scorer: Scorer, model: str, variant: str, options: dict, folder: Path) -> dict:
    options, loading = dict(options), {"device_map": DEVICE}
    with ExitStack() as changes:
        for part in variant.split("+"):
            name, _, value = part.partition("=")
            if part == "offloaded":
                scratch = changes.enter_context(tempfile.TemporaryDirectory())
                loading = {"device_map": "auto", "max_memory": {"cpu": 1}, "offload_folder": scratch}
            elif value and "." not in name:
                options[name] = json.loads(value)
            else:
                for change in [patch(f"hf_mixq.{name}", json.loads(value))] if value else PATCHES[name]():
                    changes.enter_context(change)
        if options.keys().isdisjoint(BUDGETS):
            options["target_bpw"] = 4.3125
        config = MixedQuantConfig(**{"num_samples": 32, "evaluate": "max_kl" in options} | options)
        packed = AutoModelForCausalLM.from_pretrained(model, quantization_config=config, **loading)
        packed.save_pretrained(folder, overwrite=True)
    outcome = packed.hf_quantizer.outcome
    found = {key: outcome.summary[key] for key in ("bpw", "predicted_kl", "histogram")}
    return {"variant": variant, **scorer.score(folder), **found, "seconds": round(sum(outcome.seconds.values()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parts = f"{', '.join(PATCHES)}, offloaded, OPTION=JSON or MODULE.CONSTANT=JSON"
    parser.add_argument("variants", nargs="+", help=f"{parts}; join several with +")
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="to tune, never give the held-out test")
    parser.add_argument("--rows", type=int, default=4, help="rows of 512 tokens from each text")
    parser.add_argument("--options", type=json.loads, default={}, help="MixedQuantConfig arguments for all, as JSON")
    args = parser.parse_args()
    scorer = Scorer(args.model, {path.stem: path for path in args.texts}, args.rows)
    for variant in args.variants:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(scorer, args.model, variant, args.options, Path(folder, "out"))), flush=True)


if __name__ == "__main__":
    main()
