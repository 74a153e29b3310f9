"""The `quantization_config` of auto-round, GPTQ and native checkpoints: writing it, and reading it as loaders do."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hf_mixq.core.layer import EXPERT
from hf_mixq.core.scheme import FLOAT, Scheme, parse_scheme
from hf_mixq.errors import MixqError

AUTO_ROUND, GPTQ, NATIVE = "auto-round", "gptq", "hf-mixq"
FORMAT_VERSION = 1
_PACKING = {1: "auto_round:auto_gptq", 0: "auto_round"}
_REGEX_MARKS = re.compile(r"[*+?^$()\[\]{}|\\]")


def zero_offset_for(schemes: Iterable[Scheme], native: bool) -> int:
    """The GPTQ layout stores each zero point minus one, which can't express an asymmetric layer's zero of 0."""
    return int(not native and all(scheme.sym for scheme in schemes))


def most_common(schemes: Iterable[Scheme]) -> Scheme:
    return Counter(scheme for scheme in schemes if not scheme.is_float).most_common(1)[0][0]


def build_config(
    schemes: Mapping[str, Scheme],
    stacks: Sequence[str],
    *,
    native: bool,
    ties_experts: bool,
    provenance: Mapping[str, Any],
) -> dict[str, Any]:
    """`schemes` has every matrix of the blocks, float ones too, under each name that a loader may know it by."""
    default = most_common(schemes.values())
    extra: dict[str, Any] = {}
    for name, scheme in schemes.items():
        expert = EXPERT.match(name)
        if expert and ties_experts:
            extra[expert["group"]] = scheme.to_json()  # vLLM ignores the keys of single experts
        if not expert or scheme != default:  # there can be a hundred thousand experts
            extra[name] = scheme.to_json()
    return {
        "quant_method": NATIVE if native else AUTO_ROUND,
        "packing_format": _PACKING[zero_offset_for(schemes.values(), native)],
        **default.to_json(),
        "data_type": "int",
        "block_name_to_quantize": ",".join(dict.fromkeys(stacks)),
        "extra_config": extra,
        "hf_mixq": {"format_version": FORMAT_VERSION, **provenance},
    }


def text_section(config: Mapping[str, Any], where: object) -> Mapping[str, Any]:
    """The part of a config.json that describes the language model."""
    if not isinstance(section := config.get("text_config") or config, Mapping):
        raise MixqError(f'{where}: "text_config" is not an object.')
    return section


def _stack_names(fields: Mapping[str, Any]) -> Any:
    return fields.get("block_name_to_quantize") or fields.get("to_quant_block_names") or []


def _rule_pattern(rule: str) -> str:
    return rule.removeprefix("-:").removeprefix("+:")


def _require_names(fields: Mapping[str, Any], where: object) -> None:
    names = _stack_names(fields)
    if not isinstance(names, str | list | tuple) or not all(isinstance(name, str) for name in names):
        raise MixqError(f"{where}: block_name_to_quantize is {names!r:.60}. It must be a name or a list of names.")
    rules = map(_rule_pattern, fields.get("dynamic") or ())
    for pattern in (*filter(_REGEX_MARKS.search, fields.get("extra_config") or ()), *rules):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise MixqError(f"{where}: the config's {pattern!r:.100} is no regular expression: {error}.") from None


@dataclass(frozen=True)
class StoredConfig:
    """A checkpoint's `quantization_config`."""

    fields: Mapping[str, Any]

    @classmethod
    def of(cls, config: Mapping[str, Any], where: object) -> "StoredConfig":
        fields = config.get("quantization_config") or text_section(config, where).get("quantization_config")
        if not isinstance(fields, dict):
            raise MixqError(f"{where} is not quantized: its config.json has no quantization_config.")
        for key in ("extra_config", "dynamic", "hf_mixq"):
            if not isinstance(section := fields.get(key) or {}, dict):
                raise MixqError(f'{where}: "{key}" in quantization_config is not an object.')
            if key != "hf_mixq" and (odd := [name for name, entry in section.items() if not isinstance(entry, dict)]):
                raise MixqError(f'{where}: the entry for {odd[0]!r} in "{key}" is not an object.')
        _require_names(fields, where)
        stored = cls(fields)
        if stored.provenance.get("format_version", FORMAT_VERSION) != FORMAT_VERSION and stored.method == NATIVE:
            raise MixqError(f"{where} has format version {stored.provenance['format_version']!r}. Upgrade hf-mixq.")
        return stored

    @property
    def method(self) -> str:
        return str(self.fields.get("quant_method"))

    @property
    def provenance(self) -> Mapping[str, Any]:
        return self.fields.get("hf_mixq") or {}

    @property
    def extra(self) -> Mapping[str, Mapping[str, Any]]:
        return self.fields.get("extra_config") or {}

    @property
    def packing(self) -> str:
        return str(self.fields.get("packing_format", _PACKING[1]))

    @property
    def zero_offset(self) -> int:
        if self.method == GPTQ:
            return int(self.fields.get("checkpoint_format", "gptq") != "gptq_v2")
        return int("gptq" in self.packing and "gptqmodel" not in self.packing)

    @property
    def unreadable(self) -> str | None:
        """Why hf-mixq can't unpack this checkpoint, if it can't."""
        if self.method not in (AUTO_ROUND, GPTQ, NATIVE):
            return f"its quant_method is {self.method!r}, not auto-round, gptq or hf-mixq"
        if "awq" in self.packing or self.fields.get("data_type", "int") != "int":
            return f"its layout is {self.packing}, {self.fields.get('data_type', 'int')}, not packed GPTQ integers"
        if self.fields.get("desc_act") and not self.fields.get("static_groups"):
            return "it has desc_act, which reorders groups"
        return None

    @cached_property
    def stacks(self) -> tuple[str, ...]:
        names = _stack_names(self.fields)
        return tuple(names.split(",") if isinstance(names, str) else names)

    @cached_property
    def default(self) -> Scheme:
        return parse_scheme(dict(self.fields), "quantization_config")

    @cached_property
    def patterns(self) -> list[str]:
        return [key for key in self.extra if _REGEX_MARKS.search(key)]

    def entry(self, name: str) -> Mapping[str, Any] | None:
        """What the config says of this very name, beyond its defaults."""
        if self.method != GPTQ:
            keys = [name] if name in self.extra else [key for key in self.patterns if re.search(key, name)]
            return self.extra[keys[0]] if keys else None
        for rule, entry in (self.fields.get("dynamic") or {}).items():
            if re.match(_rule_pattern(rule), name):
                return FLOAT.to_json() if rule.startswith("-:") else entry
        return None

    def scheme(self, name: str) -> Scheme:
        entry = self.entry(name)
        if entry is None and (expert := EXPERT.match(name)):
            entry = self.entry(expert["group"])
        if entry is None and self.stacks and not name.startswith(self.stacks):
            return FLOAT
        return parse_scheme({**self.fields, **(entry or {})}, f"the config's entry for {name}")
