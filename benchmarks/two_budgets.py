"""Finds the least --n-cpu-moe with which each GGUF file fits a card, by llama.cpp's buffers on a software GPU.

Run it from the repository's root, as `python -m benchmarks.two_budgets 450MB 4096 FILE...`. It doesn't map the files,
so that RAM counts only the tensors that are really there, in whatever order a file has them.
"""

import bisect
import sys
from functools import cache
from pathlib import Path

from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.spec import parse_size
from tests.llama_cpp import logged_memory


def main(card: str, context: str, *files: str) -> None:
    print("| File | --n-cpu-moe | Card, MB | RAM, MB |\n|---|---|---|---|")
    for file in files:

        @cache
        def memory(blocks: int, file: str = file) -> tuple[float, float]:
            flags = ["-c", context, "-np", 1, "-ngl", 999, "--n-cpu-moe", blocks, "-fit", "off", "--no-mmap"]
            return logged_memory("-m", file, *flags)

        depth = GgufModel.open(Path(file)).get("{}.block_count")
        blocks = bisect.bisect_left(range(depth), True, key=lambda count: memory(count)[0] <= parse_size(card, "card"))
        on_card, in_ram = memory(blocks)
        print(f"| {Path(file).name} | {blocks} | {on_card / 1e6:.1f} | {in_ram / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
