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
QUANTIZE = "llama-quantize"
_PROGRAMS = (BENCH, "llama-tokenize", "llama-perplexity")
_SECONDS = 3600


class Failed(MixqError):
    """A program ended in an error."""


def is_installed() -> bool:
    return all(map(shutil.which, _PROGRAMS))


def run_program(
    program: str, *words: object, folder: Path | None = None, seconds: int | None = _SECONDS
) -> subprocess.CompletedProcess[str]:
    # LLAMA_ARG_ variables stand in for flags, and a CUDA build opens every GPU that it can see.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [os.path.abspath(shutil.which(program) or program), *map(str, words)]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=seconds,
        check=False,
        env=environment,
        cwd=folder,
    )
    if done.returncode:
        causes = [line.strip() for line in done.stderr.splitlines() if re.search("error|assert", line, re.IGNORECASE)]
        raise Failed(f"{program}: {next(iter(causes), f'exit status {done.returncode}'):.300}")
    return done


def lacks_type(name: str) -> bool:
    """Tells whether there is a llama-quantize whose help doesn't list this type or preset."""
    if not shutil.which(QUANTIZE):
        return False
    usage = subprocess.run([QUANTIZE, "--help"], capture_output=True, text=True, errors="replace", check=False).stdout
    return not re.search(rf" or +{re.escape(name)} +:", usage)


def build_name() -> str:
    match = re.search(r"version: (.*)", run_program("llama-perplexity", "--version").stderr)
    return f"{LLAMA_CPP} build {match[1].strip()}" if match else LLAMA_CPP


def _run_model(program: str, file: Path, *words: object) -> None:
    on_the_cpu = ("-ngl", 0, "-dev", "none")  # torch may be holding all of the GPU's memory
    # llama-bench takes a comma in a path for a list of models, so the folder stays out of the argument.
    run_program(program, "-m", f"./{file.name}", "-t", torch.get_num_threads(), *on_the_cpu, *words, folder=file.parent)


def run_briefly(file: Path) -> None:
    if "," in file.name:
        raise Failed(f"{BENCH} can't open a file with a comma in its name. Rename {file.name}, or pass --no-run.")
    _run_model(BENCH, file, "-p", 8, "-n", 0, "-r", 1, "-v")


def token_ids(file: Path, text: str, scratch: Path) -> list[int]:
    (scratch / "text.txt").write_bytes(text.encode())
    words = ("-f", scratch / "text.txt", "--ids", "--no-bos", "--no-escape")
    return list(json.loads(run_program("llama-tokenize", "-m", file.absolute(), *words).stdout))


def log_probabilities(file: Path, text: str, scratch: Path, count: int = 64) -> tuple[Tensor, Tensor]:
    """Returns a text's first `count` tokens, and the log-probabilities at the positions `[count // 2 : -1]`.

    llama.cpp raises any value that is more than 16 under a prediction's highest to that floor.
    """
    (scratch / "text.txt").write_bytes(text.encode())
    logits = scratch.absolute() / "logits.bin"
    files = ("-f", scratch.absolute() / "text.txt", "--kl-divergence-base", logits)
    sizes = ("-c", count, "-b", count, "--chunks", 1, "--no-warmup")
    precise_attention = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
    _run_model("llama-perplexity", file, *files, *sizes, *precise_attention)
    # The file has a header, the tokens, and a row for each prediction: a scale, an offset and 16-bit codes.
    header, ids, body = np.split(np.fromfile(logits, np.int32), [5, 5 + count])
    vocabulary = header[3]
    scale, lowest, codes = np.hsplit(body.view(np.float32).reshape(count - 1 - count // 2, -1), [1, 2])
    return torch.tensor(ids).long(), torch.tensor(scale * codes.view(np.uint16)[:, :vocabulary] + lowest)
