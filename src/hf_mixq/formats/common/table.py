"""The base of formats whose config has a default scheme and entries by layer name.

Their files hold each layer's tensors in the same form as our packed modules do.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import torch

from hf_mixq.formats.common.format import most_common
from hf_mixq.formats.common.layout import ModelLayout
from hf_mixq.formats.common.safetensors_format import SafetensorsFormat, take_parts
from hf_mixq.hf.errors import located
from hf_mixq.quant import (
    FLOAT,
    WORD,
    BitPacking,
    Layer,
    QuantizedLayer,
    QuantizedModel,
    Runtime,
    Scheme,
    expert_part,
    parse_scheme,
    portable_name,
)
from hf_mixq.quant.types.ternary import TritPacking
from hf_mixq.spec import MixqError
from hf_mixq.utils import LazyTensor, compiled

_REGEX_MARKS = re.compile(r"[*+?^$()\[\]{}|\\]")
_CODES = (BitPacking.parts[0], TritPacking.parts[0])


class TableFormat(SafetensorsFormat):
    required: ClassVar[tuple[str, ...]] = ("group_size",)

    @classmethod
    def table(cls, layout: ModelLayout, packing_format: str) -> dict[str, Any]:
        default = most_common(layout.schemes.values())
        entries: dict[str, Any] = {}
        for name, scheme in layout.schemes.items():
            # SGLang looks a fused layer up only by its fused name, and vLLM does so for experts. vLLM also gives
            # the default scheme to a part that the model lacks. So fused names get entries too.
            entries |= {whole: scheme.to_json() for whole in layout.runtime.fused_names(name)}
            if not expert_part(name) or scheme != default:  # there can be a hundred thousand experts
                entries[name] = scheme.to_json()
        return {
            "quant_method": cls.name,
            "packing_format": packing_format,
            **default.to_json(),
            "data_type": "int",
            "block_name_to_quantize": ",".join(layout.block_lists),
            "extra_config": entries,
            "hf_mixq": layout.provenance,
        }

    def require_valid(self, where: object) -> None:
        super().require_valid(where)
        names = self._block_names
        if not isinstance(names, str | list | tuple) or not all(isinstance(name, str) for name in names):
            raise MixqError(f"{where}: block_name_to_quantize is {names!r:.60}. It must be a name or a list of names.")
        self.require_entries("extra_config", where, lambda key: key if _REGEX_MARKS.search(key) else "")

    def require_entries(self, key: str, where: object, pattern_of: Callable[[str], str]) -> None:
        section = self.fields.get(key) or {}
        if not isinstance(section, dict):
            raise MixqError(f'{where}: "{key}" in quantization_config is not an object.')
        for name, entry in section.items():
            if not isinstance(entry, dict):
                raise MixqError(f'{where}: the entry for {name!r} in "{key}" is not an object.')
            with located(f"{where}, in its config"):
                compiled(pattern_of(name))

    @property
    def unreadable(self) -> str | None:
        return None

    @property
    def entries(self) -> Mapping[str, Mapping[str, Any]]:
        return self.fields.get("extra_config") or {}

    @property
    def _block_names(self) -> Any:
        return self.fields.get("block_name_to_quantize") or self.fields.get("to_quant_block_names") or []

    @cached_property
    def block_lists(self) -> tuple[str, ...]:
        names = self._block_names
        return tuple(names.split(",") if isinstance(names, str) else names)

    @cached_property
    def default(self) -> Scheme:
        return parse_scheme(dict(self.fields), "quantization_config")

    @cached_property
    def _patterns(self) -> list[str]:
        return [key for key in self.entries if _REGEX_MARKS.search(key)]

    def entry(self, name: str) -> Mapping[str, Any] | None:
        """Returns the config's entry under this exact name, or else that of the first pattern that matches it."""
        if name in self.entries:
            return self.entries[name]
        return next((self.entries[key] for key in self._patterns if compiled(key).search(name)), None)

    def scheme(self, name: str) -> Scheme:
        entry = self.entry(name)
        expert = expert_part(name) if entry is None else None
        if expert:
            entry = self.entry(expert.group)
        if entry is None and self.block_lists and not name.startswith(self.block_lists):
            return FLOAT
        return parse_scheme({**self.fields, **(entry or {})}, f"the config's entry for {name}")

    def read(self, config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> QuantizedModel:
        floats = dict(tensors)
        layers = {}
        for key, codes in tensors.items():
            name, _, last = key.rpartition(".")
            if last not in _CODES:
                continue
            scheme = self.scheme(name)
            if scheme.group_size < 1 and not scheme.is_float and codes.shape:  # one group a row
                scheme = replace(scheme, group_size=codes.shape[0] * WORD // int(scheme.bits))
            packing = BitPacking() if scheme.is_float else self.packing(scheme)
            parts = take_parts(floats, name, {part: part for part in packing.parts})
            layers[name] = QuantizedLayer(scheme, packing, parts)
        return QuantizedModel(config, layers, floats)

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        yield from super().config_faults(runtime)
        if not self.unreadable and not self.default.group_size and "group_size" in self.fields:
            yield "its group_size is 0"  # loaders read the default even if every layer has its own entry

    def file_faults(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        return (
            f"{name}: its extra_config entry has no bits" for name, entry in self.entries.items() if "bits" not in entry
        )

    def layer_faults(self, layer: Layer, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        packed = model.layers[layer.name]
        if packed.scheme.sym and isinstance(packed.packing, BitPacking):
            words = packed.parts["qzeros"].read().numpy()
            bits = int(packed.scheme.bits)
            if not _holds_middles(words.tobytes(), len(words), layer.rows, bits, packed.packing):
                yield f"it is symmetric, but its qzeros don't all hold {2 ** (bits - 1) - packed.packing.zero_offset}"
        order = model.floats.get(f"{layer.name}.g_idx")
        if order and not self.fields.get("desc_act"):
            if (order.read().flatten().long().diff() < 0).any():
                yield "its g_idx reorders the groups, which loaders ignore without desc_act"

    @cached_property
    def _floats(self) -> set[str]:
        # Entries without the base model's prefix are there for `AutoModel`. A loader of the whole model doesn't match
        # them, so they don't count here.
        lists = self.block_lists
        short = tuple(f"{name}." for name in lists if any(other.endswith(f".{name}") for other in lists))
        return {
            portable_name(name) for name in self.entries if self.scheme(name).is_float and not name.startswith(short)
        }

    def keeps_float(self, name: str, runtime: Runtime) -> bool:
        return self.scheme(name).is_float or portable_name(name) in self._floats

    def has_entry(self, fused: str) -> bool:
        return fused in self.entries


@lru_cache(maxsize=8)  # thousands of experts have the very same bytes
def _holds_middles(qzeros: bytes, groups: int, rows: int, bits: int, packing: BitPacking) -> bool:
    words = torch.frombuffer(bytearray(qzeros), dtype=torch.int32).view(groups, -1)
    return bool((packing.unpack_zeros(words, bits)[:rows] == 2 ** (bits - 1)).all())
