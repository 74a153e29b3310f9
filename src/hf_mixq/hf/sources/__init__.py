"""Where a model's float weights come from: one module for each kind of source."""

from collections.abc import Mapping
from typing import Protocol

from hf_mixq.hf.sources.origin import Origin
from hf_mixq.utils.shards import TensorInfo


class WeightSource(Protocol):
    @property
    def origin(self) -> Origin: ...

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """By their stored names. Those that the model doesn't hold must be `StoredTensor`s, which can be read."""

    @property
    def coding(self) -> str | None:
        """FP8 or MXFP4, if `tensors` are decoded from that."""

    @property
    def fingerprint(self) -> object:
        """JSON that changes whenever the weights may have. Cached statistics are filed under it."""
