"""auto-round's format, which vLLM and stock Transformers load."""

import importlib.util
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from transformers import AutoRoundConfig

from hf_mixq.formats.common.layout import ModelLayout
from hf_mixq.formats.common.runtimes import VLLM
from hf_mixq.formats.common.table import TableFormat
from hf_mixq.hf.trial import Loader, stock_loader
from hf_mixq.quant import (
    FLOAT,
    BitMap,
    BitPacking,
    Integer,
    Layer,
    QuantizedModel,
    Runtime,
    Scheme,
    expert_part,
    parse_scheme,
)
from hf_mixq.quant.imported import read_schemes
from hf_mixq.quant.scheme import Packing

# Two values of `packing_format`: the first stores each zero point minus one, as GPTQ does, and the second stores it
# unchanged.
_LESS_ONE = "auto_round:auto_gptq"
_AS_IS = "auto_round"


class AutoRoundFormat(TableFormat):
    name = "auto-round"
    tags = ("auto-round",)
    usage = "auto_round/usage.md.jinja"

    @classmethod
    def build(cls, layout: ModelLayout) -> Self:
        # An asymmetric layer can have a zero point of 0, which can't be stored minus one.
        fields = cls.table(layout, _LESS_ONE if all(scheme.sym for scheme in layout.schemes.values()) else _AS_IS)
        entries = _with_short_names(fields["extra_config"], layout.block_lists[0], layout.prefix)
        # vLLM tries a layer's exact name, then keys that the name ends in, and then patterns. So an MTP layer whose
        # name ends in another layer's key needs an entry under its exact name.
        mtp = (*layout.mtp.namesakes(entries), *(f"^{pattern}" for pattern in layout.mtp.patterns))
        lists = ",".join(dict.fromkeys((*layout.block_lists, layout.block_lists[0].removeprefix(layout.prefix))))
        entries |= {key: FLOAT.to_json() for key in mtp}
        return cls(fields | {"extra_config": entries, "block_name_to_quantize": lists})

    @classmethod
    def loader(cls) -> Loader:
        importlib.import_module("auto_round.inference.convert_model")  # takes seconds, so do it once for all trials
        return stock_loader(dtype=torch.float16)  # auto-round would switch the model to fp16 anyway

    def transformers_config(self) -> Any:
        return AutoRoundConfig(**self.fields)

    @property
    def layout(self) -> str:
        return str(self.fields.get("packing_format", _LESS_ONE))

    @property
    def has_gptq_zeros(self) -> bool:
        return "gptq" in self.layout and "gptqmodel" not in self.layout

    def packing(self, scheme: Scheme) -> Packing:
        return BitPacking(zero_offset=1) if self.has_gptq_zeros and isinstance(scheme, Integer) else scheme.packing

    @property
    def unreadable(self) -> str | None:
        data_type = self.fields.get("data_type", "int")
        if "awq" in self.layout or data_type != "int":
            return f"its layout is {self.layout}, {data_type}, not packed GPTQ integers"
        if self.fields.get("desc_act") and not self.fields.get("static_groups"):
            return "it has desc_act, which reorders groups"
        return None

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        yield from super().config_faults(runtime)
        if runtime.server and not self.has_gptq_zeros:
            yield f'{runtime.server} needs packing_format "{_LESS_ONE}", not {self.layout!r}'

    def layer_faults(self, layer: Layer, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        yield from super().layer_faults(layer, model, runtime)
        if not model.layers[layer.name].scheme.sym and self.has_gptq_zeros:
            yield f'asymmetric layers need packing_format "{_AS_IS}"'


def bit_map_in_config(document: Mapping[str, Any], where: object) -> BitMap | None:
    """Reads each layer's scheme from a config in this format. Returns None if `document` is something else."""
    config = document.get("quantization_config", document)
    if not isinstance(config, dict) or str(config.get("quant_method")).replace("_", "-") != AutoRoundFormat.name:
        return None
    schemes = read_schemes(config, "extra_config", where, config) if config.get("extra_config") else {}
    return BitMap(AutoRoundFormat.name, "map", schemes, parse_scheme(config, str(where)), fused_names=VLLM.fused_names)


def _with_short_names(entries: Mapping[str, Any], block_list: str, prefix: str) -> dict[str, Any]:
    """Adds entries under the base model's names, without `prefix`. `AutoModel` would otherwise load random weights.

    auto-round searches all layers for each key that isn't a layer's name, so experts share one pattern per scheme.
    """
    extended = dict(entries)
    experts = defaultdict(list)
    for name, entry in entries.items():
        if not name.startswith(f"{block_list}."):
            continue
        short = name.removeprefix(prefix)
        expert = expert_part(short)
        if expert is None:
            extended.setdefault(short, entry)
        elif prefix + expert.group not in entries:
            experts[expert.group, tuple(entry.items())].append(rf"{expert.index}\.{expert.projection}")
    for (group, settings), parts in experts.items():
        extended[rf"^{re.escape(group)}\.({'|'.join(parts)})$"] = dict(settings)
    return extended
