"""A checkpoint of safetensors files that the model was loaded from just now."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_mixq.errors import MixqError
from hf_mixq.sources.origin import Origin
from hf_mixq.utils.shards import StoredTensor, indexed_files, read_headers


@dataclass(frozen=True)
class SafetensorsSource:
    origin: Origin
    tensors: dict[str, StoredTensor]

    @classmethod
    def of(cls, checkpoint_files: Sequence[str | Path] | None, extras: Sequence[str] = ()) -> "SafetensorsSource":
        files = [Path(file).absolute() for file in checkpoint_files or ()]
        if not files or files[0].suffix != ".safetensors":
            raise MixqError(
                "This call reads safetensors checkpoints only. Load the model without quantization_config, and pass "
                "it to hf_mixq.quantize."
            )
        return cls(Origin.of(files[0].parent, extras), read_headers([f for f in files if f.suffix == ".safetensors"]))

    @classmethod
    def find(cls, origin: Origin, variant: str | None = None) -> "SafetensorsSource | None":
        """The files that `from_pretrained` takes from a folder."""
        assert origin.folder is not None
        infix = f".{variant}" if variant else ""
        names = origin.config.get("transformers_weights"), f"model{infix}.safetensors"
        for name in filter(None, (*names, f"model.safetensors.index{infix}.json")):
            if (path := origin.folder / name).is_file():
                return cls(origin, read_headers(indexed_files(path) if path.suffix == ".json" else [path]))
        return None

    @property
    def fingerprint(self) -> object:
        """The files' metadata, since reading hundreds of gigabytes once more would take long."""
        files = {file: file.stat() for file in sorted({tensor.file for tensor in self.tensors.values()})}
        return [(file.name, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for file, s in files.items()]
