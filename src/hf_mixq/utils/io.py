"""Reading files that users hand us, and writing files that appear whole or not at all."""

import hashlib
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock
from safetensors import SafetensorError

from hf_mixq.spec import MixqError, first_line, format_size

# For a model of 92,160 layers, a report has about 35 MB and 1.3 million JSON values. A plan's bit map has about 13 MB
# and 370,000 values.
MAX_JSON_BYTES = 100_000_000
MAX_JSON_VALUES = 4_000_000
MAX_TENSOR_FILE_BYTES = 8_000_000_000
MAX_DEPTH = 32
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def require_file(path: Path, limit: int | None = None, way_out: str = "Check the path.") -> None:
    if not os.path.isfile(path):
        raise MixqError(f"{path} is {'a folder, not a file' if os.path.isdir(path) else 'not there'}. Check the path.")
    if limit is None:
        return
    size = path.stat().st_size
    if size > limit:
        raise MixqError(f"{path} is {format_size(size)}, over the limit of {format_size(limit)}. {way_out}")


@contextmanager
def reading_text(path: Path) -> Iterator[TextIO]:
    """Opens a text file in UTF-8, UTF-16 or UTF-32.

    Bytes that aren't valid UTF-8 raise no error here, so that they don't matter in a part that is never used. Pass the
    text that you use to `require_text`, which refuses them.
    """
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek()), "surrogateescape") as file:
            yield file
    except UnicodeError:
        raise MixqError(f"{path} is cut off or not text. Save the file as UTF-8.") from None
    except OSError as error:
        raise MixqError(f"Could not read {path}: {error.strerror}. Check the path.") from error


def require_text(text: str, path: Path, line: int = 1) -> str:
    """Return `text`, which starts at `line` of the file, unless it holds bytes that were not text."""
    if bad_byte := _UNDECODED.search(text):
        line += text.count("\n", 0, bad_byte.start())
        raise MixqError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    return text


def read_text(path: Path) -> str:
    with reading_text(path) as file:
        return require_text(file.read(), path)


def decode_text(data: bytes, where: object) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise MixqError(f"{where} is cut off or not text. Save the file as UTF-8.") from None


def unique_keys(pairs: list[tuple[str, Any]], where: object) -> dict[str, Any]:
    """Refuses a key that has two different values, of which JSON parsers would silently keep the last."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if members.setdefault(key, value) != value and members[key] is not value:
            raise MixqError(f"{where}: {key!r:.200} stands twice, with different values. Remove one.")
    return members


def parse_json(text: str, where: object, allows_repeats: bool = False) -> dict[str, Any]:
    # The file's size doesn't bound the memory: the 3 bytes of "[]," become a list that takes about 70.
    if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
        raise MixqError(f"{where} is over the limit of {MAX_JSON_VALUES:,} values. Check the path, or split the file.")
    too_deep = MixqError(f"{where} is nested over the limit of {MAX_DEPTH} levels. Check the path.")
    try:
        document = json.loads(
            text, object_pairs_hook=dict if allows_repeats else lambda pairs: unique_keys(pairs, where)
        )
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
    return parse_json(read_text(path), path)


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
    """Yields an unused hidden path in `folder`, and removes whatever is left at that path afterwards.

    `purpose` is the path that the caller means to write in the end, which error messages name.
    """
    path = folder / f".partial-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        remove_leftovers(folder)
        with FileLock(f"{path}.lock"):
            yield path
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise MixqError(f"Could not write {purpose}: {cause}. Make room, or choose another place.") from error
    finally:
        remove(path)
        remove(Path(f"{path}.lock"))


def remove_leftovers(folder: Path) -> None:
    """Removes the scratch paths of runs that were killed. A live run holds a lock on its path, which then stays."""
    for path in folder.glob(".partial-" + "[0-9a-f]" * 32):
        with suppress(OSError), FileLock(f"{path}.lock", timeout=0):  # a `Timeout` is an OSError too
            remove(path)
            remove(Path(f"{path}.lock"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is complete."""
    with scratch_path(path.parent, path) as scratch:
        yield scratch
        scratch.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def require_writable(path: Path) -> None:
    """Fail now, rather than after the work, if nothing can be created at `path`."""
    place = path.parent if path.is_file() else path
    with scratch_path(next(filter(Path.exists, (place, *place.parents))), path) as probe:
        probe.touch()


def require_new_file(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    if path.is_dir():
        raise MixqError(f"{path} is a folder. Give a file name.")
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise MixqError(f"{path} is an input of this run, which is never overwritten. Choose another name.")
    if path.exists() and not overwrite:
        raise MixqError(f"{path} exists. Choose another name, or pass overwrite=True (--overwrite).")
    require_writable(path)
