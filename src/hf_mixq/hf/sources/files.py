"""A checkpoint's files, that the model was loaded from just now."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_mixq_spec.errors import MixqError
from hf_mixq.hf.sources import fp8
from hf_mixq.hf.sources import mxfp4
from hf_mixq.hf.sources import pickled
from hf_mixq.hf.sources.folders import HubAccess
from hf_mixq.hf.sources.origin import Origin, coding_of, quantization_of
from hf_mixq.utils.shards import StoredTensor, indexed_files, read_headers


@dataclass(frozen=True)
class FileSource:
    origin: Origin
    tensors: dict[str, StoredTensor]
    coding: str | None = None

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
        """The files that `from_pretrained` takes from a folder."""
        assert origin.folder is not None
        infix = f".{variant}" if variant else ""
        names = [origin.config.get("transformers_weights")]
        for stem, kind in (("model", "safetensors"), ("pytorch_model", "bin")):
            names += [f"{stem}{infix}.{kind}", f"{stem}.{kind}.index{infix}.json"]
        for name in filter(None, names):
            if (path := origin.folder / name).is_file():
                return cls(origin, _headers(indexed_files(path) if path.suffix == ".json" else [path]))
        return None

    def decoded(self) -> "FileSource":
        """With float tensors in place of FP8 or MXFP4 codes and their scales. Refuses other quantized models."""
        config, name = self.origin.config, self.origin.name
        if (coding := coding_of(config, name)) is None:
            if narrow := [key for key, tensor in self.tensors.items() if fp8.is_fp8(tensor)]:
                raise MixqError(
                    f"{narrow[0]} is in FP8, but the config of {name} has no quantization_config. Put it back."
                )
            return self
        decode = mxfp4.decoded if coding == "MXFP4" else fp8.decoded
        return FileSource(self.origin, decode(self.tensors, quantization_of(config), name), coding)

    @property
    def fingerprint(self) -> object:
        """The files' metadata, since reading hundreds of gigabytes once more would take long."""
        files = {
            file: file.stat() for file in sorted({file for tensor in self.tensors.values() for file in tensor.files})
        }
        return [(file.name, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for file, s in files.items()]


def _headers(files: Sequence[Path]) -> dict[str, StoredTensor]:
    if files[0].suffix == ".safetensors":
        return read_headers([file for file in files if file.suffix == ".safetensors"])
    return {
        key: tensor for file in files if file.suffix == files[0].suffix for key, tensor in pickled.headers(file).items()
    }
