"""Writes the front page of several sizes, with a table of them all: for a repository, and for their local folder."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote

from hf_mixq.formats import weight_file
from hf_mixq.hf.sources.side_files import CARD, Folder
from hf_mixq.publish.card_merge import BEGIN, END, edit_ours, read_card
from hf_mixq.publish.family import Size, link_cards, members
from hf_mixq.publish.family_state import STATE, unfinished_in
from hf_mixq.publish.hub import Destination
from hf_mixq.publish.memory import both_sides, card_alone_text, memory_text
from hf_mixq.publish.provenance import have_one_base, summary_in
from hf_mixq.publish.quality import as_text, compared, headline, is_uniform_better, table
from hf_mixq.publish.record import DESCRIPTIONS
from hf_mixq.spec import REPORT_FILE, format_size
from hf_mixq.utils import write_text
from hf_mixq.utils.io import decode_text, parse_json

REPORTS = "reports"
_GOOD_KL = 0.05
_LEAST_TOKENS = 1000  # a shorter text is a document or two, whose interval says nothing of other text
_LOSSES = {0.01: "Near the float model", _GOOD_KL: "Small loss", 0.2: "Clear loss", float("inf"): "Large loss"}


def _kl(size: Size) -> float | None:
    return (size.summary["quality"] or {}).get("mean_kl_divergence")


def _interval(size: Size) -> Sequence[float] | None:
    """Returns the KL's 95% interval, if it was measured on enough text to judge the size by."""
    quality = size.summary["quality"] or {}
    return quality.get("mean_kl_ci95") if quality.get("tokens_compared", 0) >= _LEAST_TOKENS else None


def _is_good(size: Size) -> bool:
    interval = _interval(size)
    return interval is not None and interval[1] <= _GOOD_KL


def _grade(size: Size) -> str | None:
    """Names the loss, if the whole interval lies within one grade."""
    grades = {next(words for most, words in _LOSSES.items() if end <= most) for end in _interval(size) or ()}
    return grades.pop() if len(grades) == 1 else None


