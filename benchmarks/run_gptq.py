"""Quantize with llm-compressor's GPTQ on given token rows. It pins its own Transformers, so it needs its own Python."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

# With a zero point and a 16-bit scale a group, these take as many bytes as the other tools' budget.
SCHEMES = {"4.3125": {"num_bits": 4, "group_size": 64, "strategy": "group", "symmetric": False, "actorder": "weight"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=Path, required=True, help="JSON Lines of input_ids")
    parser.add_argument("--bpw", choices=SCHEMES, required=True)
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()

    rows = [json.loads(line)["input_ids"] for line in args.rows.read_text().splitlines()]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto" if torch.cuda.is_available() else "float32")
    groups = {"all": {"targets": ["Linear"], "weights": SCHEMES[args.bpw]}}
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(args.model),
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        max_seq_length=len(rows[0]),
        num_calibration_samples=len(rows),
    )
    # The scorer has no reader for compressed-tensors, so it takes the rounded weights as floats.
    args.output.mkdir(parents=True)
    rounded = {name: value for name, value in model.state_dict().items() if name.endswith((".weight", ".bias"))}
    torch.save(rounded, args.output / "rounded.pt")
    model.save_pretrained(args.output, save_compressed=True)


if __name__ == "__main__":
    main()
