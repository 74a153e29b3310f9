"""Uploads a checkpoint's folder as one commit."""

import fnmatch
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalTokenNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import validate_repo_id

from hf_mixq.errors import MixqError, first_line, warn
from hf_mixq.formats.checkpoints import visible_files
from hf_mixq.report.model_card import CARD, for_repository, merge_cards, with_tags
from hf_mixq.utils.io import read_text, write_text
from hf_mixq.utils.shards import WEIGHT_FILES

PAUSES = (2.0, 8.0)  # seconds before each further attempt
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

    def validate(self) -> None:
        try:
            validate_repo_id(self.repo_id)
        except HFValidationError as error:
            raise MixqError(f"{self.repo_id!r} is not a repository name. Write it as owner/name.") from error
        # The HTTP library would refuse such a header, and quote the token in its error.
        if isinstance(self.token, str) and not re.fullmatch(r"[!-~]+", self.token):
            raise MixqError("The token is empty, or holds a space or a line break. Copy it again.")


def upload(folder: Path, destination: Destination) -> str:
    destination.validate()
    card = with_tags(read_text(folder / CARD), destination.tags or ()) if (folder / CARD).is_file() else None
    pauses = iter(PAUSES)
    while True:
        try:
            return _upload(folder, card, destination)
        except MixqError:
            raise
        except Exception as error:  # the client wraps some errors, and lets its HTTP library's through
            status = _status(error)
            is_passing = status in (429, 500, 502, 503, 504) or (status is None and not isinstance(error, _LASTING))
            if is_passing and (pause := next(pauses, None)) is not None:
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


def _upload(folder: Path, card: str | None, destination: Destination) -> str:
    api, revision = HfApi(token=destination.token), destination.revision
    try:
        repo_id = api.create_repo(destination.repo_id, private=destination.private, exist_ok=True).repo_id
    except HfHubHTTPError as error:
        if not (destination.create_pr and _status(error) == 403):  # a pull request may go to someone else's repository
            raise
        repo_id = destination.repo_id
    if destination.private and api.repo_info(repo_id).private is False:  # `private` counts only for a new repository
        raise MixqError(f"{repo_id} exists and is public. Make it private on the Hub first, or leave private out.")
    if revision not in (None, "main") and not str(revision).startswith("refs/") and not destination.create_pr:
        api.create_branch(repo_id, branch=str(revision), exist_ok=True)

    contents: dict[str, Path | bytes] = dict(visible_files(folder))
    if card is not None:
        card = for_repository(card, repo_id, None if revision == "main" else revision)
        if published := _published_card(api, repo_id, revision):
            try:
                card = merge_cards(card, published)
            except MixqError as error:
                raise MixqError(f"{repo_id}: the published {error}") from error
        contents[CARD] = card.encode()
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        CommitOperationAdd(*item) for item in contents.items()
    ]
    operations += [
        CommitOperationDelete(name) for name in _published_weights(api, repo_id, revision) if name not in contents
    ]
    commit = api.create_commit(
        repo_id,
        operations,
        commit_message=destination.commit_message or "Upload a checkpoint quantized with hf-mixq",
        commit_description=destination.commit_description,
        revision=revision,
        create_pr=destination.create_pr,
    )
    if card is not None:
        try:
            write_text(folder / CARD, card)  # so that the folder is what was published
        except MixqError:
            warn(f"The upload is complete, but {folder / CARD} is read-only, so it differs from the published card.")
    return str(commit.pr_url or commit.commit_url)


def _published_card(api: HfApi, repo_id: str, revision: str | None) -> str | None:
    with tempfile.TemporaryDirectory() as cache:  # a cached copy could hide what the user has added since
        try:
            path = api.hf_hub_download(repo_id, CARD, revision=revision, cache_dir=cache)
        except (RemoteEntryNotFoundError, RevisionNotFoundError):
            return None
        except Exception as error:
            if _status(error) == 404:
                return None
            raise
        return Path(path).read_text("utf-8-sig", errors="replace")


def _published_weights(api: HfApi, repo_id: str, revision: str | None) -> list[str]:
    """An older model.safetensors left beside new shards would be loaded in their place."""
    try:
        return fnmatch.filter(api.list_repo_files(repo_id, revision=revision), WEIGHT_FILES)
    except HfHubHTTPError as error:
        if _status(error) == 404:
            return []
        raise
