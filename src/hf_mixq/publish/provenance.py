"""Reads what a saved checkpoint's reports say of it, and adds later results to them and to its card."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.publish.card import with_quality, with_scores
from hf_mixq.publish.card_merge import read_card
from hf_mixq.spec import REPORT_FILE, Figures, MixqError, Reports, Summary, warn
from hf_mixq.spec.reports import QUANTIZATION_SCHEMA, REPORTS
from hf_mixq.utils import read_json, to_json, write_text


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
    reports = Reports._make(read_json(folder / name) for name in REPORTS)
    reports.quantization["summary"] = summary
    return reports


def record_results(folder: Path, entry: Figures, others: Sequence[Figures], base: Summary) -> bool:
    """Adds eval's results to the report and the card, and returns whether it did.

    Those are the task scores, other tools' checkpoints (`others`), and the quality if none was measured before.
    """
    path = folder / REPORT_FILE
    report = read_json(path)
    summary = report["summary"]
    added: dict[str, Any] = {}
    for key, name, new in (("tasks", "task", entry.get("tasks")), ("others", "name", others)):
        if new:
            renewed = {result[name] for result in new}
            added[key] = [*(old for old in summary.get(key, ()) if old[name] not in renewed), *new]
    if not summary["quality"]:
        added |= {"quality": entry["quality"], "measured_later": True}
    if not added:
        return False
    try:
        if not have_one_base(summary, base):
            raise MixqError(f"it was made from {summary['base_model']}, whose weights are not those of the given base.")
        summary |= added
        write_text(path, to_json(report))
        card = read_card(folder)
        updated = summary_in(report, path)
        if card and updated:
            write_text(folder / CARD, with_scores(with_quality(card, updated), updated))
    except MixqError as error:
        warn(f"The scores are not on the card of {folder}: {error}")
        return False
    return True
