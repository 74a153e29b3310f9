"""A vision-language model's KL on image prompts, calibrated with and without images, and with its tower packed."""

import argparse
import json
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

from hf_mixq import MixedQuantConfig

QUESTIONS = ("Describe this image in detail.", "What stands out in this picture, and why?")
RUNS = ("text", "images", "size")
ANSWER_TOKENS, TEXT_SAMPLES, LENGTH = 64, 16, 512


def answered(model, processor, paths: list[Path]) -> list[dict]:
    """Each picture and a mirrored crop of it, with what the float model says of them."""
    rows = []
    for path in paths:
        whole = Image.open(path).convert("RGB")
        for image, question in zip(
            (whole, ImageOps.mirror(ImageOps.crop(whole, min(whole.size) // 5))), QUESTIONS, strict=True
        ):
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
            prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
            inputs = processor(text=[prompt], images=[[image]], return_tensors="pt")
            written = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=True)[
                0, inputs.input_ids.shape[1] :
            ]
            answer = processor.decode(written, skip_special_tokens=True).strip()
            rows.append({"image": image, "messages": [turn, {"role": "assistant", "content": answer}]})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, nargs="+", help="every third is held out")
    parser.add_argument("--text", type=Path, required=True, help="JSON Lines of calibration text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--size", default="230MB", help="of the run whose tower, head and embedding are packed too")
    parser.add_argument("-o", "--output", type=Path, help="a folder for the checkpoints")
    args = parser.parse_args()
    torch.manual_seed(0)
    processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    held_out = answered(model, processor, args.pictures[::3])
    seen = answered(model, processor, [path for path in args.pictures if path not in args.pictures[::3]])
    text = [json.loads(line) for line in args.text.read_text("utf-8").splitlines()]
    # Images take the place of as many tokens of text, at about a quarter of a sample each.
    count = len(seen) + TEXT_SAMPLES - len(seen) // 4
    for run in args.runs:
        dataset, samples = (text, TEXT_SAMPLES) if run == "text" else (seen + text, count)
        budget = {"target_size": args.size, "format": "compressed-tensors"} if run == "size" else {"target_bpw": 4.5}
        given = {"dataset": dataset, "num_samples": samples, "gradient_samples": samples, "seq_len": LENGTH}
        config = MixedQuantConfig(
            **budget, tokenizer=processor, eval_dataset=held_out, eval_samples=len(held_out), **given
        )
        packed = AutoModelForImageTextToText.from_pretrained(
            args.model, dtype=torch.float32, quantization_config=config
        )
        outcome = packed.hf_quantizer.outcome
        if args.output:
            packed.save_pretrained(args.output / run, overwrite=True)
        tokens = outcome.state.reports.imatrix["collection"]["processed_tokens"]
        print(
            json.dumps(
                {
                    "run": run,
                    "calibration_tokens": tokens,
                    "bytes": outcome.summary["result_bytes"],
                    **outcome.summary["quality"],
                }
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
