"""Writes a checkpoint's folder so that, whenever a run stops, no model is lost and no mix of two can be loaded."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock

from hf_mixq.formats import open_checkpoint, weight_file
from hf_mixq.formats.common.format import Format
from hf_mixq.hf.sources.folders import LocalFolder, MemoryFolder
from hf_mixq.hf.sources.side_files import CARD, CONFIG, GENERATION, Folder, SideFiles, licence_names
from hf_mixq.publish.card_merge import merge_cards, read_card, split_card
from hf_mixq.publish.record import (
    DESCRIPTIONS,
    RECORD,
    Record,
    differing_files,
    is_weights,
    replaceable,
    tokenizer_files,
)
from hf_mixq.spec import MixqError, note
from hf_mixq.spec.reports import REPORT_FILE, REPORTS
from hf_mixq.utils import LazyTensor, file_digest, read_text, scratch_path, write_files
from hf_mixq.utils.io import remove, remove_leftovers, require_writable

_LOCK = ".hf-mixq.lock"
_PREVIOUS = ".previous-model"  # holds the old files while the new ones are moved in
# This marker file appears in `_PREVIOUS` once all the old files have been moved there. It lists the new files.
_ALL_MOVED = ".all-moved"


def _holds_model(folder: Path) -> bool:
    """Tells whether `folder` holds a model that hf-mixq saved."""
    return any(is_weights(name) and (folder / name).exists() for name in Record.at(folder).files)


def require_output(folder: Path, sources: Iterable[Path], overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise MixqError(f"{folder} is a file. Give a folder.")
    if folder.exists() and any(source.exists() and folder.samefile(source) for source in sources):
        raise MixqError(f"{folder} is the source model, which is never overwritten. Choose another folder.")
    if (_holds_model(folder) or (folder / _PREVIOUS).exists()) and not overwrite:
        raise MixqError(f"{folder} already holds a model. Choose another folder, or pass overwrite=True (--overwrite).")
    split_card(read_card(folder) or "")  # refuses a broken card now, since saving will merge it with ours
    require_writable(folder)


def kept_files(format: type[Format], side_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the side files that are saved in this format. Licences, the card and the reports always are."""
    kept = (*format.side_files(side_files), *licence_names(side_files), *DESCRIPTIONS)
    return {name: data for name, data in side_files.items() if name in kept}


def require_clear_way(folder: Path, format: type[Format], side_files: Mapping[str, bytes]) -> None:
    """Refuses, before the long work, a folder with files in it that would make saving fail afterwards."""
    if not (folder / _PREVIOUS).exists():
        files = kept_files(format, {**side_files, CONFIG: b""})
        _replaceable(folder, MemoryFolder(files), [*files, *DESCRIPTIONS])


def _replaceable(folder: Path, new: Folder, names: Collection[str]) -> set[str]:
    for name in names:
        above = [folder / parent for parent in Path(name).parents[:-1]]
        blocking = [path for path in above if path.is_symlink() or path.is_file()]  # a link leads out of the folder
        if blocking or (folder / name).is_dir():
            raise MixqError(
                f"{[*blocking, folder / name][0]} is in the way of {name}. Move it, or choose another folder."
            )
    return replaceable(LocalFolder(folder), Record.at(folder), new, names, folder)


@contextmanager
def new_checkpoint(folder: Path, overwrite: bool, about: Record) -> Iterator[Path]:
    """Yields a folder to fill. Its files reach `folder` only if all goes well. Files that hf-mixq didn't save stay."""
    place = folder.resolve()
    remove_leftovers(place.parent)
    with scratch_path(place if place.exists() else place.parent, folder) as draft:
        draft.mkdir()
        yield draft
        files = {
            name: None if is_weights(name) or name in REPORTS else file_digest(draft / name) for name in _files(draft)
        }
        (draft / RECORD).write_bytes(replace(about, files=files).to_bytes())
        if not place.exists():
            try:
                draft.rename(place)
                return
            except OSError:
                if not place.exists():  # otherwise another run has just made it
                    raise
        with ExitStack() as stack:
            stack.callback(remove, place / _LOCK)
            stack.enter_context(FileLock(place / _LOCK))
            _restore(place)
            if _holds_model(place):
                if _is_same_model(place, draft):
                    _keep_tokenizer(place, draft)
                elif not overwrite:
                    raise MixqError(
                        f"{folder} already holds a model. Another run has saved it there. Choose another folder, or "
                        "pass overwrite=True (--overwrite)."
                    )
            old = _replaceable(folder, LocalFolder(draft), [*files, RECORD])
            _carry_edits_over(place, draft, old)
            _move_in(draft, place, old)


