"""How memory and disk grow with the calibration text, beside two streams of hidden states. The model is random."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import processes
from transformers import LlamaConfig

from tests.gpu import models

SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "vocab_size": 1024}
LENGTH = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[128, 1280], help="of 512 tokens")
    config = LlamaConfig(**SHAPE, num_hidden_layers=2)
    for samples in parser.parse_args().samples:
        with tempfile.TemporaryDirectory() as scratch:
            work, rows = Path(scratch), models.token_rows(config, samples, LENGTH, 0)
            models.write(config, work / "model")
            (work / "text.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
            command = [sys.executable, "-m", "hf_mixq", "quantize", work / "model", "-o", work / "out", "--no-eval"]
            command += ["--dataset", work / "text.jsonl", "--num-samples", samples, "--cache-dir", work / "cache"]
            found = processes.run(command, Path(tempfile.gettempdir(), "hf-mixq-text-growth.log"))
        streams = 2 * 4 * config.hidden_size * samples * LENGTH
        print(json.dumps({"tokens": samples * LENGTH, "two_streams_bytes": streams, **found}), flush=True)


if __name__ == "__main__":
    main()
