"""Merges model cards. hf-mixq owns the text between the markers `BEGIN` and `END`, and the rest is the user's."""

import difflib
import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from hf_mixq import formats
from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.spec import MixqError, first_line
from hf_mixq.utils import fingerprint, read_text

BEGIN = "<!-- hf-mixq: begin. This part is rewritten at each save; text outside it is kept. -->"
END = "<!-- hf-mixq: end -->"
SCORES_SOURCE = "hf-mixq eval"
_FRONT = re.compile(r"\A\s*---[ \t]*\n(.*?\n)?---[ \t]*(?:\n|\Z)", re.DOTALL)
# These match the model's name and revision in a usage snippet, but not a server's other flags.
_IN_PYTHON = re.compile(r"^(model_id, revision = ).*$", re.MULTILINE)
_IN_SHELL = re.compile(
    r"^(vllm serve |python -m sglang.launch_server --model-path )\S+(?: --revision (?:'.*'|\S+))?", re.MULTILINE
)
_GENERATED = re.compile(r"<!-- hf-mixq: generated metadata ([0-9a-f ]*)-->")
_AFTER_QUALITY = re.compile(r"^## (Prompt format|Running it)$", re.MULTILINE)
# Matches the section with the usage snippets. A fenced block before it is matched too, so that no heading in it counts.
_FENCE_OR_USAGE = re.compile(r"^(?P<fence>`{3,})\w*$.*?^\1$|^## Running it$.*?(?=^## |\Z)", re.MULTILINE | re.DOTALL)
_MOST_METADATA_VALUES = 100_000


def read_card(folder: Path) -> str | None:
    path = folder / CARD
    return read_text(path) if path.is_file() else None


def split_card(card: str, loader: Any = yaml.SafeLoader) -> tuple[dict[str, Any], str]:
    """Returns a card's metadata and its text.

    The Hub's `RepoCard` is not used, since it drops a key with no value, and refuses prose between two `---` lines.
    """
    card = card.removeprefix("\ufeff").replace("\r\n", "\n")
    front = _FRONT.match(card)
    if not front:
        return {}, card
    try:
        metadata = yaml.load(front[1] or "", loader) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise MixqError(f"{CARD} has broken YAML at its top ({first_line(error):.200}). Mend it.") from error
    if not isinstance(metadata, dict):  # it is prose between two `---` lines
        return {}, card
    pending: list[Any] = [metadata]
    for _ in range(_MOST_METADATA_VALUES):  # YAML aliases can make a few lines stand for billions of values
        if not pending:
            return metadata, card[front.end() :]
        value = pending.pop()
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
    raise MixqError(f"{CARD} has over {_MOST_METADATA_VALUES:,} values in the YAML at its top. Shorten it.")


def join_card(metadata: Mapping[str, Any], body: str) -> str:
    return f"---\n{yaml.safe_dump(dict(metadata), sort_keys=False, allow_unicode=True)}---\n\n{body.strip()}\n"


