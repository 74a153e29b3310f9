"""Several sizes of one model. Each is a run of its own, which finds the text and the statistics in the cache."""

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hf_mixq.publish.family import link_cards, require_pushable
from hf_mixq.publish.family_state import STATE, FamilyState, request_mark
from hf_mixq.publish.output import require_output
from hf_mixq.publish.provenance import read_summary
from hf_mixq.publish.record import Record, read_record
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq_spec.errors import MixqError, first_line, note
from hf_mixq.formats.common.checkpoint import CONFIG
from hf_mixq.api.dry_run import dry_run
from hf_mixq.api.family_inputs import family_inputs
from hf_mixq.api.opening import source_folders
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.utils.distributed import ProcessGroup
from hf_mixq_spec.sizes import format_size

_PLACEMENT = ("offload_folder", "max_memory", "device_map", "cache_dir", "batch_size")  # a run may resume with others


def refuse_family(output: Path, config: MixedQuantConfig) -> None:
    if (output / STATE).exists():
        own = output / (folder_name(config) if config.target_bpw or config.target_size else "NAME")
        raise MixqError(f"{output} holds several sizes. List the new one with the others, or give -o {own}.")


def folder_name(config: MixedQuantConfig) -> str:
    if config.target_bpw:
        return f"{config.target_bpw:.10g}bpw"
    size = int(config.target_size or 0)
    units = (("GB", 10**9), ("MB", 10**6), ("kB", 10**3), ("B", 1))
    unit, factor = next(pair for pair in units if size >= pair[1])
    return f"{size / factor:.4g}{unit}"


def _is_whole(folder: Path) -> bool:
    try:
        require_pushable(folder)
        return all((folder / name).exists() for name in (read_record(LocalFolder(folder), folder) or Record()).files)
    except MixqError:
        return False


def quantize_family(
    name: str,
    configs: Sequence[MixedQuantConfig],
    output: Path,
    overwrite: bool,
    options: Mapping[str, Any],
    group: ProcessGroup,
    run: Callable[[MixedQuantConfig, Path, bool], dict[str, Any]],
) -> dict[str, dict[str, Any]]:
    """Each size's summary, or its `error`. `run` quantizes one and saves it, over another model if it is told to."""
    sizes = {folder_name(config): config for config in configs}
    if len({(config.target_bpw, config.target_size) for config in configs}) > len(sizes):
        raise MixqError("Two of the sizes are so near that they would share a folder. Leave one out.")
    state, requests = FamilyState(output), dict[str, str]()

    def pending() -> dict[str, bool]:
        """The sizes to make, and whether each may replace what its folder holds."""
        if (output / CONFIG).exists() or any(output.glob("*.gguf")):
            raise MixqError(f"{output} holds a model, and each size needs a folder under it. Choose another folder.")
        require_output(output, sources := source_folders(name, options), False)
        found = dry_run(name, configs[0], configs, dict(options), estimates=False)  # refuses a size that is too small
        if [*found["file_bytes"].values()].count(found["file_bytes_range"][1]) > 1:
            most = f"{found['bpw_range'][1]:.3f} bits per weight, or {format_size(found['file_bytes_range'][1])}"
            raise MixqError(f"Several sizes are above the largest possible, {most}, and would be the same. Keep one.")
        (source, others), waiting = family_inputs(name, configs[0], options), {}
        for label, config in sizes.items():
            settings = {key: value for key, value in {**config.to_dict(), **options}.items() if key not in _PLACEMENT}
            requests[label] = request = request_mark(source, others, os.path.normpath(name), settings)
            if not ((is_own := state.was_finished(label, request)) and _is_whole(output / label)):
                waiting[label] = overwrite or is_own  # it has been damaged since
                # A run that was killed just after saving left the very model that it will make again.
                require_output(output / label, sources, waiting[label] or state.was_begun(label, request))
        return waiting

    results, waiting = dict[str, dict[str, Any]](), group.on_main(pending)
    for label, config in sizes.items():
        if label not in waiting:
            summary = group.on_main(partial(read_summary, output / label)) or {}
            results[label] = summary | {"output": str(output / label), "reused": True}
            continue
        if group.is_main:
            note(f"size {list(waiting).index(label) + 1} of {len(waiting)}: {label}")
            state.mark(label, requests[label], is_done=False)
        try:
            results[label] = run(config, output / label, waiting[label])
        except (MixqError, MemoryError, OSError, RuntimeError) as error:
            if group.size > 1:  # the processes would fall out of step
                raise
            results[label] = {"error": str(error) if isinstance(error, MixqError) else first_line(error)}
        if group.is_main and "error" not in results[label]:
            state.mark(label, requests[label], is_done=True)
            link_cards(output)
        gc.collect()  # a packed model refers to itself, and the next size needs its memory
    if group.is_main:
        link_cards(output)
    return results
