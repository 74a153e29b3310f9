"""Uploads a checkpoint's folder as one commit.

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
from hf_mixq.hf.sources.folders import MemoryFolder
from hf_mixq.hf.sources.side_files import CARD, CONFIG, SideFiles
from hf_mixq.publish.card import inherited_metadata
from hf_mixq.publish.card_merge import for_repository, join_card, merge_cards, with_tags
from hf_mixq.publish.record import DESCRIPTIONS, RECORD, Record, checkpoint_files, is_weights, read_record, replaceable
from hf_mixq.spec import REPORT_FILE, MixqError, first_line, format_size, warn
from hf_mixq.utils import read_json, read_text, write_text
from hf_mixq.utils.io import decode_text, parse_json

Contents = Mapping[str, Path | bytes]
T = TypeVar("T")
PAUSES = (2.0, 8.0)  # seconds before each further attempt; the client retries neither create_repo nor create_commit
_LASTING = (ValueError, TypeError, PermissionError, LocalTokenNotFoundError, OfflineModeIsEnabled)
_ADVICE = {
    401: "Log in with `hf auth login`, or pass a token that may write.",
    403: "Use a token that may write to this repository, or open a pull request with create_pr.",
    429: "The Hub is limiting requests; wait a little and push again.",
}


class Repository:
    """Gives the files of one revision, and fetches each when it is first read."""

    def __init__(self, repo_id: str, files: Sequence[str], fetch: Callable[[str], bytes]) -> None:
        self.repo_id = repo_id
        self.files = files
        self._fetch = cache(fetch)

    def names(self, within: str = "") -> list[str]:
        return [name for name in self.files if posixpath.dirname(name) == within]

    def read(self, name: str) -> bytes | None:
        return self._fetch(name) if name in self.files else None


Finish = Callable[[str, Repository], str]  # completes a card, given what the repository already holds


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


def refuse_source(repo_id: str, record: Record) -> None:
    if repo_id.lower() in map(str.lower, record.sources):
        raise MixqError(
            f"{repo_id} is the repository that this checkpoint was made from, which is never overwritten. Push to "
            f"another, such as {repo_id}-mixq."
        )


def plan_commit(
    contents: Contents, record: Record, card: str | None, there: Repository, branch: str | None, overwrite: bool
) -> Commit:
    """Decides what to upload to the repository `there`, and what to delete from it.

    `contents` are the checkpoint's files, and `record` is their list. If `card` is given, it is uploaded in place of
    the model card in `contents`.
    """
    repo_id = there.repo_id
    refuse_source(repo_id, record)
    published = read_record(there, repo_id)
    if published and not overwrite and any(map(is_weights, published.files.keys() & there.files)):
        if published.has_other_base(record) or _has_other_architecture(there, contents):
            other = "other weights of the same name" if published.model == record.model else record.model
            raise MixqError(
                f"{repo_id} already holds a model, made from {published.model}, and this one is made from {other}. "
                "Choose another repository, or pass overwrite=True (--overwrite)."
            )
    published = published and _with_sizes(published, there)
    small = {name: file for name, file in contents.items() if not is_weights(name)}
    new = MemoryFolder({name: file if isinstance(file, bytes) else file.read_bytes() for name, file in small.items()})
    old = replaceable(there, published, new, [*contents, RECORD], repo_id) - {*contents, RECORD}
    deletions = sorted(name for name in old if _is_replaced(name, contents))
    uploads = dict(contents)
    if card is not None:
        card = for_repository(card, repo_id, branch)
        try:
            theirs = there.read(CARD)
            uploads[CARD] = (card if theirs is None else merge_cards(card, theirs.decode(errors="replace"))).encode()
        except MixqError as error:
            raise MixqError(f"{repo_id}: the published {error}") from error
    staying = {name: None for name in sorted(old.difference(deletions)) if published and name in published.files}
    listed = record.files | {name: None for name in uploads if name not in record.files} | staying
    return Commit(repo_id, uploads | {RECORD: replace(record, files=listed).to_bytes()}, deletions)


def _has_other_architecture(there: Repository, contents: Contents) -> bool:
    """Tells two base models of the same name apart, for an older record that has no digest of the weights."""
    theirs = there.read(CONFIG)
    ours = contents.get(CONFIG)
    if not (theirs and isinstance(ours, Path)):
        return False
    their_config = parse_json(decode_text(theirs, CONFIG), CONFIG)
    our_config = read_json(ours)
    keys = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
    return any(their_config.get(key) != our_config.get(key) for key in keys)


def _with_sizes(record: Record, there: Repository) -> Record:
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

    def validate(self) -> None:
        try:
            validate_repo_id(self.repo_id)
        except HFValidationError as error:
            raise MixqError(f"{self.repo_id!r} is not a repository name. Write it as owner/name.") from error
        # The HTTP library would refuse such a header, and quote the token in its error.
        if isinstance(self.token, str) and not re.fullmatch(r"[!-~]+", self.token):
            raise MixqError("The token is empty, or holds a space or a line break. Copy it again.")


def upload(folder: Path, destination: Destination, card: str | None = None) -> Commit:
    """Uploads `folder`. If `card` is given, it replaces the folder's own."""
    destination.validate()
    record = checkpoint_files(folder)
    if (folder / CARD).is_file():
        card = with_tags(card or read_text(folder / CARD), destination.tags or ())
    commit = upload_contents({name: folder / name for name in record.files}, record, card, destination)
    published = commit.uploads.get(CARD) if commit.url else None
    if isinstance(published, bytes):
        try:
            write_text(folder / CARD, published.decode())  # so that the folder is what was published
        except MixqError:
            warn(f"The upload is complete, but {folder / CARD} is read-only, so it differs from the published card.")
    return commit


