"""Hashes a model's weights, to identify it when publishing, and the code that runs it, for the cache's key."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.key_mapping import is_pooler
from hf_mixq.hf.model.offload import read_pieces
from hf_mixq.hf.model.structure import is_other_sense, is_tower
from hf_mixq.quant.scheme import piece_size
from hf_mixq.utils import file_digest, fingerprint

_LIBRARIES = ("builtins", "abc", "typing", "torch", "transformers", "hf_mixq")


class WeightsDigest:
    """Hashes the language model's weights, regardless of its folder's name and the class or dtype that loaded it."""

    def __init__(self) -> None:
        self._checksums: Counter[str] = Counter()

    @classmethod
    def of(cls, model: nn.Module) -> str:
        digest = cls()
        for key, _ in model.named_parameters():
            for piece in read_pieces(model, key):
                digest.add(key, piece)
        return str(digest)

    def add(self, key: str, values: Tensor) -> None:
        """Takes a parameter, or a piece of one.

        It sums the bit patterns at the precision that bf16 and fp16 share, so that the loading dtype doesn't matter.
        """
        if values.is_floating_point() and not (is_other_sense(key) or is_tower(key) or is_pooler(key)):
            pieces = values.detach().flatten().split(piece_size(values))
            self._checksums[key] += sum(int(piece.bfloat16().half().view(torch.int16).sum()) for piece in pieces)

    def __str__(self) -> str:
        return fingerprint(sorted(self._checksums.values()))[:16]


def code_digest(model: nn.Module, side_files: Mapping[str, bytes]) -> str:
    """Hashes the code that came with the model, and the files of any classes that the user wrote."""
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in side_files.items() if name.endswith(".py")}
    classes = {parent for module in model.modules() for parent in type(module).__mro__}
    for kind in classes:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if file and kind.__module__.partition(".")[0] not in _LIBRARIES and os.path.isfile(file):
            digests[kind.__qualname__] = file_digest(Path(file))
    return fingerprint(digests)
