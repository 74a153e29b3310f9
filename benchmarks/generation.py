"""The speed of self-generated text, against Transformers' sampling on a batch of as many sequences."""

import argparse
import itertools
import tempfile
import time

import torch

from hf_mixq import MixedQuantConfig
from hf_mixq.api.job import open_for_work
from hf_mixq.api.source import open_float
from hf_mixq.spec.resolving import resolve
from hf_mixq.stages.calibration.self_generation import PIECE_TOKENS, generated_samples
from hf_mixq.utils import fast_matmuls


@torch.no_grad()
@fast_matmuls()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--samples", type=int, default=16, help="of 512 tokens")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        settings = resolve(MixedQuantConfig(cache_dir=cache))
        model, source = open_float(args.model, settings, dtype=torch.float32)
        opened, encoder = open_for_work(model, source, settings)
        tokens, start = args.samples * encoder.length, time.process_time()
        list(itertools.islice(generated_samples(opened, encoder, args.samples, seed=0), args.samples))
        middle, prompts = time.process_time(), encoder.ordinary[: tokens // PIECE_TOKENS, None].to(model.device)
        model.generate(prompts, do_sample=True, top_k=0, max_new_tokens=PIECE_TOKENS, eos_token_id=None)
    for name, seconds in (("hf-mixq", middle - start), ("Transformers", time.process_time() - middle)):
        print(f"{name}: {tokens / seconds:.0f} tokens a CPU second")


if __name__ == "__main__":
    main()