def facts(metadata: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Returns the metadata as (key, value) pairs, with a separate pair for each tag."""
    tags = metadata.get("tags") or []
    each_tag = [("tags", str(tag)) for tag in (tags if isinstance(tags, list) else [tags])]
    return [item for item in metadata.items() if item[0] != "tags"] + each_tag


def mark(fact: tuple[str, Any]) -> str:
    return fingerprint(repr(fact))[:8]


def _parts(body: str) -> tuple[str, str, str]:
    """Returns the user's text above our part of the card, our part, and the user's text below it."""
    before, begin, rest = body.partition(BEGIN)
    ours, end, after = rest.partition(END)
    return (before.strip(), begin + ours + end, after.strip()) if end else ("", "", body.strip())


def merge_cards(card: str, existing: str) -> str:
    """Adds to `card` the text and metadata that a user has put into `existing`. Where both have edits, `card` wins."""
    metadata, body = split_card(card)
    their_metadata, their_body = split_card(existing)
    before, ours, after = _parts(body)
    their_before, theirs, their_after = _parts(their_body)
    merged: dict[str, Any] = {}
    their_metadata = without_scores(their_metadata)  # the old scores may be another model's
    for key, value in (*facts(metadata), *_edits(their_metadata, theirs), *_edits(metadata, ours)):
        merged[key] = list(dict.fromkeys([*merged.get(key, ()), value])) if key == "tags" else value
    if ours:  # an older card may have been written for another model
        merged |= {key: metadata[key] for key in ("base_model", "base_model_relation") if key in metadata}
    parts = (_united(before, their_before, after), ours, _united(after, their_after, before))
    return join_card(merged, "\n\n".join(filter(None, parts)))


def without_scores(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Removes the results of `hf-mixq eval` from the `model-index`, and keeps the user's own."""
    rest = dict(metadata)
    entries = rest.get("model-index")
    if isinstance(entries, list) and SCORES_SOURCE in str(entries):
        rest["model-index"] = [
            entry | {"results": results}
            for entry in entries
            if isinstance(entry, dict) and isinstance(entry.get("results"), list)
            if (results := [result for result in entry["results"] if SCORES_SOURCE not in str(result)])
        ]
        if not rest["model-index"]:
            del rest["model-index"]
    return rest


def _edits(metadata: Mapping[str, Any], ours: str) -> list[tuple[str, Any]]:
    """Returns the (key, value) pairs of the metadata that hf-mixq didn't write, and so are the user's.

    `ours` is hf-mixq's part of the card. It lists a hash of each pair that hf-mixq did write.
    """
    match = _GENERATED.search(ours)
    return [fact for fact in facts(metadata) if not match or mark(fact) not in match[1]]


def _paragraphs(text: str) -> list[str]:
    """Splits at blank lines, except inside a fenced block."""
    paragraphs: list[str] = []
    fences = 0
    for part in text.split("\n\n") if text else ():
        paragraphs.append(f"{paragraphs.pop()}\n\n{part}" if fences % 2 else part)
        fences += len(re.findall(r"^\s*(?:```|~~~)", part, re.MULTILINE))
    return paragraphs


def _united(text: str, other: str, elsewhere: str) -> str:
    """Merges the paragraphs of `other` into `text`, each at the place that matches its place in `other`.

    A paragraph is left out if `text` or `elsewhere` already has it.
    """
    ours = _paragraphs(text)
    theirs = _paragraphs(other)
    known = {paragraph.strip() for paragraph in (*ours, *_paragraphs(elsewhere))}
    united: list[str] = []
    for _, start, end, their_start, their_end in difflib.SequenceMatcher(None, ours, theirs).get_opcodes():
        united += ours[start:end] + [new for new in theirs[their_start:their_end] if new.strip() not in known]
    return "\n\n".join(united)


def edit_ours(card: str, edit: Callable[[str], str]) -> str:
    ours = _parts(card)[1]
    return card.replace(ours, edit(ours)) if ours else card


def _section(card: str, name: str) -> str:
    match = re.search(rf"<!-- hf-mixq: {name} -->.*?<!-- hf-mixq: end of {name} -->\n*", _parts(card)[1], re.DOTALL)
    return match[0] if match else ""


def with_section(card: str, name: str, text: str) -> str:
    """Adds or replaces a section, such as the other sizes, below the quality section. An empty `text` removes it."""
    new = text and f"<!-- hf-mixq: {name} -->\n{text}\n<!-- hf-mixq: end of {name} -->\n\n"
    if old := _section(card, name):
        return edit_ours(card, lambda ours: ours.replace(old, new, 1))
    return edit_ours(card, lambda ours: _AFTER_QUALITY.sub(lambda match: new + match[0], ours, 1))


def with_generated(card: str, key: str, value: Any) -> str:
    """Sets a key of the card's metadata, and marks it as written by hf-mixq.

    A later save then drops it instead of keeping it as a user's edit, so it doesn't outlive the model it describes.
    """
    metadata, body = split_card(card)
    body = _GENERATED.sub(lambda match: match[0].replace("-->", f"{mark((key, value))} -->"), body, 1)
    return join_card(metadata | {key: value}, body)


def with_tags(card: str, tags: Sequence[str]) -> str:
    names = [tags] if isinstance(tags, str) else list(tags)
    return merge_cards(card, join_card({"tags": names}, ""))


def for_repository(card: str, repo_id: str, branch: str | None) -> str:
    """Makes the usage snippets name the repository. In a local card, they name the current folder."""
    in_python = f"{json.dumps(repo_id)}, {json.dumps(branch) if branch else None}"
    in_shell = f"{repo_id} --revision {shlex.quote(branch)}" if branch else repo_id

    def rewrite(part: re.Match[str]) -> str:
        text = part[0]
        if part["fence"]:  # outside the usage section, it quotes the user's text, which might look like a snippet
            return text
        if not branch:  # the commands that formats rewrite themselves can't name a branch
            text = formats.for_repository(text, repo_id)
        text = _IN_PYTHON.sub(lambda match: match[1] + in_python, text)
        return _IN_SHELL.sub(lambda match: match[1] + in_shell, text)

    # A table of sizes with relative links points to local folders that aren't in this repository, so it is removed.
    if "](../" in _section(card, "sizes"):
        card = with_section(card, "sizes", "")
    return edit_ours(card, partial(_FENCE_OR_USAGE.sub, rewrite))
