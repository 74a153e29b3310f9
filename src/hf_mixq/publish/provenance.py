"""Reads what a saved checkpoint's report and card say of it, and adds later results to them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from transformers.utils import cached_file

from hf_mixq.formats.common.checkpoint import Checkpoint
from hf_mixq.hf.sources.adapter import ADAPTER_CONFIG
from hf_mixq.hf.sources.side_files import CARD, CONFIG
from hf_mixq.publish.card import with_quality, with_scores
from hf_mixq.publish.card_merge import split_card
from hf_mixq.spec import REPORT_FILE, Figures, MixqError, Reports, Summary, warn
from hf_mixq.spec.reports import QUANTIZATION_SCHEMA, REPORTS
from hf_mixq.utils import read_json, read_text, to_json, write_text


def read_summary(folder: Path) -> Summary | None:
    """Returns the summary in hf-mixq's report, if the folder has one."""
    path = folder / REPORT_FILE
    return summary_in(read_json(path), path) if os.path.isfile(path) else None


def summary_in(report: Mapping[str, Any], path: object) -> Summary | None:
    if report.get("schema") != QUANTIZATION_SCHEMA:
        return None
    summary = report.get("summary")
    if not isinstance(summary, dict) or not summary.keys() >= {"base_model", "result_bytes", "bpw", "quality"}:
        raise MixqError(f"{path} lacks parts of its summary. Put the file back as it was, or remove it.")
    method = {"method": "gptq"} if summary.get("method") == "feedback" else {}  # as reports up to 0.3.0 name it
    return cast(Summary, {"task": "text", **summary, **method})


def have_one_base(first: Summary, second: Summary) -> bool:
    """Tells whether two checkpoints were made from the same float model.

    It compares digests of the base models' weights. Reports of releases up to 0.4.0 have no digest, so for those it
    compares the models' names.
    """
    if first.get("base_weights") and second.get("base_weights"):
        return first["base_weights"] == second["base_weights"]
    return first["base_model"].rpartition("/")[2] == second["base_model"].rpartition("/")[2]


def read_reports(folder: Path) -> Reports | None:
    summary = read_summary(folder)
    if not summary or not all((folder / name).is_file() for name in REPORTS):
        return None
    documents: list[Any] = [read_json(folder / name) for name in REPORTS]
    return Reports(documents[0], documents[1], documents[2] | {"summary": summary})


def described_folder(name: str) -> Path:
    """Returns the folder with a model's card and report. For one on the Hub, this fetches them."""
    if os.path.isdir(name):
        return Path(name)
    for wanted in (CARD, REPORT_FILE):
        with suppress(OSError):
            cached_file(name, wanted)
    return Path(cached_file(name, CONFIG)).parent


def named_base(folder: Path, checkpoint: Checkpoint | None) -> tuple[str, str | None] | None:
    """Returns the float model that a checkpoint's report, card or file names as its base, with the revision."""
    if summary := read_summary(folder):
        name = str(summary["base_model"])
        if "/" in name:
            return name, summary.get("base_revision")
        # A report holds only the last part of a local model's path. So a folder of that name is looked for in the two
        # folders above the checkpoint, and in the current one.
        near = (place / name for place in (*folder.resolve().parents[:2], Path.cwd()))
        marker = ADAPTER_CONFIG if summary.get("merged_into") else CONFIG
        base = next((path for path in near if (path / marker).is_file() and not read_summary(path)), None)
        return (str(base), None) if base else None
    named = split_card(read_text(folder / CARD))[0].get("base_model") if (folder / CARD).is_file() else None
    if isinstance(named, list) and len(named) == 1:
        named = named[0]
    if isinstance(named, str):
        return named, None
    repository = checkpoint.source_repository if checkpoint else None
    return (repository, None) if repository else None


def record_results(folder: Path, entry: Figures, others: Sequence[Figures], base: Summary) -> bool:
    """Adds eval's results to the report and the card, and returns whether it did.

    Those are the task scores, other tools' checkpoints (`others`), and the quality if none was measured before.
    """
    report = read_json(folder / REPORT_FILE)
    summary = report["summary"]
    added: dict[str, Any] = {}
    for key, name, new in (("tasks", "task", entry.get("tasks", ())), ("others", "name", others)):
        earlier = [old for old in summary.get(key, ()) if old[name] not in {result[name] for result in new}]
        if new:
            added[key] = [*earlier, *new]
    if not summary["quality"]:
        added |= {"quality": entry["quality"], "measured_later": True}
    if not added:
        return False
    try:
        if not have_one_base(summary, base):
            raise MixqError(f"it was made from {summary['base_model']}, whose weights are not those of the given base.")
        write_text(folder / REPORT_FILE, to_json(report | {"summary": summary | added}))
        updated = read_summary(folder) if (folder / CARD).is_file() else None
        if updated:
            write_text(folder / CARD, with_scores(with_quality(read_text(folder / CARD), updated), updated))
    except MixqError as error:
        warn(f"The scores are not on the card of {folder}: {error}")
        return False
    return True
