"""Reads a plain text file by paragraph."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hf_mixq.data.columns import Record, is_header
from hf_mixq.errors import MixqError
from hf_mixq.utils.io import text_lines

_LONGEST = 1 << 16  # characters; a longer paragraph is handed on in parts, so that it is never held whole


def paragraphs(file: TextIO, path: Path) -> Iterator[Record]:
    paragraph, is_first = "", True
    for line in itertools.chain(text_lines(file, path, _LONGEST), [""]):
        if line.strip():
            if is_first and _is_json_record(line):
                raise MixqError(f"{path} holds JSON records, which would be read as prose. Give it a .jsonl name.")
            paragraph, is_first = paragraph + line, False
        if paragraph and (not line.strip() or len(paragraph) >= _LONGEST):
            yield paragraph.rstrip("\n"), str(path)
            paragraph = ""


def _is_json_record(line: str) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and is_header(value, None)
