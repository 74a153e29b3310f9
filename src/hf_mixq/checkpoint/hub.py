"""Uploads a checkpoint's folder as one commit.

`HfApi.upload_folder` would make several commits, and refuses a pull request on a branch.
"""

import fnmatch
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError, LocalTokenNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from hf_mixq.errors import MixqError, first_line, warn
from hf_mixq.formats.checkpoints import CONFIG, visible_files
from hf_mixq.report.card_merge import CARD, for_repository, merge_cards, with_tags
from hf_mixq.utils.gguf_files import whole_name
from hf_mixq.utils.io import read_text, write_text
from hf_mixq.utils.shards import WEIGHT_FILES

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

    def validate(self) -> None:
        try:
            validate_repo_id(self.repo_id)
        except HFValidationError as error:
            raise MixqError(f"{self.repo_id!r} is not a repository name. Write it as owner/name.") from error
        # The HTTP library would refuse such a header, and quote the token in its error.
        if isinstance(self.token, str) and not re.fullmatch(r"[!-~]+", self.token):
            raise MixqError("The token is empty, or holds a space or a line break. Copy it again.")


def upload(
    folder: Path, destination: Destination, card: str | None = None, beside: Mapping[str, Path | bytes] | None = None
) -> str:
    """`card` stands in for the folder's, and `beside` are further files of the commit."""
    destination.validate()
    if (folder / CARD).is_file():
        card = with_tags(card or read_text(folder / CARD), destination.tags or ())
    return _patiently(partial(_upload, folder, card, beside or {}, destination), destination)


def full_name(destination: Destination) -> str:
    """With its owner, who is the token's if the name has none."""
    if "/" in destination.repo_id:
        return destination.repo_id
    return _patiently(lambda: f"{HfApi(token=destination.token).whoami()['name']}/{destination.repo_id}", destination)


def _patiently(request: Callable[[], str], destination: Destination) -> str:
    pauses = iter(PAUSES)
    while True:
        try:
            return request()
        except MixqError:
            raise
        except Exception as error:  # the client wraps some errors, and lets its HTTP library's through
            status = _status(error)
            if (status == 429 or _is_unanswered(error)) and (pause := next(pauses, None)) is not None:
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
    """True if the Hub may or may not have done what was asked."""
    return status >= 500 if (status := _status(error)) else not isinstance(error, _LASTING)


def _upload(folder: Path, card: str | None, beside: Mapping[str, Path | bytes], destination: Destination) -> str:
    api, revision = HfApi(token=destination.token), destination.revision
    repo_id = api.create_repo(destination.repo_id, private=destination.private, exist_ok=True).repo_id
    if destination.private and api.repo_info(repo_id).private is False:  # `private` counts only for a new repository
        raise MixqError(f"{repo_id} exists and is public. Make it private on the Hub first, or leave private out.")
    if revision not in (None, "main") and not str(revision).startswith("refs/") and not destination.create_pr:
        api.create_branch(repo_id, branch=str(revision), exist_ok=True)

    published = api.list_repo_files(repo_id, revision=revision)
    contents: dict[str, Path | bytes] = {**beside, **visible_files(folder)}
    if card is not None:
        card = for_repository(card, repo_id, None if revision == "main" else revision)
        if CARD in published:
            with tempfile.TemporaryDirectory() as cache:  # a cached copy could hide what the user has added since
                path = Path(api.hf_hub_download(repo_id, CARD, revision=revision, cache_dir=cache))
                try:
                    card = merge_cards(card, path.read_text("utf-8", errors="replace"))
                except MixqError as error:
                    raise MixqError(f"{repo_id}: the published {error}") from error
        contents[CARD] = card.encode()
    # An older model.safetensors left beside new shards would be loaded in their place.
    stale = [name for name in fnmatch.filter(published, WEIGHT_FILES) if name not in contents]
    if CONFIG not in contents:  # GGUF files of other sizes may share the repository
        models = {whole_name(name) for name in contents if name.endswith(".gguf")}
        stale = [name for name in published if whole_name(name) in models and name not in contents]
    try:
        commit = api.create_commit(
            repo_id,
            [*(CommitOperationAdd(*item) for item in contents.items()), *map(CommitOperationDelete, stale)],
            commit_message=destination.commit_message or "Upload a checkpoint quantized with hf-mixq",
            commit_description=destination.commit_description,
            revision=revision,
            create_pr=destination.create_pr,
        )
    except Exception as error:
        if destination.create_pr and _is_unanswered(error):  # another attempt could open a second pull request
            raise MixqError(
                f"The Hub did not confirm the pull request ({first_line(error):.160}). It may be open all the same: "
                f"look at {api.endpoint}/{repo_id}/discussions before you push again. The local files are whole."
            ) from error
        raise
    if card is not None:
        try:
            write_text(folder / CARD, card)  # so that the folder is what was published
        except MixqError:
            warn(f"The upload is complete, but {folder / CARD} is read-only, so it differs from the published card.")
    return str(commit.pr_url or commit.commit_url)
