"""Reads records from the places where users keep text, lazily, each with a note of where it came from."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from hf_mixq.data.columns import is_header, normal
from hf_mixq.errors import MixqError, first_line, listing, suggest
from hf_mixq.files import open_text, require_text

Record = tuple[Any, str]
PRESETS = ("wikitext2", "c4", "c4-new")
SUFFIXES = (".txt", ".md", ".raw", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
MOST_RECORD_CHARS = 64_000_000
_CHUNK = 1 << 16
_HEADER_ROWS = 20


def describe(dataset: object) -> str:
    """A name that is safe to publish: no folders, and none of the text."""
    if isinstance(dataset, str | os.PathLike):
        path = Path(dataset)
        return path.resolve().name if path.exists() or path.is_absolute() else os.fspath(dataset)
    return f"in-memory {type(dataset).__name__}"


def require_dataset(dataset: object, option: str) -> None:
    """What can be said about a dataset argument without reading it."""
    if not isinstance(dataset, str | os.PathLike):
        if not isinstance(dataset, Iterable) or isinstance(dataset, bytes):
            raise MixqError(f"{option} is a {type(dataset).__name__}. Give a file, a folder, a Hub id or a list.")
        return
    name, path = os.fspath(dataset), Path(dataset).expanduser()
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[^:/]*){0,2}", name) and path.suffix.lower() not in SUFFIXES
    if not name or not (os.path.exists(path) or name in PRESETS or (is_hub_id and isinstance(dataset, str))):
        raise MixqError(
            f"{option}: {name!r:.200} is not a file, a folder, a Hub id (owner/name[:config[:split]]) or one of "
            f"{', '.join(PRESETS)}.{suggest(name, PRESETS)}"
        )
    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        raise MixqError(f"{option}: can't tell the format of {path.name}. Use one of {', '.join(SUFFIXES)}.")


def read_records(dataset: Any, column: str | None, split: str) -> Iterator[Record]:
    if isinstance(dataset, str | os.PathLike):
        path = Path(dataset).expanduser()
        if path.is_dir():
            return _folder(path, column, split)
        return _file(path, column) if path.exists() else _hub(os.fspath(dataset), split)
    if isinstance(dataset, Mapping):
        dataset = _unwrap(dataset, split)
    elif hasattr(dataset, "iterrows"):
        dataset = (dict(row) for _, row in dataset.iterrows())
    return _numbered(dataset, "dataset")


def _unwrap(mapping: Mapping[Any, Any], split: str) -> Iterable[Any]:
    """The rows of a dictionary of splits, or of columns."""
    if split in mapping:
        return mapping[split]
    values = list(mapping.values())
    if any(hasattr(value, "features") for value in values):
        if len(values) == 1:
            return values[0]
        raise MixqError(f"The dataset has no {split!r} split. Pass one of its splits: {listing(mapping)}.")
    if (
        any(isinstance(value, str) or not hasattr(value, "__len__") for value in values)
        or len(set(map(len, values))) > 1
    ):
        raise MixqError("The dataset is one mapping, but not of equally long columns. Give a list of rows.")
    return (dict(zip(mapping, row, strict=True)) for row in zip(*values, strict=True))


def _numbered(rows: Iterable[Any], name: object) -> Iterator[Record]:
    return ((row, f"{name}, row {number}") for number, row in enumerate(rows, 1))


def _through_datasets(name: object, **arguments: Any) -> Iterator[Record]:
    import datasets

    try:
        if "dataset_path" in arguments:
            yield from read_records(datasets.load_from_disk(arguments["dataset_path"]), None, arguments["split"])
        else:
            yield from _numbered(datasets.load_dataset(**arguments, streaming=True), name)
    except MixqError:
        raise
    except Exception as error:  # datasets, pyarrow and the Hub client raise errors with no common base
        raise MixqError(f"Could not read the dataset {name}: {first_line(error):.300}") from error


def _hub(spec: str, split: str) -> Iterator[Record]:
    repo, config, chosen = (*spec.split(":"), "", "")[:3]
    return _through_datasets(spec, path=repo, name=config or None, split=chosen or split)


def _folder(folder: Path, column: str | None, split: str) -> Iterator[Record]:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        yield from _through_datasets(folder, dataset_path=str(folder), split=split)
        return
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES
        and path.is_file()
        and path.stem.lower() not in ("readme", "license", "dataset_infos")
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise MixqError(f"{folder} holds no files that end in {', '.join(SUFFIXES)}.")
    # In a folder with splits, calibrating on the test files would spoil the evaluation.
    of_split = [path for path in files if split in re.split(r"[\W_\d]+", path.relative_to(folder).as_posix().lower())]
    for path in of_split or files:
        yield from _file(path, column)


def _file(path: Path, column: str | None) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _through_datasets(
            path, path="parquet", data_files=re.sub(r"[*?[]", r"[\g<0>]", str(path)), split="train"
        )
        return
    # `datasets` reads these formats too, but it can't name a bad line, and it guesses types in text columns.
    try:
        with open_text(path) as file:
            if suffix in (".csv", ".tsv"):
                yield from _table(file, path, column)
            elif suffix in (".json", ".jsonl", ".ndjson"):
                yield from _json_records(file, path, column)
            else:
                yield from _paragraphs(file, path)
    except UnicodeError:
        raise MixqError(f"{path} is cut off or not text. Save the file as UTF-8.") from None
    except OSError as error:
        raise MixqError(f"Could not read {path}: {error.strerror}.") from error


def _lines(file: TextIO, path: Path, longest: int) -> Iterator[str]:
    number = 1
    while line := file.readline(longest):
        yield require_text(line, path, number)
        number += line.endswith("\n")


def _paragraphs(file: TextIO, path: Path) -> Iterator[Record]:
    paragraph = ""
    for line in itertools.chain(_lines(file, path, _CHUNK), [""]):
        if line.strip():
            paragraph += line
        if paragraph and (not line.strip() or len(paragraph) >= _CHUNK):
            yield paragraph.rstrip("\n"), str(path)
            paragraph = ""


def _table(file: TextIO, path: Path, column: str | None) -> Iterator[Record]:
    lines = _lines(file, path, MOST_RECORD_CHARS)
    top = list(itertools.islice(lines, _HEADER_ROWS))
    if not any(line.strip() for line in top):
        return
    skipped, delimiter = _find_header(top, path, column)
    csv.field_size_limit(max(csv.field_size_limit(), MOST_RECORD_CHARS))
    reader = csv.reader(itertools.chain(top[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=False)
    line = skipped + 1
    try:
        header = [name.strip() for name in next(reader)]
        names = [normal(name) for name in header if name]
        if len(set(names)) < len(names):
            raise MixqError(f"{path}, line {line}: two columns have the same name. Rename one.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise MixqError(
                    f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. "
                    f"Put quotes around text that holds {delimiter!r}."
                )
            if [cell.strip() for cell in cells] != header:  # files joined end to end repeat it
                yield dict(itertools.zip_longest(header, cells[: len(header)])), f"{path}, line {line}"
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise MixqError(f"{path}, line {line}: {error}. Check the quotes in that row.") from None


def _find_header(top: list[str], path: Path, column: str | None) -> tuple[int, str]:
    """The first line that names a text column, and the delimiter under which it does."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    first: list[str] = []
    for number, line in enumerate(top):
        readings = [(next(csv.reader([line[:_CHUNK]], delimiter=mark), []), mark) for mark in delimiters]
        readings.sort(key=lambda reading: -len(reading[0]))
        for cells, mark in readings:
            if is_header(cells, column):
                return number, mark
        first = max(first, readings[0][0], key=len) if number < 3 else first
    columns = listing((repr(cell[:40]) for cell in first), 12)
    wanted = f"a column {column!r}" if column else "a known text column"
    raise MixqError(
        f"{path} has no header with {wanted}; it has {columns}. Pick one with text_column= (--text-column)."
    )


