"""Holds activations on their device while there is room, then in host memory, then in a file."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from hf_mixq.spec import MixqError
from hf_mixq.utils.devices import free_bytes, trim_heap

SPARING_BYTES = 256 << 20  # the cap on activations in host memory, if weights are offloaded to disk
FREE_SHARE = 4
_TRIM_BYTES = 128 << 20
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class CachedTensor:
    """Refers to a stored tensor. Its space in the cache is freed when the last reference goes."""

    get: Callable[[], Tensor]
    shape: torch.Size
    nbytes: int


class ActivationCache:
    def __init__(self, folder: Path | None = None, reserve: int = 0, is_sparing: bool = False) -> None:
        """Leaves `reserve` bytes free on each device for computing. `is_sparing` caps host use at `SPARING_BYTES`."""
        self._folder = folder
        self._reserve = reserve
        self._is_sparing = is_sparing
        self._room: dict[torch.device, int] = {}
        self._untrimmed = 0  # bytes stored on the host since the heap was last trimmed
        self._holes: dict[int, list[int]] = defaultdict(list)  # by size: offsets of free space in the file

    def put(self, tensor: Tensor) -> CachedTensor:
        """Stores a tensor. The caller must not change it in place afterwards, nor what `CachedTensor.get` returns."""
        tensor = tensor.detach().contiguous()
        device = self._place(tensor.device, tensor.nbytes)
        if device is None:
            return self._spill(tensor.cpu())
        kept = self._keep(tensor.to(device))
        return CachedTensor(lambda: kept, kept.shape, kept.nbytes)

    def table(self, rows: int, width: int, like: Tensor) -> Tensor:
        """Returns an uninitialized matrix of `like`'s type, whose rows can be read in any order.

        That is many times slower from the host, so a table may take all of an accelerator's memory but the reserve.
        """
        row_bytes = like.itemsize * width
        if not like.is_cpu and rows * row_bytes + self._reserve <= free_bytes(like.device):
            return like.new_empty(rows, width)
        place = self._place(like.device, rows * row_bytes)
        if place is not None:
            return self._keep(like.new_empty(rows, width, device=place))
        with self._writing(), tempfile.TemporaryFile(dir=self._folder) as file:
            # Writing zeros makes a full disk raise here. With a sparse file, it would kill the process later.
            file.writelines(bytes(row_bytes) for _ in range(rows))
            file.flush()
            return torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=(rows, row_bytes))).view(like.dtype)

    def _place(self, wanted: torch.device, size: int) -> torch.device | None:
        """Returns `wanted` if it has room for `size` bytes, or else the host if that has, or else None."""
        for device in (wanted, _HOST):
            if device not in self._room:
                free = free_bytes(device)
                most = SPARING_BYTES if device == _HOST and self._is_sparing else free - self._reserve
                self._room[device] = max(min(free // FREE_SHARE, most), 0)
            if size <= self._room[device]:
                return device
        return None

    def _give_back(self, device: torch.device, size: int) -> None:
        self._room[device] += size

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MixqError(
                f"Could not store activations in {self._folder or tempfile.gettempdir()}: {error.strerror}. "
                "Make room, set cache_dir to a larger disk, or lower num_samples."
            ) from error

    def _keep(self, tensor: Tensor) -> Tensor:
        """Counts the tensor against its device's room for as long as it lives."""
        self._room[tensor.device] -= tensor.nbytes
        weakref.finalize(tensor, self._give_back, tensor.device, tensor.nbytes)
        if tensor.is_cpu:
            self._untrimmed += tensor.nbytes
        if self._untrimmed > _TRIM_BYTES:
            self._untrimmed = 0
            trim_heap()
        return tensor

    @cached_property
    def _file(self) -> IO[bytes]:
        # The file has no name, so even a killed process leaves nothing behind.
        return tempfile.TemporaryFile(dir=self._folder)

    def _spill(self, tensor: Tensor) -> CachedTensor:
        holes = self._holes[tensor.nbytes]
        with self._writing():
            offset = self._file.seek(holes.pop()) if holes else self._file.seek(0, os.SEEK_END)
            self._file.write(_bytes_of(tensor))
            self._file.flush()
        cached = CachedTensor(partial(self._fetch, offset, tensor.shape, tensor.dtype), tensor.shape, tensor.nbytes)
        weakref.finalize(cached.get, holes.append, offset)
        return cached

    def _fetch(self, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(offset)
        self._file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
