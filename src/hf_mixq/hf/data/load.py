"""Finds what a dataset argument stands for, and reads its records lazily, each with a note of where it came from.

Local text files go to `csv` and `json`. The loaders of `datasets` and pyarrow would give other tokens: they read "007"
as a number and "NA" as missing, and take a title for the header.
"""

import csv
import itertools
import json
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_mixq.hf.data.columns import PICK_A_COLUMN, is_header, require_distinct
from hf_mixq.hf.errors import located, refusing
from hf_mixq.spec import MixqError, listing, warn
from hf_mixq.spec.datasets import SUFFIXES, is_hub_id
from hf_mixq.utils import require_file
from hf_mixq.utils.io import reading_text, require_text, unique_keys

Record = tuple[Any, str]  # a row as it was read, and its location for error messages

_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_SPLITS = {"train": ("train", "training"), "test": ("test", "validation", "valid", "val", "dev", "eval")}
# Matches the file names that mark a split, such as train, Train-00000-of-00002 and wiki.train. It doesn't match
# train_robbery, which `datasets` would take for part of the train split.
_SHARD = re.compile(rf"(?:.*[._ -])?({'|'.join(_SPLITS['train'] + _SPLITS['test'])})(?:[._ -]?\d[\w.-]*)?")
_JSON_VALUE = re.compile("[^ \t\r\n\ufeff]")
_MOST_DOCUMENT_BYTES = 1_000_000_000
_CHUNK = 1 << 16  # characters
_MOST_RECORD_CHARS = 64_000_000
_HEADER_LINES = 20


def read_records(dataset: Any, column: str | None, split: str) -> Iterator[Record]:
    """Reads a dataset's records. `split` is "train" or "test", and matters only if the dataset has several splits."""
    if not isinstance(dataset, str | os.PathLike):
        return _rows(dataset, split, "dataset" if split == "train" else "eval_dataset")
    path = Path(os.path.expanduser(dataset))
    if os.path.isdir(path):
        return _folder(path, column, split)
    return _hub(os.fspath(dataset), split) if is_hub_id(dataset) and not path.exists() else _file(path, column, split)


def _hub(spec: str, split: str) -> Iterator[Record]:
    import datasets

    repo, config, chosen = (*spec.split(":"), "", "")[:3]
    way_out = "There is no such local path either. On the Hub, name it as owner/name[:config[:split]]."
    with refusing(f"Could not read the dataset {spec}", way_out):
        loaded = datasets.load_dataset(repo, name=config or None, split=chosen or None, streaming=True)
        yield from _rows(loaded, split, spec)


def _folder(folder: Path, column: str | None, split: str) -> Iterator[Record]:
    if (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow"))):
        import datasets

        with refusing(f"Could not read the dataset {folder}", "Save it again with save_to_disk."):
            yield from _rows(datasets.load_from_disk(str(folder)), split, folder)
        return
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES and path.is_file() and path.stem.lower() not in _NOT_DATA
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise MixqError(f"{folder} holds no files that end in {', '.join(SUFFIXES)}.")
    splits = {path: _split_of(path.relative_to(folder)) for path in files}
    chosen = _choose_split(set(splits.values()), split)
    # Only one split's files are read, since calibrating on the held-out files would spoil the evaluation.
    if chosen or (split == "train" and None in splits.values()):
        files = [path for path in files if splits[path] == chosen]
        skipped = [path.name for path, name in splits.items() if (name is None) != (chosen is None)]
        if skipped:
            kind = chosen or "calibration"
            warn(
                f"Only the {kind} files of {folder} are read, not {listing(skipped, 3)}. Rename them to have all read."
            )
    for path in files:
        yield from _file(path, column, split)


def _split_of(path: Path) -> str | None:
    return next((match[1] for part in path.with_suffix("").parts if (match := _SHARD.fullmatch(part.lower()))), None)


def _choose_split(available: Container[str | None], split: str) -> str | None:
    """Returns the dataset's own name for the "train" or "test" split, if it has one."""
    return next((name for name in _SPLITS[split] if name in available), None)


def _rows(dataset: Any, split: str, name: object) -> Iterator[Record]:
    """Returns the rows of a list, a generator, a table, or a mapping of splits or of columns."""
    while isinstance(dataset, Mapping):
        values = list(dataset.values())
        if chosen := _choose_split(dataset, split):
            dataset = [dataset[chosen]] if isinstance(dataset[chosen], str) else dataset[chosen]
        elif any(hasattr(value, "features") for value in values):
            if len(values) > 1:
                raise MixqError(f"{name} has no {split!r} split. Pass one of its splits: {listing(dataset)}.")
            dataset = values[0]
        else:
            are_lists = all(hasattr(value, "__len__") and not isinstance(value, str | Mapping) for value in values)
            if not are_lists or len(set(map(len, values))) > 1:
                raise MixqError(f"{name} is one mapping, but not of equally long columns. Give a list of rows.")
            names = list(dataset)
            dataset = (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))
    if hasattr(dataset, "iterrows"):  # a DataFrame iterates over its column names
        dataset = (dict.fromkeys(row.index) | dict(row.dropna()) for _, row in dataset.iterrows())
    return ((row, f"{name}, row {number}") for number, row in enumerate(dataset, 1))