def recommended(sizes: Sequence[Size]) -> Size:
    """Returns the smallest size with a low KL, or else the one with the lowest KL. `sizes` go from the smallest up."""
    measured = [size for size in sizes if _kl(size) is not None]
    lowest = min(measured, key=lambda size: _kl(size) or 0, default=sizes[len(sizes) // 2])
    return next(filter(_is_good, sizes), lowest)


def _is_placed(size: Size) -> bool:
    return "ram_bytes" in (size.summary.get("serving") or {})


def _memory_cells(size: Size) -> list[str]:
    """Returns what a file needs on a card alone, and with its experts in RAM."""
    serving = size.summary.get("serving")
    if not serving:
        return ["", ""]
    return [card_alone_text(serving), both_sides(serving["experts_in_ram"]) if "experts_in_ram" in serving else ""]


def _files_section(sizes: Sequence[Size], link: Callable[[Size, str], str], unfinished: Sequence[str]) -> str:
    """`link` gives the address of a size's file or card."""
    best = recommended(sizes)
    best_quality = best.summary["quality"]
    has_experts = any("experts_in_ram" in (size.summary.get("serving") or {}) for size in sizes)
    places = ("On a card alone", "With the experts in RAM")[: 1 + has_experts]
    rows: list[tuple[int, Sequence[str]]] = []
    for size in sizes:
        notes = []
        if size is best and len(sizes) > 1 and _interval(size):
            notes.append("**Recommended**" if _is_good(size) else "**The lowest KL of these**")
        if grade := _grade(size):
            notes.append(grade)
        elif _kl(size) is not None and not _interval(size):
            notes.append("Measured on too little text to judge")
        made_for = size.summary.get("serving")
        if made_for and "ram_bytes" in made_for:
            notes.append(f"Made for {memory_text(made_for)}, with `{made_for['placement']['flags']}`")
        if is_uniform_better(size.summary):
            notes.append("Uniform quantization is better")
        notes.append(f"[Report]({link(size, CARD)})")
        names = "<br>".join(f"[{as_text(name)}]({link(size, name)})" for name in size.files)
        names = names or f"[{as_text(size.folder.name)}]({link(size, '')})"
        memory = _memory_cells(size)[: len(places)]
        quality = compared(size.summary["quality"], best_quality)
        rows.append((size.nbytes, (names, format_size(size.nbytes), *memory, quality, ". ".join(notes))))
    others = {other["name"]: other for size in sizes for other in size.summary.get("others", ())}
    for name, other in others.items():
        nbytes = other["file_bytes"]
        quality = compared(other["quality"], best_quality)
        memory = [""] * len(places)
        rows.append((nbytes, (as_text(name), format_size(nbytes), *memory, quality, "Made by others, for comparison")))
    advice = "Take the largest that fits your memory."
    if serving := best.summary.get("serving"):
        advice += f" The memory is for {serving['context_tokens']:,} tokens of context, with the cache and buffers."
    if has_experts:
        advice += " `--cpu-moe` keeps the experts in RAM."
    if _kl(best) is not None:
        advice += " KL divergence says how far a file's predictions are from the float model's; lower is better."
    if unfinished:
        advice += f"\n\n**Not finished: {', '.join(map(as_text, unfinished))}.**"
    header = ("File", "Size", *places, headline(best_quality)[0], "Which to take")
    return f"## Files\n\n{table([header, *(row for _, row in sorted(rows))])}\n\n{advice}"


def front_page(sizes: Sequence[Size], destination: Destination, card: str, there: Folder) -> str:
    """Completes the `card` of the recommended size. The table has `sizes` and those that are published `there`."""
    shown = recommended(sizes)
    every = {size.label: size for size in sizes}
    for file in filter(None, map(weight_file, there.names())):
        report = f"{REPORTS}/{file.label}/{REPORT_FILE}"
        data = there.read(report) if file.label not in every else None
        summary = summary_in(parse_json(decode_text(data, report), report), report) if data else None
        if summary and have_one_base(summary, shown.summary):
            every[file.label] = Size(Path(report).parent, summary, file.label, file.needs)

    def link(size: Size, name: str) -> str:
        if name == CARD:
            return f"{destination.url('blob')}/{REPORTS}/{size.label}/{CARD}"
        return f"{destination.url('resolve')}/{name}"

    unfinished = [name for name in unfinished_in(shown.folder.parent) if name not in every]
    section = _files_section(sorted(every.values(), key=lambda size: size.nbytes), link, unfinished)
    if len(every) > 1:
        section += f"\n\nThe rest of this page is about {as_text(shown.files[0])}. Its commands take any of the files"
        section += ", with that file's own `-ngl` and `--n-cpu-moe`." if _is_placed(shown) else "."

    def edit(ours: str) -> str:
        if len(every) > 1:
            ours = re.sub(r"^(# .*), [\d.]+ bits per weight$", r"\1", ours, count=1, flags=re.MULTILINE)
        for name in DESCRIPTIONS:
            ours = ours.replace(f"]({name})", f"]({REPORTS}/{shown.label}/{name})")
        return ours.replace("\n## Size\n", f"\n{section}\n\n## Size\n", 1)

    return edit_ours(card, edit)


def write_pages(folder: Path) -> None:
    """Renews the tables of sizes in the cards, and a family's own page. `folder` is a family, or any checkpoint."""
    if not (folder / STATE).exists() and (folder.parent / STATE).exists():
        folder = folder.parent
    link_cards(folder)
    family = members(folder)
    if not family:
        return
    best = recommended(family)
    sizes = [size for size in family if have_one_base(size.summary, best.summary)]
    unfinished = unfinished_in(folder)
    section = _files_section(sizes, lambda size, name: quote(f"{size.folder.name}/{name}"), unfinished)
    if unfinished:
        section += " Run the same command again to make what is missing."
    title = f"# {as_text(best.summary['base_model'].rpartition('/')[2])}, quantized by hf-mixq"
    pointer = "Each size's report is its model card, which says how to run it. `hf-mixq push` publishes those."
    ours = "\n\n".join([BEGIN, title, section, pointer, END])
    page = read_card(folder) or ""
    is_renewed = BEGIN in page and END in page
    write_text(folder / CARD, edit_ours(page, lambda _: ours) if is_renewed else f"{page}\n\n{ours}\n".lstrip())
