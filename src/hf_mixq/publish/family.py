"""Finds the sizes of a family, which is a folder with one model in several sizes, and links their cards."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from hf_mixq.formats import find_checkpoint, weight_file
from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.publish.card_merge import read_card, with_section
from hf_mixq.publish.memory import memory_text
from hf_mixq.publish.provenance import have_one_base, read_summary
from hf_mixq.publish.quality import as_text, compared, headline, table
from hf_mixq.spec import Summary, format_size
from hf_mixq.utils import write_text


@dataclass(frozen=True)
class Size:
    """A checkpoint that hf-mixq saved, with the summary in its report."""

    folder: Path  # the folder with its card and reports
    summary: Summary
    label: str | None = None  # set if its weight files are named for their size; such sizes share a repository
    files: Sequence[str] = ()  # the names of those files

    @property
    def nbytes(self) -> int:
        return self.summary["result_bytes"]

    @property
    def cells(self) -> tuple[str, str]:
        """Returns its size and the memory that serves it, for a table."""
        serving = self.summary.get("serving")
        return format_size(self.nbytes), memory_text(serving) if serving else ""


def sizes_at(*folders: Path) -> list[Size]:
    """Returns the sizes in those of `folders` that have hf-mixq's report, smallest first."""
    sizes = []
    for folder in folders:
        summary = read_summary(folder)
        if summary:
            checkpoint = find_checkpoint(folder)
            file = weight_file(checkpoint.path.name) if checkpoint else None
            sizes.append(Size(folder, summary, file.label, file.needs) if file else Size(folder, summary))
    return sorted(sizes, key=lambda size: size.nbytes)


def members(folder: Path) -> list[Size]:
    """Returns the sizes under `folder`, smallest first. A folder that is a checkpoint itself has none."""
    if not os.path.isdir(folder) or find_checkpoint(folder):
        return []
    return sizes_at(*sorted(folder.glob("[!.]*")))


def linked_card(family: Sequence[Size], own: Size, link: Callable[[Size], str]) -> str | None:
    """Returns the card of `own` with a table of the other sizes. `link` gives the address of a size."""
    own_quality = own.summary["quality"]
    rows = []
    for size in family:
        summary = size.summary
        if have_one_base(summary, own.summary) and summary.get("runtime") == own.summary.get("runtime"):
            name = as_text(size.files[0] if size.label else size.folder.name)
            name = f"**{name}** (this one)" if size is own else f"[{name}]({link(size)})"
            rows.append((name, *size.cells, f"{summary['bpw']:.2f}", compared(summary["quality"], own_quality)))
    for other in own.summary.get("others", ()):
        name = f"{as_text(other['name'])} (made by others)"
        rows.append((name, format_size(other["file_bytes"]), "", "", compared(other["quality"], own_quality)))
    header = ("Checkpoint", "Weights", "Memory to serve", "Bits per weight", headline(own_quality)[0])
    section = f"## Other sizes\n\nTake the largest that fits your memory.\n\n{table([header, *rows])}"
    card = read_card(own.folder)
    return card and with_section(card, "sizes", section if len(rows) > 1 else "")


def link_cards(folder: Path) -> None:
    """Writes the table of other sizes into each card. `folder` is a family, or a checkpoint by itself."""
    family = members(folder) or sizes_at(folder)
    for size in family:
        if card := linked_card(family, size, lambda other: f"../{quote(other.folder.name)}/{CARD}"):
            write_text(size.folder / CARD, card)
