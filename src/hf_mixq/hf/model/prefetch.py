"""Reads the next block's bytes from the source's files while this block is worked on.

They go no further than the system's file cache, so they take no memory that the system can't reclaim.
"""

import functools
import json
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from hf_mixq.utils import StoredTensor
from hf_mixq.utils.devices import free_bytes

_PIECE = 1 << 20
_FREE_SHARE = 4  # a block larger than the free memory divided by this would push the present one out of the cache


class Prefetcher:
    def __init__(self, by_block: Mapping[int, Sequence[StoredTensor]]) -> None:
        """`by_block` has the tensors, as they lie in safetensors files, of the blocks that are read from those."""
        self._by_block = by_block
        self._last = -1
        self._thread: threading.Thread | None = None

    def after(self, index: int) -> None:
        """Starts on the block that follows `index`, in the direction that the pass goes."""
        if index == self._last:
            return
        tensors = self._by_block.get(index - 1 if index == self._last - 1 else index + 1, ())
        self._last = index
        is_busy = self._thread is not None and self._thread.is_alive()
        size = sum(tensor.nbytes for tensor in tensors)
        if size and not is_busy and _FREE_SHARE * size < free_bytes(torch.device("cpu")):
            self._thread = threading.Thread(target=_read, args=(tensors,), daemon=True)
            self._thread.start()


@functools.lru_cache(maxsize=8)
def _starts(path: Path) -> dict[str, int]:
    """Returns where each tensor begins in the file. The safetensors package doesn't tell."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {key: file.tell() + entry["data_offsets"][0] for key, entry in header.items() if key != "__metadata__"}


def _read(tensors: Sequence[StoredTensor]) -> None:
    buffer = bytearray(_PIECE)
    with suppress(OSError, ValueError, KeyError):  # the real read will report a file that has gone or changed
        for path, start, size in sorted((part.file, _starts(part.file)[part.key], part.nbytes) for part in tensors):
            with path.open("rb", buffering=0) as file:
                file.seek(start)
                for _ in range(0, size, _PIECE):
                    file.readinto(buffer)
