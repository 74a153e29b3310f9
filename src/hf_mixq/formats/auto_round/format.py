"""auto-round's format, which vLLM and stock Transformers load: a default scheme, and entries by layer name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from hf_mixq.quant.layer import Layer, expert_part
from hf_mixq.quant.scheme import FLOAT, Scheme
from hf_mixq.formats.common.format import FORMAT_VERSION, Format, most_common
from hf_mixq.formats.common.mtp import MtpBlocks
from hf_mixq.quant.types.bitstream import GPTQ_PACKING, Packing, plain_packing
from hf_mixq.formats.common.runtimes import Runtime
from hf_mixq.quant.types import Integer

_LESS_ONE, _AS_IS = "auto_round:auto_gptq", "auto_round"  # how zero points are stored


class AutoRoundFormat(Format):
    name = "auto-round"
    required: ClassVar[tuple[str, ...]] = ("group_size",)
    tags: ClassVar[tuple[str, ...]] = ("auto-round",)
    needs = "It needs `transformers`, `accelerate` and `auto-round`, but not hf-mixq."

    @classmethod
    def build(cls, schemes: Mapping[str, Scheme], stacks: Sequence[str], runtime: Runtime, ways: int) -> Self:
        default = most_common(schemes.values())
        extra: dict[str, Any] = {}
        for name, scheme in schemes.items():
            expert = expert_part(name)
            # SGLang looks up no part of a fused layer; vLLM no single expert, and it takes an absent part for default.
            extra |= {whole: scheme.to_json() for whole in runtime.fused_names(name)}
            if not expert or scheme != default:  # there can be a hundred thousand experts
                extra[name] = scheme.to_json()
        fields = {
            "quant_method": cls.name,
            "packing_format": cls._layout_for(schemes),
            **default.to_json(),
            "data_type": "int",
            "block_name_to_quantize": ",".join(dict.fromkeys(stacks)),
            "extra_config": extra,
            "hf_mixq": {"format_version": FORMAT_VERSION, "runtime": runtime.name, "tensor_parallel": ways},
        }
        return cls(fields)

    def without_prefix(self, stack: str, prefix: str) -> Self:
        """With entries for the names in the base model too. `AutoModel` would otherwise load random weights.

        auto-round searches all layers for each key that names none, so single experts share one pattern a scheme.
        """
        extra, experts = dict(self.extra), defaultdict(list)
        for name, entry in self.extra.items():
            if name.startswith(f"{stack}.") and (expert := expert_part(short := name.removeprefix(prefix))) is None:
                extra.setdefault(short, entry)
            elif name.startswith(f"{stack}.") and expert and prefix + expert.group not in self.extra:
                experts[expert.group, tuple(entry.items())].append(rf"{expert.index}\.{expert.projection}")
        for (group, items), parts in experts.items():
            extra[rf"^{re.escape(group)}\.({'|'.join(parts)})$"] = dict(items)
        stacks = ",".join(dict.fromkeys((*self.stacks, stack.removeprefix(prefix))))
        return type(self)({**self.fields, "extra_config": extra, "block_name_to_quantize": stacks})

    def keeping_float(self, mtp: MtpBlocks) -> Self:
        """vLLM prefers a key that a layer's name ends in to a pattern, and only the layer's very name to that key."""
        keys = (*mtp.namesakes(self.extra), *(f"^{pattern}" for pattern in mtp.patterns))
        return type(self)({**self.fields, "extra_config": {**self.extra, **{key: FLOAT.to_json() for key in keys}}})

    @staticmethod
    def _layout_for(schemes: Mapping[str, Scheme]) -> str:
        """A zero point minus one can't express an asymmetric layer's zero of 0."""
        return _LESS_ONE if all(scheme.sym for scheme in schemes.values()) else _AS_IS

    @property
    def layout(self) -> str:
        return str(self.fields.get("packing_format", _LESS_ONE))

    @property
    def _has_gptq_zeros(self) -> bool:
        return "gptq" in self.layout and "gptqmodel" not in self.layout

    def packing(self, scheme: Scheme) -> Packing:
        return GPTQ_PACKING if self._has_gptq_zeros and isinstance(scheme, Integer) else plain_packing(scheme)

    @property
    def unreadable(self) -> str | None:
        if "awq" in self.layout or self.fields.get("data_type", "int") != "int":
            return f"its layout is {self.layout}, {self.fields.get('data_type', 'int')}, not packed GPTQ integers"
        if self.fields.get("desc_act") and not self.fields.get("static_groups"):
            return "it has desc_act, which reorders groups"
        return None

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        yield from super().config_faults(runtime)
        if runtime.server and not self._has_gptq_zeros:
            yield f'{runtime.server} needs packing_format "{_LESS_ONE}", not {self.layout!r}'

    def layer_faults(self, layer: Layer, scheme: Scheme, runtime: Runtime) -> Iterator[str]:
        if not scheme.sym and self._has_gptq_zeros:
            yield f'asymmetric layers need packing_format "{_AS_IS}"'
