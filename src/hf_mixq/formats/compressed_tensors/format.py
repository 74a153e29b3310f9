"""compressed-tensors' packed integers, vLLM's own format: our tensors transposed, and groups of layers by scheme."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hf_mixq.quant.layer import MIXTRAL_PROJECTIONS, Layer, expert_part, role_of
from hf_mixq.quant.scheme import FLOAT, WORD, Scheme
from hf_mixq_spec.errors import MixqError
from hf_mixq.formats.common.format import FORMAT_VERSION, Format, ModelFacts
from hf_mixq.formats.common.mtp import MtpBlocks
from hf_mixq.quant.types.bitstream import BitPacking
from hf_mixq.formats.common.runtimes import COMPRESSED_TENSORS, Runtime
from hf_mixq.quant.types import parse_scheme
from hf_mixq.utils.patterns import compiled
from hf_mixq.utils.shards import LazyTensor, StoredTensor, TranslatedTensor, header_bytes, write_shards

_PACKED = "pack-quantized"
_PARTS = {"qweight": "weight_packed", "scales": "weight_scale", "qzeros": "weight_zero_point"}
_SHAPE = "weight_shape"
_OUR_PROJECTIONS = {theirs: ours for ours, theirs in MIXTRAL_PROJECTIONS.items()}


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.T.contiguous()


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
    name = COMPRESSED_TENSORS
    is_translated = True
    required: ClassVar[tuple[str, ...]] = ("config_groups",)
    tags: ClassVar[tuple[str, ...]] = (COMPRESSED_TENSORS,)
    needs = "It needs `transformers`, `accelerate` and `compressed-tensors` 0.21 or later, but not hf-mixq."

    @classmethod
    def build(cls, schemes: Mapping[str, Scheme], stacks: Sequence[str], runtime: Runtime, ways: int) -> Self:
        packed = {name: scheme for name, scheme in schemes.items() if not scheme.is_float}
        present = Counter(map(runtime.unit_name, packed))
        targets: dict[Scheme, dict[str, None]] = defaultdict(dict)
        for name, scheme in packed.items():
            targets[scheme] |= dict.fromkeys(_targets(name, runtime, present))
        # Transformers gives all routed experts the first group whose patterns mention experts, shared ones too.
        routed = {scheme for name, scheme in packed.items() if expert_part(name)}
        groups = {
            f"group_{number}": {
                "targets": list(targets[scheme]),
                "format": _PACKED,
                "weights": {
                    "type": "int",
                    "num_bits": scheme.width,
                    "symmetric": scheme.sym,
                    "strategy": "group",
                    "group_size": scheme.group_size,
                    "dynamic": False,
                },
            }
            for number, scheme in enumerate(sorted(targets, key=lambda scheme: (scheme not in routed, scheme)))
        }
        fields = {
            "quant_method": cls.name,
            "format": _PACKED,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [],
            "hf_mixq": {"format_version": FORMAT_VERSION, "runtime": runtime.name, "tensor_parallel": ways},
        }
        return cls(fields)

    def for_model(self, model: ModelFacts) -> Self:
        names = {"expert_names": dict(model.expert_names)} if model.expert_names else {}
        return type(self)({**self.fields, "hf_mixq": {**self.provenance, **names}})

    def without_prefix(self, stack: str, prefix: str) -> Self:
        """`AutoModel` would otherwise load random weights. One pattern a group, since each unmatched target warns."""
        groups = {}
        for key, group in self._groups.items():
            own = [name.removeprefix(prefix) for name in group["targets"] if name.startswith(prefix) and prefix != "."]
            either = [f"re:({re.escape(prefix)})?({'|'.join(map(re.escape, own))})$"] if own else []
            groups[key] = {**group, "targets": group["targets"] + either}
        return type(self)({**self.fields, "config_groups": groups})

    def keeping_float(self, mtp: MtpBlocks) -> Self:
        return type(self)({**self.fields, "ignore": [*self._ignored, *(f"re:{pattern}" for pattern in mtp.patterns)]})

    @classmethod
    def header_bytes(cls, layer: str) -> int:
        return sum(header_bytes(f"{layer}.{part}") for part in (*_PARTS.values(), _SHAPE))

    def require_valid(self, where: object) -> None:
        super().require_valid(where)
        try:
            for target in (*self._schemes, *self._ignored):
                compiled(target.removeprefix("re:") if target.startswith("re:") else "")
        except (AttributeError, KeyError, TypeError, MixqError) as error:
            raise MixqError(f'{where}: "config_groups" or "ignore" is malformed ({error!r:.100}).') from None

    @property
    def _groups(self) -> Mapping[str, Any]:
        return self.fields.get("config_groups") or {}

    @property
    def _ignored(self) -> Sequence[str]:
        return self.fields.get("ignore") or ()

    @property
    def unreadable(self) -> str | None:
        for group in self._groups.values():
            weights, layout = group.get("weights") or {}, group.get("format") or self.fields.get("format")
            if layout != _PACKED or weights.get("type", "int") != "int" or group.get("input_activations"):
                return f"its layout is {layout}, not packed integers with float activations"
            if weights.get("actorder") in (True, "group", "dynamic") or weights.get("strategy") in ("block", "tensor"):
                return "its groups are reordered, or are not runs of a row"
        if not self._groups or self.fields.get("transform_config") or self.fields.get("sparsity_config"):
            return "it has transforms or sparsity, or no config_groups"
        return None

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        """By target."""

        def scheme(key: str, weights: Mapping[str, Any]) -> Scheme:
            return parse_scheme(
                weights["num_bits"], key, weights.get("group_size") or -1, weights.get("symmetric", True)
            )

        groups = {} if self.unreadable else self._groups
        return {target: scheme(key, group["weights"]) for key, group in groups.items() for target in group["targets"]}

    @cached_property
    def patterns(self) -> list[str]:
        return [target for target in self._schemes if target.startswith("re:")]

    @cached_property
    def default(self) -> Scheme:
        return next(iter(self._schemes.values()), FLOAT)

    def scheme(self, name: str) -> Scheme:
        name = f"{name}.0.down_proj" if name.endswith(".experts") else name
        spellings = {name, _with_projection(f"{name}.", MIXTRAL_PROJECTIONS)[:-1]}

        def matches(target: str) -> bool:
            return any(
                compiled(target[3:]).match(one) if target.startswith("re:") else target == one for one in spellings
            )

        if any(map(matches, self._ignored)) or role_of(name) == "router":
            return FLOAT
        kind = "Embedding" if role_of(name) == "embedding" else "Linear"
        target = name if name in self._schemes else next(filter(matches, self.patterns), kind)
        return self._schemes.get(target, FLOAT)

    def layer_faults(self, layer: Layer, scheme: Scheme, runtime: Runtime) -> Iterator[str]:
        if layer.expert and runtime.uniform_experts:
            taken = next((self._schemes[target] for target in self.patterns if "experts" in target), scheme)
            yield from [f"{runtime.name} would take it for {taken}, the first group to name experts"] * (
                taken != scheme
            )

    def weight_bytes(self, tensors: Mapping[str, LazyTensor]) -> int:
        return super().weight_bytes(self._stored(tensors))

    def write(self, folder: Path, tensors: Mapping[str, LazyTensor], shard_bytes: int) -> dict[str, Any]:
        write_shards(folder, self._stored(tensors), self.stem, shard_bytes)
        return dict(self.fields)

    def _stored(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        stored = dict(tensors)
        for name in (key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")):
            scheme, own = self.scheme(name), {part: stored.pop(f"{name}.{part}") for part in _PARTS}
            for part in list(_PARTS)[: 2 if scheme.sym else 3]:
                stored[f"{name}.{_PARTS[part]}"] = own[part].then(_transposed)
            stored[f"{name}.{_SHAPE}"] = LazyTensor(16, partial(_shape, own["scales"], scheme))
        names = self.provenance.get("expert_names") or {}
        return {_with_projection(key, names): one for key, one in stored.items()}

    def translated(self, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        if self.unreadable:
            return tensors
        ours, found = {theirs: part for part, theirs in _PARTS.items()}, {}
        for key, tensor in tensors.items():
            owner, _, part = (name := _with_projection(key, _OUR_PROJECTIONS)).rpartition(".")
            if part in ours and len(tensor.shape) == 2:
                name, dtype = f"{owner}.{ours[part]}", torch.float16 if ours[part] == "scales" else tensor.dtype
                read = partial(_from_file, tensor, dtype)
                found[name] = TranslatedTensor(name, tensor.shape[::-1], dtype, tensor.file, read)
            elif part != _SHAPE:
                found[name] = TranslatedTensor(name, tensor.shape, tensor.dtype, tensor.file, tensor.read)
            if part == _PARTS["scales"] and len(tensor.shape) == 2 and not (scheme := self.scheme(owner)).is_float:
                if scheme.sym:
                    (rows, groups), bits, name = tensor.shape, int(scheme.bits), f"{owner}.qzeros"
                    shape, read = (groups, -(-rows // WORD) * bits), partial(_middles, rows, groups, bits)
                    found.setdefault(name, TranslatedTensor(name, shape, torch.int32, tensor.file, read))
        return found

    def file_faults(self, tensors: Mapping[str, StoredTensor]) -> Iterator[str]:
        for name in (key.rpartition(".")[0] for key in tensors if key.endswith(f".{_PARTS['qweight']}")):
            if f"{name}.{_SHAPE}" not in tensors:
                yield f"{name}: its {_SHAPE} is missing"
            if f"{name}.{_PARTS['qzeros']}" in tensors and self.scheme(name).sym:
                yield f"{name}: it has zero points, which loaders ignore since the config makes it symmetric"


def _shape(scales: LazyTensor, scheme: Scheme) -> Tensor:
    groups, rows = scales.read().shape
    return torch.tensor([rows, groups * scheme.group_size])


def _from_file(tensor: StoredTensor, dtype: torch.dtype) -> Tensor:
    return _transposed(tensor.read()).to(dtype)


def _middles(rows: int, groups: int, bits: int) -> Tensor:
    return BitPacking().pack_zeros(torch.full((rows, 1), 2 ** (bits - 1)), bits).expand(groups, -1).contiguous()
