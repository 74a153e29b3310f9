"""Reads float weights from the checkpoint files that the model was just loaded from."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.errors import located
from hf_mixq.hf.sources.decoded import from_fp8, from_mxfp4, is_fp8
from hf_mixq.hf.sources.folders import HubAccess
from hf_mixq.hf.sources.four_bit import from_four_bits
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
        return cls._of_files(Origin.of(files[0].parent, access), files)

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
                return cls._of_files(origin, indexed_files(path) if path.suffix == ".json" else [path])
        return None

    @classmethod
    def _of_files(cls, origin: Origin, files: Sequence[Path]) -> "FileSource":
        files = [file for file in files if file.suffix == files[0].suffix]
        if files[0].suffix == ".safetensors":
            tensors = read_headers(files)
        else:
            tensors = {tensor.key: tensor for file in files for tensor in _pickled_headers(file)}
        # The files' metadata identifies the weights, since hashing hundreds of gigabytes would take long.
        stats = {file.name: file.stat() for file in sorted(files)}
        fingerprint = [(name, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]
        return cls(origin, tensors, None, fingerprint)

    def decoded(self) -> "FileSource":
        """Returns the source with float tensors in place of quantized ones. Refuses kinds that we can't read."""
        origin = self.origin
        coding = coding_of(origin.config, origin.name)
        with located(origin.name):
            if coding == "MXFP4":
                return replace(self, tensors=from_mxfp4(self.tensors), coding=coding)
            if coding in ("INT4", "NVFP4"):
                return replace(
                    self, tensors=from_four_bits(self.tensors, quantization_of(origin.config)), coding=coding
                )
            if coding == "FP8":
                return replace(self, tensors=from_fp8(self.tensors, quantization_of(origin.config)), coding=coding)
            tensor = next(filter(is_fp8, self.tensors.values()), None)
            if tensor:
                raise MixqError(f"{tensor.key} is in FP8, but its config has no quantization_config. Put that back.")
        return self


def _unpickled(path: Path, key: str) -> Tensor:
    return _opened(path, path.stat().st_ctime_ns)[key].detach().clone()


@lru_cache(maxsize=1)
def _opened(path: Path, changed: int) -> Any:
    """Opens a pickled checkpoint. `changed`, its ctime, only keys the cache, so that a changed file is reopened."""
    # Files from before torch 1.6 are not zip files, and can't be memory-mapped.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _pickled_headers(path: Path) -> list[StoredTensor]:
    """Lists the tensors of a pytorch_model.bin. Only tensors are unpickled, so no code in the file runs."""
    try:
        tensors = _opened(path, path.stat().st_ctime_ns)
        return [
            StoredTensor(key, tuple(tensor.shape), tensor.dtype, path, partial(_unpickled, path, key))
            for key, tensor in tensors.items()
        ]
    except Exception as error:  # the unpickler and the archive's reader raise errors with no common base
        if "weights_only" in str(error) and "GLOBAL" in str(error):
            raise MixqError(
                f"{path} holds other objects than tensors, and loading those could run code. Save its tensors alone."
            ) from error
        raise MixqError(
            f"{path} is missing or damaged ({first_line(error):.200}). Copy or download it again."
        ) from error
