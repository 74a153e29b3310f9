"""Transformers' usual experts: one tensor for the projections that read the input, and one for the down projection."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from hf_mixq.quant.layer import PROJECTIONS, Layer, SpecialCase
from hf_mixq.hf.model.modules import hollow_copy
from hf_mixq.hf.nn.grouped import GroupedLinear
from hf_mixq.hf.nn.moe import Arithmetic, GroupedExperts


@dataclass(frozen=True)
class Form:
    """Interleaved gate and up rows are cut in halves like any others, as auto-round's loader cuts them."""

    has_gate: bool = True
    is_transposed: bool = False  # [experts, inputs, outputs]
    has_bias: bool = False
    scales_inputs: bool = False

    @property
    def holders(self) -> dict[str, tuple[str, ...]]:
        """The projections in each parameter."""
        readers = {"gate_up_proj": PROJECTIONS[:2]} if self.has_gate else {"up_proj": PROJECTIONS[1:2]}
        return readers | {"down_proj": PROJECTIONS[2:]}

    @property
    def parameters(self) -> set[str]:
        return {*self.holders, *(f"{name}_bias" for name in self.holders if self.has_bias)}

    @property
    def special_case(self) -> SpecialCase | None:
        if self.scales_inputs:
            return SpecialCase.SCALED_INPUTS
        return SpecialCase.REARRANGED if self.is_transposed or self.has_bias else None


class FusedLayout:
    def form(self, module: Any) -> Form | None:
        flags = [getattr(module, flag, None) for flag in ("has_gate", "is_transposed", "has_bias")]
        return None if None in flags else Form(*map(bool, flags))

    def activation(self, twin: Any) -> Callable[[Tensor], Tensor]:
        return twin._apply_gate if twin.has_gate else twin.act_fn

    def matches(self, module: nn.Module) -> bool:
        return (form := self.form(module)) is not None and form.parameters == dict(module.named_parameters()).keys()

    def layers(self, name: str, module: nn.Module, block: int) -> Iterator[Layer]:
        form, down = self.form(module), module.get_parameter("down_proj")
        assert form is not None
        count, hidden, inner = (down.mT if form.is_transposed else down).shape
        for expert in range(count):
            for parameter, projections in form.projections.items():
                for projection in projections:
                    shape = (hidden, inner) if parameter == "down_proj" else (inner, hidden)
                    layer = Layer.named(f"{name}.{expert}.{projection}", *shape, block, down.element_size())
                    yield replace(layer, fused_in=f"{name}.{parameter}", special_case=form.special_case)

    def split(self, module: nn.Module, read: Callable[[str], Tensor]) -> GroupedExperts:
        """The projections share the fused tensors' memory."""
        form, twin, found = self.form(module), hollow_copy(module), dict[str, GroupedLinear]()
        assert form is not None
        twin._modules.update({name: hollow_copy(child) for name, child in module.named_children()})
        for parameter, projections in form.projections.items():
            weights = (read(parameter).mT if form.is_transposed else read(parameter)).chunk(len(projections), 1)
            biases = read(f"{parameter}_bias").chunk(len(weights), 1) if form.has_bias else [None] * len(weights)
            found |= dict(zip(projections, map(GroupedLinear, weights, biases), strict=True))
        return GroupedExperts(found, Arithmetic(self.activation(twin), tuple(found)[:-1], form.scales_inputs))
