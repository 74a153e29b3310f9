"""A GGUF model, ours or anyone's: how to find it, whether llama.cpp will load it, and what it holds."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, cast

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from hf_mixq.formats.common.checkpoint import Checkpoint, Verdict, WeightFile
from hf_mixq.formats.gguf.damage import layout_faults
from hf_mixq.formats.gguf.files import (
    FLOAT_TYPES,
    LLAMA_CPP,
    VERSION_KEY,
    GgufModel,
    GgufTensor,
    is_gguf,
    part_names,
    whole_name,
)
from hf_mixq.formats.gguf.imatrix import describe_imatrix
from hf_mixq.formats.gguf.naming import label_of
from hf_mixq.formats.gguf.padding import live_weights
from hf_mixq.formats.gguf.programs import BENCH, Failed, run_briefly
from hf_mixq.formats.gguf.scoring import as_candidate
from hf_mixq.hf.model.auto import explained
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.variant import Variant
from hf_mixq.hf.trial import Loader
from hf_mixq.quant.model import QuantizedLayer, QuantizedModel
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.quant.types.ggml_blocks import BlockPacking
from hf_mixq.spec import MixqError, listing
from hf_mixq.spec.names import GGUF_PRESETS
from hf_mixq.utils import LazyTensor

_ROWS_AT_ONCE = 8192
_NO_MODEL = re.compile("mmproj|imatrix", re.IGNORECASE)
_IN_REPOSITORY = re.compile(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)")
_LLAMA_LINE = re.compile(
    r"^(llama-cli|llama-server) (?:-m|--hf-repo \S+ --hf-file) (\S+)(?: --mmproj \S+)?", re.MULTILINE
)
_OLLAMA_LINE = re.compile(
    r"^(?:printf 'FROM \S+ |echo .FROM \./|echo FROM hf\.co/\S+:|ollama run hf\.co/\S+:)([\w.-]+).*$", re.MULTILINE
)
_LM_STUDIO_LINE = re.compile(r"^lms (import|get) .*$", re.MULTILINE)


def _is_finite(tensor: GgufTensor) -> bool:
    scheme = GGML_TYPES.get(tensor.type)
    if not scheme and tensor.type not in FLOAT_TYPES:
        return True  # we can't read the scales of other types
    stored = tensor.read()
    rows = stored.reshape(-1, stored.shape[-1])
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        data = torch.from_numpy(rows[start : start + _ROWS_AT_ONCE].copy())
        floats = (
            cast(BlockPacking, scheme.packing).scales(data, scheme) if scheme else data.view(FLOAT_TYPES[tensor.type])
        )
        if not floats.isfinite().all():
            return False
    return True


def faults_of(gguf: GgufModel) -> Iterator[str]:
    yield from layout_faults(gguf)
    for name, tensor in gguf.tensors.items():
        if not _is_finite(tensor):
            yield f"{name}: its values are not finite"


class GgufCheckpoint(Checkpoint):
    runs_in_base = True

    @staticmethod
    def weight_file(name: str) -> WeightFile | None:
        return WeightFile(whole_name(name), part_names(name), label_of(name)) if name.endswith(".gguf") else None

    @staticmethod
    def only(names: Iterable[str], where: object) -> str | None:
        """Returns the only model among the file `names`, or its first part if it is split. Several are an error.

        If any models have hf-mixq's kind of name, the others are ignored.
        """
        firsts = {part_names(name)[0] for name in names if name.endswith(".gguf")}
        ours = {name for name in firsts if "-mixq-" in name}
        models = sorted(ours or {name for name in firsts if not _NO_MODEL.search(name)})
        if len(models) > 1:
            raise MixqError(
                f"{where} holds several GGUF models: {listing(models)}. Name one, as in {where}/{models[0]}."
            )
        return models[0] if models else None

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """Finds the model that the file `path` belongs to, or the one in the folder `path`."""
        if os.path.isdir(path):
            name = cls.only(os.listdir(path), path)
            return cls(path / name) if name else None
        return cls(path) if path.suffix.lower() == ".gguf" or is_gguf(path) else None

    @classmethod
    def fetch(cls, name: str, revision: str | None = None) -> Self | None:
        """Downloads the model if `name` is a file on the Hub: owner/name/file.gguf."""
        on_hub = _IN_REPOSITORY.fullmatch(name)
        if not on_hub or os.path.exists(Path(name).parent):
            return None
        with explained(f"{name}, which is no file here, from the Hub", Exception):  # its errors share no base class
            parts = [hf_hub_download(on_hub[1], part, revision=revision) for part in part_names(on_hub[2])]
        return cls(Path(parts[0]))

    @cached_property
    def gguf(self) -> GgufModel:
        return GgufModel.open(self.path)

    @property
    def label(self) -> str | None:
        return label_of(self.path.name)

    @property
    def files(self) -> list[Path]:
        return self.gguf.files

    @property
    def weight_bytes(self) -> int:
        metadata = self.gguf.portable_metadata.items()
        metadata_bytes = sum(datum.nbytes for key, datum in metadata if key != VERSION_KEY)
        return sum(tensor.nbytes for tensor in self.gguf.tensors.values()) + metadata_bytes

    @property
    def source_repository(self) -> str | None:
        """Returns the Hub repository that this file was converted from.

        It doesn't read general.base_model, which names the model that the repository's model was fine-tuned from.
        """
        source = str(self.gguf.get("general.source.repo_url") or self.gguf.get("general.source.url"))
        host, _, repository = source.partition("huggingface.co/")
        return repository.strip("/") if host == "https://" and repository else None

    def read(self) -> QuantizedModel:
        """Tensors keep llama.cpp's names, and all experts of a tensor are one layer. The config is the metadata."""
        layers = {}
        floats = {}
        for name, tensor in self.gguf.tensors.items():
            scheme = GGML_TYPES.get(tensor.type)
            data = LazyTensor((tensor.rows, tensor.nbytes // tensor.rows), torch.uint8, partial(_bytes, tensor))
            if scheme:
                layers[name.removesuffix(".weight")] = QuantizedLayer(scheme, scheme.packing, {"blocks": data})
            elif dtype := FLOAT_TYPES.get(tensor.type):
                floats[name] = LazyTensor(tensor.shape, dtype, partial(_floats, tensor))
            else:  # the gguf package decodes the types that hf-mixq doesn't write
                floats[name] = LazyTensor(tensor.shape, torch.float32, tensor.values)
        return QuantizedModel({key: datum.value for key, datum in self.gguf.metadata.items()}, layers, floats)

    def describe(self) -> dict[str, Any]:
        gguf = self.gguf
        if gguf.get("{}.block_count") is None:
            return describe_imatrix(self.path) or {}
        tensors = gguf.tensors.values()
        sizes = Counter[str]()
        for tensor in tensors:
            sizes[tensor.type] += tensor.nbytes
        counts = Counter(tensor.type for tensor in tensors)
        weights = live_weights(gguf)
        return {
            "kind": "GGUF model",
            "name": str(gguf.get("general.name") or self.files[0].stem),
            "architecture": str(gguf.architecture),
            "made_by_hf_mixq": VERSION_KEY in gguf.metadata,
            "files": len(self.files),
            "file_bytes": self.file_bytes,
            "weights": weights,
            "bpw": 8 * sizes.total() / max(weights, 1),
            "tensors_by_type": {kind: counts[kind] for kind, _ in sizes.most_common()},
            "bytes_by_type": dict(sizes.most_common()),
        }

    def require_loadable(self) -> None:
        if faults := list(faults_of(self.gguf)):
            raise MixqError(f"{self.files[0].name} would not load in {LLAMA_CPP}: {listing(faults, 3)}.")

    def examine(self, runtime: str | None, ways: int | None, reason_not_to_run: str | None, ours: Loader) -> Verdict:
        verdict = partial(Verdict, LLAMA_CPP, 1, basis="its metadata, tensors and scales")
        if runtime not in (None, LLAMA_CPP):
            return Verdict(runtime, 1, [f"format: hf-mixq checks GGUF files for {LLAMA_CPP} only"], [])
        if faults := list(faults_of(self.gguf)):
            return verdict(faults, [])
        reason = reason_not_to_run or (None if shutil.which(BENCH) else f"{BENCH} is not on the PATH")
        if reason:
            return verdict([], [f"{LLAMA_CPP} was not run: {reason}."], known=False)
        try:
            run_briefly(self.files[0])
        except Failed as error:
            return verdict([str(error)], [])
        return verdict([], [], ran=(BENCH,))

    def in_base(self, runner: Runner, base: str) -> Variant:
        return as_candidate(self.gguf, runner, base)


def _bytes(tensor: GgufTensor) -> Tensor:
    return torch.from_numpy(tensor.read().copy()).view(tensor.rows, -1)


def _floats(tensor: GgufTensor) -> Tensor:
    return _bytes(tensor).view(FLOAT_TYPES[tensor.type]).view(tensor.shape)


def for_repository(usage: str, repo_id: str) -> str:
    """Rewrites the card's commands to use the Hub repository instead of the current folder.

    The new commands name no projector file, since each program fetches that from the repository by itself.
    """

    def for_ollama(match: re.Match[str]) -> str:
        label = label_of(match[1])
        source = f"hf.co/{repo_id}:{label if label in GGUF_PRESETS else match[1]}"
        context = re.search(r"echo PARAMETER num_ctx \d+ .*", match[0])
        return f"echo FROM {source} > Modelfile && {context[0]}" if context else f"ollama run {source}"

    usage = _LLAMA_LINE.sub(lambda match: f"{match[1]} --hf-repo {repo_id} --hf-file {match[2]}", usage)
    return _LM_STUDIO_LINE.sub(f"lms get https://huggingface.co/{repo_id}", _OLLAMA_LINE.sub(for_ollama, usage))