class _JsonReader:
    """Takes one JSON value at a time from a file of any size."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.line = "", 1

    def _more(self) -> bool:
        chunk = self.file.read(max(_CHUNK, len(self.text)))
        self.text += require_text(chunk, self.path, self.line + self.text.count("\n"))
        return bool(chunk)

    def skip(self, count: int) -> None:
        self.line += self.text.count("\n", 0, count)
        self.text = self.text[count:]

    def peek(self) -> str:
        while True:
            self.skip(len(self.text) - len(self.text.lstrip(" \t\r\n\ufeff")))
            if self.text or not self._more():
                return self.text[:1]

    def fail(self, cause: str, line: int | None = None) -> MixqError:
        return MixqError(f"{self.path}, line {line or self.line}: not valid JSON ({cause}). Mend that line.")

    def take(self) -> Record:
        self.peek()
        where = f"{self.path}, line {self.line}"
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text)
                if end < len(self.text) or not self._more():
                    self.skip(end)
                    return value, where
            except json.JSONDecodeError as error:
                if len(self.text) > MOST_RECORD_CHARS:
                    raise self.fail(f"one value is over {MOST_RECORD_CHARS} characters; use JSON Lines") from None
                # A fault with a whole line after it is real; any other may be just the end of what was read.
                if "\n" in self.text[error.pos :] or not self._more():
                    one_a_line = self.path.suffix.lower() != ".json"
                    raise self.fail(error.msg, self.line + (0 if one_a_line else error.lineno - 1)) from None
            except (RecursionError, ValueError):
                raise self.fail("nested too deeply, or a number is too long") from None

    def items(self) -> Iterator[Record]:
        self.skip(1)
        while self.peek() != "]":
            yield self.take()
            if self.peek() == ",":
                self.skip(1)
            elif self.peek() != "]":
                raise self.fail("expected , or ]")
        self.skip(1)


def _json_records(file: TextIO, path: Path, column: str | None) -> Iterator[Record]:
    reader = _JsonReader(file, path)
    is_document = path.suffix.lower() == ".json"
    while start := reader.peek():
        if start == "[" and is_document:
            yield from reader.items()
            continue
        value, where = reader.take()
        if isinstance(value, dict) and is_document and not reader.peek():
            yield from _json_document(value, where, column)
        else:
            yield value, where
        is_document = False


def _json_document(document: dict[str, Any], where: str, column: str | None) -> Iterator[Record]:
    """A file that is one object: a single record, columns, or a list of records under some key."""
    lists = [value for value in document.values() if isinstance(value, list)]
    if is_header(document, column):
        columns = len(lists) == len(document) and all(isinstance(item, str | list | None) for item in lists[0])
        return _numbered(_unwrap(document, ""), where) if columns else iter([(document, where)])
    return _numbered(lists[0], where) if len(lists) == 1 else iter([(document, where)])
