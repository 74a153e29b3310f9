"""The registry of formats. Each format's folder has the code that writes, reads, checks and describes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_mixq.formats.auto_round import AutoRoundFormat
from hf_mixq.formats.auto_round.gptq import GptqFormat
from hf_mixq.formats.common.check import Verdict, verdict_on
from hf_mixq.formats.common.checkpoint import Checkpoint
from hf_mixq.formats.common.format import Format
from hf_mixq.formats.compressed_tensors import CompressedTensorsFormat
from hf_mixq.formats.compressed_tensors.relatives import Fp8Format, ModelOptFormat
from hf_mixq.formats.gguf import GgufFormat
from hf_mixq.formats.gguf.checkpoint import GgufFile
from hf_mixq.formats.gguf.imatrix import describe_imatrix, import_imatrix, write_imatrix
from hf_mixq.formats.gguf.source import source_folder
from hf_mixq.formats.mlx import MlxFormat
from hf_mixq.formats.native import NativeFormat
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.spec import STOCK, MixqError, listing
from hf_mixq.spec.names import format_for
from hf_mixq.spec.settings import Candidates
from hf_mixq.utils import read_headers, read_json, weight_files

__all__ = ["describe_imatrix", "import_imatrix", "source_folder", "write_imatrix"]

# MLX is first because its config.json can also hold another format's section.
_ALL = (MlxFormat, AutoRoundFormat, GptqFormat, NativeFormat, CompressedTensorsFormat, GgufFormat)
_READ_ONLY = (Fp8Format, ModelOptFormat, Format)
FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in _ALL}
ModelFile = GgufFile  # the one format whose model is a file, and not a folder


def format_named(candidates: Candidates) -> type[Format]:
    return FORMATS[format_for(candidates.runtime, candidates.format)]


def format_of(config: Mapping[str, Any], where: object) -> Format:
    """Returns the first format that recognizes `config`, a checkpoint's config.json. Errors name `where`."""
    format = next(filter(None, (kind.recognized(config, where) for kind in (*_ALL, *_READ_ONLY))), None)
    if format is None:
        raise MixqError(f"{where} is not quantized: its config.json has no quantization_config.")
    format.require_valid(where)
    return format


def open_checkpoint(folder: Path) -> Checkpoint:
    ModelFile.refuse(folder)
    if not (folder / CONFIG).is_file():
        raise MixqError(f"{folder} is not a checkpoint folder: it has no config.json. Check the path.")
    config = read_json(folder / CONFIG)
    format = format_of(config, folder)
    files = weight_files(folder)
    if not files:
        raise MixqError(f"{folder} has no safetensors weights. Check the path.")
    return Checkpoint(folder, config, format, read_headers(files))


def check(folder: Path, runtime: str | None = None, tensor_parallel: int | None = None) -> Verdict:
    return verdict_on(open_checkpoint(folder), runtime, tensor_parallel)


def require_loadable(folder: Path) -> None:
    if file := ModelFile.find(folder):
        return ModelFile.open(file).require_sound()
    checkpoint = open_checkpoint(folder)
    format = checkpoint.format
    verdict = verdict_on(checkpoint, None if format.is_translated or "runtime" in format.provenance else STOCK)
    if verdict.faults:
        raise MixqError(f"The checkpoint would not load in {verdict.runtime}: {listing(verdict.faults, 3)}.")
    return None
