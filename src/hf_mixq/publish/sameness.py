"""Tells whether two saved checkpoints are one model. Reports can be equal where weights are not, so it reads those."""

from pathlib import Path

import numpy as np
import torch

from hf_mixq.publish.record import Record, is_weights, read_record
from hf_mixq_spec.errors import MixqError
from hf_mixq.formats.common.checkpoint import REPORTS
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.hf.sources.side_files import CARD, GENERATION
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.utils.shards import read_headers


def is_same_model(first: Path, second: Path) -> bool:
    """They may be split into other shards, and have other cards and settings for generation."""
    ours, theirs = (read_record(LocalFolder(folder), folder) or Record() for folder in (first, second))

    def described(folder: Path, record: Record) -> object:
        digests = {name: digest for name, digest in record.files.items() if digest and name not in (CARD, GENERATION)}
        return digests, LocalFolder(folder).read(REPORTS[-1])

    def weights(folder: Path, record: Record) -> list[Path]:
        return [folder / name for name in record.files if is_weights(name) and not name.endswith(".json")]

    try:
        is_alike = described(first, ours) == described(second, theirs)
        return is_alike and _have_same_tensors(weights(first, ours), weights(second, theirs))
    except MixqError:  # a damaged file
        return False


def _have_same_tensors(first: list[Path], second: list[Path]) -> bool:
    if first[0].suffix == second[0].suffix == ".gguf":
        one, other = (GgufModel.open(files[0]).tensors for files in (first, second))
        return one.keys() == other.keys() and all(np.array_equal(one[key].read(), other[key].read()) for key in one)
    ours, theirs = read_headers(first), read_headers(second)
    return ours.keys() == theirs.keys() and all(
        torch.equal(*(tensors[key].read().flatten().view(torch.uint8) for tensors in (ours, theirs))) for key in ours
    )
