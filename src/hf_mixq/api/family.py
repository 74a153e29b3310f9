"""Quantizes a model to a folder, in one size or several. All sizes share every pass over the model."""

import gc
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers.utils import cached_file

from hf_mixq.api.costs import most_demanding
from hf_mixq.api.dry_run import dry_run
from hf_mixq.api.pipeline import SIZE_FAILURES, Request, run, run_sizes
from hf_mixq.api.result import Result
from hf_mixq.api.source import open_empty, open_float, source_folders
from hf_mixq.formats import open_checkpoint, weight_file
from hf_mixq.hf.data.sample import digest
from hf_mixq.hf.float_model import encoder_for, saved_side_files
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.auto import hub_options
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.loading import base_of
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.publish.family_state import STATE, finished_request, mark, note_asked, request_mark, was_begun
from hf_mixq.publish.front_page import write_pages
from hf_mixq.publish.output import require_output
from hf_mixq.publish.provenance import read_summary
from hf_mixq.publish.record import Record
from hf_mixq.spec import Figures, MixqError, Options, Settings, Target, __version__, first_line, format_size, resolve
from hf_mixq.stages.calibrate import dataset_supply
from hf_mixq.stages.evaluate import held_out_text
from hf_mixq.stages.rounding.results import ResumeState
from hf_mixq.utils.devices import peak_bytes
from hf_mixq.utils.distributed import process_group

# These options only say where and in what batches the work runs. They are left out of the hash that identifies a size's
# request, so a family can resume with other values of them.
_PLACEMENT = ("offload_folder", "max_memory", "device_map", "cache_dir", "batch_size")


def folder_name(target: Target) -> str:
    if target.preset:
        return target.preset
    if target.bpw:
        return f"{target.bpw:.10g}bpw"
    sizes = {"": target.size, "-vram": target.vram, "-ram": target.ram}
    # A limit on the KL, or a plan, has no size to name a folder after. Only an error shows this placeholder.
    return "-".join(_short_size(size) + suffix for suffix, size in sizes.items() if size) or "NAME"


def _short_size(size: int) -> str:
    units = (("GB", 10**9), ("MB", 10**6), ("kB", 10**3), ("B", 1))
    unit, factor = next(pair for pair in units if size >= pair[1])
    return f"{size / factor:.4g}{unit}"


def _is_whole(folder: Path) -> bool:
    try:
        open_checkpoint(folder).require_loadable()
        return all((folder / name).exists() for name in Record.at(folder).files)
    except MixqError:
        return False


