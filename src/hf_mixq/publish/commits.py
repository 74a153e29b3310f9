"""Decides what a push uploads and deletes, from the records of the folder and of the repository."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from hf_mixq.publish.record import DESCRIPTIONS, RECORD, Record, is_weights, read_record, replaceable
from hf_mixq_spec.errors import MixqError
from hf_mixq.formats.common.checkpoint import REPORTS
from hf_mixq.formats.gguf.format import is_our_file
from hf_mixq.publish.card_merge import for_repository, merge_cards
from hf_mixq.hf.sources.folders import MemoryFolder
from hf_mixq.hf.sources.side_files import CARD, CONFIG
from hf_mixq.formats.gguf.files import whole_name
from hf_mixq_spec.sizes import format_size

Contents = Mapping[str, Path | bytes]


class Repository:
    """One revision's files, each fetched when it is first read."""

    def __init__(self, repo_id: str, files: Sequence[str], fetch: Callable[[str], bytes]) -> None:
        self.repo_id, self.files, self._fetch = repo_id, files, cache(fetch)

    def names(self, within: str = "") -> list[str]:
        return [name for name in self.files if posixpath.dirname(name) == within]

    def read(self, name: str) -> bytes | None:
        return self._fetch(name) if name in self.files else None


@dataclass(frozen=True)
class Commit:
    repo_id: str
    uploads: Contents
    deletions: list[str]
    url: str | None = None  # once it is made

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {name: len(one) if isinstance(one, bytes) else one.stat().st_size for name, one in self.uploads.items()}
        return dict(sorted(sizes.items()))

    def __str__(self) -> str:
        if self.url:
            return self.url
        lines = [f"  upload {name} ({format_size(size)})" for name, size in self.sizes.items()]
        lines += [f"  delete {name}" for name in self.deletions]
        return "\n".join([f"A push to {self.repo_id} would:", *lines])


def refuse_source(repo_id: str, record: Record) -> None:
    if repo_id.lower() in map(str.lower, record.sources):
        raise MixqError(
            f"{repo_id} is the repository that this checkpoint was made from, which is never overwritten. Push to "
            f"another, such as {repo_id}-mixq."
        )


def plan_commit(
    contents: Contents, record: Record, card: str | None, there: Repository, branch: str | None, overwrite: bool
) -> Commit:
    """`record` lists `contents`, and `card` stands in for the one among them."""
    refuse_source(repo_id := there.repo_id, record)
    published = read_record(there, repo_id)
    if published and None not in (models := (published.model, record.model)) and models[0] != models[1]:
        if not overwrite and any(map(is_weights, published.files.keys() & there.files)):
            raise MixqError(
                f"{repo_id} already holds a model, made from {models[0]} and not from {models[1]}. Choose another "
                "repository, or pass overwrite=True (--overwrite)."
            )
    published = published and _with_sizes(published, there)
    small = {name: one for name, one in contents.items() if not is_weights(name)}
    new = MemoryFolder({name: one if isinstance(one, bytes) else one.read_bytes() for name, one in small.items()})
    old = replaceable(there, published, new, [*contents, RECORD], repo_id) - {*contents, RECORD}
    deletions = sorted(name for name in old if _is_replaced(name, contents))
    uploads = dict(contents)
    if card is not None:
        card = for_repository(card, repo_id, branch)
        try:
            theirs = there.read(CARD)
            uploads[CARD] = (card if theirs is None else merge_cards(card, theirs.decode(errors="replace"))).encode()
        except MixqError as error:
            raise MixqError(f"{repo_id}: the published {error}") from error
    staying = {name: None for name in sorted(old.difference(deletions)) if published and name in published.files}
    listed = record.files | {name: None for name in uploads if name not in record.files} | staying
    return Commit(repo_id, uploads | {RECORD: replace(record, files=listed).to_bytes()}, deletions)


def _with_sizes(record: Record, there: Repository) -> Record:
    """With the other GGUF sizes and their folders, which earlier releases pushed without a record."""
    folders = {posixpath.dirname(name) for name in there.files if name.endswith(f"/{REPORTS[-1]}")}
    sizes = [*filter(is_our_file, there.files), *(name for folder in folders for name in there.names(folder))]
    return replace(record, files=dict.fromkeys(sizes) | record.files) if any(map(is_our_file, sizes)) else record


def _is_replaced(name: str, contents: Contents) -> bool:
    """GGUF files of several sizes share a repository, and may stand beside a checkpoint of another format."""
    if CONFIG not in contents:
        return name.endswith(".gguf") and whole_name(name) in map(whole_name, contents)
    return not (name.endswith(".gguf") or posixpath.basename(name) in DESCRIPTIONS)
