"""Recognizes the layouts in which models hold their routed experts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from hf_mixq.hf.internals import gating, hollow_copy
from hf_mixq.hf.model.modules import as_layer, is_dense
from hf_mixq.hf.nn.grouped import GroupedLinear
from hf_mixq.hf.nn.moe import Arithmetic, GroupedExperts, InputScaledMoe, with_children
from hf_mixq.quant import Layer, SpecialCase
from hf_mixq.quant.layer import PROJECTIONS


@dataclass(frozen=True)
class Form:
    """Describes the tensors of fused experts.

    A gate_up_proj is always split into a first and a second half, even if its gate and up rows are interleaved, because
    auto-round's loader splits it that way.
    """

    has_gate: bool = True
    is_transposed: bool = False  # [experts, inputs, outputs]
    has_bias: bool = False
    scales_inputs: bool = False

    @property
    def projections(self) -> dict[str, tuple[str, ...]]:
        """Maps each fused parameter to the projections that it holds."""
        readers = {"gate_up_proj": PROJECTIONS[:2]} if self.has_gate else {"up_proj": PROJECTIONS[1:2]}
        return readers | {"down_proj": PROJECTIONS[2:]}

    @property
    def parameters(self) -> set[str]:
        return {*self.projections, *(f"{name}_bias" for name in self.projections if self.has_bias)}

    @property
    def special_case(self) -> SpecialCase | None:
        if self.scales_inputs:
            return SpecialCase.SCALED_INPUTS
        return SpecialCase.REARRANGED if self.is_transposed or self.has_bias else None


class FusedLayout:
    """Transformers' usual layout has one tensor for all gate and up projections, and one for all down projections."""

    def form(self, module: Any) -> Form | None:
        flags = [getattr(module, flag, None) for flag in ("has_gate", "is_transposed", "has_bias")]
        return None if None in flags else Form(*map(bool, flags))

    def activation(self, twin: Any) -> Callable[[Tensor], Tensor]:
        return gating(twin) if twin.has_gate else twin.act_fn

    def matches(self, module: nn.Module) -> bool:
        form = self.form(module)
        return form is not None and form.parameters == dict(module.named_parameters()).keys()

    def layers(self, name: str, module: nn.Module, block: int) -> Iterator[Layer]:
        form = self.form(module)
        down = module.get_parameter("down_proj")
        assert form is not None
        count, hidden, inner = (down.mT if form.is_transposed else down).shape
        for expert in range(count):
            for parameter, projections in form.projections.items():
                for projection in projections:
                    shape = (hidden, inner) if parameter == "down_proj" else (inner, hidden)
                    layer = Layer.named(f"{name}.{expert}.{projection}", *shape, block, down.element_size())
                    yield replace(layer, fused_in=f"{name}.{parameter}", special_case=form.special_case)

    def split(self, module: nn.Module, read: Callable[[str], Tensor]) -> GroupedExperts:
        """Returns the experts with one tensor for each projection. Those are views of the fused tensors, not copies."""
        form = self.form(module)
        twin = hollow_copy(module)
        linears: dict[str, GroupedLinear] = {}
        assert form is not None
        with_children(twin, {name: hollow_copy(child) for name, child in module.named_children()})
        for parameter, projections in form.projections.items():
            weights = (read(parameter).mT if form.is_transposed else read(parameter)).chunk(len(projections), 1)
            biases = read(f"{parameter}_bias").chunk(len(weights), 1) if form.has_bias else [None] * len(weights)
            linears |= dict(zip(projections, map(GroupedLinear, weights, biases), strict=True))
        return GroupedExperts(linears, Arithmetic(self.activation(twin), tuple(linears)[:-1], form.scales_inputs))


def _gated(activation: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return activation(gate) * up


class InputScaledLayout(FusedLayout):
    """Llama 4's layout. Its experts module isn't given the router's choices, only tokens.

    The MoE layer around it has already multiplied each token by its routing weight for each expert.
    """

    def form(self, module: Any) -> Form | None:
        # No attribute shows that the parent module scales the inputs, so this layout is recognized by its class name.
        return Form(is_transposed=True, scales_inputs=True) if type(module).__name__ == "Llama4TextExperts" else None

    def activation(self, twin: Any) -> Callable[[Tensor], Tensor]:
        return partial(_gated, twin.act_fn)


def with_routing(parent: Any) -> nn.Module:
    """Returns `parent`, or a replacement if it is a Llama 4 MoE layer whose experts are now one of our modules.

    Our modules of experts take the router's choices as arguments, and Llama 4's own layer doesn't pass them.
    """
    arithmetic = getattr(getattr(parent, "experts", None), "arithmetic", None)
    if arithmetic and arithmetic.scales_inputs and not isinstance(parent, InputScaledMoe):
        return InputScaledMoe(dict(parent.named_children()), parent.top_k)
    return parent


class ListedLayout:
    """The experts are a list of small MLPs, as in most models with remote code. The model routes tokens itself."""

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, nn.ModuleList) and all(any(map(is_dense, mlp.children())) for mlp in module)

    def layers(self, name: str, module: nn.Module, block: int) -> Iterator[Layer]:
        for part, layer in module.named_modules(prefix=name):
            if is_dense(layer):
                yield as_layer(part, layer, block)

    def split(self, module: nn.Module, read: Callable[[str], Tensor]) -> None:
        return None


class ExpertLayout(Protocol):
    def matches(self, module: nn.Module) -> bool: ...

    def layers(self, name: str, module: nn.Module, block: int) -> Iterator[Layer]:
        """Yields each projection of each expert, under the name that checkpoints give it."""

    def split(self, module: nn.Module, read: Callable[[str], Tensor]) -> GroupedExperts | None:
        """Returns an equivalent module with one tensor for each projection, or None if it has linear layers already."""


LAYOUTS: tuple[ExpertLayout, ...] = (FusedLayout(), InputScaledLayout(), ListedLayout())


def layout_of(module: nn.Module) -> ExpertLayout | None:
    return next((layout for layout in LAYOUTS if layout.matches(module)), None)