def _is_same_model(folder: Path, draft: Path) -> bool:
    """Compares two saved checkpoints down to their weights, since reports can be equal where the weights are not.

    They may differ in their sharding, their cards and their settings for generation.
    """

    def described(path: Path) -> object:
        files = Record.at(path).files
        digests = {name: digest for name, digest in files.items() if digest and name not in (CARD, GENERATION)}
        return digests, LocalFolder(path).read(REPORT_FILE)

    def bits(tensor: LazyTensor) -> torch.Tensor:
        return tensor.read().flatten().view(torch.uint8)

    if described(folder) == described(draft):
        with suppress(MixqError):  # a damaged file
            old = open_checkpoint(folder).model.tensors
            new = open_checkpoint(draft).model.tensors
            return old.keys() == new.keys() and all(bits(old[key]).equal(bits(new[key])) for key in old)
    return False


def _keep_tokenizer(folder: Path, draft: Path) -> None:
    """Copies the tokenizer that is in `folder` into the draft, for when the same model is saved there again.

    A user's program may have changed the tokenizer and saved it beside the model. Saving again must not undo that.
    """
    there = LocalFolder(folder)
    with suppress(MixqError):  # a broken tokenizer is replaced
        if tokenizer_files(LocalFolder(draft)) and SideFiles(there, "", {}).vocabulary():
            write_files(draft, tokenizer_files(there, is_strict=True))


def _carry_edits_over(folder: Path, draft: Path, old: Collection[str]) -> None:
    """The user's part of the card goes into the new one. Any other file that they have edited is kept as a copy."""
    there = LocalFolder(folder)
    record = Record.at(folder)
    edited = {name for name in old if record.was_edited(name, there)}
    card = read_card(draft)
    if card and CARD in old:
        (draft / CARD).write_text(merge_cards(card, read_text(folder / CARD)), "utf-8")
        edited.discard(CARD)
    for name in sorted(differing_files(there, LocalFolder(draft), edited)):
        copy = f"{name}.bak"
        numbers = itertools.count(1)
        while os.path.lexists(folder / copy):
            copy = f"{name}.{next(numbers)}.bak"
        write_files(draft, {copy: (folder / name).read_bytes()})
        note(f"{name} was edited since it was saved, so it is kept as {copy}.")


def _files(folder: Path) -> list[str]:
    return [
        path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file() or path.is_symlink()
    ]


def _is_entry(name: str) -> bool:
    """Tells whether `name` is the file that loaders open first."""
    file = weight_file(name)
    return name == (file.needs[0] if file and file.label else CONFIG)


def _move(name: str, source: Path, target: Path) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    os.replace(source / name, target / name)
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):  # rmdir fails if the folder still has files
            (source / parent).rmdir()


def _move_in(draft: Path, folder: Path, old: Collection[str]) -> None:
    """Replaces the files one by one, and keeps the old ones until the end.

    Nothing loads without its entry file, such as config.json. So the old entry file leaves first and
    the new one arrives last, and a mix of the two models can never be loaded.
    """
    new = _files(draft)
    previous = folder / _PREVIOUS
    previous.mkdir()
    try:
        for name in sorted(old, key=lambda name: not _is_entry(name)):
            _move(name, folder, previous)
        (draft / _ALL_MOVED).write_text("\n".join(new), "utf-8")
        _move(_ALL_MOVED, draft, previous)
        for name in sorted(new, key=_is_entry):
            _move(name, draft, folder)
    finally:
        _restore(folder)


def _restore(folder: Path) -> None:
    """Undoes a `_move_in` that was cut short, and clears up after one that was not."""
    previous = folder / _PREVIOUS
    if not previous.exists():
        return
    marker = previous / _ALL_MOVED
    new = marker.read_text("utf-8").splitlines() if marker.exists() else []
    if not new or not all((folder / name).exists() for name in new):
        for name in new:
            remove(folder / name)
        marker.unlink(missing_ok=True)
        for name in sorted(_files(previous), key=_is_entry):
            _move(name, previous, folder)
    # The folder is renamed before it is deleted. If a deletion in place were cut short, the next call would take what
    # is left for old files to restore.
    with scratch_path(folder, previous) as bin_:
        previous.rename(bin_)
