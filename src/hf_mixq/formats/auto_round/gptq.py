"""The GPTQ format. Its `dynamic` rules, which are regular expressions, give layers their own widths."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from transformers import AutoRoundConfig

from hf_mixq.formats.auto_round import AutoRoundFormat
from hf_mixq.formats.common.format import most_common
from hf_mixq.formats.common.layout import ModelLayout
from hf_mixq.formats.common.runtimes import MARLIN
from hf_mixq.formats.common.table import TableFormat
from hf_mixq.hf.trial import Loader
from hf_mixq.quant import FLOAT, WORD, Integer, Layer, QuantizedModel, Runtime, Scheme, expert_part
from hf_mixq.spec import role_of
from hf_mixq.utils import compiled

_WIDER = {2: 4, 3: 4, 4: 4, 8: 8}
_MARLIN_EXPERT_TILE = 128


class GptqFormat(AutoRoundFormat):
    name = "gptq"
    export_runtime = MARLIN.name
    required = ("group_size", "sym", "desc_act")

    @classmethod
    def target(cls, name: str) -> Runtime:
        runtime = super().target(name)
        return replace(
            runtime,
            widths=tuple(width for width in runtime.widths if width.bits in (4, 8)),
            rare_widths=(),
            widest_asymmetric=0,
            uniform_experts=True,  # some of vLLM's kernels for experts read only the default scheme
            to_go_smaller='leave out format="gptq", which has only 4 and 8 bits',
        )

    @classmethod
    def exact_scheme(cls, scheme: Scheme) -> Scheme | None:
        fits = isinstance(scheme, Integer) and scheme.sym and scheme.bits in _WIDER
        return Integer(_WIDER[int(scheme.bits)], scheme.group_size) if fits else None

    @classmethod
    def build(cls, layout: ModelLayout) -> Self:
        packed = layout.packed
        runtime = layout.runtime
        heads = {name: scheme.to_json() for name, scheme in packed.items() if role_of(name) == "lm_head"}
        default = most_common([scheme for name, scheme in packed.items() if expert_part(name)] or packed.values())
        special = {name: scheme for name, scheme in layout.schemes.items() if scheme != default or name in heads}
        rules = (_rule(known, scheme, runtime) for name, scheme in special.items() for known in (name, _in_vllm(name)))
        absent = _absent_parts(layout.schemes, runtime)
        fields = {
            "quant_method": cls.name,
            "checkpoint_format": "gptq",
            **default.to_json(),
            "desc_act": False,
            "lm_head": bool(heads),
            "block_name_to_quantize": ",".join(layout.block_lists),
            "dynamic": dict(rules) | {f"-:{pattern}": {} for pattern in layout.mtp.patterns},
            **({"extra_config": heads} if heads else {}),  # auto-round looks for a packed head here, and nowhere else
            **({"modules_in_block_to_quantize": [[*packed, *absent]]} if absent else {}),
            "hf_mixq": layout.provenance,
        }
        return cls(fields)

    @classmethod
    def loader(cls) -> Loader:
        plain = super().loader()
        return replace(plain, run=partial(plain.run, quantization_config=AutoRoundConfig()))

    def transformers_config(self) -> None:
        return None  # Transformers' GPTQConfig has no `dynamic`

    def require_valid(self, where: object) -> None:
        super().require_valid(where)
        self.require_entries("dynamic", where, _rule_pattern)

    @property
    def has_gptq_zeros(self) -> bool:
        return self.fields.get("checkpoint_format", "gptq") != "gptq_v2"

    @property
    def loads_plainly(self) -> bool:
        return not self.fields.get("dynamic")

    def entry(self, name: str) -> Mapping[str, Any] | None:
        for rule, entry in (self.fields.get("dynamic") or {}).items():
            if compiled(_rule_pattern(rule)).match(name):
                return FLOAT.to_json() if rule.startswith("-:") else entry
        return None

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        faults = TableFormat.config_faults(self, runtime)
        if not runtime.server:
            yield from faults
            return
        yield from (fault for fault in faults if fault != self.unreadable)
        if self.fields.get("desc_act") and self.fields.get("group_size") != -1:
            yield f"{runtime.server} refuses desc_act"
        if not self.unreadable and (self.default.bits not in (4, 8) or not self.default.sym):
            yield f"{runtime.server} needs a symmetric 4- or 8-bit default in the GPTQ format, not {self.default}"

    def layer_faults(self, layer: Layer, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        yield from TableFormat.layer_faults(self, layer, model, runtime)
        if runtime.server and model.layers[layer.name].scheme.bits not in (4, 8):
            yield f"{runtime.server} runs the GPTQ format at 4 and 8 bits only"
        if runtime.server and layer.role == "lm_head" and not self.fields.get("lm_head"):
            yield "the head is packed, but the config's `lm_head` is not true"

    def _dynamic_experts(self, model: QuantizedModel) -> dict[str, str]:
        """Maps each set of packed experts whose scheme is not the default to one of its down projections."""
        downs = {
            part.group: name for name in model.layers if (part := expert_part(name)) and role_of(name) == "expert.down"
        }
        return {experts: name for experts, name in downs.items() if self.scheme(name) != self.default}

    def split_faults(self, model: QuantizedModel, ways: int) -> Iterator[str]:
        """Where Marlin can't run experts, vLLM falls back on a kernel whose loader ignores `dynamic`."""
        for experts, name in self._dynamic_experts(model).items():
            scheme = self.scheme(name)
            shape = model.layers[name].parts["qweight"].shape
            size = self.default.group_size
            # `check` reports elsewhere if the config calls this packed layer float, or if its codes are no matrix.
            if not scheme.is_float and len(shape) == 2:
                if shape[1] % _MARLIN_EXPERT_TILE or (size > 0 and shape[0] * WORD // scheme.bits % (ways * size)):
                    yield f"{experts}: at this shape vLLM ignores `dynamic`, and takes {scheme} for {self.default}"

    def notes(self, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        if not self.loads_plainly:
            yield "Transformers' GPTQ loader ignores `dynamic`. Load it with quantization_config=AutoRoundConfig()."
            if runtime.server and self._dynamic_experts(model):
                yield "It will not load on ROCm, where vLLM ignores `dynamic` for experts."

    def keeps_float(self, name: str, runtime: Runtime) -> bool:
        """vLLM's GPTQ loader sees for itself which dense layers are float."""
        return super().keeps_float(name, runtime) or (runtime.server is not None and not expert_part(name))

    def has_entry(self, fused: str) -> bool:
        return True


def _rule_pattern(rule: str) -> str:
    return rule.removeprefix("-:").removeprefix("+:")


def _in_vllm(name: str) -> str:
    """Returns vLLM's name for a layer. In a multimodal model, it has the leading parts in another order than ours.

    vLLM matches the `dynamic` rules from the start of its own names.
    """
    return re.sub(r"^model\.(language_model|text_model)\.(model\.)?", r"\1.model.", name)


def _absent_parts(schemes: Mapping[str, Scheme], runtime: Runtime) -> list[str]:
    """Returns the parts that packed fused layers lack, such as Gemma 4's v_proj.

    vLLM refuses a fused layer unless all of its parts count as packed.
    """
    present = Counter(runtime.unit_name(name) for name, scheme in schemes.items() if not scheme.is_float)
    wholes = (whole.rpartition(".") for whole, count in present.items() if count > 1)
    parts = (f"{parent}.{part}" for parent, _, last in wholes for part in runtime.fused.get(last, ()))
    return [part for part in parts if part not in schemes]


def _rule(name: str, scheme: Scheme, runtime: Runtime) -> tuple[str, dict[str, Any]]:
    """Returns a layer's `dynamic` rule, whose pattern matches both the fused module and each layer in that module.

    vLLM matches the rules against fused modules, and auto-round against single layers.
    """
    expert = expert_part(name)
    whole = expert.group if expert else runtime.unit_name(name)
    parent, dot, last = whole.rpartition(".")
    spellings = [fused.rpartition(".")[2] for fused in runtime.fused_names(name)] or [last]
    if last == "experts":
        pattern = rf"{re.escape(whole)}(\.|$)"
    else:
        choices = "|".join(map(re.escape, (*runtime.fused.get(last, ()), *spellings)))
        pattern = f"{re.escape(parent + dot)}({choices})$"
    if scheme.is_float:
        return f"-:{pattern}", {}
    return f"+:{pattern}", {"bits": scheme.bits, "group_size": scheme.group_size}
