"""What a saved checkpoint's report and card say of it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from transformers.utils import cached_file

from hf_mixq.formats import ModelFile
from hf_mixq.hf.sources.adapter import ADAPTER_CONFIG
from hf_mixq.hf.sources.side_files import CARD, CONFIG
from hf_mixq.publish.card import with_quality, with_scores
from hf_mixq.publish.card_merge import split_card
from hf_mixq.spec import REPORT_FILE, Figures, MixqError, Reports, Summary, warn
from hf_mixq.spec.reports import QUANTIZATION_SCHEMA, REPORTS
from hf_mixq.utils import read_json, read_text, to_json, write_text


def read_summary(folder: Path) -> Summary | None:
    """From hf-mixq's report, if the folder has one."""
    return summary_in(read_json(path), path) if os.path.isfile(path := folder / REPORT_FILE) else None


def summary_in(report: Mapping[str, Any], path: object) -> Summary | None:
    if report.get("schema") != QUANTIZATION_SCHEMA:
        return None
    summary = report.get("summary")
    if not isinstance(summary, dict) or not summary.keys() >= {"base_model", "result_bytes", "bpw", "quality"}:
        raise MixqError(f"{path} lacks parts of its summary. Put the file back as it was, or remove it.")
    method = {"method": "gptq"} if summary.get("method") == "feedback" else {}  # as reports up to 0.3.0 name it
    return cast(Summary, {"task": "text", **summary, **method})


def have_one_base(first: Summary, second: Summary) -> bool:
    """By their weights. Reports up to 0.4.0 give only a name."""
    if first.get("base_weights") and second.get("base_weights"):
        return first["base_weights"] == second["base_weights"]
    return first["base_model"].rpartition("/")[2] == second["base_model"].rpartition("/")[2]


def read_reports(folder: Path) -> Reports | None:
    if not (summary := read_summary(folder)) or not all((folder / name).is_file() for name in REPORTS):
        return None
    documents: list[Any] = [read_json(folder / name) for name in REPORTS]
    return Reports(documents[0], documents[1], documents[2] | {"summary": summary})


def described_folder(name: str, file: Path | None) -> Path:
    """The folder with a checkpoint's card and report. For one on the Hub, this fetches them."""
    if file or os.path.isdir(name):
        return file.parent if file else Path(name)
    for wanted in (CARD, REPORT_FILE):
        with suppress(OSError):
            cached_file(name, wanted)
    return Path(cached_file(name, CONFIG)).parent


def named_base(folder: Path, file: ModelFile | None) -> tuple[str, str | None] | None:
    """The float model, and its revision."""
    if summary := read_summary(folder):
        if "/" in (name := str(summary["base_model"])):
            return name, summary.get("base_revision")
        # A report holds only the last part of a local model's path.
        near = (place / name for place in (*folder.resolve().parents[:2], Path.cwd()))
        marker = ADAPTER_CONFIG if summary.get("merged_into") else CONFIG
        found = next((one for one in near if (one / marker).is_file() and not read_summary(one)), None)
        return (str(found), None) if found else None
    named = split_card(read_text(folder / CARD))[0].get("base_model") if (folder / CARD).is_file() else None
    if isinstance(named := named[0] if isinstance(named, list) and len(named) == 1 else named, str):
        return named, None
    return (repository, None) if file and (repository := file.source_repository) else None


def record_results(folder: Path, entry: Figures, others: Sequence[Figures], base: Summary) -> bool:
    """What eval found goes into the report and the card: task scores, `others`, and the quality if they have none."""
    report = read_json(folder / REPORT_FILE)
    summary, added = report["summary"], dict[str, Any]()
    for key, name, new in (("tasks", "task", entry.get("tasks", ())), ("others", "name", others)):
        earlier = [one for one in summary.get(key, ()) if one[name] not in {own[name] for own in new}]
        added |= {key: [*earlier, *new]} if new else {}
    added |= {} if summary["quality"] else {"quality": entry["quality"], "measured_later": True}
    if not added:
        return False
    try:
        if not have_one_base(summary, base):
            raise MixqError(f"it was made from {summary['base_model']}, whose weights are not those of the given base.")
        write_text(folder / REPORT_FILE, to_json(report | {"summary": summary | added}))
        if (folder / CARD).is_file() and (summary := read_summary(folder)):
            write_text(folder / CARD, with_scores(with_quality(read_text(folder / CARD), summary), summary))
    except MixqError as error:
        warn(f"The scores are not on the card of {folder}: {error}")
        return False
    return True
