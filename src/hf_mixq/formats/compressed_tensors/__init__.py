"""compressed-tensors, vLLM's own format: integers, FP8 and FP4, with groups of layers by scheme."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from hf_mixq.formats.common.format import Prepared
from hf_mixq.formats.common.layout import Blueprint, ModelLayout
from hf_mixq.formats.common.runtimes import VLLM
from hf_mixq.formats.common.safetensors_format import SafetensorsFormat
from hf_mixq.formats.common.serving import Beside, Use
from hf_mixq.formats.compressed_tensors import mtp
from hf_mixq.formats.compressed_tensors.groups import (
    CACHE_SCHEME,
    INTEGER_PARTS,
    SHAPE,
    group_of,
    scheme_of,
    stored_parts,
    take_layer,
)
from hf_mixq.formats.compressed_tensors.runtimes import GPUS, PACK_TOWERS, READERS, packs_embeddings, with_limits
from hf_mixq.hf.model.served_shape import ServedShape
from hf_mixq.hf.model.structure import ModelStructure, untied, with_all_tables, with_towers
from hf_mixq.hf.nn.kv_cache import SCALES
from hf_mixq.hf.trial import Loader, stock_loader
from hf_mixq.hf.versions import stock_objection
from hf_mixq.quant import FLOAT, MIXTRAL_PROJECTIONS, Integer, Layer, QuantizedModel, Runtime, Scheme, expert_part
from hf_mixq.quant.types.tensor_core import TensorCoreType
from hf_mixq.spec import STOCK, role_of
from hf_mixq.utils import LazyTensor, compiled
from hf_mixq.utils.shards import header_bytes

_FP8_NAN = 127
_NVFP4 = ("NVFP4", "NVFP4A16")
_TENSOR_SCALES = ("global_scale", "input_scale")
_OUR_PROJECTIONS = {theirs: ours for ours, theirs in MIXTRAL_PROJECTIONS.items()}


def _with_projection(key: str, names: Mapping[str, str]) -> str:
    owner, _, part = key.rpartition(".")
    expert = expert_part(owner)
    if expert and expert.projection in names:
        return f"{expert.group}.{expert.index}.{names[expert.projection]}.{part}"
    return key


def _targets(name: str, runtime: Runtime, present: Mapping[str, int]) -> Iterator[str]:
    if expert := expert_part(name):  # match from the block's number on, since each loader has its own prefix
        tail = re.sub(r"^.*?(?=\.\d+\.)", "", expert.group)
        yield rf"re:.*{re.escape(tail)}\.\d+\."
        return
    yield name
    whole = runtime.unit_name(name)
    # vLLM looks a fused layer up by its parts, and finds none if the model lacks one, as Gemma 4 lacks v_proj.
    if whole != name and present[whole] < len(runtime.fused.get(whole.rpartition(".")[2], ())):
        yield whole
    if role_of(name) == "lm_head":  # vLLM's multimodal models keep the head under their language model
        yield rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}$"
    # Some of vLLM's models build their embedding without its name, so only its class can match.
    if role_of(name) == "embedding" and "per_layer" not in name:
        yield "Embedding"


def _matches(spellings: Collection[str], target: str) -> bool:
    return any(map(compiled(target[3:]).match, spellings)) if target.startswith("re:") else target in spellings


def _is_positive(tensor: LazyTensor) -> bool:
    values = tensor.read().float()
    return bool(((values > 0) & values.isfinite()).all())


class CompressedTensorsFormat(SafetensorsFormat):
    name = "compressed-tensors"
    runtimes = READERS
    compared_runtimes = (VLLM.name, STOCK)
    is_translated = True
    required = ("config_groups",)
    tags = (name,)
    usage = "compressed_tensors/usage.md.jinja"

    @classmethod
    def limited(cls, structure: ModelStructure, model: PreTrainedModel) -> ModelStructure:
        return with_limits(super().limited(structure, model), model)

    @classmethod
    def packing_more(cls, blueprint: Blueprint, runtime: Runtime, ways: int | None, unties: bool) -> Prepared:
        model = blueprint.model
        structure = blueprint.structure
        if runtime.embedding_bits and packs_embeddings(model):
            if unties and structure.tied:
                apart = untied(structure, model)
                head = next(layer for layer in cls.limited(apart, model).layers if layer.role == "lm_head")
                structure = structure if runtime.objection(head, mtp.SCHEME) else apart
            structure = with_all_tables(structure, model)
        if not runtime.server or model.config.model_type in PACK_TOWERS:
            structure = with_towers(structure, model)
        prepared = cls.outline(replace(blueprint, structure=structure))
        layers = mtp.packed_mtp(prepared, runtime, ways) if runtime.server else {}
        freed = sum(tensor.nbytes for tensor in prepared.names.unloaded if tensor.key.removesuffix(".weight") in layers)
        freed -= sum(layer.scheme.packed_bytes(*layer.size) + cls.header_bytes(name) for name, layer in layers.items())
        build = partial(cls.build, packs_mtp=bool(layers))
        return replace(prepared, other_bytes=prepared.other_bytes - freed, build=build, unloaded_layers=layers)

    @classmethod
    def beside_weights(cls, runtime: Runtime, shape: ServedShape, use: Use) -> Beside:
        return super().beside_weights(runtime, shape, use)._replace(is_unpacked=runtime.name == STOCK)

    @classmethod
    def header_bytes(cls, layer: str) -> int:
        return sum(header_bytes(f"{layer}.{part}") for part in (*INTEGER_PARTS.values(), SHAPE))

    @classmethod
    def exact_scheme(cls, scheme: Scheme) -> Scheme | None:
        return scheme if isinstance(scheme, Integer) else None

    @classmethod
    def build(cls, layout: ModelLayout, packs_mtp: bool = False) -> Self:
        packed = layout.packed
        prefix = layout.prefix
        present = Counter(map(layout.runtime.unit_name, packed))
        targets: dict[Scheme, dict[str, None]] = defaultdict(dict)
        for name, scheme in packed.items():
            targets[scheme] |= dict.fromkeys(_targets(name, layout.runtime, present))
        # Transformers gives all routed experts the scheme of the first group whose patterns mention experts, even if it
        # means shared experts. So the groups with routed experts are put first.
        routed = {scheme for name, scheme in packed.items() if expert_part(name)}
        groups = {}
        ignored = [f"re:{pattern}" for pattern in layout.mtp.patterns]
        if packs_mtp:  # this group comes first, since the patterns for experts would match MTP experts too
            groups["mtp"] = {"targets": [start + mtp.LAYERS for start in ignored], **group_of(mtp.SCHEME)}
            ignored = [f"re:(?!{mtp.LAYERS}){pattern}" for pattern in layout.mtp.patterns]
        # The target "Embedding" is a class name, so it would match float embeddings too.
        if any("Embedding" in names for names in targets.values()):
            tables = (
                layer.name for layer, scheme in layout.layers.items() if scheme.is_float and layer.role == "embedding"
            )
            ignored += [rf"re:.*\.{name.rpartition('.')[2]}$" for name in tables]
        for number, scheme in enumerate(sorted(targets, key=lambda scheme: (scheme not in routed, scheme))):
            # `AutoModel` knows layers by their names without the base model's prefix, and would load random weights if
            # those names were missing. One pattern matches the names with and without the prefix, since each target
            # that matches nothing gives a warning.
            unprefixed = [re.escape(name.removeprefix(prefix)) for name in targets[scheme] if name.startswith(prefix)]
            short = [f"re:({re.escape(prefix)})?({'|'.join(unprefixed)})$"] if unprefixed else []
            groups[f"group_{number}"] = {"targets": [*targets[scheme], *short], **group_of(scheme)}
        formats = {group["format"] for group in groups.values()}
        fields: dict[str, Any] = {
            "quant_method": cls.name,
            "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ignored,
            "hf_mixq": layout.provenance,
        }
        if layout.expert_names:
            fields["hf_mixq"]["expert_names"] = dict(layout.expert_names)
        if packs_mtp:
            fields["hf_mixq"]["packs_mtp"] = True
        if layout.rounds_cache:
            fields["kv_cache_scheme"] = CACHE_SCHEME
        return cls(fields)

    def stored(self, model: QuantizedModel) -> dict[str, LazyTensor]:
        stored = dict(model.floats)
        for name, layer in model.layers.items():
            stored |= {f"{name}.{part}": tensor for part, tensor in stored_parts(layer).items()}
        return {
            _with_projection(key, self.provenance.get("expert_names") or {}): tensor for key, tensor in stored.items()
        }

    @cached_property
    def _config(self) -> Any:
        """Returns the config as the compressed-tensors package parses it, or the package's error as a string.

        We match layers' names to the targets ourselves, since the package puts no time limit on a regex.
        """
        from compressed_tensors.quantization import QuantizationConfig

        try:
            return QuantizationConfig.model_validate({"config_groups": {}, **self.fields})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            return " ".join(str(error).split())

    @cached_property
    def _groups(self) -> list[tuple[list[str], Scheme | str]]:
        groups = self._config.config_groups.items()
        return [(group.targets, scheme_of(name, group, group.format or self._config.format)) for name, group in groups]

    @cached_property
    def unreadable(self) -> str | None:
        if isinstance(self._config, str):
            return f"the compressed-tensors package refuses its config ({self._config:.200})"
        if not self._config.config_groups or self.fields.get("transform_config") or self.fields.get("sparsity_config"):
            return "it has transforms or sparsity, or no config_groups"
        cache = self._config.kv_cache_scheme
        if cache and (cache.type, cache.num_bits, cache.dynamic) != ("float", 8, False):
            return "its KV cache is not FP8 with static scales"
        return next((scheme for _, scheme in self._groups if isinstance(scheme, str)), None)

    @property
    def rounds_cache(self) -> bool:
        return bool(self.fields.get("kv_cache_scheme"))

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        """Maps each target in the config's groups to its scheme."""
        groups = () if self.unreadable else self._groups
        return {target: scheme for targets, scheme in groups for target in targets if isinstance(scheme, Scheme)}

    @cached_property
    def _patterns(self) -> list[str]:
        return [target for target in self._schemes if target.startswith("re:")]

    def _is_ignored(self, spellings: Collection[str]) -> bool:
        return any(_matches(spellings, target) for target in self._config.ignore or ())

    def scheme(self, name: str) -> Scheme:
        name = f"{name}.0.down_proj" if name.endswith(".experts") else name
        spellings = {name, _with_projection(f"{name}.", MIXTRAL_PROJECTIONS)[:-1]}

        if not self._schemes or self._is_ignored(spellings) or role_of(name) == "router":
            return FLOAT
        kind = "Embedding" if role_of(name) == "embedding" else "Linear"
        target = name if name in self._schemes else next(filter(partial(_matches, spellings), self._patterns), kind)
        return self._schemes.get(target, FLOAT)

    def read(self, config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> QuantizedModel:
        floats = {_with_projection(key, _OUR_PROJECTIONS): tensor for key, tensor in tensors.items()}
        names = [
            key.rpartition(".")[0]
            for key, tensor in floats.items()
            if key.endswith(".weight_packed") or (key.endswith(".weight") and tensor.dtype.itemsize == 1)
        ]
        layers = {} if self.unreadable else {name: take_layer(name, self.scheme(name), floats) for name in names}
        return QuantizedModel(config, layers, floats)

    @classmethod
    def loader(cls) -> Loader:
        # The package unpacks FP4 to bf16 in the first forward pass, whatever the model's dtype. So the model is
        # unpacked right after loading, before anything casts it to another dtype.
        loader = stock_loader(lambda model: model.hf_quantizer.compressor.decompress_model(model), dtype=torch.float32)
        return replace(loader, objection=stock_objection)

    def file_faults(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        for name in (key.rpartition(".")[0] for key in tensors if key.endswith(".weight_packed")):
            if f"{name}.{SHAPE}" not in tensors and not isinstance(self.scheme(name), TensorCoreType):
                yield f"{name}: its {SHAPE} is missing"
            if f"{name}.{INTEGER_PARTS['qzeros']}" in tensors and self.scheme(name).sym:
                yield f"{name}: it has zero points, which loaders ignore since the config makes it symmetric"
        readers = (re.match(r"(.*\.self_attn)\.(k|qkv)_proj\.", key) for key in tensors if self.rounds_cache)
        blocks = tuple({key.partition(".layers.")[0] for key in tensors if key.endswith(".weight_scale")})
        for key in dict.fromkeys(f"{match[1]}.{scale}" for match in readers if match for scale in SCALES):
            if key in tensors and not _is_positive(tensors[key]):
                yield f"{key}: it is not a positive number"
            elif key not in tensors and key.startswith(blocks) and not self._is_ignored({key}):
                yield f"{key}: it is missing, and vLLM would take it for 1"

    def split_faults(self, model: QuantizedModel, ways: int) -> Iterator[str]:
        firsts: dict[tuple[str, str], tuple[str, float]] = {}
        for name, layer in model.layers.items():
            expert = expert_part(name)
            whole = f"{name.rpartition('.')[0]} {expert.projection == 'down_proj'}" if expert else VLLM.unit_name(name)
            for part in _TENSOR_SCALES:
                if part in layer.parts and layer.scheme.width in _NVFP4:
                    scale = layer.parts[part].read().max().item()
                    first_name, first_scale = firsts.setdefault((whole, part), (name, scale))
                    if first_scale != scale:
                        yield f"{name}: vLLM fuses it with {first_name}, whose {part} differs, and uses one for both"

    def gpus(self) -> list[str]:
        names = {scheme.width if scheme.inputs else f"{scheme.width}A16" for scheme in self._schemes.values()}
        return [f"{name} runs {where}" for name, where in GPUS.items() if name in names]

    def notes(self, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        yield from (f"{line}." for line in self.gpus() if runtime.name == VLLM.name)

    def layer_faults(self, layer: Layer, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        packed = model.layers[layer.name]
        for part in _TENSOR_SCALES:
            if part in packed.parts and not _is_positive(packed.parts[part]):
                yield f"its {part} is not a positive number"
        if packed.scheme.width in _NVFP4 and (packed.parts["scales"].read() >= _FP8_NAN).any():
            yield "its scales are negative or not finite"
        if layer.expert and runtime.uniform_experts:
            taken = next((self._schemes[target] for target in self._patterns if "experts" in target), None)
            if taken not in (None, self.scheme(layer.name)):
                yield f"{runtime.name} would take it for {taken}, the first group to name experts"
