"""Formats whose config is a default scheme with entries by layer name, and whose tensors are those of our modules."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import torch

from hf_mixq.formats.common.format import Format, most_common
from hf_mixq.formats.common.layout import ModelLayout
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
_CODES = (f".{BitPacking.parts[0]}", f".{TritPacking.parts[0]}")


class TableFormat(Format):
    required: ClassVar[tuple[str, ...]] = ("group_size",)

    @classmethod
    def table(cls, layout: ModelLayout, packing_format: str) -> dict[str, Any]:
        default = most_common(layout.schemes.values())
        entries: dict[str, Any] = {}
        for name, scheme in layout.schemes.items():
            # SGLang looks up no part of a fused layer; vLLM no single expert, and it takes an absent part for default.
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
        if not isinstance(names := self._block_names, str | list | tuple) or not all(isinstance(n, str) for n in names):
            raise MixqError(f"{where}: block_name_to_quantize is {names!r:.60}. It must be a name or a list of names.")
        self.require_entries("extra_config", where, lambda key: key if _REGEX_MARKS.search(key) else "")

    def require_entries(self, key: str, where: object, pattern_of: Callable[[str], str]) -> None:
        if not isinstance(section := self.fields.get(key) or {}, dict):
            raise MixqError(f'{where}: "{key}" in quantization_config is not an object.')
        for name, entry in section.items():
            if not isinstance(entry, dict):
                raise MixqError(f'{where}: the entry for {name!r} in "{key}" is not an object.')
            try:
                compiled(pattern_of(name))
            except MixqError as error:
                raise MixqError(f"{where}, in its config: {error}") from None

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
        return tuple(names.split(",") if isinstance(names := self._block_names, str) else names)

    @cached_property
    def default(self) -> Scheme:
        return parse_scheme(dict(self.fields), "quantization_config")

    @cached_property
    def _patterns(self) -> list[str]:
        return [key for key in self.entries if _REGEX_MARKS.search(key)]

    def entry(self, name: str) -> Mapping[str, Any] | None:
        """What the config says of this very name, beyond its defaults."""
        keys = [name] if name in self.entries else [key for key in self._patterns if compiled(key).search(name)]
        return self.entries[keys[0]] if keys else None

    def scheme(self, name: str) -> Scheme:
        entry = self.entry(name)
        if entry is None and (expert := expert_part(name)):
            entry = self.entry(expert.group)
        if entry is None and self.block_lists and not name.startswith(self.block_lists):
            return FLOAT
        return parse_scheme({**self.fields, **(entry or {})}, f"the config's entry for {name}")

    def read(self, config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> QuantizedModel:
        floats, layers = dict(tensors), {}
        for key in (key for key in tensors if key.endswith(_CODES)):
            scheme = self.scheme(name := key.rpartition(".")[0])
            if scheme.group_size < 1 and not scheme.is_float and tensors[key].shape:  # one group a row
                scheme = replace(scheme, group_size=tensors[key].shape[0] * WORD // int(scheme.bits))
            packing = BitPacking() if scheme.is_float else self.packing(scheme)
            parts = {part: found for part in packing.parts if (found := floats.pop(f"{name}.{part}", None))}
            layers[name] = QuantizedLayer(scheme, packing, parts)
        return QuantizedModel(config, layers, floats)

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        yield from super().config_faults(runtime)
        if not self.unreadable and not self.default.group_size and "group_size" in self.fields:
            yield "its group_size is 0"  # loaders read the default even if every layer has its own entry

    def file_faults(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        return (
            f"{name}: its extra_config entry has no bits" for name, one in self.entries.items() if "bits" not in one
        )

    def layer_faults(self, layer: Layer, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        own = model.layers[layer.name]
        if own.scheme.sym and isinstance(own.packing, BitPacking):
            words, bits = own.parts["qzeros"].read().numpy(), int(own.scheme.bits)
            if not _holds_middles(words.tobytes(), len(words), layer.rows, bits, own.packing):
                yield f"it is symmetric, but its qzeros don't all hold {2 ** (bits - 1) - own.packing.zero_offset}"
        if (order := model.floats.get(f"{layer.name}.g_idx")) and not self.fields.get("desc_act"):
            if (order.read().flatten().long().diff() < 0).any():
                yield "its g_idx reorders the groups, which loaders ignore without desc_act"

    @cached_property
    def _floats(self) -> set[str]:
        # The names that serve `AutoModel` are of no use to a loader of the whole model.
        lists = self.block_lists
        short = tuple(f"{one}." for one in lists if any(other.endswith(f".{one}") for other in lists))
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
