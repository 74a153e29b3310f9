"""Quantize with auto-round's AutoScheme on given token rows: the peer's side of the benchmark."""

import argparse
import json
from pathlib import Path

import torch
from auto_round import AutoRound, AutoScheme
from transformers import AutoModelForCausalLM, AutoTokenizer

WIDTHS = (2, 3, 4, 5, 6, 8)
FUSED = [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=Path, required=True, help="JSON Lines of input_ids")
    parser.add_argument("--bpw", type=float, required=True)
    parser.add_argument("--iters", type=int, required=True)
    parser.add_argument("--alg-ext", action="store_true", help="SignRoundV2")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("-o", "--output", required=True)
    args = parser.parse_args()

    rows = [json.loads(line)["input_ids"] for line in args.rows.read_text().splitlines()]
    on_gpu = torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto" if on_gpu else torch.float32)
    suffix = "" if args.group_size == 128 else f"G{args.group_size}"
    # AutoScheme reads only text files and drops short rows, so each row gets a tail that it cuts off again.
    texts = args.rows.with_name(f"texts-{args.rows.name}")
    texts.write_text("".join(json.dumps({"text": tokenizer.decode(row + row[:32])}) + "\n" for row in rows))
    scheme = AutoScheme(
        avg_bits=args.bpw,
        options=[f"W{bits}A16{suffix}" for bits in WIDTHS],
        shared_layers=FUSED,
        low_gpu_mem_usage=False,
        low_cpu_mem_usage=False,
    )
    AutoRound(
        model,
        tokenizer=tokenizer,
        scheme=scheme,
        dataset=str(texts),
        iters=args.iters,
        enable_alg_ext=args.alg_ext,
        nsamples=len(rows),
        seqlen=len(rows[0]),
        batch_size=8 if on_gpu else 1,  # its default, which a CPU would take hours for
        amp=on_gpu,
        enable_torch_compile=False,
        device_map=0 if on_gpu else "cpu",
    ).quantize_and_save(args.output, format="auto_round")


if __name__ == "__main__":
    main()
