"""Pushes several sizes to one repository, for a format that names its files by their size.

The model files go at the top, each size's reports go in a folder, and the main card gets a table of all sizes.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi

from hf_mixq.formats import open_checkpoint, size_label, weight_file
from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.publish.card_merge import edit_ours, for_repository, with_section, with_tags
from hf_mixq.publish.hub import Commit, Destination, Repository, full_name, upload_contents
from hf_mixq.publish.provenance import have_one_base, read_summary, summary_in
from hf_mixq.publish.quality import as_text, compared, headline, loses_to_uniform, table
from hf_mixq.publish.record import DESCRIPTIONS, checkpoint_files
from hf_mixq.spec import REPORT_FILE, Summary, format_size
from hf_mixq.utils import read_text
from hf_mixq.utils.io import decode_text, parse_json

REPORTS = "reports"
_GOOD_KL = 0.05
_LOSSES = {0.01: "Near the float model", _GOOD_KL: "Small loss", 0.2: "Clear loss", float("inf"): "Large loss"}


@dataclass(frozen=True)
class Size:
    files: Sequence[str]  # the names of this size's weight files; there are several if the model is split
    summary: Summary
    folder: Path | None = None  # the local folder, or None for a size that exists only in the Hub repository

    @classmethod
    def at(cls, folder: Path) -> "Size | None":
        name = open_checkpoint(folder).path.name
        file = weight_file(name)
        summary = read_summary(folder)
        if file and file.label and summary:
            return cls(file.needs, summary, folder)
        return None

    @property
    def label(self) -> str:
        return str(size_label(self.files[0]))

    @property
    def kl(self) -> float | None:
        return (self.summary["quality"] or {}).get("mean_kl_divergence")


def recommended(sizes: Sequence[Size]) -> Size:
    """Returns the smallest size with a low KL, or else the one with the lowest KL. `sizes` go from the smallest up."""
    measured = [(size.kl, size) for size in sizes if size.kl is not None]
    if not measured:
        return sizes[len(sizes) // 2]
    good = (size for kl, size in measured if kl <= _GOOD_KL)
    return next(good, min(measured, key=lambda pair: pair[0])[1])


def files_section(sizes: Sequence[Size], best: Size, link: Callable[[Size, str], str]) -> str:
    """`link` gives the address of one of a size's files."""
    best_quality = best.summary["quality"]
    rows: list[tuple[int, tuple[str, ...]]] = []
    for size in sizes:
        summary = size.summary
        serving = summary.get("serving")
        names = "<br>".join(f"[{as_text(name)}]({link(size, name)})" for name in size.files)
        memory = format_size(serving["total_bytes"]) if serving else ""
        notes = []
        if size is best and len(sizes) > 1:
            notes.append("**Recommended**" if (size.kl or 0) <= _GOOD_KL else "**The best of these**")
        notes += _loss(size.kl)
        if loses_to_uniform(summary):
            notes.append("Uniform quantization is better")
        cells = (compared(summary["quality"], best_quality), ". ".join([*notes, f"[Report]({link(size, CARD)})"]))
        rows.append((summary["result_bytes"], (names, format_size(summary["result_bytes"]), memory, *cells)))
    others = {other["name"]: other for size in sizes for other in size.summary.get("others", ())}
    for other in others.values():
        cells = (compared(other["quality"], best_quality), "Made by others, for comparison")
        rows.append((other["file_bytes"], (as_text(other["name"]), format_size(other["file_bytes"]), "", *cells)))
    advice = "Take the largest that fits your memory."
    if serving := best.summary.get("serving"):
        advice += (
            f" That is for {serving['context_tokens']:,} tokens of context, with the cache and the runtime's buffers."
        )
    if best.kl is not None:
        advice += " KL divergence says how far a file's predictions are from the float model's; lower is better."
    header = ("File", "Size", "Memory", headline(best_quality)[0], "Which to take")
    return f"## Files\n\n{table([header, *(row for _, row in sorted(rows))])}\n\n{advice}"


def _loss(kl: float | None) -> list[str]:
    return [] if kl is None else [next(word for most, word in _LOSSES.items() if kl <= most)]


def _published(there: Repository, shown: Summary) -> list[Size]:
    sizes = []
    for file in {file.model: file for file in map(weight_file, there.names()) if file and file.label}.values():
        name = f"{REPORTS}/{file.label}/{REPORT_FILE}"
        if data := there.read(name):
            summary = summary_in(parse_json(decode_text(data, name), name), name)
            if summary and have_one_base(summary, shown):
                sizes.append(Size(file.needs, summary))
    return sizes


def _front_page(sizes: Sequence[Size], shown: Size, home: str, revision: str, card: str, there: Repository) -> str:
    """Returns the card of `shown` with a table of all sizes: those being pushed, and those already published."""
    every = {size.label: size for size in (*_published(there, shown.summary), *sizes)}
    ordered = sorted(every.values(), key=lambda size: size.summary["result_bytes"])

    def link(size: Size, name: str) -> str:
        return (
            f"{home}/blob/{revision}/{REPORTS}/{size.label}/{CARD}"
            if name == CARD
            else f"{home}/resolve/{revision}/{name}"
        )

    section = files_section(ordered, recommended(ordered), link)
    if len(ordered) > 1:
        section += f"\n\nThe rest of this page is about {as_text(shown.files[0])}. Its commands take any of the files."

    def edit(ours: str) -> str:
        if len(ordered) > 1:
            ours = re.sub(r"^(# .*), [\d.]+ bits per weight$", r"\1", ours, count=1, flags=re.MULTILINE)
        for name in DESCRIPTIONS:
            ours = ours.replace(f"]({name})", f"]({REPORTS}/{shown.label}/{name})")
        return ours.replace("\n## Size\n", f"\n{section}\n\n## Size\n", 1)

    return edit_ours(card, edit)


def push_sizes(sizes: Sequence[Size], destination: Destination) -> Commit:
    destination.validate()
    repo_id = full_name(destination)
    revision = destination.revision or "main"
    shown = recommended(sizes)
    contents: dict[str, Path | bytes] = {}
    cards = {}
    for size in sizes:
        assert size.folder is not None
        names = checkpoint_files(size.folder).files
        within = f"{REPORTS}/{size.label}"
        contents |= {f"{within}/{name}" if name in DESCRIPTIONS else name: size.folder / name for name in names}
        if (size.folder / CARD).is_file():
            cards[size.label] = card = with_section(read_text(size.folder / CARD), "sizes", "")
            for name in names.keys() - DESCRIPTIONS:  # licences stay at the top, while the card moves two folders down
                card = card.replace(f"]({quote(name)})", f"](../../{quote(name)})")
            contents[f"{within}/{CARD}"] = for_repository(
                card, repo_id, None if revision == "main" else revision
            ).encode()
    assert shown.folder is not None
    record = replace(checkpoint_files(shown.folder), files=dict.fromkeys(contents))
    front = with_tags(cards[shown.label], destination.tags or ()) if shown.label in cards else None
    finish = partial(_front_page, sizes, shown, f"{HfApi().endpoint}/{repo_id}", quote(revision, safe=""))
    return upload_contents(contents, record, front, replace(destination, repo_id=repo_id), finish)
