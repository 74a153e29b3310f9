"""A folder of checkpoints of one model in several sizes: their cards' table of siblings, and pushing them together."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi

from hf_mixq.publish.commits import Commit
from hf_mixq.publish.family_state import FamilyState
from hf_mixq.formats.gguf.check import find_gguf, require_sound
from hf_mixq.publish.hub import Destination, full_name, upload
from hf_mixq.publish.provenance import read_summary
from hf_mixq.publish.record import checkpoint_files
from hf_mixq.formats.common.check import require_loadable
from hf_mixq_spec.errors import MixqError, listing
from hf_mixq.formats.common.checkpoint import CONFIG
from hf_mixq.publish.card_merge import CARD, for_repository, with_section
from hf_mixq.publish.markdown import as_text, table
from hf_mixq.publish.quality import headline
from hf_mixq.utils.io import read_text, write_text
from hf_mixq_spec.sizes import format_size

_IN_COMMON = ("base_model", "runtime")  # among siblings


@dataclass(frozen=True)
class Member:
    folder: Path
    summary: dict[str, Any]
    gguf: Path | None

    @property
    def label(self) -> str:
        return self.folder.name


def members(folder: Path) -> list[Member]:
    """From the smallest up. A folder that is a checkpoint itself has none."""
    if not os.path.isdir(folder) or (folder / CONFIG).exists() or find_gguf(folder):
        return []
    places = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    found = [Member(path, summary, find_gguf(path)) for path in places if (summary := read_summary(path))]
    return sorted(found, key=lambda member: member.summary["result_bytes"])


def _siblings(family: Sequence[Member], own: Member, link: Callable[[Member], str]) -> str:
    family = [one for one in family if all(one.summary.get(key) == own.summary.get(key) for key in _IN_COMMON)]
    title, rows = headline(own.summary["quality"])[0], []
    for member in family:
        summary, name = member.summary, as_text(member.gguf.name if member.gguf else member.label)
        quality = summary["quality"]
        is_comparable = _text_of(quality) == _text_of(own.summary["quality"])
        rows.append(
            (
                f"**{name}** (this one)" if member is own else f"[{name}]({link(member)})",
                format_size(summary["result_bytes"]),
                format_size(summary["serving"]["total_bytes"]) if summary.get("serving") else "",
                f"{summary['bpw']:.2f}",
                headline(quality)[1] if is_comparable else "on other text" if quality else "not measured",
            )
        )
    header = ("Checkpoint", "Weights", "Memory to serve", "Bits per weight", title)
    return f"## Other sizes\n\nTake the largest that fits your memory.\n\n{table([header, *rows])}" * (len(rows) > 1)


def _text_of(quality: dict[str, Any] | None) -> object:
    return quality and [quality.get(key) for key in ("dataset", "tokens_compared", "texts_compared")]


def _linked(family: Sequence[Member], own: Member, link: Callable[[Member], str]) -> str | None:
    card = own.folder / CARD
    return with_section(read_text(card), "sizes", _siblings(family, own, link)) if card.is_file() else None


def link_cards(folder: Path) -> None:
    for member in (family := members(folder)):
        if card := _linked(family, member, lambda other: f"../{quote(other.label)}/{CARD}"):
            write_text(member.folder / CARD, card)


def require_pushable(folder: Path) -> None:
    if not (gguf := find_gguf(folder)):
        return require_loadable(folder)
    if not folder.is_dir():
        raise MixqError(f"{folder} is a file. Give the folder that holds it with its card.")
    return require_sound(gguf)


def push_family(family: Sequence[Member], destination: Destination) -> list[Commit]:
    """GGUF files share the repository. Each other size gets its own, with its folder's name added to the name."""
    destination.validate()
    if len(bases := {member.summary["base_model"] for member in family}) > 1:
        raise MixqError(f"{family[0].folder.parent} holds several models: {listing(sorted(bases))}. Push each folder.")
    if not FamilyState(family[0].folder.parent).have_one_source([member.label for member in family]):
        raise MixqError(
            f"The source changed between the sizes in {family[0].folder.parent}. Make them all in one command with "
            "--overwrite, or push each folder."
        )
    files, places = [member for member in family if member.gguf], {}
    if len({member.gguf.name for member in files if member.gguf}) < len(files):
        raise MixqError("Two of the GGUF files have the same name, and one would replace the other. Remove a size.")
    owned = full_name(destination)
    for member in family:
        require_pushable(member.folder)
        name = owned if member.gguf else f"{owned}-{re.sub(r'[^A-Za-z0-9._]+', '-', member.label)}"
        places[member.label] = replace(destination, repo_id=name)
        places[member.label].validate()
    revision, front = quote(destination.revision or "main", safe=""), files[len(files) // 2] if files else None

    def link(member: Member) -> str:
        home = f"{HfApi().endpoint}/{places[member.label].repo_id}"
        if member.gguf and member is not front:
            return f"{home}/blob/{revision}/{quote(member.label)}/{CARD}"
        return home if revision == "main" else f"{home}/tree/{revision}"

    beside: dict[str, Path | bytes] = {}
    for member in (member for member in files if member is not front):
        own = {name: member.folder / name for name in checkpoint_files(member.folder).files}
        beside |= {name if name.endswith(".gguf") else f"{member.label}/{name}": path for name, path in own.items()}
        if card := _linked(family, member, link):
            branch = None if revision == "main" else destination.revision
            beside[f"{member.label}/{CARD}"] = for_repository(card, owned, branch).encode()
    pushed = [member for member in family if member is front or not member.gguf]

    def push(member: Member, dry_run: bool) -> Commit:
        place = replace(places[member.label], dry_run=dry_run)
        return upload(member.folder, place, _linked(family, member, link), beside if member.gguf else {})

    if destination.dry_run or len(pushed) > 1:  # so that a repository that is refused stops the push before it starts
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
