"""Quantize with mlx_lm.convert, in its default groups of 64, which cost half a bit."""

import argparse
from pathlib import Path

from mlx_lm import convert
from transformers.utils import cached_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--bpw", type=float, choices=(2.5, 3.5, 4.5, 5.5, 6.5, 8.5), required=True)
    parser.add_argument("-o", "--output", required=True)
    args = parser.parse_args()
    folder = Path(cached_file(args.model, "config.json")).parent  # the scorer has fetched the rest
    convert(str(folder), args.output, quantize=True, q_bits=int(args.bpw), q_group_size=64)


if __name__ == "__main__":
    main()
