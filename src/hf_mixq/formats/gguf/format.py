"""GGUF, for llama.cpp. A float GGUF of the model gives the metadata, the names and every tensor that stays float."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hf_mixq.quant.layer import Layer
from hf_mixq.quant.scheme import Scheme
from hf_mixq_spec.errors import MixqError
from hf_mixq.formats.common.format import FORMAT_VERSION, Format
from hf_mixq.formats.common.runtimes import LLAMA_CPP
from hf_mixq.formats.gguf.files import ALIGNMENT, GgufModel, GgufTensor, Metadatum, part_names, whole_name, write_model
from hf_mixq.utils.shards import LazyTensor

GGUF_FILES = "*-mixq-*.gguf"
VERSION_KEY = "hf_mixq.format_version"
_PART_BYTES = 48_000_000_000  # the Hub's advice is 50 GB at most, and Ollama reads no split model
_FRAME_BYTES = 256  # at least a file's header, its padding and the keys that we or a split add
_REWRITTEN = re.compile(r"split\.|quantize\.|general\.(alignment|file_type|quantization_version)$")


@dataclass(frozen=True)
class Placement:
    """Where one matrix of a GGUF tensor comes from. A tensor of experts has a matrix for each."""

    layers: tuple[str, ...]
    rows: Tensor | None = None  # for each row, its place among the layers' rows, or −1 for zeros; None if in order
    columns: Tensor | None = None  # likewise

    def arrange(self, matrices: Sequence[Tensor], block: int = 1) -> Tensor:
        """The layers' weights as the GGUF has them, or their bytes if `block` weights are packed together."""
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

    def layers_of(self, tensor: str) -> list[str]:
        return [name for placement in self.placements.get(tensor, ()) for name in placement.layers]

    @property
    def metadata(self) -> dict[str, Metadatum]:
        return {key: one for key, one in self.model.metadata.items() if not _REWRITTEN.match(key)}

    @property
    def other_bytes(self) -> int:
        """An upper bound on the files' bytes besides the placed tensors' data."""
        total = sum(one.nbytes for one in self.metadata.values())
        total += _FRAME_BYTES * (1 + 2 * self.model.file_bytes // _PART_BYTES)
        for name, tensor in self.model.tensors.items():
            total += len(name.encode()) + 24 + 8 * len(tensor.shape)
            if name not in self.placements:
                total += tensor.nbytes + -tensor.nbytes % ALIGNMENT
            elif tensor.shape[-2] % (ALIGNMENT // 2):  # a row of any type has an even number of bytes
                total += ALIGNMENT
        return total


def is_our_file(name: str) -> bool:
    """Whether `file_name` may have given it, or the model that it is a part of."""
    return re.fullmatch(r"[\w.-]+-mixq-\d+\.\d\dbpw-I?Q\w+\.gguf", whole_name(name)) is not None


def file_name(model: str, schemes: Iterable[tuple[Layer, Scheme]]) -> str:
    """It is safe in a shell. Its last word, the blocks' commonest type, is the Hub's and Ollama's label."""
    packed = [(layer, scheme) for layer, scheme in schemes if not scheme.is_float]
    weights: Counter[str] = Counter()
    for layer, scheme in packed:
        weights[str(scheme)] += layer.weights * (layer.block is not None)
    total = sum(layer.weights for layer, _ in packed)
    bpw = 8 * sum(scheme.packed_bytes(layer.rows, layer.columns) for layer, scheme in packed) / total
    stem = re.sub(r"[^A-Za-z0-9._]+", "-", model.rpartition("/")[2]).strip("-.")[:100] or "model"
    return f"{stem}-mixq-{bpw:.2f}bpw-{weights.most_common(1)[0][0]}.gguf"


@dataclass(frozen=True)
class GgufFormat(Format):
    template: Template | None = None
    packed: Mapping[str, tuple[str, Scheme]] = field(default_factory=dict)  # by layer: its stored name and its type

    name = library = "gguf"
    is_self_contained = True
    shard_bytes = _PART_BYTES
    tags: ClassVar[tuple[str, ...]] = ("gguf", "llama.cpp")

    @classmethod
    def of(cls, template: Template, packed: Mapping[str, tuple[str, Scheme]], file: str) -> "GgufFormat":
        provenance = {"format_version": FORMAT_VERSION, "runtime": LLAMA_CPP}
        return cls({"quant_method": cls.name, "weights_file": file, "hf_mixq": provenance}, template, packed)

    def weight_bytes(self, tensors: Mapping[str, LazyTensor]) -> int:
        """With the tokenizer, which is in the same file."""
        assert self.template is not None
        metadata = sum(one.nbytes for one in self.template.metadata.values())
        return metadata + sum(tensor.nbytes for tensor in self._tensors(tensors))

    @property
    def weight_count(self) -> int:
        assert self.template is not None
        return sum(tensor.weights for tensor in self.template.model.tensors.values())

    def write(self, folder: Path, tensors: Mapping[str, LazyTensor], shard_bytes: int) -> dict[str, Any]:
        import gguf

        assert self.template is not None
        path = folder / self.fields["weights_file"]
        if gone := [file for file in self.template.model.files if not file.exists()]:
            raise MixqError(f"The float GGUF {gone[0]} is gone. Put it back, and save again.")
        commonest, mixes = path.stem.rpartition("-")[2], gguf.LlamaFileType.__members__
        numbers = {
            "general.file_type": int(mixes.get(f"MOSTLY_{commonest}") or mixes[f"MOSTLY_{commonest}_M"]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            VERSION_KEY: FORMAT_VERSION,
        }
        metadata = self.template.metadata | {key: Metadatum(value, ("UINT32",)) for key, value in numbers.items()}
        write_model(path, metadata, self._tensors(tensors), shard_bytes)
        return {**self.fields, "weights_file": part_names(next(folder.glob(GGUF_FILES)).name)[0]}

    def _tensors(self, ours: Mapping[str, LazyTensor]) -> list[GgufTensor]:
        assert self.template is not None
        found = []
        for name, tensor in self.template.model.tensors.items():
            if (layers := self.template.layers_of(name)) and layers[0] in self.packed:
                scheme, columns = self.packed[layers[0]][1], tensor.shape[-1]
                nbytes = scheme.packed_bytes(tensor.weights // columns, columns)
                read = partial(self._blocks, self.template.placements[name], ours, scheme)
                tensor = replace(tensor, type=str(scheme), nbytes=nbytes, read=read)
            found.append(tensor)
        return found

    def _blocks(
        self, placements: Sequence[Placement], ours: Mapping[str, LazyTensor], scheme: Scheme
    ) -> NDArray[np.uint8]:
        def blocks(layer: str) -> Tensor:
            return ours[f"{self.packed[layer][0]}.blocks"].read()

        return torch.stack([one.arrange([*map(blocks, one.layers)], scheme.block) for one in placements]).numpy()
