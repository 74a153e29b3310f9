"""Which split of a dataset is read, and which files belong to it."""

import re
from collections.abc import Container, Sequence
from pathlib import Path

from hf_mixq.errors import listing, warn

_NAMES = {"train": ("train", "training"), "test": ("test", "validation", "valid", "val", "dev", "eval")}
# train, train-00000-of-00002, wiki.train and c4-train.00001, but not train_robbery.
_SHARD = re.compile(rf"(?:.*[._ -])?({'|'.join(_NAMES['train'] + _NAMES['test'])})(?:[._ -]?\d[\w.-]*)?")


def choose_split(available: Container[str | None], split: str) -> str | None:
    """The dataset's own name for "train" or "test", if it has one."""
    return next((name for name in _NAMES[split] if name in available), None)


def files_of_split(folder: Path, files: Sequence[Path], split: str) -> list[Path]:
    """All files, unless some are named after the split: calibrating on test files would spoil the evaluation."""
    splits = {path: _split_of(path.relative_to(folder)) for path in files}
    chosen = choose_split(set(splits.values()), split)
    if chosen is None:
        return list(files)
    if others := [path.name for path, name in splits.items() if name is None]:
        warn(f"Only the {chosen} files of {folder} are read, not {listing(others, 3)}. Rename them to have all read.")
    return [path for path, name in splits.items() if name == chosen]


def _split_of(path: Path) -> str | None:
    matches = (_SHARD.fullmatch(part.lower()) for part in path.with_suffix("").parts)
    return next((match[1] for match in matches if match), None)
