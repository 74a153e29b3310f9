"""A cache entry is a folder of safetensors files. It appears whole or not at all, and is checked before it is used."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from huggingface_hub.constants import HF_HOME
from safetensors.torch import load_file
from torch import Tensor

from hf_mixq.spec import MixqError
from hf_mixq.utils.distributed import ProcessGroup
from hf_mixq.utils.io import file_digest, fingerprint, read_json, remove, scratch_path, to_json
from hf_mixq.utils.shards import save_tensors

SCHEMA = "hf_mixq_cache_v1"
_MANIFEST = "manifest.json"


def cache_root(cache_dir: str | os.PathLike[str] | None) -> Path:
    return Path(cache_dir or Path(os.environ.get("HF_HOME", HF_HOME), "hf-mixq")).expanduser()


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: dict[str, Any] = field(default_factory=dict)

    def read(self, name: str) -> dict[str, Tensor]:
        return load_file(self.folder / f"{name}.safetensors")

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        save_tensors(self.folder / f"{name}.safetensors", tensors)


def open_entry(folder: Path) -> Entry | None:
    """Returns None if the entry is absent, damaged, or from a release with another cache format."""
    try:
        manifest = read_json(folder / _MANIFEST)
        is_intact = manifest.get("facts") is not None and manifest == _manifest(folder, folder.name, manifest["facts"])
    except (MixqError, OSError):
        return None
    return Entry(folder, manifest["facts"]) if is_intact else None


def open_in_all(folder: Path, group: ProcessGroup) -> Entry | None:
    """Opens the entry only if every process has it, since they must all take part in the work of making it."""
    entry = open_entry(folder)
    return entry if all(group.gather(entry is not None)) else None


@contextmanager
def new_entry(folder: Path) -> Iterator[Entry]:
    """Yields a draft entry to write files and facts to, and moves it to `folder` at the end."""
    with scratch_path(folder.parent, folder) as scratch:
        scratch.mkdir()
        draft = Entry(scratch)
        yield draft
        (scratch / _MANIFEST).write_text(to_json(_manifest(scratch, folder.name, draft.facts)), "utf-8")
        if folder.exists() and not open_entry(folder):
            remove(folder)
        try:
            scratch.rename(folder)
        except OSError:
            if not open_entry(folder):  # otherwise another run has just stored the same thing
                raise


def _manifest(folder: Path, key: str, facts: dict[str, Any]) -> dict[str, Any]:
    digests = {path.name: file_digest(path) for path in sorted(folder.glob("*.safetensors"))}
    return {"schema": SCHEMA, "facts": facts, "files": digests, "seal": fingerprint(key, facts, digests)}


class LockedFolder:
    """Holds the state that a run would resume from, and locks other runs out of it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "lock")
        try:
            self._lock.acquire(timeout=0)
        # The same run is under way in another process, which may clear that folder at any time. So this run works in a
        # temporary one.
        except Timeout:
            folder = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
        self.folder = folder

    def release(self) -> None:
        self._lock.release(force=True)


def clear_folders(folders: Iterable[Path]) -> None:
    """Removes the folders of released `LockedFolder`s, except those that another run has locked since."""
    for folder in filter(Path.exists, folders):
        with suppress(Timeout), FileLock(folder / "lock", timeout=0):
            remove(folder)
