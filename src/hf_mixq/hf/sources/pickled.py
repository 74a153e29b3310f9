"""pytorch_model.bin. Only tensors are unpickled, so no code in the file runs."""

import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq_spec.errors import MixqError, first_line
from hf_mixq.utils.shards import StoredTensor


@dataclass(frozen=True)
class PickledTensor(StoredTensor):
    def read(self) -> Tensor:
        return _opened(self.file, self.file.stat().st_ctime_ns)[self.key].detach().clone()


@lru_cache(maxsize=1)
def _opened(path: Path, changed: int) -> Any:
    # Files from before torch 1.6 can't be mapped.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def headers(path: Path) -> dict[str, StoredTensor]:
    try:
        tensors = _opened(path, path.stat().st_ctime_ns)
        return {key: PickledTensor(key, tuple(tensor.shape), tensor.dtype, path) for key, tensor in tensors.items()}
    except Exception as error:  # the unpickler and the archive's reader raise errors with no common base
        if "weights_only" in str(error) and "GLOBAL" in str(error):
            raise MixqError(
                f"{path} holds other objects than tensors, and loading those could run code. Save its tensors alone."
            ) from error
        raise MixqError(
            f"{path} is missing or damaged ({first_line(error):.200}). Copy or download it again."
        ) from error
