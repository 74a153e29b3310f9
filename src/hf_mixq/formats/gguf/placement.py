"""How the tensors of a float GGUF are made from a model's layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.formats.gguf.files import ALIGNMENT, GgufModel, aligned
from hf_mixq.formats.gguf.presets import Shapes
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Scheme

PART_BYTES = 48_000_000_000  # the Hub's advice is 50 GB at most, and Ollama reads no split model
SPLIT_BYTES = 144  # an upper bound on what one more part of a split model adds: its header, keys and padding
_FRAME_BYTES = 256  # an upper bound on a file's header, its padding and the keys that we or a split add


@dataclass(frozen=True)
class Placement:
    """Where one matrix of a GGUF tensor comes from. A tensor of experts has a matrix for each."""

    layers: Mapping[str, int]  # by name, how many of the matrix's rows each layer accounts for
    # For each row of the matrix, its index among the layers' joined rows, or −1 for a row of zeros. It is None if the
    # matrix is one layer with its rows in order.
    rows: Tensor | None = None
    columns: Tensor | None = None  # each column's index in the layer, or None if they are in order

    def arrange(self, matrices: list[Tensor], block: int = 1) -> Tensor:
        """Joins the layers' matrices, and puts their rows and columns in the GGUF's order.

        The matrices hold float weights, or else the bytes of a type that packs `block` weights together.
        """
        joined = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        if self.rows is not None:
            joined = joined[self.rows].masked_fill_(self.rows[:, None] < 0, 0)
        if self.columns is not None:
            joined = joined.unflatten(1, (len(self.columns) // block, -1))[:, self.columns[::block] // block].flatten(1)
        return joined

    def restore(self, values: Tensor, weights: list[Tensor]) -> Sequence[Tensor]:
        """Undoes `arrange`: returns the layers' parts of `values`. Rows that `values` lacks come from `weights`."""
        if self.columns is not None:
            values = values[:, self.columns.argsort()]
        if self.rows is None:
            return [values]
        joined = torch.cat(weights).float()
        is_stored = self.rows >= 0
        joined[self.rows[is_stored]] = values[is_stored]
        return joined.split(list(map(len, weights)))

    @property
    def column_run(self) -> int:
        """Returns the largest n such that columns only move in whole, aligned groups of n, or 0 if none move."""
        if self.columns is None:
            return 0
        starts = (self.columns.diff() != 1).nonzero()[:, 0] + 1
        return math.gcd(len(self.columns), *starts.tolist(), *self.columns[starts].tolist())


Placements = Mapping[str, Sequence[Placement]]  # by tensor, with an item for each of its matrices


@dataclass(frozen=True)
class Template:
    """A float GGUF, and how the tensors that can be packed are made from a model's layers."""

    model: GgufModel
    placements: Placements
    structure: ModelStructure  # its layers say how the file stores them, or why they stay float
    fixed: Mapping[str, Scheme]  # tensors that are rounded to nearest as they are saved
    shapes: Shapes  # of the file that llama-quantize would be given
    tried_in: tuple[str, ...]  # the build of llama.cpp that ran it
    omitted: frozenset[str] = frozenset()  # tensors that are read from the float model, and not from a file

    def layers_of(self, tensor: str) -> list[str]:
        return [name for placement in self.placements.get(tensor, ()) for name in placement.layers]

    @property
    def other_bytes(self) -> int:
        """Returns an upper bound on the files' bytes, leaving out the data of the tensors in `placements`."""
        total = sum(datum.nbytes for datum in self.model.portable_metadata.values())
        total += _FRAME_BYTES * (1 + 2 * sum(tensor.nbytes for tensor in self.model.tensors.values()) // PART_BYTES)
        for name, tensor in self.model.tensors.items():
            total += tensor.header_bytes
            if name not in self.placements:
                scheme = self.fixed.get(name)
                total += aligned(tensor.packed_bytes(scheme) if scheme else tensor.nbytes)
            elif tensor.shape[-2] % (ALIGNMENT // 2):  # a row of any type has an even number of bytes
                total += ALIGNMENT
        return total
