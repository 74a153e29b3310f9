"""Reads JSON and JSON Lines files by record. `datasets` can't name a bad line, and it loads an array whole."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from hf_mixq.data.columns import MOST_RECORD_CHARS, Record, is_header
from hf_mixq.data.in_memory import mapping_rows, numbered
from hf_mixq.data.splits import choose_split
from hf_mixq.errors import MixqError
from hf_mixq.utils.io import require_text, unique_keys

_CHUNK = 1 << 16


class _Reader:
    """Takes one JSON value at a time from a file of any size."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.line = "", 1
        self.decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: unique_keys(pairs, self.where))

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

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

    def fail(self, cause: str, lines_on: int = 0) -> MixqError:
        return MixqError(f"{self.path}, line {self.line + lines_on}: not valid JSON ({cause}). Mend that line.")

    def take(self) -> Record:
        self.peek()
        where = self.where
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text)
                if end < len(self.text) or not self._more():
                    self.skip(end)
                    return value, where
            except json.JSONDecodeError as error:
                # A fault with a whole line after it is real; any other may be just the end of what was read.
                is_real = "\n" in self.text[error.pos :]
                if not is_real and len(self.text) > MOST_RECORD_CHARS:
                    raise MixqError(
                        f"{where}: one value is over the limit of {MOST_RECORD_CHARS:,} characters. "
                        "Save the file as JSON Lines, a record a line."
                    ) from None
                if is_real or not self._more():
                    is_one_a_line = self.path.suffix.lower() != ".json"
                    raise self.fail(error.msg, 0 if is_one_a_line else error.lineno - 1) from None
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


def json_records(file: TextIO, path: Path, column: str | None, split: str) -> Iterator[Record]:
    reader = _Reader(file, path)
    is_document = path.suffix.lower() == ".json"
    while start := reader.peek():
        if start == "[" and is_document:
            yield from reader.items()
            continue
        value, where = reader.take()
        if isinstance(value, dict) and is_document and not reader.peek():
            yield from _object_rows(value, where, column, split)
        elif isinstance(value, list) and value and all(map(_is_row, value)):  # an array under a .jsonl name
            yield from numbered(value, where)
        else:
            yield value, where
        is_document = False


def _is_row(item: object) -> bool:
    """True of a dataset's rows, and not of a conversation's messages."""
    return isinstance(item, dict) and not {key.lower() for key in item} & {"role", "from"} and is_header(item, None)


def _object_rows(document: dict[str, Any], where: str, column: str | None, split: str) -> Iterator[Record]:
    """A file that is one object: a single record, columns, splits, or a list of records under some key."""
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    rows: Any = None
    if is_header(document, column):
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            if all(map(str.isdecimal, values[0])):  # as pandas writes a table
                rows = ({name: cells[index] for name, cells in document.items()} for index in values[0])
        elif len(lists) == len(values) and any(isinstance(item, str | list) for cells in lists for item in cells):
            rows = mapping_rows(document, split, where)
    elif isinstance(of_split := document.get(choose_split(document, split) or ""), list):
        rows = of_split
    # Beside other keys, a list of strings is more likely a record's tags than the texts.
    elif len(lists) == 1 and (len(values) == 1 or all(isinstance(item, dict | None) for item in lists[0])):
        rows = lists[0]
    return iter([(document, where)]) if rows is None else numbered(rows, where)
