"""The registry of formats. Each format's folder has the code that writes, reads, checks and describes it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download

from hf_mixq.formats.auto_round import AutoRoundFormat, bit_map_in_config
from hf_mixq.formats.auto_round.gptq import GptqFormat
from hf_mixq.formats.common.check import verdict_on
from hf_mixq.formats.common.checkpoint import Checkpoint, Verdict, WeightFile
from hf_mixq.formats.common.format import Format
from hf_mixq.formats.common.safetensors_checkpoint import SafetensorsCheckpoint
from hf_mixq.formats.common.safetensors_format import SafetensorsFormat
from hf_mixq.formats.compressed_tensors import CompressedTensorsFormat
from hf_mixq.formats.compressed_tensors.relatives import Fp8Format, ModelOptFormat
from hf_mixq.formats.gguf import GgufFormat
from hf_mixq.formats.gguf.checkpoint import GgufCheckpoint, for_repository
from hf_mixq.formats.gguf.imatrix import describe_imatrix, import_imatrix, write_imatrix
from hf_mixq.formats.gguf.peer import PEER, make_peers, require_peer
from hf_mixq.formats.gguf.source import source_folder
from hf_mixq.formats.mlx import MlxFormat
from hf_mixq.formats.native import NativeFormat
from hf_mixq.hf.model.auto import explained
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.spec import MixqError
from hf_mixq.spec.names import format_for
from hf_mixq.spec.settings import Candidates
from hf_mixq.utils.shards import WEIGHT_FILES, is_weight_file

__all__ = [
    "PEER",
    "bit_map_in_config",
    "describe_imatrix",
    "for_repository",
    "import_imatrix",
    "make_peers",
    "require_peer",
    "write_imatrix",
]

# MLX is first because its config.json can also hold another format's section.
SAFETENSORS_FORMATS = (MlxFormat, AutoRoundFormat, GptqFormat, NativeFormat, CompressedTensorsFormat)
_READ_ONLY = (Fp8Format, ModelOptFormat, SafetensorsFormat)
FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (*SAFETENSORS_FORMATS, GgufFormat)}


def format_named(candidates: Candidates) -> type[Format]:
    return FORMATS[format_for(candidates.runtime, candidates.format)]


def format_of(config: Mapping[str, Any], where: object) -> SafetensorsFormat:
    """Returns the first format that recognizes `config`, a checkpoint's config.json. Errors name `where`."""
    format = next(filter(None, (kind.recognized(config, where) for kind in (*SAFETENSORS_FORMATS, *_READ_ONLY))), None)
    if format is None:
        raise MixqError(f"{where} is not quantized: its config.json has no quantization_config.")
    format.require_valid(where)
    return format


def weight_file(name: str) -> WeightFile | None:
    """Returns what a file's name says, or None if it is no name of a weight file."""
    return WeightFile(CONFIG, [CONFIG, name]) if is_weight_file(name) else GgufCheckpoint.weight_file(name)


def size_label(name: str) -> str | None:
    file = weight_file(name)
    return file.label if file else None


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Returns the checkpoint that a local folder holds, or that a file belongs to."""
    return (
        SafetensorsCheckpoint(path / CONFIG, format_of) if os.path.isfile(path / CONFIG) else GgufCheckpoint.find(path)
    )


def open_checkpoint(path: Path) -> Checkpoint:
    checkpoint = find_checkpoint(path)
    if checkpoint is None:
        raise MixqError(f"{path} is not a checkpoint folder: it has no config.json. Check the path.")
    return checkpoint


def fetch_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """Works like `open_checkpoint`, but `name` may be a repository on the Hub too, or a file in one."""
    path = Path(name).expanduser()
    if on_hub := GgufCheckpoint.fetch(name, revision):
        return on_hub
    if os.path.exists(path) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or GgufCheckpoint.find(path):
        if revision:
            raise MixqError(f"--revision is for a Hub id, and {name} is none. Leave it out.")
        return open_checkpoint(path)
    # The Hub client's errors share no base class.
    with explained(f"{name}, which is no folder here, from the Hub", Exception):
        patterns = [CONFIG, WEIGHT_FILES]
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    if (folder / CONFIG).exists():
        return open_checkpoint(folder)
    file = GgufCheckpoint.only(list_repo_files(name, revision=revision), name)
    return fetch_checkpoint(f"{name}/{file}", revision) if file else open_checkpoint(path)


def open_safetensors(folder: Path) -> SafetensorsCheckpoint:
    checkpoint = open_checkpoint(folder)
    if not isinstance(checkpoint, SafetensorsCheckpoint):
        raise MixqError(f"{folder} is a GGUF model, which only eval, check, inspect and push take.")
    return checkpoint


def check(folder: Path, runtime: str | None = None, tensor_parallel: int | None = None) -> Verdict:
    return verdict_on(open_safetensors(folder), runtime, tensor_parallel)


def as_source(name: str, cache: Path) -> tuple[Path, Path] | None:
    """If `name` is a GGUF file, here or on the Hub, returns that file and a cached model folder made from it."""
    if not name.lower().endswith(".gguf"):
        return None
    checkpoint = GgufCheckpoint.fetch(name) or GgufCheckpoint.find(Path(name))
    if checkpoint is None or (Path(name) / CONFIG).exists():
        return None
    return checkpoint.path, source_folder(checkpoint.path, cache)
