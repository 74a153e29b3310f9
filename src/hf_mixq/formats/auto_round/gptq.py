"""The GPTQ format. Its `dynamic` rules, which are regular expressions, give layers their own widths."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from hf_mixq.quant.layer import Layer, expert_part, role_of
from hf_mixq.quant.scheme import FLOAT, Scheme
from hf_mixq.formats.auto_round.format import AutoRoundFormat
from hf_mixq.formats.common.format import FORMAT_VERSION, Format, most_common, rule_pattern
from hf_mixq.formats.common.mtp import MtpBlocks
from hf_mixq.formats.common.runtimes import Runtime
from hf_mixq.utils.patterns import compiled


class GptqFormat(AutoRoundFormat):
    name = "gptq"
    required = ("group_size", "sym", "desc_act")
    loader_config = "AutoRoundConfig"  # Transformers' own GPTQ loader ignores `dynamic`

    @classmethod
    def build(cls, schemes: Mapping[str, Scheme], stacks: Sequence[str], runtime: Runtime, ways: int) -> Self:
        packed = {name: scheme for name, scheme in schemes.items() if not scheme.is_float}
        heads = {name: scheme.to_json() for name, scheme in packed.items() if role_of(name) == "lm_head"}
        # Some of vLLM's kernels for experts read only the default.
        default = most_common([scheme for name, scheme in packed.items() if expert_part(name)] or packed.values())
        special = {name: scheme for name, scheme in schemes.items() if scheme != default or name in heads}
        rules = (_rule(known, scheme, runtime) for name, scheme in special.items() for known in (name, _in_vllm(name)))
        absent = _absent_parts(schemes, runtime)
        fields = {
            "quant_method": cls.name,
            "checkpoint_format": "gptq",
            **default.to_json(),
            "desc_act": False,
            "lm_head": bool(heads),
            "block_name_to_quantize": ",".join(stacks),
            "dynamic": dict(rules),
            **({"extra_config": heads} if heads else {}),  # auto-round looks for a packed head here, and nowhere else
            **({"modules_in_block_to_quantize": [[*packed, *absent]]} if absent else {}),
            "hf_mixq": {"format_version": FORMAT_VERSION, "runtime": runtime.name, "tensor_parallel": ways},
        }
        return cls(fields)

    def without_prefix(self, stack: str, prefix: str) -> Self:
        return self  # it is for servers, which load the whole model

    def keeping_float(self, mtp: MtpBlocks) -> Self:
        rules: dict[str, Any] = {f"-:{pattern}": {} for pattern in mtp.patterns}
        return type(self)({**self.fields, "dynamic": self.fields["dynamic"] | rules})

    @property
    def _has_gptq_zeros(self) -> bool:
        return self.fields.get("checkpoint_format", "gptq") != "gptq_v2"

    def entry(self, name: str) -> Mapping[str, Any] | None:
        for rule, entry in (self.fields.get("dynamic") or {}).items():
            if compiled(rule_pattern(rule)).match(name):
                return FLOAT.to_json() if rule.startswith("-:") else entry
        return None

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        yield from (
            fault for fault in Format.config_faults(self, runtime) if not runtime.server or fault != self.unreadable
        )
        if runtime.server and self.fields.get("desc_act") and self.fields.get("group_size") != -1:
            yield f"{runtime.server} refuses desc_act"
        if runtime.server and not self.unreadable and (self.default.bits not in (4, 8) or not self.default.sym):
            yield f"{runtime.server} needs a symmetric 4- or 8-bit default in the GPTQ format, not {self.default}"

    def layer_faults(self, layer: Layer, scheme: Scheme, runtime: Runtime) -> Iterator[str]:
        if runtime.server and scheme.bits not in (4, 8):
            yield f"{runtime.server} runs the GPTQ format at 4 and 8 bits only"
        if runtime.server and layer.role == "lm_head" and not self.fields.get("lm_head"):
            yield "the head is packed, but the config's `lm_head` is not true"


def _in_vllm(name: str) -> str:
    """vLLM matches `dynamic` from the start of its own names, which in a multimodal model are in another order."""
    return re.sub(r"^model\.(language_model|text_model)\.(model\.)?", r"\1.model.", name)


def _absent_parts(schemes: Mapping[str, Scheme], runtime: Runtime) -> list[str]:
    """Parts that a packed fused layer lacks, as Gemma 4's v_proj. vLLM refuses it unless all parts count as packed."""
    present = Counter(runtime.unit_name(name) for name, scheme in schemes.items() if not scheme.is_float)
    wholes = (whole.rpartition(".") for whole, count in present.items() if count > 1)
    parts = (f"{parent}.{part}" for parent, _, last in wholes for part in runtime.fused.get(last, ()))
    return [part for part in parts if part not in schemes]


def _rule(name: str, scheme: Scheme, runtime: Runtime) -> tuple[str, dict[str, Any]]:
    """vLLM matches `dynamic` against its fused modules and auto-round against single layers, so a rule names both."""
    whole = expert.group if (expert := expert_part(name)) else runtime.unit_name(name)
    parent, dot, last = whole.rpartition(".")
    spellings = [fused.rpartition(".")[2] for fused in runtime.fused_names(name)] or [last]
    if last == "experts":
        pattern = rf"{re.escape(whole)}(\.|$)"
    else:
        pattern = f"{re.escape(parent + dot)}({'|'.join(map(re.escape, (*runtime.fused.get(last, ()), *spellings)))})$"
    if scheme.is_float:
        return f"-:{pattern}", {}
    return f"+:{pattern}", {"bits": scheme.bits, "group_size": scheme.group_size}
