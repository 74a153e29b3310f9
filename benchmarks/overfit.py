"""KL against the amount of calibration text, beside what the reported overfit foretells for each next amount."""

import argparse
import tempfile
from pathlib import Path

from scoring import DEVICE, LENGTH, Scorer
from transformers import AutoModelForCausalLM

from hf_mixq import MixedQuantConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True, help="a .jsonl file")
    parser.add_argument("--development", type=Path, required=True, help="other text of the same kind")
    parser.add_argument("--samples", type=int, nargs="+", default=[8, 32, 128], help="rows of 512 tokens")
    args = parser.parse_args()
    scorer, earlier = Scorer(args.model, {"development": args.development}, 12), None
    print("| Tokens | KL | Overfit | Foretold KL | Ratio |\n|---|---|---|---|---|")
    for count in args.samples:
        with tempfile.TemporaryDirectory() as work:
            text = {"dataset": args.calibration, "num_samples": count, "written_samples": 0, "cache_dir": work}
            config = MixedQuantConfig(4.3125, evaluate=False, tensor_parallel=1, **text)
            packed = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config, device_map=DEVICE)
            packed.save_pretrained(folder := Path(work, "out"))
            kl, overfit = scorer.score(folder)["kl"]["development"], packed.hf_quantizer.outcome.summary["overfit"]
        foretold = earlier and earlier[1] * (1 - earlier[2] * (1 - earlier[0] / count))
        check = f"{foretold:.4f} | {foretold / kl:.2f}" if foretold else "|"
        print(f"| {count * LENGTH:,} | {kl:.4f} | {overfit:.3f} | {check} |", flush=True)
        earlier = count, kl, overfit


if __name__ == "__main__":
    main()
