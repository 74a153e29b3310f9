"""What a saved checkpoint's report and card say of it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from hf_mixq_spec.errors import MixqError, warn
from hf_mixq.formats.common.checkpoint import CONFIG, REPORTS
from hf_mixq.publish.card_merge import CARD, split_card
from hf_mixq.publish.reports import QUANTIZATION_SCHEMA
from hf_mixq.publish.task_scores import with_scores
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.utils.io import read_json, read_text, to_json, write_text

REPORT = REPORTS[-1]


def read_summary(folder: Path) -> dict[str, Any] | None:
    """From hf-mixq's report, if the folder has one."""
    report = read_json(path) if os.path.isfile(path := folder / REPORT) else {}
    if report.get("schema") != QUANTIZATION_SCHEMA:
        return None
    summary = report.get("summary")
    if not isinstance(summary, dict) or not summary.keys() >= {"base_model", "result_bytes", "bpw", "quality"}:
        raise MixqError(f"{path} lacks parts of its summary. Put the file back as it was, or remove it.")
    return summary


def described_folder(name: str, gguf: Path | None) -> Path:
    """The folder with a checkpoint's card and report. For one on the Hub, this fetches them."""
    if gguf or os.path.isdir(name):
        return gguf.parent if gguf else Path(name)
    for file in (CARD, REPORT):
        with suppress(OSError):
            cached_file(name, file)
    return Path(cached_file(name, CONFIG)).parent


def named_base(folder: Path, gguf: GgufModel | None) -> tuple[str, str | None] | None:
    """The float model, and its revision."""
    if summary := read_summary(folder):
        if "/" in (name := str(summary["base_model"])):
            return name, summary.get("base_revision")
        # A report holds only the last part of a local model's path.
        near = (place / name for place in (*folder.resolve().parents[:2], Path.cwd()))
        marker = "adapter_config.json" if summary.get("merged_into") else CONFIG
        found = next((one for one in near if (one / marker).is_file() and not read_summary(one)), None)
        return (str(found), None) if found else None
    named = split_card(read_text(folder / CARD))[0].get("base_model") if (folder / CARD).is_file() else None
    if isinstance(named := named[0] if isinstance(named, list) and len(named) == 1 else named, str):
        return named, None
    # Not general.base_model, which is what the model itself was fine-tuned from.
    source = str(gguf and (gguf.get("general.source.repo_url") or gguf.get("general.source.url")))
    host, _, repository = source.partition("huggingface.co/")
    return (repository.strip("/"), None) if host == "https://" and repository else None


def record_scores(folder: Path, scores: Sequence[dict[str, Any]], base: str) -> None:
    """Into the report and the card, in place of earlier scores for the same tasks."""
    report, tasks = read_json(folder / REPORT), {one["task"] for one in scores}
    if (own := str(report["summary"]["base_model"])).rpartition("/")[2] != base.rpartition("/")[2]:
        return warn(f"The scores are not on the card of {folder}: it was made from {own}, not from {base}.")
    earlier = [one for one in report["summary"].get("tasks", ()) if one["task"] not in tasks]
    report["summary"]["tasks"] = [*earlier, *scores]
    try:
        write_text(folder / REPORT, to_json(report))
        if (folder / CARD).is_file():
            write_text(folder / CARD, with_scores(read_text(folder / CARD), report["summary"]))
    except MixqError as error:
        warn(f"The scores are not on the card of {folder}: {error}")
    return None
