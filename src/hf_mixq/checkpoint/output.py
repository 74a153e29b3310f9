"""The folder that a checkpoint is written to. Whenever a run stops, it holds the old model whole, or the new one."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from hf_mixq.errors import MixqError
from hf_mixq.formats.checkpoints import CONFIG, REPORTS
from hf_mixq.formats.gguf import GGUF_FILES
from hf_mixq.sources.origin import is_one_of
from hf_mixq.utils.gguf_files import part_names
from hf_mixq.utils.io import remove, remove_leftovers, require_writable, scratch_path
from hf_mixq.utils.shards import WEIGHT_FILES

_OWN_FILES = (CONFIG, WEIGHT_FILES, GGUF_FILES, *REPORTS)  # a user's own GGUF files, such as a projector, stay
# What loaders pick up beside the weights. The names are exact enough to spare a user's notes and scripts.
_SIDE_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "spiece.model", "sentencepiece*.model", "*.tiktoken"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates", "*processor_config.json"),
    *("generation_config.json", "quantiz*_config.json", "adapter_config.json", "adapter_model.*"),
    *("pytorch_model*.bin", "pytorch_model.bin.index.json", "consolidated*.safetensors", "params.json"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py"),
)
_LOCK, _PREVIOUS, _ALL_MOVED = ".hf-mixq.lock", ".previous-model", ".all-moved"


def holds_model(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "pytorch_model*.bin", GGUF_FILES))


def require_output(folder: Path, source: Path | None, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise MixqError(f"{folder} is a file. Give a folder.")
    if source is not None and source.exists() and folder.exists() and folder.samefile(source):
        raise MixqError(f"{folder} is the source model, which is never overwritten. Choose another folder.")
    if (holds_model(folder) or (folder / _PREVIOUS).exists()) and not overwrite:
        raise MixqError(f"{folder} already holds a model. Choose another folder, or pass overwrite=True (--overwrite).")
    require_writable(folder)


@contextmanager
def new_checkpoint(folder: Path, overwrite: bool, same_model: bool = False) -> Iterator[Path]:
    """A folder to fill. Its files reach `folder` only if all goes well. Files that are no part of a model stay."""
    place = folder.resolve()
    remove_leftovers(place.parent)
    remove_leftovers(place)
    in_place = place.exists() and not (holds_model(place) and _can_move(place))
    with scratch_path(place if in_place else place.parent, folder) as draft:
        draft.mkdir()
        yield draft
        if not place.exists():
            try:
                draft.rename(place)
                return
            except OSError:
                if not place.exists():  # otherwise another run has just made it
                    raise
        with ExitStack() as held:
            held.callback(remove, place / _LOCK)
            held.enter_context(FileLock(place / _LOCK))
            _restore(place)
            if (is_taken := holds_model(place)) and not overwrite:
                raise MixqError(f"Another run has saved a model to {folder} meanwhile. Save to another folder.")
            stale = (*_OWN_FILES, *(_SIDE_FILES if is_taken and not same_model else ()))
            if in_place or not _swap(draft, place, stale):
                _move_in(draft, place, stale)


def _can_move(folder: Path) -> bool:
    is_in_use = Path.cwd().is_relative_to(folder) or os.path.ismount(folder)
    return not is_in_use and os.access(folder.parent, os.W_OK)


def _swap(draft: Path, folder: Path, stale: tuple[str, ...]) -> bool:
    """Gives the draft the user's own files, and lets the two folders change places. False if the system can't."""
    own = [path for path in folder.iterdir() if path.name != _LOCK and not is_one_of(path.name, stale)]
    links = {path: draft / path.name for path in own if not (draft / path.name).exists()}
    try:
        for path, link in links.items():
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, link, symlinks=True, copy_function=os.link)
            else:
                os.link(path, link, follow_symlinks=False)
        shutil.copymode(folder, draft)
        if _exchange(draft, folder):
            return True
    except OSError:  # some file systems have no hard links
        pass
    for link in links.values():
        remove(link)
    return False


def _exchange(first: Path, second: Path) -> bool:
    """One atomic step, which Python's `os` lacks. Windows and most network file systems have none."""
    system, one, other = None if os.name == "nt" else ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    here, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS
    if system and sys.platform == "darwin":
        return bool(system.renamex_np(one, other, swap) == 0)
    return system is not None and hasattr(system, "renameat2") and system.renameat2(here, one, here, other, swap) == 0


def _is_entry(name: str) -> bool:
    """Loaders start from config.json, or from a GGUF model's first file."""
    return name == CONFIG or (is_one_of(name, [GGUF_FILES]) and name == part_names(name)[0])


def _move_in(draft: Path, folder: Path, stale: tuple[str, ...]) -> None:
    """Nothing loads without its entry file, so it leaves first and arrives last. Until then the old files are kept."""
    new, previous = {path.name for path in draft.iterdir()}, folder / _PREVIOUS
    old = [path for path in folder.iterdir() if path.name in new or is_one_of(path.name, stale)]
    previous.mkdir()
    try:
        for path in sorted(old, key=lambda path: not _is_entry(path.name)):
            os.replace(path, previous / path.name)
        (previous / _ALL_MOVED).write_text("\n".join(new), "utf-8")
        for name in sorted(new, key=_is_entry):
            os.replace(draft / name, folder / name)
    finally:
        _restore(folder)


def _restore(folder: Path) -> None:
    """Undoes a `_move_in` that was cut short, and clears up after one that was not."""
    if not (previous := folder / _PREVIOUS).exists():
        return
    if not any(map(_is_entry, os.listdir(folder))):
        if (marker := previous / _ALL_MOVED).exists():
            for name in set(marker.read_text("utf-8").splitlines()) & set(os.listdir(folder)):
                remove(folder / name)
            marker.unlink()
        for path in sorted(previous.iterdir(), key=lambda path: _is_entry(path.name)):
            os.replace(path, folder / path.name)
    remove(previous)
