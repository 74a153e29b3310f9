"""What SensitivityCallback adds to a LoRA training step. It also leaves the statistics, for allocation."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from hf_mixq import SensitivityCallback
from hf_mixq.calibration.training import read_training_statistics
from hf_mixq.data.tokens import Encoder, dataset_rows

STEPS, LENGTH, EVERY = 25, 256, 2


class Clock(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


parser = argparse.ArgumentParser(description=__doc__)
for name in ("model", "dataset", "output"):
    parser.add_argument(name)
args = parser.parse_args()
base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
encoder = Encoder(AutoTokenizer.from_pretrained(args.model), base.config.vocab_size)
rows = [
    {"input_ids": r, "labels": r} for r in dataset_rows(args.dataset, encoder, column=None, length=LENGTH, most=STEPS)
]
model, clock = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")), Clock()
with tempfile.TemporaryDirectory() as scratch:
    arguments = TrainingArguments(scratch, max_steps=STEPS, per_device_train_batch_size=1, save_strategy="no")
    # Watched and unwatched steps alternate, so that a drift in the machine's speed hits both alike.
    Trainer(model, arguments, train_dataset=rows, callbacks=[SensitivityCallback(args.output, EVERY), clock]).train()
steps = [later - earlier for earlier, later in zip(clock.ends, clock.ends[1:], strict=False)]
extra = statistics.median(steps[1::2]) / statistics.median(steps[::2]) - 1
print(f"A watched step takes {extra:.1%} longer; at the default of one step in four, that is {extra / 4:.1%}.")

# Without the moments, as DynQuant writes them, allocation goes by rank product.
layers = {
    name: {"activation_rms_ema": layer.activation_rms, "grad_norm_var": layer.grad_norm_var}
    for name, layer in read_training_statistics(Path(args.output)).items()
}
Path(args.output).with_suffix(".ranks.json").write_text(json.dumps({"schema": "dynquant_stats_v2", "layers": layers}))
