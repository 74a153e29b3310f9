"""Finds what a dataset argument stands for, and reads its records lazily, each with a note of where it came from."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hf_mixq.data.columns import Record
from hf_mixq.data.in_memory import numbered, object_records
from hf_mixq.data.json_values import json_records
from hf_mixq.data.prose import paragraphs
from hf_mixq.data.splits import files_of_split
from hf_mixq.data.tables import table_rows
from hf_mixq.errors import MixqError, first_line, suggest
from hf_mixq.utils.io import reading_text

PRESETS = ("wikitext2", "c4", "c4-new")
SUFFIXES = (".txt", ".md", ".raw", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_PARQUET_BATCH = 64


def _is_hub_id(dataset: object) -> bool:
    return (
        isinstance(dataset, str)
        and re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(:[^:/]*){0,2}", dataset) is not None
        and Path(dataset).suffix.lower() not in SUFFIXES
    )


def describe(dataset: object) -> str:
    """A name that is safe to publish: no folders, and none of the text."""
    if not isinstance(dataset, str | os.PathLike):
        return f"in-memory {type(dataset).__name__}"
    path = os.path.abspath(os.path.expanduser(dataset))
    if _is_hub_id(dataset) and not os.path.exists(path):
        return os.fspath(dataset)
    return "home" if path == os.path.expanduser("~") else os.path.basename(path)


def require_dataset(dataset: object, option: str) -> None:
    """What can be said about a dataset argument without reading it."""
    if not isinstance(dataset, str | os.PathLike):
        if isinstance(dataset, set | frozenset):
            raise MixqError(f"{option} is a set, whose order changes from run to run. Give a list.")
        if not isinstance(dataset, Iterable) or isinstance(dataset, bytes):
            raise MixqError(f"{option} is a {type(dataset).__name__}. Give a file, a folder, a Hub id or a list.")
        return
    name, path = os.fspath(dataset), Path(os.path.expanduser(dataset))
    if not name or not (os.path.exists(path) or dataset in PRESETS or _is_hub_id(dataset)):
        raise MixqError(
            f"{option}: {name!r:.200} is not a file, a folder, a Hub id (owner/name[:config[:split]]) or one of "
            f"{', '.join(PRESETS)}.{suggest(name[:200], PRESETS)}"
        )
    if os.path.isfile(path) and path.suffix.lower() not in SUFFIXES:
        raise MixqError(f"{option}: can't tell the format of {path.name}. Use one of {', '.join(SUFFIXES)}.")


def read_records(dataset: Any, column: str | None, split: str) -> Iterator[Record]:
    """`split` is "train" or "test", and counts only where the dataset has several."""
    if not isinstance(dataset, str | os.PathLike):
        return object_records(dataset, split, "dataset" if split == "train" else "eval_dataset")
    path = Path(os.path.expanduser(dataset))
    if os.path.isdir(path):
        return _folder(path, column, split)
    return _hub(os.fspath(dataset), split) if _is_hub_id(dataset) and not path.exists() else _file(path, column, split)


@contextmanager
def _explained(name: object, advice: str) -> Iterator[None]:
    try:
        yield
    except MixqError:
        raise
    except Exception as error:  # datasets, pyarrow and the Hub client raise errors with no common base
        raise MixqError(f"Could not read the dataset {name} ({first_line(error):.300}). {advice}") from error


def _hub(spec: str, split: str) -> Iterator[Record]:
    import datasets

    repo, config, chosen = (*spec.split(":"), "", "")[:3]
    with _explained(spec, "There is no such local path either. On the Hub, name it as owner/name[:config[:split]]."):
        loaded = datasets.load_dataset(repo, name=config or None, split=chosen or None, streaming=True)
        yield from object_records(loaded, split, spec)


def _folder(folder: Path, column: str | None, split: str) -> Iterator[Record]:
    if (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow"))):
        import datasets

        with _explained(folder, "Save it again with save_to_disk."):
            yield from object_records(datasets.load_from_disk(str(folder)), split, str(folder))
        return
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES and path.is_file() and path.stem.lower() not in _NOT_DATA
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise MixqError(f"{folder} holds no files that end in {', '.join(SUFFIXES)}.")
    for path in files_of_split(folder, files, split):
        yield from _file(path, column, split)


def _file(path: Path, column: str | None, split: str) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    with reading_text(path) as file:
        if suffix in (".csv", ".tsv"):
            yield from table_rows(file, path, column)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            yield from json_records(file, path, column, split)
        else:
            yield from paragraphs(file, path)


def _parquet(path: Path) -> Iterator[Record]:
    # `datasets.load_dataset` takes a file's name for a pattern, and reports each load over the network.
    from pyarrow.parquet import ParquetFile

    with _explained(path, "Check that it is a whole Parquet file."), ParquetFile(path) as file:
        batches = file.iter_batches(_PARQUET_BATCH, use_threads=False)
        yield from numbered((row for batch in batches for row in batch.to_pylist()), path)
