"""Uploads a checkpoint's files to a repository, as one commit.

`HfApi.upload_folder` would make several commits, and refuses a pull request on a branch.
"""

import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import (
    HFValidationError,
    LocalTokenNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import validate_repo_id

from hf_mixq.formats import size_label, weight_file
from hf_mixq.hf.errors import located
from hf_mixq.hf.sources.folders import MemoryFolder
from hf_mixq.hf.sources.side_files import CARD, CONFIG, SideFiles
from hf_mixq.publish.card import inherited_metadata
from hf_mixq.publish.card_merge import for_repository, join_card, merge_cards, with_tags
from hf_mixq.publish.record import DESCRIPTIONS, RECORD, Record, is_weights, read_record, read_settings, replaceable
from hf_mixq.spec import REPORT_FILE, MixqError, first_line, format_size

Contents = Mapping[str, Path | bytes]
T = TypeVar("T")
PAUSES = (2.0, 8.0)  # seconds before each further attempt; the client retries neither create_repo nor create_commit
_LASTING = (ValueError, TypeError, PermissionError, LocalTokenNotFoundError, OfflineModeIsEnabled)
_ADVICE = {
    401: "Log in with `hf auth login`, or pass a token that may write.",
    403: "Use a token that may write to this repository, or open a pull request with create_pr.",
    429: "The Hub is limiting requests; wait a little and push again.",
}


@dataclass(frozen=True)
class Destination:
    repo_id: str
    private: bool | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    create_pr: bool = False
    commit_message: str | None = None
    commit_description: str | None = None
    tags: Sequence[str] | None = None
    overwrite: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.repo_id)
        except HFValidationError as error:
            raise MixqError(f"{self.repo_id!r} is not a repository name. Write it as owner/name.") from error
        # The HTTP library would refuse such a header, and quote the token in its error.
        if isinstance(self.token, str) and not re.fullmatch(r"[!-~]+", self.token):
            raise MixqError("The token is empty, or holds a space or a line break. Copy it again.")

    @property
    def api(self) -> HfApi:
        return HfApi(token=self.token)

    @property
    def branch(self) -> str | None:
        """Returns the revision, unless that is the default one."""
        return None if self.revision == "main" else self.revision

    def url(self, view: str) -> str:
        """Returns the address of the revision's top folder. `view` is the Hub's "tree", "blob" or "resolve"."""
        return f"{self.api.endpoint}/{self.repo_id}/{view}/{quote(self.revision or 'main', safe='')}"

    def with_owner(self) -> "Destination":
        """Completes the name to owner/name. If it names no owner, that is the token's user."""
        if "/" in self.repo_id:
            return self
        return replace(self, repo_id=f"{_patiently(self.api.whoami, self)['name']}/{self.repo_id}")


@dataclass(frozen=True)
class Commit:
    repo_id: str
    uploads: Contents
    deletions: list[str]
    url: str | None = None  # set once the commit is made

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {
            name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in self.uploads.items()
        }
        return dict(sorted(sizes.items()))

    def __str__(self) -> str:
        if self.url:
            return self.url
        lines = [f"  upload {name} ({format_size(size)})" for name, size in self.sizes.items()]
        lines += [f"  delete {name}" for name in self.deletions]
        return "\n".join([f"A push to {self.repo_id} would:", *lines])


@dataclass(frozen=True)
class _Repository(MemoryFolder):
    """One revision on the Hub. Only the names in `files` are known at first, and `fetch` downloads a file."""

    fetch: Callable[[str], bytes]

    def read(self, name: str) -> bytes | None:
        return self.fetch(name) if name in self.files else None


def _open(api: HfApi, repo_id: str, revision: str | None) -> MemoryFolder:
    @cache
    def fetch(name: str) -> bytes:
        with tempfile.TemporaryDirectory() as empty:  # a cached copy could hide what the user has added since
            return Path(api.hf_hub_download(repo_id, name, revision=revision, cache_dir=empty)).read_bytes()

    return _Repository(dict.fromkeys(api.list_repo_files(repo_id, revision=revision), b""), fetch)


def upload(
    contents: Contents,
    record: Record,
    card: str | None,
    destination: Destination,
    finish: Callable[[str, MemoryFolder], str] | None = None,
) -> Commit:
    """Uploads `contents`, which `record` lists, with `card` as the model card.

    `finish` completes the card, given what the repository already holds.
    """
    api = destination.api
    branch = destination.branch
    _refuse_source(destination.repo_id, record)
    if card is not None:
        card = with_tags(card, destination.tags or ())
    # These sources were out of reach when the checkpoint was saved, so their licences and metadata are added now.
    for source in record.unfetched:
        licences = _patiently(partial(_licences, api, *source), destination)
        metadata = inherited_metadata(licences.pop(CARD, b"").decode(errors="replace"))
        contents = {**licences, **contents}
        card = card and merge_cards(card, join_card(metadata, ""))

    def attempt() -> Commit:
        if destination.dry_run:
            repo_id = destination.with_owner().repo_id
        else:
            repo_id = api.create_repo(destination.repo_id, private=destination.private, exist_ok=True).repo_id
        new_branch = None
        try:
            # `create_repo` applies `private` only to a new repository, and leaves an existing one public.
            if destination.private and api.repo_info(repo_id).private is False:
                raise MixqError(
                    f"{repo_id} exists and is public. Make it private on the Hub first, or leave private out."
                )
            there = _open(api, repo_id, branch)
        except RevisionNotFoundError:
            if not branch or branch.startswith("refs/") or destination.create_pr:
                raise
            there = _open(api, repo_id, None)
            new_branch = branch
        except RepositoryNotFoundError:
            if not destination.dry_run:
                raise
            there = MemoryFolder({})
        uploads = dict(contents)
        if card:
            ours = for_repository(finish(card, there) if finish else card, repo_id, branch)
            with located(f"The card published in {repo_id}"):
                uploads[CARD] = merge_cards(ours, (there.read(CARD) or b"").decode(errors="replace")).encode()
        commit = _plan(repo_id, there, uploads, record, destination.overwrite)
        if destination.dry_run:
            return commit
        if new_branch:
            api.create_branch(repo_id, branch=new_branch, exist_ok=True)
        return replace(commit, url=_commit(api, commit, destination))

    return _patiently(attempt, destination)


