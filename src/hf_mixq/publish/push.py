"""Decides which files of a checkpoint or a family go to which repository."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from hf_mixq.formats import open_checkpoint
from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.publish.card_merge import for_repository, read_card, with_section
from hf_mixq.publish.family import Size, linked_card, members, sizes_at
from hf_mixq.publish.family_state import have_one_source
from hf_mixq.publish.front_page import REPORTS, front_page, recommended
from hf_mixq.publish.hub import Commit, Destination, upload
from hf_mixq.publish.provenance import have_one_base
from hf_mixq.publish.record import DESCRIPTIONS, checkpoint_files
from hf_mixq.spec import MixqError, listing, warn
from hf_mixq.utils import write_text


def push_to_hub(
    folder: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    create_pr: bool = False,
    commit_message: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> str:
    """Check a saved checkpoint, and upload it in one commit.

    Args:
        folder: The checkpoint, or a folder of several sizes. Each of those goes to `repo_id` with its folder's name
            added, as in "owner/name-4.5bpw", except that GGUF files share `repo_id`.
        repo_id: Such as "owner/name". It is made if it is not there.
        private: For a repository that is made now.
        revision: The branch.
        token: By default, the one that `hf auth login` stored.
        create_pr: Open a pull request in place of committing.
        commit_message: In place of ours.
        overwrite: Replace a checkpoint that hf-mixq made from another model.
        dry_run: Change nothing.

    Returns:
        The URL of the commit or the pull request; for several, one a line. After a dry run, the files that would be
        uploaded and deleted.

    Raises:
        MixqError: The checkpoint would not load, it would replace files that are not hf-mixq's, or the Hub refuses it.

    Example:
        >>> hf_mixq.push_to_hub("quantized", "me/Qwen3-8B-4.5bpw", private=True)
    """
    destination = Destination(
        repo_id, private, revision, token, create_pr, commit_message, overwrite=overwrite, dry_run=dry_run
    )
    return "\n".join(map(str, push_folder(Path(folder).expanduser(), destination)))


def push_folder(folder: Path, destination: Destination) -> list[Commit]:
    if folder.is_file():
        raise MixqError(f"{folder} is a file. Give the folder that holds it with its card.")
    if family := members(folder):
        _require_one_model(folder, family)
        return _push_family(family, destination.with_owner())
    open_checkpoint(folder).require_loadable()
    sizes = sizes_at(folder)
    if sizes and sizes[0].label:
        return [_push_together(sizes, destination.with_owner())]
    return [_push_alone(folder, read_card(folder), destination)]


def _push_alone(folder: Path, card: str | None, destination: Destination) -> Commit:
    """Pushes a checkpoint to a repository of its own."""
    record = checkpoint_files(folder)
    commit = upload({name: folder / name for name in record.files}, record, card, destination)
    published = commit.uploads.get(CARD)
    if commit.url and isinstance(published, bytes):
        try:
            write_text(folder / CARD, published.decode())  # so that the folder is what was published
        except MixqError:
            warn(f"The upload is complete, but {folder / CARD} is read-only, so it differs from the published card.")
    return commit


def _push_together(sizes: Sequence[Size], destination: Destination) -> Commit:
    """Pushes sizes to one repository. Their weights go at the top, and each one's card and reports in a folder."""
    shown = recommended(sizes)
    contents: dict[str, Path | bytes] = {}
    front = None
    for size in sizes:
        names = checkpoint_files(size.folder).files
        within = f"{REPORTS}/{size.label}"
        contents |= {f"{within}/{name}" if name in DESCRIPTIONS else name: size.folder / name for name in names}
        if card := read_card(size.folder):
            card = with_section(card, "sizes", "")
            if size is shown:
                front = card
            for name in names.keys() - DESCRIPTIONS:  # licences stay at the top, while the card moves two folders down
                card = card.replace(f"]({quote(name)})", f"](../../{quote(name)})")
            contents[f"{within}/{CARD}"] = for_repository(card, destination.repo_id, destination.branch).encode()
    record = replace(checkpoint_files(shown.folder), files=dict.fromkeys(contents))
    return upload(contents, record, front, destination, partial(front_page, sizes, destination))


def _require_one_model(folder: Path, family: Sequence[Size]) -> None:
    bases = {size.summary["base_model"] for size in family}
    if len(bases) > 1:
        raise MixqError(f"{folder} holds several models: {listing(sorted(bases))}. Push each folder.")
    has_one_base = all(have_one_base(size.summary, family[0].summary) for size in family)
    if not has_one_base or not have_one_source(size.folder for size in family):
        raise MixqError(
            f"The source changed between the sizes in {folder}. Make them all in one command with "
            "--overwrite, or push each folder."
        )


def _push_family(family: Sequence[Size], destination: Destination) -> list[Commit]:
    """Pushes the sizes that can share a repository to one. Each other gets its own, named after its folder."""
    together = [size for size in family if size.label]
    if len({size.label for size in together}) < len(together):
        raise MixqError("Two of the files have the same name, and one would replace the other. Remove a size.")
    for size in family:
        open_checkpoint(size.folder).require_loadable()

    def place(size: Size, dry_run: bool = False) -> Destination:
        suffix = "" if size.label else "-" + re.sub(r"[^A-Za-z0-9._]+", "-", size.folder.name)
        return replace(destination, repo_id=destination.repo_id + suffix, dry_run=dry_run)

    def push(size: Size, there: Destination) -> Commit:
        if size.label:
            return _push_together(together, there)
        card = linked_card(family, size, lambda other: place(other).url("tree").removesuffix("/tree/main"))
        return _push_alone(size.folder, card, there)

    # The sizes that share a repository are pushed in one commit, so only the first of them is listed in `pushed`.
    pushed = [size for size in family if size not in together[1:]]
    # Several repositories get a dry run first, so that a refusal for any of them comes before the first upload.
    if destination.dry_run or len(pushed) > 1:
        planned = [push(size, place(size, dry_run=True)) for size in pushed]
        if destination.dry_run:
            return planned
    commits: list[Commit] = []
    for size in pushed:
        try:
            commits.append(push(size, place(size)))
        except MixqError as error:
            raise MixqError(f"{error}{f' Published before it: {listing(commits)}.' if commits else ''}") from error
    return commits
