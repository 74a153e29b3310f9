"""Describes a layer that its source holds in a quantized type."""

from dataclasses import dataclass

from hf_mixq.quant.scheme import Scheme


@dataclass(frozen=True)
class Release:
    bits: int
    scheme: Scheme | None = None  # None if the layer's codes can't be copied, as when its groups are reordered
    # Whether its scale for the whole tensor equals those of the layers that servers fuse it with.
    shares_scale: bool = True

    def is_held_by(self, scheme: Scheme) -> bool:
        return self.scheme is not None and scheme.holds(self.scheme)
