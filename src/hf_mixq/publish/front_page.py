"""A repository of models that are single files: the files at its top, their reports in one folder, and one table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi

from hf_mixq.formats import ModelFile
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
    files: Sequence[str]  # the parts of one model
    summary: Summary
    folder: Path | None = None  # unless it is only in the repository

    @classmethod
    def at(cls, folder: Path) -> "Size | None":
        file, summary = ModelFile.find(folder), read_summary(folder)
        is_ours = file and summary and ModelFile.is_ours(file.name)
        return cls(ModelFile.part_names(file.name), summary, folder) if file and summary and is_ours else None

    @property
    def label(self) -> str:
        return str(ModelFile.label_of(self.files[0]))

    @property
    def kl(self) -> float | None:
        return (self.summary["quality"] or {}).get("mean_kl_divergence")


def recommended(sizes: Sequence[Size]) -> Size:
    """The smallest with a small loss, or else the best. `sizes` go from the smallest up."""
    measured = [(size.kl, size) for size in sizes if size.kl is not None]
    good = (size for kl, size in measured if kl <= _GOOD_KL)
    return next(good, min(measured, key=lambda pair: pair[0], default=(0, sizes[len(sizes) // 2]))[1])


def files_section(sizes: Sequence[Size], best: Size, link: Callable[[Size, str], str]) -> str:
    """`link` gives the address of one of a size's files."""
    text, rows = best.summary["quality"], list[tuple[int, tuple[str, ...]]]()
    for size in sizes:
        summary, serving = size.summary, size.summary.get("serving")
        names = "<br>".join(f"[{as_text(name)}]({link(size, name)})" for name in size.files)
        memory = format_size(serving["total_bytes"]) if serving else ""
        praise = "**Recommended**" if (size.kl or 0) <= _GOOD_KL else "**The best of these**"
        notes = [praise] * (size is best and len(sizes) > 1) + _loss(size.kl)
        notes += ["Uniform quantization is better"] * loses_to_uniform(summary)
        cells = (compared(summary["quality"], text), ". ".join([*notes, f"[Report]({link(size, CARD)})"]))
        rows.append((summary["result_bytes"], (names, format_size(summary["result_bytes"]), memory, *cells)))
    for other in {one["name"]: one for size in sizes for one in size.summary.get("others", ())}.values():
        cells = (compared(other["quality"], text), "Made by others, for comparison")
        rows.append((other["file_bytes"], (as_text(other["name"]), format_size(other["file_bytes"]), "", *cells)))
    advice = "Take the largest that fits your memory."
    if serving := best.summary.get("serving"):
        advice += (
            f" That is for {serving['context_tokens']:,} tokens of context, with the cache and the runtime's buffers."
        )
    if best.kl is not None:
        advice += " KL divergence says how far a file's predictions are from the float model's; lower is better."
    header = ("File", "Size", "Memory", headline(text)[0], "Which to take")
    return f"## Files\n\n{table([header, *(row for _, row in sorted(rows))])}\n\n{advice}"


def _loss(kl: float | None) -> list[str]:
    return [] if kl is None else [next(word for most, word in _LOSSES.items() if kl <= most)]


def _published(there: Repository, shown: Summary) -> list[Size]:
    found = []
    for first in dict.fromkeys(ModelFile.part_names(name)[0] for name in there.names() if ModelFile.is_ours(name)):
        if data := there.read(name := f"{REPORTS}/{ModelFile.label_of(first)}/{REPORT_FILE}"):
            summary = summary_in(parse_json(decode_text(data, name), name), name)
            found += [Size(ModelFile.part_names(first), summary)] if summary and have_one_base(summary, shown) else []
    return found


def _front_page(sizes: Sequence[Size], shown: Size, home: str, revision: str, card: str, there: Repository) -> str:
    """The card of `shown`, under a table of all the sizes: those that are pushed, and those that are there."""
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
    repo_id, revision, shown = full_name(destination), destination.revision or "main", recommended(sizes)
    contents: dict[str, Path | bytes] = {}
    cards = {}
    for size in sizes:
        assert size.folder is not None
        names, within = checkpoint_files(size.folder).files, f"{REPORTS}/{size.label}"
        contents |= {f"{within}/{name}" if name in DESCRIPTIONS else name: size.folder / name for name in names}
        if (size.folder / CARD).is_file():
            cards[size.label] = card = with_section(read_text(size.folder / CARD), "sizes", "")
            for name in names.keys() - DESCRIPTIONS:  # its licences
                card = card.replace(f"]({quote(name)})", f"](../../{quote(name)})")
            contents[f"{within}/{CARD}"] = for_repository(
                card, repo_id, None if revision == "main" else revision
            ).encode()
    assert shown.folder is not None
    record = replace(checkpoint_files(shown.folder), files=dict.fromkeys(contents))
    front = with_tags(cards[shown.label], destination.tags or ()) if shown.label in cards else None
    finish = partial(_front_page, sizes, shown, f"{HfApi().endpoint}/{repo_id}", quote(revision, safe=""))
    return upload_contents(contents, record, front, replace(destination, repo_id=repo_id), finish)
