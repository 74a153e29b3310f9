"""Handles a family, which is a folder with one model in several sizes: resuming, linking the cards, and pushing."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi

from hf_mixq.formats import find_checkpoint, open_checkpoint
from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.publish.card_merge import with_section
from hf_mixq.publish.front_page import Size, push_sizes
from hf_mixq.publish.hub import Commit, Destination, full_name, upload
from hf_mixq.publish.provenance import have_one_base, read_summary
from hf_mixq.publish.quality import as_text, compared, headline, table
from hf_mixq.spec import MixqError, Summary, format_size, listing
from hf_mixq.utils import fingerprint, read_json, read_text, require_schema, to_json, write_text

STATE = ".hf-mixq-family.json"
_SCHEMA = "hf_mixq_family_state_v1"
_OF_EVAL = ("tasks", "others", "measured_later")  # the keys that `hf-mixq eval` adds to a saved summary


def request_mark(source: object, *others: object) -> str:
    """Returns the hash that identifies a size's request: everything that decides the size's files.

    The source model is hashed separately, before the dash, so that two sizes can be checked for the same source.
    """
    return f"{fingerprint(source)}-{fingerprint(*others)}"


class FamilyState:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.sizes = self._read(output)

    @staticmethod
    def _read(output: Path) -> dict[str, list[str | None]]:
        """Returns, for each size's folder, the hash of its request and, once it is finished, that of its summary."""
        path = output / STATE
        if not path.is_file():
            return {}
        state = read_json(path)
        require_schema(state, _SCHEMA, path)
        return state.get("sizes") or {}

    def _result(self, label: str) -> str | None:
        summary = read_summary(self.output / label)
        if not summary:
            return None
        as_saved = {**summary, "quality": None} if summary.get("measured_later") else summary
        return fingerprint({key: value for key, value in as_saved.items() if key not in _OF_EVAL})

    def was_finished(self, label: str, request: str) -> bool:
        """Tells whether this request was finished, and the folder still has that run's report."""
        return self.sizes.get(label) == [request, self._result(label) or "absent"]

    def was_begun(self, label: str, request: str) -> bool:
        return self.sizes.get(label) == [request, None]

    def have_one_source(self, labels: Iterable[str]) -> bool:
        requests = [(label, self.sizes[label][0] or "") for label in labels if label in self.sizes]
        known = (request for label, request in requests if "-" in request and self.was_finished(label, request))
        return len({request.partition("-")[0] for request in known}) <= 1

    def mark(self, label: str, request: str, is_done: bool) -> None:
        self.sizes = self._read(self.output) | {label: [request, self._result(label) if is_done else None]}
        self.output.mkdir(parents=True, exist_ok=True)
        write_text(self.output / STATE, to_json({"schema": _SCHEMA, "sizes": self.sizes}))


@dataclass(frozen=True)
class Member:
    folder: Path
    summary: Summary

    @property
    def file(self) -> Path | None:
        """Returns its first file, if that is named for its size. Such sizes share a repository."""
        checkpoint = find_checkpoint(self.folder)
        return checkpoint.path if checkpoint and checkpoint.label else None

    @property
    def label(self) -> str:
        return self.folder.name


def members(folder: Path) -> list[Member]:
    """Returns the sizes in `folder`, smallest first. A folder that is a checkpoint itself has none."""
    if not os.path.isdir(folder) or find_checkpoint(folder):
        return []
    places = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    family = [Member(path, summary) for path in places if (summary := read_summary(path))]
    return sorted(family, key=lambda member: member.summary["result_bytes"])


