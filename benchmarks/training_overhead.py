"""What SensitivityCallback adds to a LoRA training step on a CPU. It also leaves the statistics, for allocation."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_mixq import SensitivityCallback
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.tokenize import dataset_samples
from hf_mixq.stages.sensitivity.training import read_training_statistics

LENGTH = 256


def timed(call: Callable[..., None], seconds: list[float]) -> Callable[..., None]:
    def run(*args: object, **kwargs: object) -> None:
        start = time.perf_counter()
        call(*args, **kwargs)
        seconds.append(time.perf_counter() - start)

    return run


def write_ranks(statistics: Path) -> None:
    """Without the moments, as DynQuant writes them, allocation goes by rank product."""
    layers = {
        name: {"activation_rms_ema": layer.activation_rms, "grad_norm_var": layer.grad_norm_var}
        for name, layer in read_training_statistics(statistics).items()
    }
    statistics.with_suffix(".ranks.json").write_text(json.dumps({"schema": "dynquant_stats_v2", "layers": layers}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "dataset", "output"):
        parser.add_argument(name)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--every", type=int, default=2)
    args = parser.parse_args()
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    encoder = Encoder(AutoTokenizer.from_pretrained(args.model), base.config.vocab_size)
    rows = dataset_samples(args.dataset, replace(encoder, length=LENGTH), column=None, most=args.steps)
    # Steps vary by more than the callback costs, so its own calls are timed, not steps with and without it.
    callback, seconds = SensitivityCallback(args.output, args.every), []
    for name in ("on_step_begin", "_watch", "_add", "on_step_end"):
        setattr(callback, name, timed(getattr(callback, name), seconds))
    with tempfile.TemporaryDirectory() as scratch:
        outcome = Trainer(
            get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")),
            TrainingArguments(
                scratch, max_steps=args.steps, per_device_train_batch_size=1, save_strategy="no", use_cpu=True
            ),
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            callbacks=[callback],
        ).train()
    extra = sum(seconds) / (outcome.metrics["train_runtime"] - sum(seconds))
    print(f"Watching one step in {args.every} adds {extra:.1%} to the training time.")
    write_ranks(Path(args.output))


if __name__ == "__main__":
    main()
