"""Knows which model each entry of the cache belongs to, and drops the entries that no run can use again.

An entry's path is `KIND/OWNER-KEY`, where OWNER is a hash that identifies one model. `owners/OWNER.json` says where
that model came from.
"""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from hf_mixq.spec import MixqError, __version__
from hf_mixq.utils.cache import clear_folders
from hf_mixq.utils.io import fingerprint, read_json, remove, remove_leftovers, to_json, write_text

KINDS = ("gguf", "texts", "measurements", "sensitivities", "kl", "references", "resume")
UNUSED_DAYS = 30
_OWNERS = "owners"
_OWNER_NAME = re.compile(r"[0-9a-f]{32}(?![0-9a-z])")  # the folder may hold files of the user's too


@dataclass(frozen=True)
class ModelCache:
    """One model's part of the cache."""

    root: Path
    owner: str

    def path(self, kind: str, *key: object) -> Path:
        """Returns the path of the entry for `key`, and marks the entry as used now, which delays its pruning."""
        assert kind in KINDS
        path = self.root / kind / f"{self.owner}-{fingerprint(__version__, *key)}"
        mark_used(path)
        return path

    def register(self, name: str, files: Iterable[Path]) -> None:
        """Records the model's files. Once one of them changes, `prune` drops this model's entries."""
        statuses = {str(file.absolute()): _status(file) for file in files}
        write_text(
            self.root / _OWNERS / f"{self.owner}.json",
            to_json({"name": name, "version": __version__, "files": statuses}),
        )


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _status(file: Path) -> list[int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _entries(root: Path, *kinds: str) -> Iterator[tuple[str, Path]]:
    """Yields each entry's owner and path."""
    for kind in kinds:
        for path in sorted((root / kind).glob("*.json" if kind == _OWNERS else "*")):
            if owner := _OWNER_NAME.match(path.name):
                yield owner[0], path


def _usable_owners(root: Path) -> dict[str, str]:
    """Maps owners to their models' names, leaving out changed models and the records of older releases."""
    names = {}
    for path in (root / _OWNERS).glob("*.json"):
        with suppress(MixqError, KeyError, ValueError):  # a damaged record is left out too
            record = read_json(path)
            is_unchanged = all(_status(Path(file)) == status for file, status in record["files"].items())
            if is_unchanged and Version(record["version"]) >= Version(__version__):
                names[path.stem] = record["name"]
    return names


def _days_unused(path: Path) -> float:
    try:
        return (time.time() - path.stat().st_mtime) / 86_400
    except OSError:  # another run has just removed it
        return 0.0


def _drop(path: Path) -> None:
    if path.parent.name == "resume":  # a run that is under way holds a lock on its folder
        clear_folders([path])
    else:
        with suppress(OSError):
            remove(path)


def prune(root: Path, everything: bool = False) -> None:
    """Drops the entries of models that have changed or gone, of older releases, and those long unused."""
    # A run writes its model's record in `owners` before any entry. The entries are listed first here, so every new
    # entry that is found has its record found too.
    entries = list(_entries(root, *KINDS, _OWNERS))
    usable = {} if everything else _usable_owners(root)
    for owner, path in entries:
        if owner not in usable or _days_unused(path) > UNUSED_DAYS:
            _drop(path)
    remove_leftovers(root)
    for kind in KINDS:
        remove_leftovers(root / kind)


def _size(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.lstat().st_size for file in files if not file.is_dir())


def contents(root: Path) -> dict[str, dict[str, int]]:
    """Returns the cache's bytes by model, the largest first, and then by kind of entry."""
    names = _usable_owners(root)
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for owner, path in _entries(root, *KINDS):
        sizes[names.get(owner, "(no longer usable)")][path.parent.name] += _size(path)
    return {name: dict(by_kind) for name, by_kind in sorted(sizes.items(), key=lambda pair: -pair[1].total())}
