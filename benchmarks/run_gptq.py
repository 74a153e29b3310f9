"""Quantize with llm-compressor's GPTQ on given token rows. It pins its own Transformers, so it needs its own Python."""

import argparse
import json
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

# With a zero point and a 16-bit scale a group, these take as many bytes as the other tools' budget.
INTEGERS = {"num_bits": 4, "group_size": 64, "strategy": "group", "symmetric": False, "actorder": "weight"}
PRESETS = {"FP8": "FP8_DYNAMIC", "NVFP4": "NVFP4", "NVFP4A16": "NVFP4A16"}


def group_for(name: str) -> object:
    if name not in PRESETS:
        return {"targets": ["Linear"], "weights": INTEGERS}
    group = preset_name_to_scheme(PRESETS[name], ["Linear"])
    if name != "FP8":
        group.weights.observer = "nvfp4_expanded_mse"  # its best search for scales
    return group


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=Path, required=True, help="JSON Lines of input_ids")
    parser.add_argument("--bpw", choices=["4.3125", *PRESETS], required=True)
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()

    rows = [json.loads(line)["input_ids"] for line in args.rows.read_text().splitlines()]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto" if torch.cuda.is_available() else "float32")
    groups = {"all": group_for(args.bpw)}
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(args.model),
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        max_seq_length=len(rows[0]),
        num_calibration_samples=len(rows),
    )
    model.save_pretrained(args.output, save_compressed=True)


if __name__ == "__main__":
    main()
