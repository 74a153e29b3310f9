"""Reading files that users hand us, and writing files that appear whole or not at all."""

import codecs
import hashlib
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from safetensors import SafetensorError

from hf_mixq.errors import MixqError, first_line
from hf_mixq.sizes import format_size

MAX_JSON_BYTES = 256_000_000
MAX_TENSOR_FILE_BYTES = 8_000_000_000
MAX_DEPTH = 32

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def require_file(path: Path, limit: int | None = None) -> None:
    if not path.is_file():
        raise MixqError(f"{path} is {'a folder, not a file' if path.is_dir() else 'not there'}. Check the path.")
    if limit is not None and (size := path.stat().st_size) > limit:
        raise MixqError(f"{path} is {format_size(size)}, over the limit of {format_size(limit)}. Check the path.")


def open_text(path: Path) -> TextIO:
    """Open UTF-8, or the Unicode encoding that a byte-order mark names. Pass what you read to `require_text`."""
    raw = path.open("rb")
    start = raw.peek(4)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    return io.TextIOWrapper(raw, encoding=encoding, errors="surrogateescape")


def require_text(text: str, path: Path, line: int = 1) -> str:
    """Return `text`, which starts at `line` of the file, unless it holds bytes that were not text."""
    if found := _UNDECODED.search(text):
        line += text.count("\n", 0, found.start())
        raise MixqError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    return text


def parse_json(text: str, where: object) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value and found[key] is not value:
                raise MixqError(f"{where}: {key!r} stands twice, with different values. Remove one.")
        return found

    too_deep = MixqError(f"{where} is nested over the limit of {MAX_DEPTH} levels. Check the path.")
    try:
        document = json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise MixqError(f"{where}, line {error.lineno}: not valid JSON ({error.msg}). Mend that line.") from None
    except ValueError as error:
        raise MixqError(f"{where} is not valid JSON ({first_line(error):.80}).") from None
    if not isinstance(document, dict):
        raise MixqError(f"{where} holds a JSON {type(document).__name__}, where an object {{...}} is needed.")
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return document


def read_json(path: Path) -> dict[str, Any]:
    require_file(path, MAX_JSON_BYTES)
    try:
        with open_text(path) as file:
            text = file.read()
    except UnicodeError:
        raise MixqError(f"{path} is cut off or not text. Save the file as UTF-8.") from None
    return parse_json(require_text(text, path), path)


def require_schema(document: dict[str, Any], schema: str, where: object) -> None:
    if document.get("schema") != schema:
        raise MixqError(
            f"{where} has schema {document.get('schema')!r:.60}, but this release reads {schema!r}. "
            "Check the path, or upgrade hf-mixq."
        )


def to_json(document: object) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


@contextmanager
def scratch_path(folder: Path, purpose: Path) -> Iterator[Path]:
    """An unused hidden name in `folder` for work on `purpose`. Whatever is left there is removed."""
    path = folder / f".partial-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield path
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise MixqError(f"Could not write {purpose}: {cause}. Make room, or choose another place.") from error
    finally:
        remove(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is complete."""
    with scratch_path(path.parent, path) as scratch:
        yield scratch
        scratch.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def require_writable(path: Path) -> None:
    """Fail now, rather than after the work, if nothing can be created at `path`."""
    parent = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    with scratch_path(parent.parent if parent == path.absolute() and parent.is_file() else parent, path) as probe:
        probe.touch()


def require_new_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise MixqError(f"{path} is a folder. Give a file name.")
    if path.exists() and not overwrite:
        raise MixqError(f"{path} exists. Choose another name, or pass overwrite=True (--overwrite).")
    require_writable(path)