def quantize_sizes(
    name: str, configs: Sequence[Options], output: Path, overwrite: bool, options: Mapping[str, Any]
) -> dict[str, Figures]:
    """Returns each size's summary by its folder's name. A single size is saved in `output` itself.

    If one of several sizes fails, it has an `error` in place of a summary. `options` go to `from_pretrained`.
    """
    group = process_group()
    resolved = [resolve(config) for config in configs]
    heaviest = most_demanding(resolved)
    start = time.perf_counter()

    def save(result: Result, folder: Path, may_replace: bool) -> Figures:
        result.save(folder, may_replace)
        seconds = {**result.outcome.seconds, "total": time.perf_counter() - start}
        return {
            **result.outcome.summary,
            "output": str(folder),
            "seconds": seconds,
            "peak_memory_bytes": _peak_memory(),
        }

    if len(resolved) == 1:
        if (output / STATE).exists():
            folder = output / folder_name(heaviest.target)
            raise MixqError(f"{output} holds several sizes. List the new one with the others, or give -o {folder}.")
        group.on_main(lambda: require_output(output, source_folders(name, options), overwrite))
        with ResumeState() as resume:
            result = run(*open_float(name, heaviest, **options), Request(heaviest, resume, output))
        return {output.name: save(result, output, overwrite)}
    sizes = {output / folder_name(settings.target): settings for settings in resolved}
    if len({settings.target for settings in resolved}) > len(sizes):
        raise MixqError("Two of the sizes are so near that they would share a folder. Leave one out.")

    def pending() -> dict[Path, tuple[str, bool]]:
        """Returns, for each folder that is still to make, its request and whether it may replace what it holds."""
        if (output / CONFIG).exists() or any(weight_file(path.name) for path in output.glob("*")):
            raise MixqError(f"{output} holds a model, and each size needs a folder under it. Choose another folder.")
        sources = source_folders(name, options)
        require_output(output, sources, False)
        figures = dry_run(name, resolved, dict(options), estimates=False)  # refuses a size that is too small
        largest = figures["file_bytes_range"][1]
        if not heaviest.target.preset and list(figures["file_bytes"].values()).count(largest) > 1:
            most = f"{figures['bpw_range'][1]:.3f} bits per weight, or {format_size(largest)}"
            raise MixqError(f"Several sizes are above the largest possible, {most}, and would be the same. Keep one.")
        source, others = family_inputs(name, heaviest, options)
        waiting = {}
        for folder, settings in sizes.items():
            given = {key: value for key, value in {**settings.given, **options}.items() if key not in _PLACEMENT}
            request = request_mark(source, others, os.path.normpath(name), given)
            was_finished = finished_request(folder) == request
            if not (was_finished and _is_whole(folder)):
                may_replace = overwrite or was_finished  # a size that we finished, but is damaged, may be replaced
                # A run that was killed just after saving left a model that isn't marked as finished. The same request
                # makes that very model again, so an existing model is no obstacle if the size was begun.
                require_output(folder, sources, may_replace or was_begun(folder, request))
                waiting[folder] = request, may_replace
        return waiting

    def renew_pages() -> None:
        note_asked(output, (folder.name for folder in sizes))
        if (output / STATE).exists():
            write_pages(output)

    waiting = group.on_main(pending)
    group.on_main(renew_pages)
    made: dict[Path, Result | Exception] = {}
    if waiting:  # otherwise the model isn't even loaded
        with ExitStack() as states:
            requests = [
                Request(sizes[folder], states.enter_context(ResumeState(is_kept=True)), folder) for folder in waiting
            ]
            made = dict(zip(waiting, run_sizes(*open_float(name, heaviest, **options), requests), strict=True))

    def deliver(folder: Path) -> Figures:
        if folder not in waiting:
            earlier = group.on_main(partial(read_summary, folder))
            return {**(earlier or {}), "output": str(folder), "reused": True}
        request, may_replace = waiting[folder]
        result = made.pop(folder)  # the cache's files take up the disk for as long as a result has them mapped
        try:
            if isinstance(result, Exception):
                raise result
            group.on_main(partial(mark, folder, request, is_done=False))
            summary = save(result, folder, may_replace)
        except SIZE_FAILURES as error:
            if group.size > 1:  # going on to the next size would put this process out of step with the others
                raise
            return {"error": str(error) if isinstance(error, MixqError) else first_line(error)}
        group.on_main(partial(mark, folder, request, is_done=True))
        return summary

    results = {}
    for folder in sizes:
        gc.collect()
        results[folder.name] = deliver(folder)
        group.on_main(renew_pages)
    return results


def family_inputs(name: str, settings: Settings, options: Mapping[str, Any]) -> tuple[object, object]:
    """Returns two JSON values, whose hashes tell whether a finished size is still up to date.

    The first changes if the source model does. The second changes if anything else that a run reads does.
    """
    adapter, base, base_options = base_of(name, **options)
    origin = Origin.of(Path(cached_file(base, CONFIG, **hub_options(base_options))).absolute().parent)
    files = None if origin.revision else FileSource.find(origin)
    source = [origin.revision, files and files.fingerprint, origin.config, adapter and adapter.fingerprint]

    model = open_empty(name, **options)
    if adapter:
        origin = adapter.over(origin)
    runner = Runner(model, find_structure(model), ActivationCache())
    sampling = settings.calibration
    encoder = encoder_for(runner, origin, settings.loading, min(sampling.seq_len, runner.context or sampling.seq_len))
    # A dataset is identified by the samples that it gives. That works for every kind of dataset, and notices changes in
    # its subfolders, its images and its revision on the Hub.
    samples = [] if sampling.dataset is None else list(dataset_supply(runner, encoder, sampling))
    text = held_out_text(encoder, settings.evaluation)
    paths = (settings.sensitivity, settings.rounding.imatrix, settings.candidates.base_file)
    others = [
        digest(samples),
        text and digest(text.samples),
        saved_side_files(origin, encoder, settings.loading.tokenizer),
        [_status(Path(value)) for value in paths if value and os.path.exists(value)],
        (__version__, torch.__version__, transformers.__version__),
    ]
    return source, others


def _status(path: Path) -> object:
    """Returns the name, size and change times of each file that `path` stands for.

    A file stands for itself, and for the other parts if it is a split GGUF. The folder of llama.cpp's converter stands
    for its Python files.
    """
    weights = weight_file(path.name)
    parts = map(path.with_name, weights.needs if weights else [path.name])
    files = sorted(path.rglob("*.py")) if path.is_dir() else parts
    statuses = ((file.name, file.stat()) for file in files if file.exists())
    return [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses]


def _peak_memory() -> dict[str, int]:
    if sys.platform == "win32":
        host = psutil.Process().memory_info().peak_wset
    elif sys.platform == "linux":  # there, getrusage inherits the peak of the parent process
        host = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    else:
        import resource

        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"host": host} | peak_bytes()
