"""Notes which sizes of a family are begun or finished, so that the same command makes only the missing ones.

A size's request is a hash of everything that decides its files. A `folder` here is a size's own.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hf_mixq.publish.provenance import read_summary
from hf_mixq.utils import fingerprint, read_json, require_schema, to_json, write_text

STATE = ".hf-mixq-family.json"
_SCHEMA = "hf_mixq_family_state_v1"
_OF_EVAL = ("tasks", "others", "measured_later")  # the keys that `hf-mixq eval` adds to a saved summary


def request_mark(source: object, *others: object) -> str:
    """The source model is hashed separately, before the dash, so that two sizes can be checked for the same source."""
    return f"{fingerprint(source)}-{fingerprint(*others)}"


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {"schema": _SCHEMA}
    state = read_json(path)
    require_schema(state, _SCHEMA, path)
    return state


def read_state(folder: Path) -> dict[str, list[str | None]]:
    """Returns, for the size in `folder` and those beside it, the request and, once finished, the summary's hash."""
    return _read(folder.with_name(STATE)).get("sizes") or {}


def note_asked(family: Path, names: Iterable[str]) -> None:
    """Notes which sizes the latest command asked for, if `family` holds any size yet."""
    path = family / STATE
    if path.is_file():
        write_text(path, to_json(_read(path) | {"asked": list(names)}))


def unfinished_in(family: Path) -> list[str]:
    return [name for name in _read(family / STATE).get("asked", ()) if not read_summary(family / name)]


def _summary_hash(folder: Path) -> str:
    summary = read_summary(folder) or {}
    as_saved = {**summary, "quality": None} if summary.get("measured_later") else summary
    return fingerprint({key: value for key, value in as_saved.items() if key not in _OF_EVAL})


def mark(folder: Path, request: str, is_done: bool) -> None:
    sizes = read_state(folder)
    sizes[folder.name] = [request, _summary_hash(folder) if is_done else None]
    path = folder.with_name(STATE)
    write_text(path, to_json(_read(path) | {"sizes": sizes}))


def was_begun(folder: Path, request: str) -> bool:
    return read_state(folder).get(folder.name) == [request, None]


def finished_request(folder: Path) -> str | None:
    """Returns the request that was finished in `folder`, if the folder still has that run's report."""
    request, result = read_state(folder).get(folder.name, (None, None))
    return request if result == _summary_hash(folder) else None


def have_one_source(folders: Iterable[Path]) -> bool:
    requests = filter(None, map(finished_request, folders))
    # The requests of release 0.3.0 have no dash, and say nothing of the source alone.
    return len({request.partition("-")[0] for request in requests if "-" in request}) <= 1
