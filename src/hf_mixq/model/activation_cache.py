"""Holds activations on their device while there is room, then in host memory, then in a file."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from hf_mixq.errors import MixqError
from hf_mixq.model.offload import free_bytes

HOST_BYTES = 256 << 20  # the operating system's page cache serves the rest at nearly the same speed
_FREE_SHARE = 4
_HOST = torch.device("cpu")


class CachedTensor:
    """One stored tensor. Its room is given back when the last reference goes."""

    def __init__(self, fetch: Callable[[], Tensor], release: Callable[[], None]) -> None:
        self.get = fetch
        weakref.finalize(self, release)


class ActivationCache:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._room: dict[torch.device, int] = {}
        self._file: IO[bytes] | None = None
        self._end = 0
        self._holes: dict[int, list[int]] = defaultdict(list)

    def put(self, tensor: Tensor) -> CachedTensor:
        """The caller must not change `tensor`, or what `CachedTensor.get` returns, in place."""
        tensor = tensor.detach().contiguous()
        for device in (tensor.device, _HOST):
            if device not in self._room:
                share = free_bytes(device) // _FREE_SHARE
                self._room[device] = min(share, HOST_BYTES) if device == _HOST else share
            if tensor.nbytes <= self._room[device]:
                return self._keep(tensor.to(device))
        return self._spill(tensor.cpu())

    def _keep(self, tensor: Tensor) -> CachedTensor:
        room, device, size = self._room, tensor.device, tensor.nbytes
        room[device] -= size
        return CachedTensor(lambda: tensor, lambda: room.update({device: room[device] + size}))

    def _spill(self, tensor: Tensor) -> CachedTensor:
        size, shape, dtype = tensor.nbytes, tensor.shape, tensor.dtype
        holes = self._holes[size]
        if not holes:
            holes.append(self._end)
            self._end += size
        offset = holes.pop()
        try:
            # The file has no name, so even a killed process leaves nothing behind.
            file = self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            file.seek(offset)
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
            file.flush()
        except OSError as error:
            raise MixqError(
                f"Could not store activations in {self._folder or tempfile.gettempdir()}: {error.strerror}. "
                "Make room, set cache_dir to a larger disk, or lower num_samples."
            ) from error

        def fetch() -> Tensor:
            raw = torch.empty(size, dtype=torch.uint8)
            file.seek(offset)
            file.readinto(raw.numpy().data)  # type: ignore[attr-defined]
            return raw.view(dtype).view(shape)

        return CachedTensor(fetch, lambda: holes.append(offset))