def _siblings(family: Sequence[Member], own: Member, link: Callable[[Member], str]) -> str:
    family = [member for member in family if have_one_base(member.summary, own.summary)]
    family = [member for member in family if member.summary.get("runtime") == own.summary.get("runtime")]
    own_quality = own.summary["quality"]
    title = headline(own_quality)[0]
    rows = []
    for member in family:
        summary = member.summary
        name = as_text(member.file.name if member.file else member.label)
        serving = summary.get("serving")
        rows.append(
            (
                f"**{name}** (this one)" if member is own else f"[{name}]({link(member)})",
                format_size(summary["result_bytes"]),
                format_size(serving["total_bytes"]) if serving else "",
                f"{summary['bpw']:.2f}",
                compared(summary["quality"], own_quality),
            )
        )
    for other in own.summary.get("others", ()):
        name = f"{as_text(other['name'])} (made by others)"
        rows.append((name, format_size(other["file_bytes"]), "", "", compared(other["quality"], own_quality)))
    if len(rows) <= 1:
        return ""
    header = ("Checkpoint", "Weights", "Memory to serve", "Bits per weight", title)
    return f"## Other sizes\n\nTake the largest that fits your memory.\n\n{table([header, *rows])}"


def _linked(family: Sequence[Member], own: Member, link: Callable[[Member], str]) -> str | None:
    card = own.folder / CARD
    return with_section(read_text(card), "sizes", _siblings(family, own, link)) if card.is_file() else None


def link_cards(folder: Path) -> None:
    """Writes the table of other sizes into each card. `folder` is a family, or a checkpoint by itself."""
    summary = read_summary(folder)
    alone = [Member(folder, summary)] if summary else []
    family = members(folder) or alone
    for member in family:
        if card := _linked(family, member, lambda other: f"../{quote(other.label)}/{CARD}"):
            write_text(member.folder / CARD, card)


def push_checkpoint(folder: Path, destination: Destination) -> Commit:
    size = Size.at(folder)
    return push_sizes([size], destination) if size else upload(folder, destination)


def require_pushable(folder: Path) -> None:
    if folder.is_file():
        raise MixqError(f"{folder} is a file. Give the folder that holds it with its card.")
    open_checkpoint(folder).require_loadable()


def push_family(family: Sequence[Member], destination: Destination) -> list[Commit]:
    """Pushes the sizes that can share a repository to one. Each other gets its own, named after its folder."""
    destination.validate()
    parent = family[0].folder.parent
    bases = {member.summary["base_model"] for member in family}
    if len(bases) > 1:
        raise MixqError(f"{parent} holds several models: {listing(sorted(bases))}. Push each folder.")
    has_one_base = all(have_one_base(member.summary, family[0].summary) for member in family)
    if not has_one_base or not FamilyState(parent).have_one_source([member.label for member in family]):
        raise MixqError(
            f"The source changed between the sizes in {parent}. Make them all in one command with "
            "--overwrite, or push each folder."
        )
    sizes = [size for member in family if (size := Size.at(member.folder))]
    if len({size.label for size in sizes}) < len(sizes):
        raise MixqError("Two of the files have the same name, and one would replace the other. Remove a size.")
    repo_id = full_name(destination)
    places = {}
    for member in family:
        require_pushable(member.folder)
        name = repo_id if member.file else f"{repo_id}-{re.sub(r'[^A-Za-z0-9._]+', '-', member.label)}"
        places[member.label] = replace(destination, repo_id=name)
        places[member.label].validate()
    revision = quote(destination.revision or "main", safe="")
    # The sizes that share a repository are pushed in one commit, so only the first of them is listed in `pushed`.
    first = sizes[0].folder if sizes else None
    pushed = [member for member in family if member.folder == first or not member.file]

    def link(member: Member) -> str:
        home = f"{HfApi().endpoint}/{places[member.label].repo_id}"
        return home if revision == "main" else f"{home}/tree/{revision}"

    def push(member: Member, dry_run: bool) -> Commit:
        place = replace(places[member.label], dry_run=dry_run)
        return push_sizes(sizes, place) if member.file else upload(member.folder, place, _linked(family, member, link))

    # Several repositories get a dry run first, so that a refusal for any of them comes before the first upload.
    if destination.dry_run or len(pushed) > 1:
        planned = [push(member, dry_run=True) for member in pushed]
        if destination.dry_run:
            return planned
    commits: list[Commit] = []
    for member in pushed:
        try:
            commits.append(push(member, dry_run=False))
        except MixqError as error:
            raise MixqError(f"{error}{f' Published before it: {listing(commits)}.' if commits else ''}") from error
    return commits
