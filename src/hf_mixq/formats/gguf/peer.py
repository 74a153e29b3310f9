"""Makes llama-quantize's own file of a preset, to measure beside ours."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from hf_mixq.formats.gguf.files import write_model
from hf_mixq.formats.gguf.programs import QUANTIZE, lacks_type, run_program
from hf_mixq.formats.gguf.template import find_template
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.spec import MixqError

PEER = QUANTIZE
_OPTION = "--compare-llama-quantize"


def require_peer(presets: Sequence[str | None], is_evaluated: bool, processes: int) -> None:
    """Refuses a run whose files could not be compared with llama-quantize's."""
    if not all(presets):
        raise MixqError(f"{_OPTION} needs --preset, with a name such as Q4_K_M.")
    if not is_evaluated:
        raise MixqError(f"{_OPTION} needs the evaluation. Leave --no-eval out.")
    if processes > 1:
        raise MixqError(f"{_OPTION} runs in one process. Start the command without a launcher.")
    if not shutil.which(PEER):
        raise MixqError(f"{_OPTION} needs {PEER} on the PATH. Install llama.cpp, or leave the option out.")
    for preset in presets:
        if lacks_type(str(preset)):
            raise MixqError(f"{_OPTION}: this {PEER} has no type {preset}. Leave that preset or the option out.")


def make_peers(model: FloatModel, base: Path | None, imatrix: Path, presets: Sequence[str], folder: Path) -> list[Path]:
    """Writes a file for each preset in `folder`. They start from the same float GGUF as ours."""
    whole = find_template(model, base, ()).model
    source = folder / "float.gguf"
    write_model(source, whole.portable_metadata, whole.tensors.values())
    files = [folder / f"{preset}.gguf" for preset in presets]
    for preset, file in zip(presets, files, strict=True):
        run_program(PEER, "--imatrix", imatrix, source, file, preset, torch.get_num_threads(), seconds=None)
    source.unlink()
    return files