def _file(path: Path, column: str | None, split: str) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _rows(_parquet(path), split, path)
    if suffix in (".csv", ".tsv"):
        return _table(path, column)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json(path, column, split)
    return _paragraphs(path)


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    # pyarrow is used directly, since `datasets.load_dataset` treats a file's name as a glob pattern, and reports each
    # load over the network.
    from pyarrow.parquet import ParquetFile

    way_out = "Check that it is a whole Parquet file."
    with refusing(f"Could not read the dataset {path}", way_out), ParquetFile(path) as table:
        for batch in table.iter_batches(batch_size=64, use_threads=False):
            yield from batch.to_pylist()


def _lines(path: Path, longest: int = _MOST_RECORD_CHARS) -> Iterator[str]:
    """Yields the file's lines. A line of over `longest` characters is yielded in several parts."""
    number = 1
    with reading_text(path) as file:
        while line := file.readline(longest):
            # Files that were joined end to end have a byte-order mark at each seam.
            yield require_text(line.removeprefix("\ufeff"), path, number)
            number += line.count("\n")


def _paragraphs(path: Path) -> Iterator[Record]:
    lines = _lines(path, _CHUNK)
    first = next(filter(str.strip, lines), "")
    with suppress(ValueError, RecursionError):
        value = json.loads(first)
        if isinstance(value, dict) and is_header(value):
            raise MixqError(f"{path} holds JSON records, which would be read as prose. Give it a .jsonl name.")
    paragraph = ""
    for line in itertools.chain([first], lines, [""]):
        if line.strip():
            paragraph += line
        # A long paragraph is yielded in parts, so that it is never in memory whole.
        if paragraph and (not line.strip() or len(paragraph) >= _CHUNK):
            yield paragraph.rstrip("\n"), str(path)
            paragraph = ""


