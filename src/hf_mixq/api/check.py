"""Carries out `hf-mixq check`.

It checks a checkpoint's files against our tables of what each runtime accepts, and then tries the real loaders.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from huggingface_hub import list_repo_files, snapshot_download

from hf_mixq.api.load import OUR_LOADER, ForeignFormat
from hf_mixq.formats import ModelFile, open_checkpoint
from hf_mixq.formats.common.check import Verdict, split_faults, verdict_on
from hf_mixq.formats.common.checkpoint import Checkpoint
from hf_mixq.hf.isolation import Unfinished, is_shortage, isolated
from hf_mixq.hf.model.auto import auto_class, explained, read_config
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.hf.trial import Behaviour, Loader
from hf_mixq.spec import MixqError, first_line, format_size
from hf_mixq.utils.shards import WEIGHT_FILES

# A larger model is not run by default. It would take minutes, since each loader is tried on one CPU core.
RUN_BYTES = 500_000_000
# Running a checkpoint takes about this many times its size in memory: its float tensors double in fp32, and each layer
# is unpacked to run.
_MEMORY_FACTOR = 4
_SECONDS = 3600


def examine(
    name: str, runtime: str | None, tensor_parallel: int | None, revision: str | None = None, run: bool | None = None
) -> Verdict:
    """Says whether the checkpoint `name`, a local path or a Hub id, will load.

    `run` says whether to try the real loaders. If it is None, they are tried only on a small checkpoint.
    """
    if path := ModelFile.fetch(name, revision):
        model = ModelFile.open(path)
        return model.verdict(runtime, _reason_by_size(model.file_bytes, run))
    folder = _folder(name, revision)
    if not (folder / CONFIG).exists() and folder != Path(name).expanduser():
        file = ModelFile.only(list_repo_files(name, revision=revision), name)
        if file:
            return examine(f"{name}/{file}", runtime, tensor_parallel, revision, run)
    try:
        checkpoint = open_checkpoint(folder)
        verdict = verdict_on(checkpoint, runtime, tensor_parallel)
    except MixqError as error:
        raise MixqError(str(error).replace(str(folder), name)) from error  # show the name, not the Hub cache's path
    if verdict.faults:
        return verdict
    if not verdict.known and not checkpoint.config.get("auto_map"):
        fault = f"this Transformers can't build a {checkpoint.config['model_type']!r:.60} model. Upgrade it"
        return replace(verdict, faults=[f"config.json: {fault}"], supported=False)
    format = checkpoint.format
    target = verdict.runtime
    if verdict.server:
        splits = split_faults(checkpoint, format.runtime(target) or format.target(target))
        verdict = replace(verdict, wrong_splits=tuple(ways for ways, fault in splits.items() if fault))
    others = {other: verdict_on(checkpoint, other, 1).faults for other in format.compared_runtimes if other != target}
    notes = [
        f"It will not load in {other}: {reasons[0]}." if reasons else f"Its files suit {other} too."
        for other, reasons in others.items()
    ]
    if reason := _reason_not_to_run(checkpoint, run):
        return replace(verdict, notes=[*verdict.notes, *notes, f"No loader was run: {reason}."])
    loaders = [loader for loader in (OUR_LOADER, format.loader()) if loader and not others.get(loader.runtime)]
    schemes = set(checkpoint.model.schemes.values())
    for loader in list(loaders):
        objection = next(filter(None, map(loader.objection, schemes)), None)
        if objection:
            verdict = replace(verdict, notes=[*verdict.notes, f"{loader.name} was not run. {objection}."])
            loaders.remove(loader)
    ran, failures = _run_loaders(folder, loaders)
    # `judges` are the loaders whose failure counts as a fault of the checkpoint; other failures are only notes. The
    # target runtime's loader is always a judge. If the user named no runtime and hf-mixq made the checkpoint, so is
    # every loader that our model card says will work. That is all of them, except Transformers when the KV cache is
    # quantized, since it reads the cache's scales for only some models.
    promised = loaders[:1] if format.rounds_cache else loaders
    judges = [
        loader.name
        for loader in loaders
        if loader.runtime == target or (not runtime and format.provenance and loader in promised)
    ]
    failed = [loader.runtime for loader in loaders if loader.name in failures]
    notes = [note for name, note in zip(others, notes, strict=True) if name not in failed]
    faults = [f"{loader}: {why}" for loader, why in failures.items() if loader in judges]
    notes += [f"It fails in {loader}: {why}" for loader, why in failures.items() if loader not in judges]
    return replace(verdict, faults=faults, notes=verdict.notes + notes, ran=ran)


def _folder(name: str, revision: str | None) -> Path:
    path = Path(name).expanduser()
    if os.path.exists(path) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        if revision:
            raise MixqError(f"--revision is for a Hub id, and {name} is none. Leave it out.")
        return path
    # The Hub client's errors share no base class.
    with explained(f"{name}, which is no folder here, from the Hub", Exception):
        patterns = [CONFIG, WEIGHT_FILES]
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))


def _reason_by_size(size: int, run: bool | None) -> str | None:
    if run is False:
        return "--no-run was given"
    if run is None and size > RUN_BYTES:
        return f"its weights are over {format_size(RUN_BYTES)}. Pass --run to load it all the same"
    return None


def _reason_not_to_run(checkpoint: Checkpoint, run: bool | None) -> str | None:
    size = checkpoint.weight_bytes
    if reason := _reason_by_size(size, run):
        return reason
    if _MEMORY_FACTOR * size > psutil.virtual_memory().available:
        return f"that takes about {format_size(_MEMORY_FACTOR * size)} of free memory"
    if checkpoint.format.unreadable:
        return checkpoint.format.unreadable
    try:
        read_config(checkpoint.folder)
    except MixqError:
        return "it needs code that Transformers lacks, and `check` never runs a checkpoint's code"
    return None


def _run_loaders(folder: Path, loaders: Sequence[Loader]) -> tuple[tuple[str, ...], dict[str, str]]:
    """Returns the loaders that ran the checkpoint, and why the others failed.

    A loader also fails if its outputs differ from those of the loaders that succeeded before it.
    """
    ran = []
    failures = {}
    first = None
    for loader in loaders:
        try:
            result = isolated(partial(_attempt, loader, folder), _SECONDS)
        except Unfinished as error:
            raise MixqError(
                f"{loader.name} stopped: {error}. That says nothing of the checkpoint. Try --no-run."
            ) from error
        if isinstance(result, str):
            failures[loader.name] = result
        elif result:
            difference = result.difference(first)
            if difference:
                failures[loader.name] = f"against {OUR_LOADER.name}, {difference}" if first else difference
            else:
                first = result
                ran.append(loader.name)
    return tuple(ran), failures


def _attempt(loader: Loader, folder: Path) -> Behaviour | str | None:
    try:
        return loader.run(folder, auto_class(read_config(folder)), False, trust_remote_code=False)
    except ForeignFormat:
        return None  # our modules can't read this format, which is no fault of the checkpoint
    except Exception as error:  # a loader may raise anything
        if is_shortage(error):
            raise
        return f"{first_line(error):.300}"
