"""Safetensors files: reading their headers, and writing shards without holding them all in memory."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hf_mixq.spec import MixqError, first_line
from hf_mixq.utils.devices import moved
from hf_mixq.utils.io import read_json, to_json

WEIGHT_FILES = "model*.safetensors*"
_WEIGHT_FILE = re.compile(r"model(\.hf-mixq)?((-\d+-of-\d+)?\.safetensors|\.safetensors\.index\.json)")
SHARD_BYTES = 5_000_000_000

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U32": torch.uint32,
}


@dataclass(frozen=True)
class TensorInfo:
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def source_bytes(self) -> int:
        """The tensor's bytes in the source's files. They are fewer than `nbytes` if it is stored in a narrower type."""
        return self.nbytes


@dataclass(frozen=True)
class StoredTensor(TensorInfo):
    """A tensor that comes from `file`, which may hold it under another name, in another layout or as codes."""

    file: Path
    # Reads the tensor. Values that it decodes may be more precise than `dtype`.
    values: Callable[[], Tensor] = field(compare=False)

    def read(self) -> Tensor:
        return self.values().to(self.dtype)

    def read_to(self, device: torch.device) -> Tensor:
        """Returns what `values` does, on `device`."""
        return moved(self.values(), device)

    @property
    def in_files(self) -> Sequence["StoredTensor"]:
        """The tensors that the files really hold for this one."""
        return [self]


def _read(path: Path, key: str) -> Tensor:
    status = path.stat()
    return _opened(path, status.st_ino, status.st_ctime_ns, status.st_size).get_tensor(key)


@lru_cache(maxsize=8)  # one block's experts may lie in several files
def _opened(path: Path, *identity: int) -> Any:
    """Keeps the last files open. `identity` is part of the cache's key, so that a changed file is opened again.

    Opening parses the whole header, which for thousands of experts takes far longer than reading one tensor.
    """
    try:
        return safe_open(path, "pt")
    except RuntimeError:  # torch maps a file as writable, which Linux refuses if the file is larger than memory
        return safe_open(path, "pt", backend="pread")


def read_headers(files: Sequence[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in files:
        try:
            with safe_open(path, "pt", backend="pread") as file:
                for key in file.keys():  # noqa: SIM118 (not a mapping)
                    view = file.get_slice(key)
                    read = partial(_read, path, key)
                    tensors[key] = StoredTensor(key, tuple(view.get_shape()), DTYPES[view.get_dtype()], path, read)
        except (OSError, SafetensorError, KeyError) as error:
            raise MixqError(
                f"{path} is missing or damaged ({first_line(error)}). Copy or download it again."
            ) from error
    return tensors


def indexed_files(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict):
        raise MixqError(f'{index} has no "weight_map". Copy or download it again.')
    return [index.with_name(Path(name).name) for name in sorted(set(map(str, names.values())))]


def is_weight_file(name: str) -> bool:
    """Whether `name` is exactly one that Transformers or hf-mixq gives to a file of weights, or to their index."""
    return _WEIGHT_FILE.fullmatch(name) is not None


def weight_files(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.glob(WEIGHT_FILES) if is_weight_file(path.name))
    index = next((path for path in paths if path.suffix == ".json"), None)
    return indexed_files(index) if index else paths


def header_bytes(key: str, dimensions: int = 2) -> int:
    """Returns an upper bound on what one tensor adds to a header, with its share of the header's fixed bytes."""
    return len(key.encode()) + 84 + 8 * dimensions


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose values are read or worked out only when they are needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, stored: StoredTensor) -> "LazyTensor":
        return cls(stored.shape, stored.dtype, stored.read)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def then(self, change: Callable[[Tensor], Tensor], **facts: Any) -> "LazyTensor":
        """Applies `change` lazily. `facts` are the result's shape and dtype, where they differ."""
        return replace(self, read=lambda: change(self.read()), **facts)

    def transposed(self, dtype: torch.dtype | None = None) -> "LazyTensor":
        """Transposes lazily. Floats are converted to `dtype`, and integers keep their bits."""
        dtype = dtype or self.dtype
        convert: Any = Tensor.to if dtype.is_floating_point else Tensor.view
        return self.then(lambda tensor: convert(tensor.t().contiguous(), dtype), shape=self.shape[::-1], dtype=dtype)


def write_shards(folder: Path, tensors: Mapping[str, LazyTensor], stem: str, shard_bytes: int) -> str:
    """Returns the name of the file that a loader starts from."""
    split = split_state_dict_into_shards_factory(
        dict(sorted(tensors.items())),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=shard_bytes,
    )
    for name, keys in split.filename_to_tensors.items():
        save_tensors(folder / name, {key: tensors[key].read() for key in keys}, {"format": "pt"})
    if split.is_sharded:
        name = f"{stem}.safetensors.index.json"
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / name).write_text(to_json(index), "utf-8")
    return name


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    storages: set[int] = set()
    separate = {}
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        # safetensors refuses tensors that overlap, as tied weights do.
        separate[key] = tensor.clone() if tensor.data_ptr() in storages else tensor
        storages.add(tensor.data_ptr())
    path.touch()
    mode = path.stat().st_mode
    save_file(separate, path, metadata)
    path.chmod(mode)  # safetensors makes its files private; a server running as another user must read them
