"""Reads a model's folder: a local one, or a snapshot in the Hub's cache, which has only the files fetched so far."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

from hf_mixq.spec import MixqError, first_line

_SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[^/]+)(/(?P<subfolder>.+))?$")


@dataclass(frozen=True)
class HubAccess:
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "HubAccess":
        return cls(options.get("token"), bool(options.get("local_files_only")))


@dataclass(frozen=True)
class MemoryFolder:
    files: Mapping[str, bytes]

    def names(self, within: str = "") -> list[str]:
        return sorted(name for name in self.files if posixpath.dirname(name) == within)

    def read(self, name: str) -> bytes | None:
        return self.files.get(name)


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def names(self, within: str = "") -> list[str]:
        paths = (self.path / within).glob("*")
        return sorted(path.relative_to(self.path).as_posix() for path in paths if path.is_file())

    def read(self, name: str) -> bytes | None:
        return (self.path / name).read_bytes() if (self.path / name).is_file() else None


@dataclass(frozen=True)
class Snapshot(LocalFolder):
    repo_id: str
    revision: str
    cache: str
    prefix: str
    access: HubAccess

    @cached_property
    def _published(self) -> list[str] | None:
        """Lists the repository's files, or returns None if the Hub is out of reach.

        In that case only the files already in the local cache are used, as in Transformers.
        """
        if self.access.local_files_only or constants.HF_HUB_OFFLINE:
            return None
        try:
            names = HfApi().list_repo_files(self.repo_id, revision=self.revision, token=self.access.token)
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):
                raise self._refusal(error) from error
            return []  # some mirrors serve files, but list none
        except Exception:  # the HTTP library's errors share no base class with the client's
            return None
        return [name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix)]

    @property
    def may_lack_licence(self) -> bool:
        """Tells whether the licence may be missing while offline.

        A snapshot that has its card was fetched whole or by an earlier run, so it has the licence too.
        """
        return self._published is None and not (self.path / "README.md").exists()

    def names(self, within: str = "") -> list[str]:
        if self._published is None:
            return super().names(within)
        return sorted(name for name in self._published if posixpath.dirname(name) == within)

    def read(self, name: str) -> bytes | None:
        cached = super().read(name)
        if cached is not None or self._published is None:
            return cached
        if self._published and name not in self._published:
            return None
        try:
            path = hf_hub_download(
                self.repo_id, self.prefix + name, revision=self.revision, cache_dir=self.cache, token=self.access.token
            )
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the HTTP library's errors share no base class with the client's
            raise self._refusal(error) from error
        return Path(path).read_bytes()

    def _refusal(self, error: Exception) -> MixqError:
        return MixqError(
            f"Could not fetch the tokenizer and licence files of {self.repo_id} ({first_line(error):.200}). For a "
            "private or gated model, log in with `hf auth login` or set HF_TOKEN. Otherwise try again."
        )


def open_folder(path: Path, access: HubAccess) -> LocalFolder:
    hub = _SNAPSHOT.match(path.as_posix())
    if not hub:
        return LocalFolder(path)
    prefix = f"{hub['subfolder']}/" if hub["subfolder"] else ""
    return Snapshot(path, hub["repo"].replace("--", "/"), hub["commit"], hub["cache"], prefix, access)
