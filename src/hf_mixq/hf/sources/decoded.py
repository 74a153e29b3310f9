"""A float tensor that is worked out from codes and scales each time that it is read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from hf_mixq.utils.shards import StoredTensor


@dataclass(frozen=True)
class DecodedTensor(StoredTensor):
    parts: tuple[StoredTensor, ...]
    decode: Callable[..., Tensor] = field(compare=False)

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(part.file for part in self.parts)

    @property
    def source_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def values(self) -> Tensor:
        return self.decode(*(part.read() for part in self.parts))

    def read(self) -> Tensor:
        return self.values().to(self.dtype)


def half_type(tensors: Iterable[StoredTensor]) -> torch.dtype:
    """That of the matrices that were left float, which the decoded ones then share."""
    return (
        torch.float16 if any(one.dtype == torch.float16 and "embed" in one.key for one in tensors) else torch.bfloat16
    )


def scale_values(scales: Tensor) -> Tensor:
    """A scale of one byte is a power of two, with a bias of 127."""
    return scales.float() if scales.itemsize > 1 else (scales.view(torch.uint8).float() - 127).exp2()
