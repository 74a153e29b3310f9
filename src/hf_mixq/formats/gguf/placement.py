"""How the tensors of a float GGUF are made from a model's layers."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_mixq.formats.gguf.files import ALIGNMENT, GgufModel, Metadatum
from hf_mixq.formats.gguf.presets import Shapes
from hf_mixq.quant import Scheme

PART_BYTES = 48_000_000_000  # the Hub's advice is 50 GB at most, and Ollama reads no split model
SPLIT_BYTES = 144  # an upper bound on what one more part of a split model adds: its header, keys and padding
_FRAME_BYTES = 256  # an upper bound on a file's header, its padding and the keys that we or a split add
REWRITTEN = re.compile(r"split\.|quantize\.|general\.(alignment|file_type|quantization_version)$")


@dataclass(frozen=True)
class Placement:
    """Where one matrix of a GGUF tensor comes from. A tensor of experts has a matrix for each."""

    layers: tuple[str, ...]
    # For each row of the matrix, its index among the layers' joined rows, or −1 for a row of zeros. It is None if the
    # rows are in the layers' order.
    rows: Tensor | None = None
    columns: Tensor | None = None  # each column's index in the layer, or None if they are in order

    def arrange(self, matrices: Sequence[Tensor], block: int = 1) -> Tensor:
        """Joins the layers' matrices, and puts their rows and columns in the GGUF's order.

        The matrices hold float weights, or else the bytes of a type that packs `block` weights together.
        """
        joined = torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0]
        if self.rows is not None:
            joined = joined[self.rows].masked_fill_(self.rows[:, None] < 0, 0)
        if self.columns is not None:
            joined = joined.unflatten(1, (len(self.columns) // block, -1))[:, self.columns[::block] // block].flatten(1)
        return joined


@dataclass(frozen=True)
class Template:
    """A float GGUF, and how the tensors that can be packed are made from a model's layers."""

    model: GgufModel
    placements: Mapping[str, Sequence[Placement]]  # by tensor
    fixed: Mapping[str, Scheme] = field(default_factory=dict)  # tensors that are rounded to nearest as they are saved
    shapes: Shapes | None = None  # of the file that llama-quantize would be given
    tried_in: tuple[str, ...] = ()  # the build of llama.cpp that ran it
    # Layers that llama.cpp could load packed, but that we can't pack, since we can't repeat what the converter did to
    # them.
    unfollowed: Collection[str] = ()

    def layers_of(self, tensor: str) -> list[str]:
        return [name for placement in self.placements.get(tensor, ()) for name in placement.layers]

    @property
    def metadata(self) -> dict[str, Metadatum]:
        return {key: datum for key, datum in self.model.metadata.items() if not REWRITTEN.match(key)}

    @property
    def other_bytes(self) -> int:
        """Returns an upper bound on the files' bytes, leaving out the data of the tensors in `placements`."""
        total = sum(datum.nbytes for datum in self.metadata.values())
        total += _FRAME_BYTES * (1 + 2 * self.model.file_bytes // PART_BYTES)
        for name, tensor in self.model.tensors.items():
            total += len(name.encode()) + 24 + 8 * len(tensor.shape)
            if name not in self.placements:
                scheme = self.fixed.get(name)
                nbytes = tensor.packed_bytes(scheme) if scheme else tensor.nbytes
                total += nbytes + -nbytes % ALIGNMENT
            elif tensor.shape[-2] % (ALIGNMENT // 2):  # a row of any type has an even number of bytes
                total += ALIGNMENT
        return total
