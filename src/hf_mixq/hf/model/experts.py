"""Recognizes the layouts in which models fuse their routed experts, and splits those into projections."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.internals import gating, hollow_copy
from hf_mixq.hf.model.offload import read_tensor, stored_experts
from hf_mixq.hf.nn.grouped import GroupedLinear
from hf_mixq.hf.nn.moe import Arithmetic, GroupedExperts, InputScaledMoe, with_children
from hf_mixq.hf.nn.streamed import Reader
from hf_mixq.quant import Layer, SpecialCase
from hf_mixq.quant.layer import PROJECTIONS
from hf_mixq.utils import StoredTensor
from hf_mixq.utils.devices import moved

_MOST_HOST_BYTES = 256 << 20
_DEVICE_SHARE = 12  # evaluation holds five times the bytes of a block in half precision


@dataclass(frozen=True)
class ExpertLayout:
    """Describes a module that holds one tensor for all gate and up projections, and one for all down projections.

    A gate_up_proj is always split into a first and a second half, even if its gate and up rows are interleaved, because
    auto-round's loader splits it that way.
    """

    has_gate: bool
    is_transposed: bool  # whether the tensors are [experts, inputs, outputs]
    has_bias: bool
    # Llama 4's experts module isn't given the router's choices. The MoE layer around it has already multiplied each
    # token by its routing weight for each expert.
    scales_inputs: bool = False

    @property
    def projections(self) -> dict[str, tuple[str, ...]]:
        """Maps each fused parameter to the projections that it holds."""
        readers = {"gate_up_proj": PROJECTIONS[:2]} if self.has_gate else {"up_proj": PROJECTIONS[1:2]}
        return readers | {"down_proj": PROJECTIONS[2:]}

    @property
    def special_case(self) -> SpecialCase | None:
        if self.scales_inputs:
            return SpecialCase.SCALED_INPUTS
        return SpecialCase.REARRANGED if self.is_transposed or self.has_bias else None

    def layers(self, name: str, module: nn.Module, block: int) -> Iterator[Layer]:
        """Yields each projection of each expert, under the name that checkpoints give it."""
        down = module.get_parameter("down_proj")
        count, hidden, inner = (down.mT if self.is_transposed else down).shape
        for expert in range(count):
            for parameter, projections in self.projections.items():
                for projection in projections:
                    shape = (hidden, inner) if parameter == "down_proj" else (inner, hidden)
                    layer = Layer.named(f"{name}.{expert}.{projection}", *shape, block, down.element_size())
                    yield replace(layer, fused_in=f"{name}.{parameter}", special_case=self.special_case)

    def split(self, module: nn.Module, read: Callable[[str], Tensor]) -> GroupedExperts:
        """Returns the experts with one tensor for each projection. Those are views of the fused tensors, not copies."""
        linears: dict[str, GroupedLinear] = {}
        for parameter, projections in self.projections.items():
            fused = read(parameter)
            weights = (fused.mT if self.is_transposed else fused).chunk(len(projections), 1)
            biases = read(f"{parameter}_bias").chunk(len(weights), 1) if self.has_bias else [None] * len(weights)
            linears.update(zip(projections, map(GroupedLinear, weights, biases), strict=True))
        return GroupedExperts(linears, Arithmetic(self._activation(module), tuple(linears)[:-1], self.scales_inputs))

    def _activation(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        # The function comes from a copy without tensors, so that it doesn't keep the module's weights alive.
        twin: Any = _without_tensors(module)
        if self.scales_inputs:
            return partial(_gated, twin.act_fn)
        return gating(twin) if self.has_gate else twin.act_fn


def _without_tensors(module: nn.Module) -> nn.Module:
    return with_children(
        hollow_copy(module), {name: _without_tensors(child) for name, child in module.named_children()}
    )


def _gated(activation: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return activation(gate) * up


def layout_of(module: Any) -> ExpertLayout | None:
    """Returns the layout of a module of fused experts, or None for any other module.

    Experts that are a list of small MLPs, as in most models with remote code, need none: their layers are dense ones.
    """
    # No attribute shows that the parent module scales the inputs, so Llama 4's layout is recognized by its class name.
    if type(module).__name__ == "Llama4TextExperts":
        layout = ExpertLayout(has_gate=True, is_transposed=True, has_bias=False, scales_inputs=True)
    elif all(hasattr(module, flag) for flag in ("has_gate", "is_transposed", "has_bias")):
        layout = ExpertLayout(module.has_gate, module.is_transposed, module.has_bias)
    else:
        return None
    biases = (f"{name}_bias" for name in layout.projections if layout.has_bias)
    return layout if {*layout.projections, *biases} == dict(module.named_parameters()).keys() else None


def with_routing(parent: Any) -> nn.Module:
    """Returns `parent`, or a replacement if it is a Llama 4 MoE layer whose experts are now one of our modules.

    Our modules of experts take the router's choices as arguments, and Llama 4's own layer doesn't pass them.
    """
    arithmetic = getattr(getattr(parent, "experts", None), "arithmetic", None)
    if arithmetic and arithmetic.scales_inputs and not isinstance(parent, InputScaledMoe):
        return InputScaledMoe(parent)
    return parent


def expert_readers(module: nn.Module, layout: ExpertLayout) -> dict[str, list[Reader]]:
    """Returns, by projection, a function for each expert that reads its matrix alone, in the model's float type."""

    def from_file(tensor: StoredTensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        return tensor.read_to(device).to(dtype)

    readers: dict[str, list[Reader]] = {}
    for parameter, projections in layout.projections.items():
        stored = stored_experts(module, parameter)
        if stored:
            dtype = module.get_parameter(parameter).dtype
            by_projection: list[list[Reader]] = [
                [partial(from_file, tensor, dtype) for tensor in tensors] for tensors in stored.parts
            ]
        else:
            fused = read_tensor(module, parameter)
            halves = (fused.mT if layout.is_transposed else fused).chunk(len(projections), 1)
            by_projection = [[partial(moved, matrix) for matrix in half] for half in halves]
        readers.update(zip(projections, by_projection, strict=True))
    return readers


def are_too_large(nbytes: int, device_bytes: int | None) -> bool:
    """Tells whether a block's experts are better streamed than copied whole. `device_bytes` is None for a CPU."""
    return nbytes > (_MOST_HOST_BYTES if device_bytes is None else device_bytes // _DEVICE_SHARE)
