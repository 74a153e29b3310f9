"""`hf-mixq check`: what the tables say of a checkpoint, and what the real loaders do with it."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from huggingface_hub import list_repo_files, snapshot_download

from hf_mixq.formats.gguf.check import check_gguf, fetch_gguf, only_model
from hf_mixq.api.load import ForeignFormat
from hf_mixq.hf.trial import (
    MLX_LM,
    OURS,
    STOCK,
    Behaviour,
    has_compressed_tensors,
    is_installed,
    run_loader,
    run_mlx,
)
from hf_mixq.formats.common.check import Verdict, check, split_faults
from hf_mixq_spec.errors import MixqError, first_line
from hf_mixq.formats.common.checkpoint import CONFIG, Checkpoint
from hf_mixq.formats.native import NativeFormat
from hf_mixq.formats.common.runtimes import COMPRESSED_TENSORS, MLX, get_runtime
from hf_mixq.hf.model.auto import auto_class, explained, read_config
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.hf.isolation import Unfinished, is_shortage, isolated
from hf_mixq.utils.shards import WEIGHT_FILES
from hf_mixq_spec.sizes import format_size

RUN_BYTES = 500_000_000  # a larger model takes minutes on the one core that a trial has
_MEMORY_FACTOR = 4  # float tensors double in fp32, and each layer is unpacked to run
_SECONDS = 3600


def examine(
    name: str, runtime: str | None, tensor_parallel: int | None, revision: str | None = None, run: bool | None = None
) -> Verdict:
    """`name` is a folder or a Hub id. Without `run`, the loaders run if the checkpoint is small."""
    if runtime is not None:
        get_runtime(runtime)  # before a long download
    if gguf := fetch_gguf(name, revision):
        model = GgufModel.open(gguf)
        return check_gguf(model, runtime, _reason_by_size(model.file_bytes, run))
    folder = _folder(name, revision)
    if not (folder / CONFIG).exists() and folder != Path(name).expanduser():
        if file := only_model(list_repo_files(name, revision=revision), name):
            return examine(f"{name}/{file}", runtime, tensor_parallel, revision, run)
    try:
        verdict = check(folder, runtime, tensor_parallel)
    except MixqError as error:
        raise MixqError(str(error).replace(str(folder), name)) from error  # not its place in the Hub cache
    if verdict.faults:
        return verdict
    checkpoint = Checkpoint.open(folder)
    if not verdict.known and not checkpoint.config.get("auto_map"):
        fault = (
            f"config.json: this Transformers can't build a {checkpoint.config['model_type']!r:.60} model. Upgrade it"
        )
        return replace(verdict, faults=[fault], supported=False)
    stored, target = checkpoint.quantization, get_runtime(verdict.runtime)
    if target.server:
        wrong = tuple(ways for ways, fault in split_faults(folder, target.name).items() if fault)
        verdict = replace(verdict, wrong_splits=wrong)
    loaders = [OURS] if isinstance(stored, NativeFormat) else [OURS, STOCK]
    if stored.name == MLX:
        loaders = [OURS] + [MLX_LM] * is_installed("mlx_lm")
    elif stored.name == COMPRESSED_TENSORS:  # its loaders take different checkpoints, and say nothing of a wrong one
        others = {name: check(folder, name, 1).faults for name in ("vllm", "transformers") if name != target.name}
        notes = [f"It will not load in {n}: {f[0]}." if f else f"Its files suit {n} too." for n, f in others.items()]
        verdict = replace(verdict, notes=[*verdict.notes, *notes])
        loaders = [OURS] + [STOCK] * (has_compressed_tensors() and not others.get("transformers"))
    if reason := _reason_not_to_run(folder, checkpoint, run):
        return replace(verdict, notes=[*verdict.notes, f"No loader was run: {reason}."])
    ran, failures = _run_loaders(folder, loaders)
    judges = [] if target.server else [OURS if NativeFormat.name in target.formats else STOCK, MLX_LM]
    if runtime is None and stored.provenance:
        judges = loaders  # its card promises them all
    faults = [f"{loader}: {why}" for loader, why in failures.items() if loader in judges]
    notes = [f"It fails in {loader}: {why}" for loader, why in failures.items() if loader not in judges]
    return replace(verdict, faults=faults, notes=verdict.notes + notes, ran=ran)


def _folder(name: str, revision: str | None) -> Path:
    path = Path(name).expanduser()
    if os.path.exists(path) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        if revision:
            raise MixqError(f"--revision is for a Hub id, and {name} is none. Leave it out.")
        return path
    with explained(f"{name}, which is no folder here, from the Hub", Exception):  # its errors share no base class
        patterns = [CONFIG, WEIGHT_FILES]
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))


def _reason_by_size(size: int, run: bool | None) -> str | None:
    if run is False:
        return "--no-run was given"
    if run is None and size > RUN_BYTES:
        return f"its weights are over {format_size(RUN_BYTES)}. Pass --run to load it all the same"
    return None


def _reason_not_to_run(folder: Path, checkpoint: Checkpoint, run: bool | None) -> str | None:
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if reason := _reason_by_size(size, run):
        return reason
    if _MEMORY_FACTOR * size > psutil.virtual_memory().available:
        return f"that takes about {format_size(_MEMORY_FACTOR * size)} of free memory"
    if checkpoint.quantization.unreadable:
        return checkpoint.quantization.unreadable
    try:
        read_config(folder)
    except MixqError:
        return "it needs code that Transformers lacks, and `check` never runs a checkpoint's code"
    return None


def _run_loaders(folder: Path, loaders: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """The loaders that ran it, and what went wrong by loader. The second must agree with the first."""
    ran, failures, first = [], {}, None
    for loader in loaders:
        try:
            found = isolated(partial(_attempt, loader, folder), _SECONDS)
        except Unfinished as error:
            raise MixqError(f"{loader} stopped: {error}. That says nothing of the checkpoint. Try --no-run.") from error
        if isinstance(found, str):
            failures[loader] = found
        elif found and (difference := found.difference(first)):
            failures[loader] = f"against {OURS}, {difference}" if first else difference
        elif found:
            first = found
            ran.append(loader)
    return tuple(ran), failures


def _attempt(loader: str, folder: Path) -> Behaviour | str | None:
    try:
        if loader == MLX_LM:
            return run_mlx(folder, read_config(folder).get_text_config())
        return run_loader(loader, auto_class(read_config(folder)), folder, False, trust_remote_code=False)
    except ForeignFormat:
        return None  # sound, perhaps, but not for our modules
    except Exception as error:  # a loader fails in any way
        if is_shortage(error):
            raise
        return f"{first_line(error):.300}"
