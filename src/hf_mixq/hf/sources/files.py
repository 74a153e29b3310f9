"""Reads float weights from the checkpoint files that the model was just loaded from."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.sources.decoded import from_fp8, from_mxfp4, is_fp8
from hf_mixq.hf.sources.folders import HubAccess
from hf_mixq.hf.sources.origin import Origin, WeightSource, coding_of, quantization_of
from hf_mixq.spec import MixqError, first_line
from hf_mixq.utils import StoredTensor, read_headers
from hf_mixq.utils.shards import indexed_files


@dataclass(frozen=True)
class FileSource(WeightSource):
    tensors: dict[str, StoredTensor]

    @classmethod
    def of(cls, checkpoint_files: Sequence[str | Path] | None, access: HubAccess) -> "FileSource":
        files = [Path(file).absolute() for file in checkpoint_files or ()]
        if not files:
            raise MixqError(
                "This call reads checkpoint files only. Load the model first, and pass it to hf_mixq.quantize."
            )
        return cls(Origin.of(files[0].parent, access), _headers(files))

    @classmethod
    def find(cls, origin: Origin, variant: str | None = None) -> "FileSource | None":
        """Finds the weight files that `from_pretrained` would take from the origin's folder."""
        assert origin.folder is not None
        infix = f".{variant}" if variant else ""
        names = [origin.config.get("transformers_weights")]
        for stem, kind in (("model", "safetensors"), ("pytorch_model", "bin")):
            names += [f"{stem}{infix}.{kind}", f"{stem}.{kind}.index{infix}.json"]
        for name in filter(None, names):
            path = origin.folder / name
            if path.is_file():
                return cls(origin, _headers(indexed_files(path) if path.suffix == ".json" else [path]))
        return None

    def decoded(self) -> "FileSource":
        """Returns the source with float tensors in place of FP8 or MXFP4 ones. Refuses other quantized models."""
        config = self.origin.config
        name = self.origin.name
        coding = coding_of(config, name)
        if coding is None:
            fp8_keys = [key for key, tensor in self.tensors.items() if is_fp8(tensor)]
            if fp8_keys:
                raise MixqError(
                    f"{fp8_keys[0]} is in FP8, but the config of {name} has no quantization_config. Put it back."
                )
            return self
        decode = from_mxfp4 if coding == "MXFP4" else from_fp8
        return FileSource(self.origin, decode(self.tensors, quantization_of(config), name), coding)

    @property
    def fingerprint(self) -> object:
        """Identifies the weights by their files' metadata, since hashing hundreds of gigabytes would take long."""
        files = {file for tensor in self.tensors.values() for file in tensor.files}
        stats = {file: file.stat() for file in sorted(files)}
        return [(file.name, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats.items()]


def _headers(files: Sequence[Path]) -> dict[str, StoredTensor]:
    if files[0].suffix == ".safetensors":
        return read_headers([file for file in files if file.suffix == ".safetensors"])
    return {
        key: tensor
        for file in files
        if file.suffix == files[0].suffix
        for key, tensor in _pickled_headers(file).items()
    }


@dataclass(frozen=True)
class PickledTensor(StoredTensor):
    def read(self) -> Tensor:
        return _opened(self.file, self.file.stat().st_ctime_ns)[self.key].detach().clone()


@lru_cache(maxsize=1)
def _opened(path: Path, changed: int) -> Any:
    """Opens a pickled checkpoint. `changed`, its ctime, only keys the cache, so that a changed file is reopened."""
    # Files from before torch 1.6 are not zip files, and can't be memory-mapped.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _pickled_headers(path: Path) -> dict[str, StoredTensor]:
    """Lists the tensors of a pytorch_model.bin. Only tensors are unpickled, so no code in the file runs."""
    try:
        tensors = _opened(path, path.stat().st_ctime_ns)
        return {key: PickledTensor(key, tuple(tensor.shape), tensor.dtype, path) for key, tensor in tensors.items()}
    except Exception as error:  # the unpickler and the archive's reader raise errors with no common base
        if "weights_only" in str(error) and "GLOBAL" in str(error):
            raise MixqError(
                f"{path} holds other objects than tensors, and loading those could run code. Save its tensors alone."
            ) from error
        raise MixqError(
            f"{path} is missing or damaged ({first_line(error):.200}). Copy or download it again."
        ) from error
