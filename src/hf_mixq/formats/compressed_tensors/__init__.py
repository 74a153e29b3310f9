"""compressed-tensors' packed integers, vLLM's own format: our tensors transposed, and groups of layers by scheme."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_mixq.formats.common.format import Format
from hf_mixq.formats.common.layout import ModelLayout
from hf_mixq.formats.common.runtimes import VLLM
from hf_mixq.formats.compressed_tensors.runtimes import READERS, with_limits
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.trial import Loader, stock_loader
from hf_mixq.quant import (
    FLOAT,
    MIXTRAL_PROJECTIONS,
    WORD,
    BitPacking,
    Integer,
    Layer,
    QuantizedLayer,
    QuantizedModel,
    Runtime,
    Scheme,
    expert_part,
    parse_scheme,
)
from hf_mixq.utils import LazyTensor, compiled
from hf_mixq.utils.shards import header_bytes
from hf_mixq_spec import STOCK, role_of

_PACKED = "pack-quantized"
_PARTS = {"qweight": "weight_packed", "scales": "weight_scale", "qzeros": "weight_zero_point"}
_SHAPE = "weight_shape"
_OUR_PROJECTIONS = {theirs: ours for ours, theirs in MIXTRAL_PROJECTIONS.items()}


def _with_projection(key: str, names: Mapping[str, str]) -> str:
    owner, _, part = key.rpartition(".")
    expert = expert_part(owner)
    return (
        f"{expert.group}.{expert.index}.{names[expert.projection]}.{part}"
        if expert and expert.projection in names
        else key
    )


def _targets(name: str, runtime: Runtime, present: Mapping[str, int]) -> Iterator[str]:
    if expert := expert_part(name):  # from the block's number on, since each loader has its own prefix
        tail = re.sub(r"^.*?(?=\.\d+\.)", "", expert.group)
        yield rf"re:.*{re.escape(tail)}\.\d+\."
        return
    yield name
    whole = runtime.unit_name(name)
    # vLLM looks a fused layer up by its parts, and finds none if the model lacks one, as Gemma 4 lacks v_proj.
    if whole != name and present[whole] < len(runtime.fused.get(whole.rpartition(".")[2], ())):
        yield whole
    if role_of(name) == "embedding":  # some of vLLM's models don't tell their embedding its name
        yield "Embedding"


class CompressedTensorsFormat(Format):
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
    def header_bytes(cls, layer: str) -> int:
        return sum(header_bytes(f"{layer}.{part}") for part in (*_PARTS.values(), _SHAPE))

    @classmethod
    def exact_scheme(cls, scheme: Scheme) -> Scheme | None:
        return scheme if isinstance(scheme, Integer) else None

    @classmethod
    def build(cls, layout: ModelLayout) -> Self:
        packed, prefix = layout.packed, layout.prefix
        present = Counter(map(layout.runtime.unit_name, packed))
        targets: dict[Scheme, dict[str, None]] = defaultdict(dict)
        for name, scheme in packed.items():
            targets[scheme] |= dict.fromkeys(_targets(name, layout.runtime, present))
        # Transformers gives all routed experts the first group whose patterns mention experts, shared ones too.
        routed, groups = {scheme for name, scheme in packed.items() if expert_part(name)}, {}
        for number, scheme in enumerate(sorted(targets, key=lambda scheme: (scheme not in routed, scheme))):
            # `AutoModel` would load random weights without these. One pattern, since each unmatched target warns.
            own = [re.escape(name.removeprefix(prefix)) for name in targets[scheme] if name.startswith(prefix)]
            short = [f"re:({re.escape(prefix)})?({'|'.join(own)})$"] if own else []
            weights = {"type": "int", "num_bits": scheme.width, "symmetric": scheme.sym, "strategy": "group"}
            weights |= {"group_size": scheme.group_size, "dynamic": False}
            groups[f"group_{number}"] = {"targets": [*targets[scheme], *short], "format": _PACKED, "weights": weights}
        fields = {
            "quant_method": cls.name,
            "format": _PACKED,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [f"re:{pattern}" for pattern in layout.mtp.patterns],
            "hf_mixq": layout.provenance | ({"expert_names": dict(layout.expert_names)} if layout.expert_names else {}),
        }
        return cls(fields)

    def stored(self, model: QuantizedModel) -> dict[str, LazyTensor]:
        stored = dict(model.floats)
        for name, layer in model.layers.items():
            parts = layer.repacked(BitPacking()).parts
            for ours, theirs in list(_PARTS.items())[: 2 if layer.scheme.sym else 3]:
                stored[f"{name}.{theirs}"] = parts[ours].transposed()
            stored[f"{name}.{_SHAPE}"] = LazyTensor((2,), torch.int64, partial(torch.tensor, layer.size))
        return {_with_projection(key, self.provenance.get("expert_names") or {}): one for key, one in stored.items()}

    @cached_property
    def _config(self) -> Any:
        """As the library reads it, or why it doesn't. Its own matching of targets would let a pattern run for ever."""
        from compressed_tensors.quantization import QuantizationConfig

        try:
            return QuantizationConfig.model_validate({"config_groups": {}, **self.fields})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            return " ".join(str(error).split())

    @property
    def unreadable(self) -> str | None:
        if isinstance(self._config, str):
            return f"the compressed-tensors package refuses its config ({self._config:.200})"
        for group in self._config.config_groups.values():
            weights, layout = group.weights, group.format or self._config.format
            if layout != _PACKED or not weights or weights.type != "int" or group.input_activations:
                return f"its layout is {getattr(layout, 'value', layout)}, not packed integers with float activations"
            if weights.actorder in ("group", "dynamic") or weights.strategy in ("block", "tensor"):
                return "its groups are reordered, or are not runs of a row"
        if not self._config.config_groups or self.fields.get("transform_config") or self.fields.get("sparsity_config"):
            return "it has transforms or sparsity, or no config_groups"
        return None

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        """By target."""
        return {
            target: parse_scheme(group.weights.num_bits, key, group.weights.group_size or -1, group.weights.symmetric)
            for key, group in ({} if self.unreadable else self._config.config_groups).items()
            for target in group.targets
        }

    @cached_property
    def _patterns(self) -> list[str]:
        return [target for target in self._schemes if target.startswith("re:")]

    def scheme(self, name: str) -> Scheme:
        name = f"{name}.0.down_proj" if name.endswith(".experts") else name
        spellings = {name, _with_projection(f"{name}.", MIXTRAL_PROJECTIONS)[:-1]}

        def matches(target: str) -> bool:
            return any(map(compiled(target[3:]).match, spellings)) if target.startswith("re:") else target in spellings

        if not self._schemes or any(map(matches, self._config.ignore or ())) or role_of(name) == "router":
            return FLOAT
        kind = "Embedding" if role_of(name) == "embedding" else "Linear"
        target = name if name in self._schemes else next(filter(matches, self._patterns), kind)
        return self._schemes.get(target, FLOAT)

    def read(self, config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> QuantizedModel:
        floats, layers = {_with_projection(key, _OUR_PROJECTIONS): one for key, one in tensors.items()}, {}
        codes = () if self.unreadable else [key for key in floats if key.endswith(f".{_PARTS['qweight']}")]
        for name in (key.rpartition(".")[0] for key in codes):
            floats.pop(f"{name}.{_SHAPE}", None)
            found = ((part, floats.pop(f"{name}.{theirs}", None)) for part, theirs in _PARTS.items())
            parts = {part: one.transposed(torch.float16 if part == "scales" else None) for part, one in found if one}
            scheme = self.scheme(name)
            if not scheme.is_float and all(
                part in parts and len(parts[part].shape) == 2 for part in ("qweight", "scales")
            ):
                (groups, rows), bits = parts["scales"].shape, int(scheme.bits)
                if scheme.group_size < 1:  # one group a row
                    scheme = replace(scheme, group_size=parts["qweight"].shape[0] * WORD // bits)
                if scheme.sym:
                    shape = (groups, -(-rows // WORD) * bits)
                    parts.setdefault("qzeros", LazyTensor(shape, torch.int32, partial(_middles, rows, groups, bits)))
            layers[name] = QuantizedLayer(scheme, BitPacking(), parts)
        return QuantizedModel(config, layers, floats)

    @classmethod
    def loader(cls) -> Loader:
        return stock_loader(dtype=torch.float32)

    def file_faults(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        for name in (key.rpartition(".")[0] for key in tensors if key.endswith(f".{_PARTS['qweight']}")):
            if f"{name}.{_SHAPE}" not in tensors:
                yield f"{name}: its {_SHAPE} is missing"
            if f"{name}.{_PARTS['qzeros']}" in tensors and self.scheme(name).sym:
                yield f"{name}: it has zero points, which loaders ignore since the config makes it symmetric"

    def layer_faults(self, layer: Layer, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        if layer.expert and runtime.uniform_experts:
            taken = next((self._schemes[target] for target in self._patterns if "experts" in target), None)
            if taken not in (None, self.scheme(layer.name)):
                yield f"{runtime.name} would take it for {taken}, the first group to name experts"


def _middles(rows: int, groups: int, bits: int) -> Tensor:
    return BitPacking().pack_zeros(torch.full((rows, 1), 2 ** (bits - 1)), bits).expand(groups, -1).contiguous()
