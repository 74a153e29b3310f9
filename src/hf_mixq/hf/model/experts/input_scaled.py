"""Llama 4's experts. They take no routing: the layer around them scales each token by its routing weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from hf_mixq.hf.model.experts.fused import Form, FusedLayout
from hf_mixq.hf.nn.moe import InputScaledMoe


def _gated(activation: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return activation(gate) * up


class InputScaledLayout(FusedLayout):
    def form(self, module: Any) -> Form | None:
        # Nothing but the class tells how its parent calls it.
        return Form(is_transposed=True, scales_inputs=True) if type(module).__name__ == "Llama4TextExperts" else None

    def activation(self, twin: Any) -> Callable[[Tensor], Tensor]:
        return partial(_gated, twin.act_fn)


def with_routing(parent: Any) -> nn.Module:
    """`parent`, or a stand-in for it if its experts were split and now need to be told the routing."""
    arithmetic = getattr(parent._modules.get("experts"), "arithmetic", None)
    if arithmetic and arithmetic.scales_inputs and not isinstance(parent, InputScaledMoe):
        return InputScaledMoe(parent._modules, parent.top_k)
    return parent
