"""Runs llama.cpp's own programs, where they are on the PATH."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hf_mixq.formats.gguf.files import LLAMA_CPP
from hf_mixq.spec import MixqError

BENCH = "llama-bench"
_PROGRAMS = (BENCH, "llama-tokenize", "llama-perplexity")
_SECONDS = 3600
_HEADER_BYTES = 20  # of llama-perplexity's file of log-probabilities
_ON_THE_CPU = ("-ngl", 0, "-dev", "none")  # torch may be holding all of the GPU's memory


class Failed(MixqError):
    """A program ended in an error."""

    @property
    def is_too_old(self) -> bool:
        return bool(re.search("unknown (model architecture|pre-tokenizer|tokenizer)", str(self)))


def is_installed() -> bool:
    return all(map(shutil.which, _PROGRAMS))


def _run(program: str, *words: object) -> subprocess.CompletedProcess[str]:
    # LLAMA_ARG_ variables stand in for flags, and a CUDA build opens every GPU that it can see.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [program, *map(str, words)]
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, check=False, env=environment
    )
    if done.returncode:
        causes = [line.strip() for line in done.stderr.splitlines() if re.search("error|assert", line, re.IGNORECASE)]
        raise Failed(f"{program}: {next(iter(causes), f'exit status {done.returncode}'):.300}")
    return done


def build_name() -> str:
    match = re.search(r"version: (.*)", _run("llama-perplexity", "--version").stderr)
    return f"{LLAMA_CPP} build {match[1].strip()}" if match else LLAMA_CPP


def run_briefly(file: Path) -> None:
    _run(BENCH, "-m", file.absolute(), "-p", 8, "-n", 0, "-r", 1, "-v", "-t", torch.get_num_threads(), *_ON_THE_CPU)


def token_ids(file: Path, text: str, scratch: Path) -> list[int]:
    (scratch / "text.txt").write_bytes(text.encode())
    words = ("-f", scratch / "text.txt", "--ids", "--no-bos", "--no-escape")
    return list(json.loads(_run("llama-tokenize", "-m", file.absolute(), *words).stdout))


def log_probabilities(file: Path, text: str, scratch: Path, count: int = 64) -> tuple[Tensor, Tensor]:
    """Returns a text's first `count` tokens, and the log-probabilities at the positions `[count // 2 : -1]`.

    llama.cpp raises any value that is more than 16 under a prediction's highest to that floor.
    """
    (scratch / "text.txt").write_bytes(text.encode())
    logits = scratch / "logits.bin"
    files = ("-m", file.absolute(), "-f", scratch / "text.txt", "--kl-divergence-base", logits)
    sizes = ("-c", count, "-b", count, "--chunks", 1, "--no-warmup", "-t", torch.get_num_threads())
    precise_attention = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
    _run("llama-perplexity", *files, *sizes, *precise_attention, *_ON_THE_CPU)
    vocabulary = int(np.fromfile(logits, np.int32, 1, offset=12)[0])
    ids = torch.tensor(np.fromfile(logits, np.int32, count, offset=_HEADER_BYTES)).long()
    rows = np.fromfile(logits, np.uint16, offset=_HEADER_BYTES + 4 * count).reshape(count - 1 - count // 2, -1)
    scale, lowest = rows[:, :4].copy().view(np.float32).T[..., None]
    return ids, torch.tensor(scale * rows[:, 4 : 4 + vocabulary] + lowest)
