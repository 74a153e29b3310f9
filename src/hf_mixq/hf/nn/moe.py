"""Routed experts in two forms: batched weights for measuring and rounding, and separate layers as in checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.internals import has_hooks
from hf_mixq.hf.nn.dequantize import dequantized
from hf_mixq.hf.nn.grouped import GroupedLinear, Routes, grouped_linear
from hf_mixq.hf.nn.qlinear import PackedLinear
from hf_mixq.quant import Packed
from hf_mixq.quant.layer import PROJECTIONS

_WEIGHTS_AT_ONCE = 1 << 27  # the most weights of one projection that are unpacked together


@dataclass(frozen=True)
class Arithmetic:
    """What a module of experts does besides its matrix products."""

    combine: Callable[[Tensor], Tensor]  # the activation: maps the readers' concatenated outputs to down_proj's input
    readers: tuple[str, ...] = PROJECTIONS[:2]  # the projections that read the module's input
    scales_inputs: bool = False  # whether the routing weights scale the inputs, and not the outputs

    @property
    def projections(self) -> tuple[str, ...]:
        return (*self.readers, PROJECTIONS[-1])

    def activate(self, outputs: Sequence[Tensor]) -> Tensor:
        return self.combine(outputs[0] if len(outputs) == 1 else torch.cat(list(outputs), -1))


class _Routed(nn.Module):
    """Stands in for Transformers' fused experts."""

    def __init__(self, num_experts: int, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.arithmetic = arithmetic

    def outputs(self, rows: Tensor, routes: Routes) -> Tensor:
        raise NotImplementedError

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # An index past the last expert means no expert, so its gate becomes zero.
        last = self.num_experts - 1
        routes = Routes.of(top_k_index.clamp_max(last), self.num_experts)
        gates = top_k_weights * (top_k_index <= last)
        top_k = top_k_index.shape[-1]
        # Neither the forward nor the backward pass scatters to the same index twice, so a GPU adds up in the same order
        # on every run.
        if hidden_states.requires_grad:
            rows = hidden_states[:, None].expand(-1, top_k, -1).flatten(0, 1).index_select(0, routes.places)
        else:
            rows = hidden_states.index_select(0, routes.places // top_k)
        if self.arithmetic.scales_inputs:
            rows = rows * gates.flatten()[routes.places, None].to(rows.dtype)
            gates = (gates != 0).to(gates.dtype)
        outputs = self.outputs(rows, routes)
        unsorted = routes.places.argsort()
        if outputs.is_cpu and outputs.dtype == torch.float32 and not outputs.requires_grad and len(outputs):
            # `embedding_bag` reorders, weights and sums the outputs in one pass, in place of three.
            weights = gates.float()
            mixed = nn.functional.embedding_bag(
                unsorted.view(-1, top_k), outputs, mode="sum", per_sample_weights=weights
            )
            return mixed.to(hidden_states.dtype)
        outputs = outputs.index_select(0, unsorted).unflatten(0, (-1, top_k))
        return (outputs * gates[..., None]).sum(1).to(hidden_states.dtype)


class GroupedExperts(_Routed):
    def __init__(self, projections: Mapping[str, GroupedLinear], arithmetic: Arithmetic) -> None:
        super().__init__(len(projections["down_proj"].weight), arithmetic)
        with_children(self, projections)
        self.down_proj = projections["down_proj"]

    @property
    def readers(self) -> list[GroupedLinear]:
        return [getattr(self, name) for name in self.arithmetic.readers]

    def outputs(self, rows: Tensor, routes: Routes) -> Tensor:
        return self.down_proj(self.arithmetic.activate([reader(rows, routes) for reader in self.readers]), routes)


class InputScaledMoe(nn.Module):
    """Replaces Llama 4's MoE layer with one that sends each token only to the experts chosen for it.

    The original sends every token to every expert, and zeroes the token for the experts that were not chosen.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.experts = original.experts
        self.router = original.router
        self.shared_expert = original.shared_expert
        self.top_k = original.top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(rows)
        gates, choices = scores.topk(self.top_k)
        return self.experts(rows, choices, gates) + self.shared_expert(rows), logits


class FloatExpertLayer(nn.Linear):
    """An expert's layer that stays float. It has no accelerate hook, so it follows its input's device by itself."""

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(
            inputs, self.weight.to(inputs.device), None if self.bias is None else self.bias.to(inputs)
        )


class Experts(_Routed):
    """Holds each expert as a child module, named 0, 1, and so on. Their layers may be float or packed."""

    def __init__(self, experts: Sequence[nn.ModuleDict], arithmetic: Arithmetic) -> None:
        super().__init__(len(experts), arithmetic)
        for index, expert in enumerate(experts):
            self.add_module(str(index), expert)

    def __getitem__(self, index: int) -> nn.ModuleDict:
        return getattr(self, str(index))

    def outputs(self, rows: Tensor, routes: Routes) -> Tensor:
        counts = routes.counts.tolist()  # the only wait for the device; it lets us skip the unused experts
        active = [index for index, count in enumerate(counts) if count]
        counts = list(filter(None, counts))
        layers: list[list[Any]] = [
            [getattr(self[index], name) for index in active] for name in self.arithmetic.projections
        ]
        # On a CPU the experts run one by one. Batching them gains nothing there, and the int4 CPU kernel reads the
        # codes without unpacking them.
        if rows.is_cpu or not all(_is_bare(layer) for projection in layers for layer in projection):
            shares = rows.split(counts)
            parts = [
                down(self.arithmetic.activate([reader(share) for reader in readers]))
                for share, *readers, down in zip(shares, *layers, strict=True)
            ]
            return torch.cat(parts) if parts else rows
        ends = routes.ends[torch.tensor(active, device=rows.device)]
        parts = []
        done = 0
        size = max(_WEIGHTS_AT_ONCE // (layers[0][0].in_features * layers[0][0].out_features), 1)
        for start in range(0, len(active), size):
            chunk = slice(start, start + size)
            share = rows[done : done + sum(counts[chunk])]
            share_ends = ends[chunk] - done
            inner = self.arithmetic.activate([_grouped(reader[chunk], share, share_ends) for reader in layers[:-1]])
            parts.append(_grouped(layers[-1][chunk], inner, share_ends))
            done += len(share)
        return torch.cat(parts)


def _is_bare(layer: Any) -> bool:
    """Tells whether the layer's output can be computed from its weights, without calling the layer.

    A layer that has an adapter or a hook, or that rounds its inputs, must be called.
    """
    if has_hooks(layer):
        return False
    if type(layer) is PackedLinear:
        return not layer.scheme.inputs
    return type(layer) is FloatExpertLayer and not layer.weight.requires_grad


def _grouped(layers: Sequence[Any], rows: Tensor, ends: Tensor) -> Tensor:
    unpack = partial(_weights, layers, rows.device, rows.dtype)
    # The weights are unpacked once more for the backward pass, so that no float copy of them is kept.
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: unpack()):
        outputs = grouped_linear(rows, unpack(), ends)
    if layers[0].bias is None:
        return outputs
    owners = torch.searchsorted(ends, torch.arange(len(rows), device=ends.device, dtype=ends.dtype), right=True)
    return outputs + torch.stack([layer.bias for layer in layers]).to(outputs)[owners]


def _weights(layers: Sequence[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns the float weights as [layers, rows, columns]. Layers that share a scheme are dequantized together."""
    kinds = defaultdict(list)
    for place, layer in enumerate(layers):
        kinds[(layer.scheme, layer.packing) if type(layer) is PackedLinear else None].append(place)
    stacks = []
    for kind, places in kinds.items():
        by_layer = [layers[place].parts() if kind else {"weight": layers[place].weight} for place in places]
        parts = {name: torch.stack([tensors[name] for tensors in by_layer]).to(device) for name in by_layer[0]}
        stacks.append(dequantized(Packed(parts, *kind), dtype) if kind else parts["weight"].to(dtype))
    if len(stacks) == 1:
        return stacks[0]
    order = torch.tensor([place for places in kinds.values() for place in places]).argsort()
    return torch.cat(stacks)[order.to(device)]


def with_children(module: nn.Module, children: Mapping[str, nn.Module]) -> nn.Module:
    for name, child in children.items():
        module.add_module(name, child)
    return module
