"""Finds a GGUF model, ours or anyone's, and says whether llama.cpp will load it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from hf_mixq.formats.common.check import Verdict
from hf_mixq_spec.errors import MixqError, listing
from hf_mixq.formats.common.checkpoint import CONFIG
from hf_mixq.quant.types.ggml_blocks import scales_of
from hf_mixq.formats.gguf.format import GGUF_FILES
from hf_mixq.formats.common.runtimes import LLAMA_CPP
from hf_mixq.hf.model.auto import explained
from hf_mixq.quant.types import GGML_TYPES
from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel, GgufTensor, is_gguf, part_names

PROGRAM = "llama-bench"
_SECONDS = 3600
_ROWS_AT_ONCE = 8192
_NO_MODEL = re.compile("mmproj|imatrix", re.IGNORECASE)
_IN_REPOSITORY = re.compile(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)")


def only_model(names: Iterable[str], where: object) -> str | None:
    """The first file of the one GGUF model among `names`."""
    firsts = {part_names(name)[0] for name in names if name.endswith(".gguf")}
    ours = {name for name in firsts if Path(name).match(GGUF_FILES)}
    if len(models := sorted(ours or {name for name in firsts if not _NO_MODEL.search(name)})) > 1:
        raise MixqError(f"{where} holds several GGUF models: {listing(models)}. Name one, as in {where}/{models[0]}.")
    return models[0] if models else None


def find_gguf(path: Path) -> Path | None:
    """`path` if it is a GGUF file, or the model in it if it is a folder without another kind of checkpoint."""
    if not os.path.isdir(path):
        return path if path.suffix.lower() == ".gguf" or is_gguf(path) else None
    name = None if (path / CONFIG).exists() else only_model(os.listdir(path), path)
    return path / name if name else None


def fetch_gguf(name: str, revision: str | None = None) -> Path | None:
    """As `find_gguf`, but `name` may be a file on the Hub, too: owner/name/file.gguf."""
    path = Path(name).expanduser()
    if os.path.exists(path.parent) or not (found := _IN_REPOSITORY.fullmatch(name)):
        return find_gguf(path)
    with explained(f"{name}, which is no file here, from the Hub", Exception):  # its errors share no base class
        return next(iter([Path(hf_hub_download(found[1], part, revision=revision)) for part in part_names(found[2])]))


def _is_finite(tensor: GgufTensor) -> bool:
    rows = tensor.read().reshape(-1, tensor.read().shape[-1])
    for start in range(0, len(rows) * (tensor.type in FLOAT_TYPES or tensor.type in GGML_TYPES), _ROWS_AT_ONCE):
        data = torch.from_numpy(rows[start : start + _ROWS_AT_ONCE].copy())
        dtype = FLOAT_TYPES.get(tensor.type)
        if not (data.view(dtype) if dtype else scales_of(data, GGML_TYPES[tensor.type])).isfinite().all():
            return False
    return True


def layout_faults(gguf: GgufModel) -> Iterator[str]:
    for key in ("general.architecture", "{}.block_count", "tokenizer.ggml.model"):
        if gguf.get(key) is None:
            yield f"metadata: it has no {key.format(gguf.get('general.architecture'))}, so it holds no language model"
            return
    parts = gguf.get("split.count") or 1
    if parts != len(gguf.files) or gguf.get("split.tensors.count") not in (None, len(gguf.tensors)):
        yield f"split: the model has {parts} parts, which must all be here, named as in NAME-00001-of-0000N.gguf"
        return
    if "token_embd.weight" not in gguf.tensors:
        yield "token_embd.weight: it is missing"
    elif (tokens := gguf.get("tokenizer.ggml.tokens")) and len(tokens) != gguf.tensors["token_embd.weight"].shape[0]:
        yield f"token_embd.weight: it lacks a row for each of the {len(tokens)} tokens, or has more"
    blocks, count = {tensor.block for tensor in gguf.tensors.values()} - {None}, gguf.get("{}.block_count")
    if not isinstance(count, int) or len(blocks) < count:
        yield f"metadata: it names {count!r:.20} blocks, but only {len(blocks)} have tensors"


def faults_of(gguf: GgufModel) -> Iterator[str]:
    yield from layout_faults(gguf)
    yield from (f"{name}: its values are not finite" for name, one in gguf.tensors.items() if not _is_finite(one))


def require_sound(path: Path) -> None:
    if faults := list(faults_of(GgufModel.open(path))):
        raise MixqError(f"{path.name} would not load in {LLAMA_CPP}: {listing(faults, 3)}.")


def check_gguf(gguf: GgufModel, runtime: str | None, reason_not_to_run: str | None) -> Verdict:
    if runtime not in (None, LLAMA_CPP):
        return Verdict(runtime, 1, [f"format: hf-mixq checks GGUF files for {LLAMA_CPP} only"], [])
    if faults := list(faults_of(gguf)):
        return Verdict(LLAMA_CPP, 1, faults, [])
    if reason := reason_not_to_run or (None if shutil.which(PROGRAM) else f"{PROGRAM} is not on the PATH"):
        return Verdict(LLAMA_CPP, 1, [], [f"{LLAMA_CPP} was not run: {reason}."])
    command = [PROGRAM, "-m", str(gguf.files[0].absolute()), "-p", "8", "-n", "0", "-r", "1", "-v"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, check=False)
    if not done.returncode:
        return Verdict(LLAMA_CPP, 1, [], [], ran=(PROGRAM,))
    causes = [line.strip() for line in done.stderr.splitlines() if re.search("error|assert", line, re.IGNORECASE)]
    return Verdict(LLAMA_CPP, 1, [f"{PROGRAM}: {next(iter(causes), f'exit status {done.returncode}'):.300}"], [])
