"""llama.cpp's own programs as the judge of a file, where they are on the PATH."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hf_mixq.formats.gguf.files import LLAMA_CPP, GgufModel, write_model
from hf_mixq.formats.gguf.placement import Template
from hf_mixq.formats.gguf.vocabulary import PROBE
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.tasks import Task
from hf_mixq.utils import scratch_path
from hf_mixq_spec import MixqError, warn

BENCH = "llama-bench"
_PROGRAMS = (BENCH, "llama-tokenize", "llama-perplexity")
_SECONDS, _TOKENS, _HEADER = 3600, 64, 20
_MOST_KL = 0.05  # 16-bit arithmetic gives a few thousandths
_UNBOUNDED = 1 << 62


class Failed(MixqError):
    """A program ended in an error."""

    @property
    def is_too_old(self) -> bool:
        return bool(re.search("unknown (model architecture|pre-tokenizer|tokenizer)", str(self)))


def is_installed() -> bool:
    return all(map(shutil.which, _PROGRAMS))


def _run(program: str, *words: object) -> subprocess.CompletedProcess[str]:
    command = [program, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, check=False)
    if done.returncode:
        causes = [line.strip() for line in done.stderr.splitlines() if re.search("error|assert", line, re.IGNORECASE)]
        raise Failed(f"{program}: {next(iter(causes), f'exit status {done.returncode}'):.300}")
    return done


def build_name() -> str:
    found = re.search(r"version: (.*)", _run("llama-perplexity", "--version").stderr)
    return f"{LLAMA_CPP} build {found[1].strip()}" if found else LLAMA_CPP


def run_briefly(file: Path) -> None:
    _run(BENCH, "-m", file.absolute(), "-p", 8, "-n", 0, "-r", 1, "-v")


def token_ids(file: Path, text: str, scratch: Path) -> list[int]:
    (scratch / "text.txt").write_bytes(text.encode())
    words = ("-f", scratch / "text.txt", "--ids", "--no-bos", "--no-escape")
    return list(json.loads(_run("llama-tokenize", "-m", file.absolute(), *words).stdout))


def log_probabilities(file: Path, text: str, scratch: Path, count: int = _TOKENS) -> tuple[Tensor, Tensor]:
    """The first `count` tokens of a text, and the predictions after each of their second half but the last."""
    (scratch / "text.txt").write_bytes(text.encode())
    sizes, logits = ("-c", count, "-b", count, "--chunks", 1, "--no-warmup"), scratch / "logits.bin"
    _run("llama-perplexity", "-m", file.absolute(), "-f", scratch / "text.txt", "--kl-divergence-base", logits, *sizes)
    vocabulary = int(np.fromfile(logits, np.int32, 1, offset=12)[0])
    ids = torch.tensor(np.fromfile(logits, np.int32, count, offset=_HEADER)).long()
    rows = np.fromfile(logits, np.uint16, offset=_HEADER + 4 * count).reshape(count - 1 - count // 2, -1)
    scale, lowest = rows[:, :4].copy().view(np.float32).T[..., None]
    return ids, torch.tensor(scale * rows[:, 4 : 4 + vocabulary] + lowest)


def rehearse(gguf: GgufModel, unmended: GgufModel, model: FloatModel) -> tuple[str, ...]:
    """Refuses a float GGUF that gives other tokens or predictions than the model. Returns the build that ran it."""
    if not is_installed():
        return ()
    with scratch_path(model.cache, model.cache) as scratch:
        scratch.mkdir(parents=True)
        try:
            fault = _token_fault(gguf, model, scratch) or _output_fault(gguf, unmended, model, scratch)
        except Failed as error:
            if error.is_too_old:
                warn(f"The {LLAMA_CPP} on the PATH is older than this model, so the file is not tried in it ({error}).")
                return ()
            fault = str(error)
    if fault:
        raise MixqError(
            f"A GGUF of {model.source.origin.name} would not work in {build_name()}, as its float file shows: {fault}. "
            f"Upgrade {LLAMA_CPP}, give its newest checkout as base_gguf, or use another runtime."
        )
    return (build_name(),)


def _token_fault(gguf: GgufModel, model: FloatModel, scratch: Path) -> str | None:
    if (tokenizer := model.tokenizer) is None or gguf.get("tokenizer.ggml.model") not in ("llama", "gpt2", "gemma4"):
        return None
    write_model(file := scratch / "vocabulary.gguf", Template(gguf, {}).metadata, [], _UNBOUNDED)
    count = len(gguf.get("tokenizer.ggml.tokens"))
    markers = [one.content for number, one in tokenizer.added_tokens_decoder.items() if one.special and number < count]
    text = PROBE + "".join(markers[:_TOKENS])
    ours, theirs = tokenizer(text, add_special_tokens=False)["input_ids"], token_ids(file, text, scratch)
    if ours == theirs:
        return None
    at = next(index for index, pair in enumerate(zip([*ours, -1], [*theirs, -2], strict=False)) if pair[0] != pair[1])
    shown = [tokenizer.convert_ids_to_tokens(ids[at : at + 4]) for ids in (ours, theirs)]
    return f"where Transformers reads {shown[0]}, it reads {shown[1]}"


def _output_fault(gguf: GgufModel, unmended: GgufModel, model: FloatModel, scratch: Path) -> str | None:
    def essence(one: GgufModel) -> object:
        """All that decides whether it loads, and what it computes from given tokens."""
        keys = {key: value for key, value in one.metadata.items() if not key.startswith("tokenizer.")}
        words = [one.get(f"tokenizer.ggml.{key}") for key in ("model", "pre", "merges")]
        return keys, words, len(one.get("tokenizer.ggml.tokens") or ()), one.tensors

    file = gguf.files[0]
    if essence(gguf) != essence(unmended):  # a copy may take a hundred gigabytes, so it is avoided
        file = scratch / "float.gguf"
        write_model(file, Template(gguf, {}).metadata, list(gguf.tensors.values()), _UNBOUNDED)
    if model.structure.task != Task.TEXT:
        run_briefly(file)
        return None
    runner = model.runner
    ids, theirs = log_probabilities(file, f"{PROBE} " * 4, scratch, min(_TOKENS, runner.context or _TOKENS))
    with runner.shell() as shell:
        stream = shell.enter([ids[None]])
        for index in range(runner.structure.depth):
            stream.advance(runner.open(index), index)
        ours = shell.logits(stream.hidden[0].get()[0], ids[None])[len(ids) // 2 : -1].float().cpu()
    width = min(ours.shape[1], theirs.shape[1])
    ours, theirs = (one[:, :width].log_softmax(-1) for one in (ours, theirs))
    kl = float((ours.exp() * (ours - theirs)).sum(-1).mean())
    return None if kl < _MOST_KL else f"its predictions are off by a KL of {kl:.2f}"
