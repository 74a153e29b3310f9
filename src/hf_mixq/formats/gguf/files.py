"""GGUF files: opening a model that may be split, and writing one a tensor at a time."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
import wrapt
from numpy.typing import NDArray
from torch import Tensor

from hf_mixq.hf.errors import refusing
from hf_mixq.hf.internals import add_ggml_type, bounded_reader
from hf_mixq.quant import Scheme
from hf_mixq.quant.types import BY_WIDTH
from hf_mixq.spec import MixqError
from hf_mixq.utils import require_file

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ALIGNMENT = 32
LLAMA_CPP = "llama.cpp"
VERSION_KEY = "hf_mixq.format_version"
# These keys describe one particular file, so they don't carry over to a file that is made from it.
_OF_THE_FILE = re.compile(r"split\.|quantize\.|general\.(alignment|file_type|quantization_version)$")
_MOST_READS = 10_000_000  # a vocabulary of a million tokens takes about half of them
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_NEWER_TYPES = {"Q2_0": 42}  # llama.cpp's numbers for the types that gguf 0.19 lacks


@wrapt.when_imported("gguf")
def _add_newer_types(package: Any) -> None:
    for name, number in _NEWER_TYPES.items():
        scheme = BY_WIDTH[name]
        add_ggml_type(package, name, number, scheme.block, scheme.packed_bytes(1, scheme.block))


def scale_name(tensor: str) -> str:
    return f"{tensor.removesuffix('.weight')}.scale"


def open_reader(path: Path, most_reads: int = _MOST_READS) -> Any:
    import gguf

    return bounded_reader(gguf.GGUFReader, most_reads)(path)


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def part_names(name: str) -> list[str]:
    """Returns the names of all parts of the split model that `name` belongs to, or just `name` if it is not split."""
    part = _PART.fullmatch(name)
    return [f"{part[1]}-{n + 1:05}-of-{part[3]}.gguf" for n in range(int(part[3]) or 1)] if part else [name]


def whole_name(name: str) -> str:
    """Returns a file's name without the number of its part."""
    part = _PART.fullmatch(name)
    return f"{part[1]}.gguf" if part else name


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: str
    shape: tuple[int, ...]  # in torch's order, the reverse of GGUF's
    nbytes: int
    read: Callable[[], NDArray[np.uint8]]  # [..., bytes of a row]
    # Yields the same bytes a matrix at a time, so that all experts are never in memory at once.
    pieces: Callable[[], Iterator[NDArray[np.uint8]]] | None = None
    scales: "GgufTensor | None" = None  # what llama.cpp multiplies each of its matrices by, as for NVFP4

    @classmethod
    def of(cls, name: str, values: Tensor) -> Self:
        data = values.float().contiguous().numpy().view(np.uint8)
        return cls(name, "F32", tuple(values.shape), data.nbytes, lambda: data)

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """Counts the rows of all experts together."""
        return math.prod(self.shape[:-1])

    @property
    def block(self) -> int | None:
        match = re.match(r"blk\.(\d{1,9})\.", self.name)
        return int(match[1]) if match else None

    def is_mtp(self, depth: int) -> bool:
        """Tells whether it is in a block for multi-token prediction, which Transformers never runs."""
        return (self.block or 0) >= depth

    @property
    def is_quantized(self) -> bool:
        """MXFP4 and integer tensors don't count, since the converter copies them as they were released."""
        return self.type not in (*FLOAT_TYPES, "MXFP4", "I32")

    @property
    def header_bytes(self) -> int:
        return len(self.name.encode()) + 24 + 8 * len(self.shape)

    @property
    def matrices(self) -> Sequence[Any]:
        """Returns an index for `values` for each of the tensor's matrices. A tensor of experts has one for each."""
        return range(self.shape[0]) if len(self.shape) == 3 else [...]

    def packed_bytes(self, scheme: Scheme) -> int:
        import gguf

        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[str(scheme)]]
        return self.weights // block * block_bytes

    def values(self, index: Any = ...) -> Tensor:
        """Returns the values in fp32. `index` picks from the axes before the last."""
        values = self._unscaled(self.read()[index].copy())  # the file's memory is read-only
        if self.scales is None:
            return values
        factors = self.scales.values()
        return values * (factors[index][..., None, None] if len(self.shape) == 3 else factors)

    def _unscaled(self, data: NDArray[np.uint8]) -> Tensor:
        import gguf

        if self.type in _NEWER_TYPES:
            scheme = BY_WIDTH[self.type]
            return scheme.packing.unpack({"blocks": torch.from_numpy(data)}, scheme).dequantize()
        if self.type in FLOAT_TYPES:
            return torch.from_numpy(data).view(FLOAT_TYPES[self.type]).float()
        try:
            with np.errstate(all="ignore"):
                return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[self.type]))
        except NotImplementedError as error:
            raise MixqError(f"{self.name} is {self.type}, which the gguf package can't decode. Upgrade it.") from error


