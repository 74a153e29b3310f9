"""Puts another tool's file of the same preset into the tables of a run's sizes."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hf_mixq.api.compare import compare
from hf_mixq.api.dry_run import dry_run
from hf_mixq.api.imatrix import write_measured_imatrix
from hf_mixq.api.job import open_for_work
from hf_mixq.api.source import open_float
from hf_mixq.formats import PEER, make_peers, require_peer
from hf_mixq.publish.front_page import write_pages
from hf_mixq.publish.provenance import read_summary, record_results
from hf_mixq.spec import Figures, MixqError, Settings, format_size
from hf_mixq.utils import scratch_path
from hf_mixq.utils.distributed import process_group


def require_peers(name: str, sizes: Sequence[Settings], cache: Path, options: Mapping[str, Any]) -> None:
    presets = [settings.target.preset for settings in sizes]
    require_peer(presets, sizes[0].evaluation is not None, process_group().size)
    figures = dry_run(name, sizes, dict(options), estimates=False)
    needed = figures["source_bytes"] + 2 * sum(figures["file_bytes"].values())
    if needed > shutil.disk_usage(cache).free:
        raise MixqError(f"With {PEER}'s files, {cache} needs {format_size(needed)} free. Give another --cache-dir.")


def add_peers(name: str, made: Mapping[Path, Settings], cache: Path, options: Mapping[str, Any]) -> list[Figures]:
    """Returns the other tool's results. `made` has each size's folder. A size that has its result already keeps it."""

    def recorded(folder: Path) -> list[Figures]:
        others = (read_summary(folder) or {}).get("others", ())
        return [other for other in others if other["name"] == _title(made[folder])]

    missing = {folder: settings for folder, settings in made.items() if not recorded(folder)}
    if missing:
        settings = next(iter(missing.values()))
        with scratch_path(cache, cache / "peer") as scratch:
            scratch.mkdir(exist_ok=True)
            files = _make(name, list(missing.values()), scratch.absolute(), options)
            entries = compare(list(map(str, files)), name, settings, **options)["checkpoints"]
        for (folder, settings), entry in zip(missing.items(), entries, strict=True):
            if "error" in entry:
                raise MixqError(f"Your files are saved, but {_title(settings)} failed: {entry['error']}")
            record_results(folder, entry, [entry | {"name": _title(settings)}], read_summary(folder) or {})
            write_pages(folder)
    return [other for folder in made for other in recorded(folder)]


def _title(settings: Settings) -> str:
    return f"{PEER} {settings.target.preset}"


@torch.no_grad()
def _make(name: str, sizes: Sequence[Settings], scratch: Path, options: Mapping[str, Any]) -> list[Path]:
    """The other tool gets an importance matrix from the same calibration text."""
    first = sizes[0]
    opened, encoder = open_for_work(*open_float(name, first, **options), first)
    imatrix = Path(first.rounding.imatrix or scratch / "imatrix")
    if not first.rounding.imatrix:
        write_measured_imatrix(opened, encoder, imatrix, first)
    presets = [str(settings.target.preset) for settings in sizes]
    return make_peers(opened, first.candidates.base_file, imatrix, presets, scratch)