def upload_contents(
    contents: Contents, record: Record, card: str | None, destination: Destination, finish: Finish | None = None
) -> Commit:
    refuse_source(destination.repo_id, record)
    return _patiently(partial(_upload, contents, record, card, destination, finish), destination)


def full_name(destination: Destination) -> str:
    """Returns owner/name. If the destination names no owner, it is the token's user."""
    if "/" in destination.repo_id:
        return destination.repo_id
    return _patiently(lambda: f"{HfApi(token=destination.token).whoami()['name']}/{destination.repo_id}", destination)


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


def _repository(api: HfApi, repo_id: str, revision: str | None) -> Repository:
    def fetch(name: str) -> bytes:
        with tempfile.TemporaryDirectory() as cache:  # a cached copy could hide what the user has added since
            return Path(api.hf_hub_download(repo_id, name, revision=revision, cache_dir=cache)).read_bytes()

    return Repository(repo_id, api.list_repo_files(repo_id, revision=revision), fetch)


def _with_licences(api: HfApi, contents: Contents, record: Record, card: str | None) -> tuple[Contents, str | None]:
    """Adds the sources' licence files and metadata that couldn't be fetched when the checkpoint was saved."""
    for repo_id, revision in record.unfetched:
        licences = SideFiles(_repository(api, repo_id, revision), repo_id, {}).legal()
        metadata = inherited_metadata(licences.pop(CARD, b"").decode(errors="replace"))
        contents = {**licences, **contents}
        card = card and merge_cards(card, join_card(metadata, ""))
    return contents, card


def _upload(
    contents: Contents, record: Record, card: str | None, destination: Destination, finish: Finish | None
) -> Commit:
    api = HfApi(token=destination.token)
    revision = destination.revision
    branch = None if revision == "main" else revision
    may_make_branch = branch is not None and not branch.startswith("refs/") and not destination.create_pr
    contents, card = _with_licences(api, contents, record, card)
    if destination.dry_run:
        repo_id = full_name(destination)
    else:
        repo_id = api.create_repo(destination.repo_id, private=destination.private, exist_ok=True).repo_id
    is_new_branch = False
    try:
        # `create_repo` applies `private` only to a new repository, and leaves an existing one public.
        if destination.private and api.repo_info(repo_id).private is False:
            raise MixqError(f"{repo_id} exists and is public. Make it private on the Hub first, or leave private out.")
        there = _repository(api, repo_id, revision)
    except RevisionNotFoundError:
        if not may_make_branch:
            raise
        there = _repository(api, repo_id, None)
        is_new_branch = True
    except RepositoryNotFoundError:
        if not destination.dry_run:
            raise
        there = Repository(repo_id, [], lambda _: b"")
    card = finish(card, there) if card and finish else card
    commit = plan_commit(contents, replace(record, unfetched=[]), card, there, branch, destination.overwrite)
    if destination.dry_run:
        return commit
    if is_new_branch:
        api.create_branch(repo_id, branch=str(branch), exist_ok=True)
    return replace(commit, url=_commit(api, commit, destination))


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
