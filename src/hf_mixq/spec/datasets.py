"""Checks and describes a dataset argument without reading the data."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from hf_mixq.spec.errors import MixqError, suggest

PRESETS = ("wikitext2", "c4", "c4-new")


SUFFIXES = (".txt", ".md", ".raw", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def is_hub_id(dataset: object) -> bool:
    return (
        isinstance(dataset, str)
        and re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(:[^:/]*){0,2}", dataset) is not None
        and Path(dataset).suffix.lower() not in SUFFIXES
    )


def describe(dataset: object) -> str:
    """Returns a name that is safe to publish: no folders, and none of the text."""
    if not isinstance(dataset, str | os.PathLike):
        return f"in-memory {type(dataset).__name__}"
    path = os.path.abspath(os.path.expanduser(dataset))
    if is_hub_id(dataset) and not os.path.exists(path):
        return os.fspath(dataset)
    return "home" if path == os.path.expanduser("~") else os.path.basename(path)


def require_dataset(dataset: object, option: str) -> None:
    """Refuses a dataset argument that is plainly wrong, without reading it."""
    if not isinstance(dataset, str | os.PathLike):
        if isinstance(dataset, set | frozenset):
            raise MixqError(f"{option} is a set, whose order changes from run to run. Give a list.")
        if not isinstance(dataset, Iterable) or isinstance(dataset, bytes):
            raise MixqError(f"{option} is a {type(dataset).__name__}. Give a file, a folder, a Hub id or a list.")
        return
    name = os.fspath(dataset)
    path = Path(os.path.expanduser(dataset))
    if not name or not (os.path.exists(path) or dataset in PRESETS or is_hub_id(dataset)):
        raise MixqError(
            f"{option}: {name!r:.200} is not a file, a folder, a Hub id (owner/name[:config[:split]]) or one of "
            f"{', '.join(PRESETS)}.{suggest(name[:200], PRESETS)}"
        )
    if os.path.isfile(path) and path.suffix.lower() not in SUFFIXES:
        raise MixqError(f"{option}: can't tell the format of {path.name}. Use one of {', '.join(SUFFIXES)}.")
