"""mlx-lm's format: our codes transposed, a scale and a bias for each group, and each projection's experts stacked."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hf_mixq.quant.layer import expert_part
from hf_mixq.quant.scheme import FLOAT, Scheme
from hf_mixq_spec.errors import MixqError
from hf_mixq.formats.common.format import FORMAT_VERSION, Format, ModelFacts, most_common
from hf_mixq.formats.mlx.families import Naming, naming_of, require_family, with_older_keys
from hf_mixq.formats.common.runtimes import MLX, Runtime
from hf_mixq.quant.types import Affine, parse_scheme
from hf_mixq.utils.shards import LazyTensor, StoredTensor, TranslatedTensor, header_bytes, write_shards

_PARAMS = ("scales", "biases")
_DEFAULTS = ("group_size", "bits", "mode")


def _entry(scheme: Scheme) -> dict[str, Any]:
    return {"group_size": scheme.group_size, "bits": scheme.width, "mode": "affine"}


class MlxFormat(Format):
    """`quantization` in config.json is what mlx-lm reads. `fields` holds it, beside the model's type."""

    name = library = default_runtime = MLX
    is_translated = True
    keeps_tied_copies = lists_float_layers = False
    keeps_spare_blocks = False  # mlx-lm runs none, and refuses a tensor that it has no place for
    tags: ClassVar[tuple[str, ...]] = (MLX,)

    @classmethod
    def build(cls, schemes: Mapping[str, Scheme], stacks: Sequence[str], runtime: Runtime, ways: int) -> Self:
        packed = {name: scheme for name, scheme in schemes.items() if not scheme.is_float}
        entries = {name: _entry(scheme) for name, scheme in packed.items()}  # `for_model` renames them
        provenance = {"format_version": FORMAT_VERSION, "runtime": runtime.name}
        quantization = _entry(most_common(packed.values())) | entries
        return cls({"quant_method": cls.name, "quantization": quantization, "hf_mixq": provenance})

    def for_model(self, model: ModelFacts) -> Self:
        require_family(model.model_type)
        naming, dtype = naming_of(model.model_type), str(model.dtype).removeprefix("torch.")
        quantization = {key if key in _DEFAULTS else naming.theirs(key): one for key, one in self._entries.items()}
        provenance = {**self.provenance, "scale_dtype": dtype if dtype == "bfloat16" else "float16"}
        facts = {"quantization": quantization, "model_type": model.model_type, "hf_mixq": provenance}
        return type(self)({**self.fields, **facts})

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        ours = stored.get("hf_mixq") if isinstance(stored := config.get("quantization_config"), dict) else None
        fields = {"quantization": config["quantization"], "model_type": config.get("model_type")}
        return cls({"quant_method": cls.name, **fields, **({"hf_mixq": ours} if ours else {})})

    def config(self, settings: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
        summary = {"quant_method": self.name, **{key: self._entries.get(key) for key in _DEFAULTS}}
        summary |= {"hf_mixq": self.provenance} if self.provenance else {}
        return {**with_older_keys(settings), "quantization": dict(self._entries), "quantization_config": summary}

    @classmethod
    def header_bytes(cls, layer: str) -> int:
        return 3 * header_bytes(f"language_model.{layer}.switch_mlp.biases", 3)

    @property
    def _entries(self) -> Mapping[str, Any]:
        return self.fields.get("quantization") or {}

    @cached_property
    def _naming(self) -> Naming:
        return naming_of(str(self.fields.get("model_type")))

    @property
    def unreadable(self) -> str | None:
        entries = (self._entries, *(entry for entry in self._entries.values() if isinstance(entry, dict)))
        mode = next((mode for entry in entries if (mode := entry.get("mode", "affine")) != "affine"), None)
        return mode and f"its mode is {mode!r:.40}, not affine integers"

    @cached_property
    def default(self) -> Scheme:
        return self._read(self._entries, "quantization")

    def scheme(self, name: str) -> Scheme:
        entry = self._entries.get(self._naming.theirs(name), True)
        if isinstance(entry, dict):
            return self._read(entry, f"the config's entry for {name}")
        return self.default if entry else FLOAT

    @staticmethod
    def _read(entry: Mapping[str, Any], where: str) -> Scheme:
        given = {key: value for key, value in entry.items() if value is not None}  # mlx-lm writes null for its default
        if (scheme := parse_scheme({"bits": 4, "group_size": 64, **given}, where)).is_float or scheme.group_size < 1:
            raise MixqError(f"{where} needs bits from 2 to 8 and a group_size.")
        return Affine(int(scheme.bits), scheme.group_size)

    def write(self, folder: Path, tensors: Mapping[str, LazyTensor], shard_bytes: int) -> dict[str, Any]:
        dtype = getattr(torch, self.provenance.get("scale_dtype", "float16"))
        stacks: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
        stored = {}
        for key, tensor in tensors.items():
            owner, _, part = key.rpartition(".")
            if part == "qweight":
                part, tensor = "weight", tensor.then(lambda words: words.T.contiguous().view(torch.uint32))
            elif part in _PARAMS and f"{owner}.qweight" in tensors:
                tensor = tensor.then(lambda params: params.T.to(dtype).contiguous())
            name = f"{self._naming.theirs(owner)}.{part}"
            if expert := expert_part(owner):
                stacks[name][expert.index] = tensor
            else:
                stored[name] = tensor
        for name, experts in stacks.items():
            ordered = [experts[index] for index in sorted(experts)]
            stored[name] = LazyTensor(sum(one.nbytes for one in ordered), partial(_stacked, ordered))
        write_shards(folder, stored, self.stem, shard_bytes)
        return dict(self.fields)

    def translated(self, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        found = {}
        for key, tensor in tensors.items() if not self.unreadable else ():
            owner, _, part = key.rpartition(".")
            is_stack = self._naming.is_stack(owner) and bool(tensor.shape)
            is_packed = (
                f"{owner}.scales" in tensors and part in ("weight", *_PARAMS) and len(tensor.shape) == 2 + is_stack
            )
            for index in range(tensor.shape[0]) if is_stack else [None]:
                name = f"{self._naming.ours(owner, index)}.{'qweight' if is_packed and part == 'weight' else part}"
                read = partial(_from_file, tensor, index, is_packed)
                one = TranslatedTensor(name, tensor.shape[is_stack:], tensor.dtype, tensor.file, read)
                found[name] = replace(one, shape=one.shape[::-1], dtype=_our_type(tensor)) if is_packed else one
        return tensors if self.unreadable else found

    def file_faults(self, tensors: Mapping[str, StoredTensor]) -> Iterator[str]:
        for name in (key.removesuffix(".scales") for key in tensors if key.endswith(".scales")):
            if expert_part(name):
                yield f"{name}: mlx-lm needs a block's packed experts stacked"
        for name, entry in self._entries.items():
            if isinstance(entry, dict) and f"{name}.weight" in tensors and f"{name}.scales" not in tensors:
                yield f"{name}: the config packs it, but it has no scales"


def _stacked(tensors: Sequence[LazyTensor]) -> Tensor:
    return torch.stack([tensor.read() for tensor in tensors])


def _our_type(tensor: StoredTensor) -> torch.dtype:
    return torch.float16 if tensor.dtype.is_floating_point else torch.int32


def _from_file(tensor: StoredTensor, index: int | None, is_packed: bool) -> Tensor:
    values = tensor.read() if index is None else tensor.read()[index]
    if not is_packed:
        return values
    return (values.half() if values.is_floating_point() else values.view(torch.int32)).T.contiguous()
