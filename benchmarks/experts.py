"""CPU time and memory against the number of experts and of tokens, on random models with tiny experts."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import processes
from transformers import Qwen3MoeConfig

from tests.gpu import models

SHAPE = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts_per_tok": 8, "vocab_size": 1024}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, nargs="+", default=[256])
    parser.add_argument("--samples", type=int, nargs="+", default=[8], help="of 512 tokens")
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--baseline", type=Path, help="the src folder of another release, to run on the same job")
    args = parser.parse_args()
    releases = {"this": {}} | ({"baseline": {"PYTHONPATH": str(args.baseline)}} if args.baseline else {})
    for experts, samples in ((experts, samples) for experts in args.experts for samples in args.samples):
        with tempfile.TemporaryDirectory() as scratch:
            work = Path(scratch)
            config = Qwen3MoeConfig(**SHAPE, **ATTENTION, num_experts=experts, num_hidden_layers=args.blocks)
            models.write(config, work / "model")
            for name, count, seed in (("text", samples, 0), ("held-out", 2, 1)):
                rows = models.token_rows(config, count, 512, seed)
                (work / f"{name}.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
            for release, environment in releases.items():
                command = [sys.executable, "-m", "hf_mixq", "quantize", work / "model", "-o", work / release, "--json"]
                command += ["--dataset", work / "text.jsonl", "--eval-dataset", work / "held-out.jsonl"]
                command += [
                    "--num-samples",
                    samples,
                    "--max-samples",
                    samples,
                    "--cache-dir",
                    work / f"{release}-cache",
                ]
                log = Path(tempfile.gettempdir(), f"hf-mixq-experts-{release}.log")
                found = processes.run(command, log, OMP_NUM_THREADS="1", **environment)
                found["cpu_seconds_an_expert"] = found["cpu_seconds"] / (experts * args.blocks)
                print(json.dumps({"release": release, "experts": experts, "samples": samples, **found}), flush=True)


if __name__ == "__main__":
    main()
