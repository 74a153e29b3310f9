"""Holds activations on their device while there is room, then in host memory, then in a file."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from hf_mixq.spec import MixqError
from hf_mixq.utils.devices import free_bytes, trim_heap

SPARING_BYTES = 256 << 20  # the cap on activations in host memory, if weights are offloaded to disk
_FREE_SHARE = 4
_TRIM_BYTES = 128 << 20
_HOST = torch.device("cpu")


class CachedTensor:
    """Refers to a stored tensor. Its space in the cache is freed when the last reference goes."""

    def __init__(self, fetch: Callable[[], Tensor], release: Callable[[], None], like: Tensor) -> None:
        self._fetch = fetch
        self.nbytes = like.nbytes
        self.shape = like.shape
        self.dtype = like.dtype
        weakref.finalize(self, release)

    def get(self) -> Tensor:
        return self._fetch()


class ActivationCache:
    def __init__(self, folder: Path | None = None, reserve: int = 0, is_sparing: bool = False) -> None:
        """Leaves `reserve` bytes free on each device for computing. `is_sparing` caps host use at `SPARING_BYTES`."""
        self._folder = folder
        self._reserve = reserve
        self._is_sparing = is_sparing
        self._room: dict[torch.device, int] = {}
        self._file: IO[bytes] | None = None
        self._end = 0  # the offset at which the file ends
        self._untrimmed = 0  # bytes stored on the host since the heap was last trimmed
        self._holes: dict[int, list[int]] = defaultdict(list)  # by size: offsets of free space in the file

    def put(self, tensor: Tensor) -> CachedTensor:
        """Stores a tensor. The caller must not change it in place afterwards, nor what `CachedTensor.get` returns."""
        tensor = tensor.detach().contiguous()
        device = self._place(tensor.device, tensor.nbytes)
        return self._spill(tensor.cpu()) if device is None else self._keep(tensor.to(device))

    def table(self, rows: int, width: int, device: torch.device) -> Tensor:
        """Returns an uninitialized fp32 matrix, whose rows can be read in any order."""
        size = 4 * rows * width
        place = self._place(device, size)
        if place is not None:
            self._room[place] -= size
            table = torch.empty(rows, width, device=place)
            weakref.finalize(table, self._give_back, place, size)
            return table
        with self._writing(), tempfile.TemporaryFile(dir=self._folder) as file:
            # Writing zeros makes a full disk raise here. With a sparse file, it would kill the process later.
            file.writelines(bytes(4 * width) for _ in range(rows))
            file.flush()
            return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(rows, width)))

    def _place(self, wanted: torch.device, size: int) -> torch.device | None:
        for device in (wanted, _HOST):
            if device not in self._room:
                free = free_bytes(device)
                most = SPARING_BYTES if device == _HOST and self._is_sparing else free - self._reserve
                self._room[device] = max(min(free // _FREE_SHARE, most), 0)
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

    def _keep(self, tensor: Tensor) -> CachedTensor:
        room = self._room
        device, size = tensor.device, tensor.nbytes
        room[device] -= size
        if device == _HOST:
            self._untrimmed += size
        if self._untrimmed > _TRIM_BYTES:
            self._untrimmed = 0
            trim_heap()
        return CachedTensor(lambda: tensor, lambda: room.update({device: room[device] + size}), tensor)

    def _spill(self, tensor: Tensor) -> CachedTensor:
        size, shape, dtype = tensor.nbytes, tensor.shape, tensor.dtype
        holes = self._holes[size]
        if not holes:
            holes.append(self._end)
            self._end += size
        offset = holes.pop()
        with self._writing():
            # The file has no name, so even a killed process leaves nothing behind.
            file = self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            file.seek(offset)
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
            file.flush()

        def fetch() -> Tensor:
            raw = torch.empty(size, dtype=torch.uint8)
            file.seek(offset)
            file.readinto(raw.numpy().data)  # type: ignore[attr-defined]
            return raw.view(dtype).view(shape)

        return CachedTensor(fetch, lambda: holes.append(offset), tensor)