def _table(path: Path, column: str | None) -> Iterator[Record]:
    lines = _lines(path)
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_RECORD_CHARS))
    numbered = itertools.dropwhile(lambda item: not item[1].strip(), enumerate(lines, 1))
    top = dict(itertools.islice(numbered, _HEADER_LINES))
    if not top:
        return
    first, delimiter = _find_header(top, path, column)
    is_spaced = all(cell.startswith(" ") for cell in top[first].split(delimiter)[1:] or [""])
    rows = itertools.chain((text for number, text in top.items() if number >= first), lines)
    reader = csv.reader(rows, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    where = f"{path}, line {first}"
    header: list[str] = []
    try:
        for cells in reader:
            trimmed = _trimmed(cells)
            if not header:
                header = trimmed
                with located(where):
                    require_distinct(header)
            elif trimmed and trimmed != header:  # files joined end to end repeat the header
                if len(trimmed) > len(header) or not is_header(header[: len(cells)], column):
                    raise MixqError(
                        f"{where}: {len(cells)} cells under {len(header)} columns. "
                        f"Put quotes around text that holds {delimiter!r} or a line break, or remove the line."
                    )
                yield dict(itertools.zip_longest(header, cells[: len(header)])), where
            where = f"{path}, line {first + reader.line_num}"
    except csv.Error as error:
        raise MixqError(f"{where}: {error}. Check the quotes in that row.") from None


def _trimmed(cells: Iterable[str]) -> list[str]:
    """Removes the spaces and the empty last cells that spreadsheets pad a row with."""
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _find_header(top: Mapping[int, str], path: Path, column: str | None) -> tuple[int, str]:
    """Returns the number of the first line that names a text column, and the delimiter that splits that line so.

    `csv.Sniffer` goes by how often a delimiter occurs, so a title or the commas of prose mislead it.
    """
    marks = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    cells = {(n, mark): _trimmed(next(csv.reader([top[n][:_CHUNK]], delimiter=mark))) for n in top for mark in marks}
    for number, mark in sorted(cells, key=lambda key: (key[0], -len(cells[key]))):
        row = cells[number, mark]
        above = cells.get((number - 1, mark), [])
        # A row below a filled row of the same width is data, even if it happens to hold a word such as "text".
        if is_header(row, column) and not (1 < len(row) == len(above) and all(above[1:])):
            return number, mark
    columns = listing((repr(cell[:40]) for cell in max(list(cells.values())[: 3 * len(marks)], key=len)), 12)
    wanted = f"a column {column!r}" if column else "a known text column"
    raise MixqError(f"{path} starts with no header that has {wanted}; it has {columns}. {PICK_A_COLUMN}")


def _json(path: Path, column: str | None, split: str) -> Iterator[Record]:
    """JSON Lines are read a line at a time. Any other JSON is read whole."""
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: unique_keys(pairs, where))
    lines = _lines(path)
    first = next(lines, "")
    texts: Iterable[str] = itertools.chain([first], lines)
    is_document = path.suffix.lower() == ".json" or first.strip() in ("{", "[")
    if is_document:
        require_file(path, _MOST_DOCUMENT_BYTES, "Save it as JSON Lines, a record a line.")
        texts = ["".join(texts)]
    for line, text in enumerate(texts, 1):
        start = end = 0
        while match := _JSON_VALUE.search(text, end):
            line += text.count("\n", start, match.start())
            start = match.start()
            where = f"{path}, line {line}"
            is_first = end == 0
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                line = error.lineno if is_document else line
                raise MixqError(f"{path}, line {line}: not valid JSON ({error.msg}). Mend that line.") from None
            except (RecursionError, ValueError):
                raise MixqError(f"{where}: JSON nested too deeply, or a number too long. Mend that line.") from None
            is_whole = is_document and is_first and not _JSON_VALUE.search(text, end)
            rows = value if is_document and isinstance(value, list) else _json_rows(value, is_whole, column, split)
            yield from [(value, where)] if rows is None else _rows(rows, split, where)


def _json_rows(value: Any, is_whole_file: bool, column: str | None, split: str) -> Any:
    """Returns the rows within a JSON value, or None if the value is itself one record.

    The value may hold its rows as a list, as columns, as splits, or under one of its keys.
    """
    if isinstance(value, list):  # a dataset's rows, unless they are a conversation's messages
        are_rows = all(
            isinstance(item, dict) and is_header(item) and {"role", "from"}.isdisjoint(map(str.lower, item))
            for item in value
        )
        return value if are_rows else None
    if not (is_whole_file and isinstance(value, dict)):
        return None
    parts = list(value.values())
    lists = [part for part in parts if isinstance(part, list)]
    if is_header(value, column):
        if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
            if all(map(str.isdecimal, parts[0])):  # as pandas writes a table
                return ({name: cells[index] for name, cells in value.items()} for index in parts[0])
        are_columns = len(lists) == len(parts) and any(isinstance(cell, str | list) for part in lists for cell in part)
        return value if are_columns else None
    split_rows = value.get(_choose_split(value, split) or "")
    if isinstance(split_rows, list):
        return split_rows
    # Beside other keys, a list of strings is more likely a record's tags than the texts.
    if len(lists) == 1 and (len(parts) == 1 or all(isinstance(item, dict | None) for item in lists[0])):
        return lists[0]
    return None
