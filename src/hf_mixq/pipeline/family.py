"""Several sizes of one model. Each is a run of its own, which finds the text and the statistics in the cache."""

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hf_mixq.checkpoint.family import link_cards, require_pushable
from hf_mixq.checkpoint.output import require_output
from hf_mixq.checkpoint.provenance import read_summary
from hf_mixq.config import MixedQuantConfig
from hf_mixq.errors import MixqError, first_line, note
from hf_mixq.formats.checkpoints import CONFIG
from hf_mixq.pipeline.dry_run import dry_run
from hf_mixq.utils.distributed import ProcessGroup
from hf_mixq.utils.io import fingerprint, read_json, require_schema, to_json, write_text
from hf_mixq.utils.sizes import format_size
from hf_mixq.version import __version__

_STATE, _SCHEMA = ".hf-mixq-family.json", "hf_mixq_family_state_v1"
_PLACEMENT = ("offload_folder", "max_memory", "device_map", "cache_dir", "batch_size")  # a run may resume with others


def refuse_family(output: Path, config: MixedQuantConfig) -> None:
    if (output / _STATE).exists():
        own = output / (folder_name(config) if config.target_bpw or config.target_size else "NAME")
        raise MixqError(f"{output} holds several sizes. List the new one with the others, or give -o {own}.")


def folder_name(config: MixedQuantConfig) -> str:
    if config.target_bpw:
        return f"{config.target_bpw:.10g}bpw"
    size = int(config.target_size or 0)
    units = (("GB", 10**9), ("MB", 10**6), ("kB", 10**3), ("B", 1))
    unit, factor = next(pair for pair in units if size >= pair[1])
    return f"{size / factor:.4g}{unit}"


def _request(name: str, config: MixedQuantConfig, options: Mapping[str, Any]) -> str:
    """It changes with the options, and with any local file that they name."""
    settings = {key: value for key, value in {**config.to_dict(), **options}.items() if key not in _PLACEMENT}
    paths = [Path(value) for value in (name, *settings.values()) if isinstance(value, str) and os.path.exists(value)]
    files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.is_file()]
    return fingerprint(
        __version__, os.path.normpath(name), settings, [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    )


class _Progress:
    """Which request each folder was begun for, and a mark of the report that it was finished with."""

    def __init__(self, output: Path) -> None:
        self.output, self.sizes = output, dict[str, list[str | None]]()
        if (path := output / _STATE).is_file():
            require_schema(state := read_json(path), _SCHEMA, path)
            self.sizes = state.get("sizes") or {}

    def _result(self, label: str) -> str | None:
        summary = read_summary(self.output / label)
        return fingerprint({key: value for key, value in summary.items() if key != "tasks"}) if summary else None

    def is_done(self, label: str, request: str) -> bool:
        if self.sizes.get(label) != [request, self._result(label) or "absent"]:
            return False
        try:
            require_pushable(self.output / label)
        except MixqError:  # it has been damaged since
            self.sizes[label] = [request, None]
            return False
        return True

    def was_begun(self, label: str, request: str) -> bool:
        return self.sizes.get(label) == [request, None]

    def mark(self, label: str, request: str, is_done: bool) -> None:
        self.sizes[label] = [request, self._result(label) if is_done else None]
        self.output.mkdir(parents=True, exist_ok=True)
        write_text(self.output / _STATE, to_json({"schema": _SCHEMA, "sizes": self.sizes}))


def quantize_family(
    name: str,
    configs: Sequence[MixedQuantConfig],
    output: Path,
    overwrite: bool,
    options: Mapping[str, Any],
    group: ProcessGroup,
    run: Callable[[MixedQuantConfig, Path], dict[str, Any]],
) -> dict[str, dict[str, Any]]:
    """Each size's summary, or its `error`. `run` quantizes one and saves it, over whatever its folder holds."""
    sizes = {folder_name(config): config for config in configs}
    if len({(config.target_bpw, config.target_size) for config in configs}) > len(sizes):
        raise MixqError("Two of the sizes are so near that they would share a folder. Leave one out.")
    requests, progress = {label: _request(name, config, options) for label, config in sizes.items()}, _Progress(output)

    def pending() -> list[str]:
        if (output / CONFIG).exists() or any(output.glob("*.gguf")):
            raise MixqError(f"{output} holds a model, and each size needs a folder under it. Choose another folder.")
        require_output(output, Path(name), False)
        labels = [label for label in sizes if not progress.is_done(label, requests[label])]
        for label in labels:
            require_output(output / label, Path(name), overwrite or progress.was_begun(label, requests[label]))
        found = dry_run(name, configs[0], configs, dict(options), estimates=False)  # refuses a size that is too small
        if [*found["file_bytes"].values()].count(found["file_bytes_range"][1]) > 1:
            most = f"{found['bpw_range'][1]:.3f} bits per weight, or {format_size(found['file_bytes_range'][1])}"
            raise MixqError(f"Several sizes are above the largest possible, {most}, and would be the same. Keep one.")
        return labels

    results, waiting = dict[str, dict[str, Any]](), group.on_main(pending)
    for label, config in sizes.items():
        if label not in waiting:
            summary = group.on_main(partial(read_summary, output / label)) or {}
            results[label] = summary | {"output": str(output / label), "reused": True}
            continue
        if group.is_main:
            note(f"size {waiting.index(label) + 1} of {len(waiting)}: {label}")
            progress.mark(label, requests[label], is_done=False)
        try:
            results[label] = run(config, output / label)
        except (MixqError, MemoryError, OSError, RuntimeError) as error:
            if group.size > 1:  # the processes would fall out of step
                raise
            results[label] = {"error": str(error) if isinstance(error, MixqError) else first_line(error)}
        if group.is_main and "error" not in results[label]:
            progress.mark(label, requests[label], is_done=True)
            link_cards(output)
        gc.collect()  # a packed model refers to itself, and the next size needs its memory
    if group.is_main:
        link_cards(output)
    return results
