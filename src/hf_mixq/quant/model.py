"""The result of quantizing, in no particular format. Every format writes it and reads it back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from hf_mixq.quant.qtensor import Packed, QTensor
from hf_mixq.quant.scheme import Packing, Scheme
from hf_mixq.spec import Reports
from hf_mixq.utils import LazyTensor


@dataclass(frozen=True)
class QuantizedLayer:
    """A rounded matrix that stays on disk, or in its module, until it is asked for."""

    scheme: Scheme
    packing: Packing
    parts: Mapping[str, LazyTensor]

    @property
    def size(self) -> tuple[int, int]:
        return self.packing.size(self.parts, self.scheme)

    def packed(self) -> Packed:
        return Packed({name: part.read() for name, part in self.parts.items()}, self.scheme, self.packing)

    def matrix(self) -> QTensor:
        return self.packed().matrix()

    def repacked(self, packing: Packing) -> "QuantizedLayer":
        if packing == self.packing:
            return self
        return self.made(self.scheme, packing, self.size, lambda: self.packed().repacked(packing))

    def recoded(self, scheme: Scheme) -> "QuantizedLayer":
        """Converts the layer to a scheme that can represent all of its values exactly."""
        if scheme == self.scheme:
            return self
        return self.made(scheme, scheme.packing, self.size, lambda: Packed.of(scheme.holding(self.matrix())))

    @classmethod
    def made(
        cls, scheme: Scheme, packing: Packing, size: Sequence[int], make: Callable[[], Packed]
    ) -> "QuantizedLayer":
        """Returns a lazy layer, which calls `make` when one of its parts is first read."""

        def read(name: str) -> Tensor:
            return _made(make).parts[name]

        shapes = packing.shapes(scheme, *size)
        return cls(scheme, packing, {name: LazyTensor(*shapes[name], partial(read, name)) for name in shapes})


@lru_cache(maxsize=1)  # a layer's parts are written one after another
def _made(make: Callable[[], Packed]) -> Packed:
    return make()


@dataclass(frozen=True)
class QuantizedModel:
    """Holds a quantized model. Its layers and tensors are named as in the files of the float model."""

    config: Mapping[str, Any]  # config.json
    layers: Mapping[str, QuantizedLayer]
    floats: Mapping[str, LazyTensor]
    reports: Reports | None = None

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        parts = {f"{name}.{key}": part for name, layer in self.layers.items() for key, part in layer.parts.items()}
        return {**self.floats, **parts}

    @property
    def schemes(self) -> dict[str, Scheme]:
        return {name: layer.scheme for name, layer in self.layers.items()}