@dataclass(frozen=True)
class Metadatum:
    value: Any
    types: tuple[str, ...]  # the value's type, followed for an array by its items' type
    nbytes: int = 0

    @classmethod
    def of(cls, key: str, value: Any) -> Self:
        is_list = isinstance(value, list)
        items = value if is_list else [value]
        kinds = {bool: "BOOL", float: "FLOAT32", str: "STRING", int: "INT32" if is_list else "UINT32"}
        kind = kinds[type(items[0])]
        if kind == "STRING":
            size = sum(8 + len(item.encode()) for item in items)
        else:
            size = len(items) * (1 if kind == "BOOL" else 4)
        header = 24 if is_list else 12  # the key's length and the type; an array adds its items' type and their count
        return cls(value, ("ARRAY", kind) if is_list else (kind,), header + len(key.encode()) + size)


@dataclass(frozen=True)
class GgufModel:
    files: list[Path]
    metadata: dict[str, Metadatum]
    tensors: dict[str, GgufTensor]
    is_thin: bool = False  # whether `files` lack some of the tensors

    @classmethod
    def open(cls, path: Path) -> Self:
        files = [path.with_name(name) for name in part_names(path.name)]
        metadata = None
        tensors: dict[str, GgufTensor] = {}
        for file in files:
            require_file(file)
            problem = f"{file} is damaged, no GGUF file, or too new for the gguf package"
            with refusing(problem, "Copy or download it again, or upgrade gguf."):
                reader = open_reader(file)
                if reader.byte_order != "I":
                    raise ValueError("it is big-endian")
                metadata = metadata or {
                    key: Metadatum(
                        field.contents(),
                        tuple(kind.name for kind in field.types),
                        sum(part.nbytes for part in field.parts),
                    )
                    for key, field in reader.fields.items()
                    if not key.startswith("GGUF.")
                }
                tensors |= {tensor.name: _stored(tensor) for tensor in reader.tensors}
        for name, tensor in tensors.items():
            if tensor.type == "NVFP4":
                tensors[name] = replace(tensor, scales=tensors.get(scale_name(name)))
        return cls(files, metadata or {}, tensors)

    @property
    def architecture(self) -> Any:
        return self.get("general.architecture")

    def get(self, key: str) -> Any:
        """Returns a value of the metadata, or None. `{}` in the key stands for the architecture."""
        key = key.format(self.architecture) if "{}" in key else key
        return self.metadata[key].value if key in self.metadata else None

    def changed(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with other values for some keys, which are spelled as for `get`. None removes a key."""
        metadata = dict(self.metadata)
        for pattern, value in values.items():
            key = pattern.replace("{}", self.architecture)
            if value is None:
                metadata.pop(key, None)
            elif self.get(pattern) != (float(np.float32(value)) if isinstance(value, float) else value):
                metadata[key] = Metadatum.of(key, value)
        return replace(self, metadata=metadata)

    @property
    def portable_metadata(self) -> dict[str, Metadatum]:
        """Returns the metadata for a new file of this model."""
        return {key: datum for key, datum in self.metadata.items() if not _OF_THE_FILE.match(key)}

    def in_block(self, index: int | None) -> list[GgufTensor]:
        return [tensor for tensor in self.tensors.values() if tensor.block == index]

    @property
    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def _stored(tensor: Any) -> GgufTensor:
    shape = tuple(reversed(tensor.shape.tolist()))
    data = tensor.data.view(np.uint8).reshape(*shape[:-1], -1)
    return GgufTensor(tensor.name, tensor.tensor_type.name, shape, data.nbytes, lambda: data)


def write_model(
    path: Path, metadata: Mapping[str, Metadatum], tensors: Collection[GgufTensor], part_bytes: int = 0
) -> None:
    """A model of over `part_bytes`, unless that is 0, is split into parts named as llama-gguf-split names them."""
    import gguf

    if sum(tensor.nbytes for tensor in tensors) <= part_bytes:
        part_bytes = 0  # the writer would log a warning that it has nothing to split
    writer = gguf.GGUFWriter(path, metadata["general.architecture"].value, split_max_size=part_bytes)
    for key, datum in metadata.items():
        # The writer adds the architecture by itself, and refuses an empty array.
        if key != "general.architecture" and datum.value != []:
            writer.add_key_value(key, datum.value, *(gguf.GGUFValueType[name] for name in datum.types[:2]))
    for tensor in tensors:
        kind = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            data: Any = _Pieces(tensor.nbytes, tensor.pieces()) if tensor.pieces else tensor.read()
            writer.write_tensor_data(data)


@dataclass(frozen=True)
class _Pieces:
    """Has all that the gguf package's writer asks of an array."""

    nbytes: int
    pieces: Iterator[NDArray[np.uint8]]

    def tofile(self, file: IO[bytes]) -> None:
        written = sum(file.write(np.ascontiguousarray(piece).data) for piece in self.pieces)
        assert written == self.nbytes
