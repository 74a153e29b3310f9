"""Transformers' usual experts: gate_up_proj [experts, 2·inner, hidden] and down_proj [experts, hidden, inner]."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from hf_mixq.core.layer import PROJECTIONS, Layer
from hf_mixq.model.modules import hollow_copy
from hf_mixq.nn.moe import GroupedExperts

_FLAGS = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}


class FusedLayout:
    def matches(self, module: nn.Module) -> bool:
        is_plain = all(getattr(module, flag, None) == value for flag, value in _FLAGS.items())
        return is_plain and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}

    def layers(self, name: str, module: nn.Module, block: int) -> Iterator[Layer]:
        count, hidden, inner = (down := module.get_parameter("down_proj")).shape
        shapes = ((inner, hidden, "gate_up_proj"), (inner, hidden, "gate_up_proj"), (hidden, inner, "down_proj"))
        for expert in range(count):
            for projection, (rows, columns, parameter) in zip(PROJECTIONS, shapes, strict=True):
                layer = Layer.named(f"{name}.{expert}.{projection}", rows, columns, block, down.element_size())
                yield replace(layer, fused_in=f"{name}.{parameter}")

    def split(self, module: nn.Module, read: Callable[[str], Tensor]) -> GroupedExperts:
        """The projections share the fused tensors' memory."""
        twin: Any = hollow_copy(module)
        twin._modules.update({name: hollow_copy(child) for name, child in module.named_children()})
        gate, up = read("gate_up_proj").chunk(2, 1)
        return GroupedExperts(gate, up, read("down_proj"), twin._apply_gate)