def _licences(api: HfApi, repo_id: str, revision: str) -> dict[str, bytes]:
    return SideFiles(_open(api, repo_id, revision), repo_id, {}).legal()


def _refuse_source(repo_id: str, record: Record) -> None:
    if repo_id.lower() in map(str.lower, record.sources):
        raise MixqError(
            f"{repo_id} is the repository that this checkpoint was made from, which is never overwritten. Push to "
            f"another, such as {repo_id}-mixq."
        )


def _plan(repo_id: str, there: MemoryFolder, uploads: Contents, record: Record, overwrite: bool) -> Commit:
    """Refuses uploads that would replace what isn't theirs. Decides what to delete, and writes the new record."""
    _refuse_source(repo_id, record)
    published = read_record(there, repo_id)
    small = {name: file for name, file in uploads.items() if not is_weights(name)}
    new = MemoryFolder({name: file if isinstance(file, bytes) else file.read_bytes() for name, file in small.items()})
    holds_model = any(map(is_weights, published.files.keys() & there.files))
    if holds_model and not overwrite and (published.has_other_base(record) or _have_other_architectures(there, new)):
        other = "other weights of the same name" if published.model == record.model else record.model
        raise MixqError(
            f"{repo_id} already holds a model, made from {published.model}, and this one is made from {other}. "
            "Choose another repository, or pass overwrite=True (--overwrite)."
        )
    published = _with_sizes(published, there)
    old = replaceable(there, published, new, uploads, repo_id) - {*uploads, RECORD}
    deletions = {name for name in old if _is_replaced(name, uploads)}
    staying = sorted(old.intersection(published.files) - deletions)
    files = {name: record.files.get(name) for name in (*record.files, *uploads, *staying)}
    return Commit(
        repo_id, {**uploads, RECORD: replace(record, files=files, unfetched=[]).to_bytes()}, sorted(deletions)
    )


def _have_other_architectures(there: MemoryFolder, new: MemoryFolder) -> bool:
    """Tells two base models of the same name apart, for an older record that has no digest of the weights."""
    theirs = read_settings(there, CONFIG)
    ours = read_settings(new, CONFIG)
    keys = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
    return bool(theirs and ours) and any(theirs.get(key) != ours.get(key) for key in keys)


def _with_sizes(record: Record, there: MemoryFolder) -> Record:
    """Adds the other sizes and their report folders, which earlier releases pushed without a record."""
    folders = {posixpath.dirname(name) for name in there.files if name.endswith(f"/{REPORT_FILE}")}
    sizes = [*filter(size_label, there.files), *(name for folder in folders for name in there.names(folder))]
    return replace(record, files=dict.fromkeys(sizes) | record.files) if any(map(size_label, sizes)) else record


def _is_replaced(name: str, contents: Contents) -> bool:
    """Tells whether pushing `contents` makes the published file `name` obsolete.

    A repository may hold several models, such as the sizes of a GGUF. A push replaces only the files of its own model,
    and leaves cards and reports alone.
    """
    file = weight_file(name)
    pushed = {new.model for new in map(weight_file, contents) if new}
    return (file.model if file else CONFIG) in pushed and posixpath.basename(name) not in DESCRIPTIONS


def _commit(api: HfApi, commit: Commit, destination: Destination) -> str:
    additions = [CommitOperationAdd(*item) for item in commit.uploads.items()]
    try:
        made = api.create_commit(
            commit.repo_id,
            [*additions, *map(CommitOperationDelete, commit.deletions)],
            commit_message=destination.commit_message or "Upload a checkpoint quantized with hf-mixq",
            commit_description=destination.commit_description,
            revision=destination.revision,
            create_pr=destination.create_pr,
        )
    except Exception as error:
        if destination.create_pr and _is_unanswered(error):  # another attempt could open a second pull request
            raise MixqError(
                f"The Hub did not confirm the pull request ({first_line(error):.160}). It may be open all the same: "
                f"look at {api.endpoint}/{commit.repo_id}/discussions before you push again. The local files are whole."
            ) from error
        raise
    return str(made.pr_url or made.commit_url)


def _patiently(request: Callable[[], T], destination: Destination) -> T:
    pauses = iter(PAUSES)
    while True:
        try:
            return request()
        except MixqError:
            raise
        except Exception as error:  # the Hub client wraps some errors, but lets those of its HTTP library through
            status = _status(error)
            pause = next(pauses, None) if status == 429 or _is_unanswered(error) else None
            if pause is not None:
                time.sleep(pause)
                continue
            cause = f"HTTP {status}: {first_line(error):.160}" if status else f"{first_line(error):.160}"
            status = 401 if isinstance(error, LocalTokenNotFoundError) else status
            advice = _ADVICE.get(status or 0, "Check the connection and the name, and push again.")
            raise MixqError(
                f"Could not upload to {destination.repo_id} ({cause}). {advice} The local files are whole."
            ) from error


def _status(error: BaseException | None) -> int | None:
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return int(status)
        error = error.__cause__
    return None


def _is_unanswered(error: Exception) -> bool:
    """Tells whether the error leaves it unknown if the Hub carried out the request, as a timeout or a 5xx does."""
    status = _status(error)
    return status >= 500 if status else not isinstance(error, _LASTING)
