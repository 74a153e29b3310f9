"""The loss, time and peak memory of a short LoRA run. Give a packed checkpoint or a float model, one a process."""

import argparse
import json
import resource
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hf_mixq

LENGTH, STEPS, HELD_OUT = 256, 30, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    args = parser.parse_args()
    is_packed = hasattr(AutoConfig.from_pretrained(args.model), "quantization_config")
    model = (hf_mixq.load if is_packed else AutoModelForCausalLM.from_pretrained)(args.model, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(args.model)(
        args.text.read_text("utf-8")[:60_000], return_tensors="pt"
    ).input_ids
    rows = [{"input_ids": row, "labels": row} for row in ids[0].split(LENGTH)[: STEPS + HELD_OUT]]
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "max_steps": STEPS}
        quiet = {"save_strategy": "no", "report_to": [], "prediction_loss_only": True, "disable_tqdm": True}
        arguments = TrainingArguments(folder, learning_rate=1e-3, gradient_checkpointing=True, **sizes, **quiet)
        trainer = Trainer(model, arguments, train_dataset=rows[:STEPS], eval_dataset=rows[STEPS:])
        before, seconds = trainer.evaluate()["eval_loss"], trainer.train().metrics["train_runtime"]
        found = {"loss_before": before, "loss_after": trainer.evaluate()["eval_loss"], "seconds": seconds}
    print(json.dumps(found | {"peak_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))


if __name__ == "__main__":
    main()
