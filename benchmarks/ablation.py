"""What each part of the method buys: quantize with one part switched off, and measure the KL on development text."""

import argparse
import json
from dataclasses import replace
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from hf_mixq import MixedQuantConfig
from hf_mixq.compression import dense, experts, pairs
from hf_mixq.model import stages
from hf_mixq.rounding import feedback, hessians


def without_row_covariance(weight, covariance=None):
    return feedback.Rows(weight)


def without_token_weights(routed):
    return lambda *fields: replace(routed(*fields), emphasis=torch.ones(len(fields[1])))


PATCHES = {
    "full": list,
    "no-row-feedback": lambda: [patch.object(dense, "Rows", without_row_covariance)],
    "no-token-weights": lambda: [patch.object(pairs, "gradient_scales", torch.ones_like)],
    "no-residual": lambda: [patch.object(stages, "_with_residual", lambda stage, *_: stage)],
    "no-move": lambda: [patch.object(hessians, "MOVE_SHARE", 0.0)],
    "no-expert-pool": lambda: [patch.object(experts, "POOL_TOKENS_A_COLUMN", 1e-3)],
    "no-gate-weights": lambda: [patch.object(experts, "_Routed", without_token_weights(experts._Routed))],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("variants", nargs="+", help=f"{', '.join(PATCHES)}, or MODULE.CONSTANT=VALUE; join with +")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--development", required=True, help="text that is neither calibration nor the held-out test")
    parser.add_argument("--options", type=json.loads, default={}, help="more MixedQuantConfig arguments, as JSON")
    args = parser.parse_args()
    options = {"target_bpw": 4.3125, "num_samples": 32, "dataset": args.dataset, "eval_dataset": args.development}
    for variant in args.variants:
        for part in variant.split("+"):
            name, _, value = part.partition("=")
            for change in [patch(f"hf_mixq.{name}", json.loads(value))] if value else PATCHES[name]():
                change.start()
        config = MixedQuantConfig(**options | args.options)
        outcome = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config).hf_quantizer.outcome
        patch.stopall()
        found = {"variant": variant, "kl": outcome.summary["quality"]["mean_kl_divergence"], **args.options}
        print(json.dumps(found | {"rounding_seconds": round(outcome.seconds["rounding"])}), flush=True)


if __name__ == "__main__":
    main()
