"""Reads CSV and TSV files by row. `datasets` can't name a bad line, and it guesses types in text columns."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from hf_mixq.data.columns import MOST_RECORD_CHARS, PICK_A_COLUMN, Record, is_header, normal
from hf_mixq.errors import MixqError, listing
from hf_mixq.utils.io import text_lines

_HEADER_ROWS = 20
_LONGEST_HEADER = 1 << 16


def table_rows(file: TextIO, path: Path, column: str | None) -> Iterator[Record]:
    lines = text_lines(file, path, MOST_RECORD_CHARS)
    numbered = itertools.dropwhile(lambda item: not item[1].strip(), enumerate(lines))
    if (first := next(numbered, None)) is None:
        return
    top = [first[1], *itertools.islice(lines, _HEADER_ROWS - 1)]
    titles, delimiter = _find_header(top, path, column)
    skipped = first[0] + titles
    is_spaced = all(cell.startswith(" ") for cell in top[titles].split(delimiter)[1:] or [""])
    csv.field_size_limit(max(csv.field_size_limit(), MOST_RECORD_CHARS))
    rows = itertools.chain(top[titles:], lines)
    reader = csv.reader(rows, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", skipped + reader.line_num + 1
            trimmed = _trimmed(cells)
            if not header:
                header = trimmed
                names = [normal(name) for name in header if name]
                if len(set(names)) < len(names):
                    raise MixqError(f"{where}: two columns have the same name. Rename one.")
            elif trimmed and trimmed != header:  # files joined end to end repeat the header
                if len(trimmed) > len(header) or not is_header(header[: len(cells)], column):
                    raise MixqError(
                        f"{where}: {len(cells)} cells under {len(header)} columns. "
                        f"Put quotes around text that holds {delimiter!r} or a line break, or remove the line."
                    )
                yield dict(itertools.zip_longest(header, cells[: len(header)])), where
    except csv.Error as error:
        raise MixqError(f"{path}, line {line}: {error}. Check the quotes in that row.") from None


def _trimmed(cells: Sequence[str]) -> list[str]:
    """Without the spaces and the empty last cells that spreadsheets pad a row with."""
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _cells(line: str, delimiter: str) -> list[str]:
    return _trimmed(next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter), []))


def _find_header(top: Sequence[str], path: Path, column: str | None) -> tuple[int, str]:
    """The number of lines above the first that names a text column, and the delimiter under which it does."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    for number, line in enumerate(top):
        for mark in sorted(delimiters, key=lambda mark: -len(_cells(line, mark))):
            cells = _cells(line, mark)
            # Under a full row as wide as itself, this is data that happens to hold a word such as "text".
            above = _cells(top[number - 1], mark) if number else []
            is_data = 1 < len(cells) == len(above) and all(above[1:])
            if is_header(cells, column) and not is_data:
                return number, mark
    widest = max((_cells(line, mark) for line in top[:3] for mark in delimiters), key=len)
    columns = listing((repr(cell[:40]) for cell in widest), 12)
    wanted = f"a column {column!r}" if column else "a known text column"
    raise MixqError(f"{path} starts with no header that has {wanted}; it has {columns}. {PICK_A_COLUMN}")
