"""Routed experts: as three batched weights for measuring and rounding, and as the layers that checkpoints name."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.core.layer import PROJECTIONS
from hf_mixq.formats.packing import Packed
from hf_mixq.nn.dequantize import dequantized
from hf_mixq.nn.grouped import GroupedLinear, Routes, grouped_linear
from hf_mixq.nn.qlinear import PackedLinear

Combine = Callable[[Tensor], Tensor]  # the model's activation: from gate and up outputs side by side to the down input
_WEIGHTS_AT_ONCE = 1 << 27  # of one projection, unpacked


class _Routed(nn.Module):
    """Stands in for Transformers' fused experts."""

    def __init__(self, num_experts: int, combine: Combine) -> None:
        super().__init__()
        self.num_experts, self.combine = num_experts, combine

    def outputs(self, rows: Tensor, routes: Routes) -> Tensor:
        raise NotImplementedError

    def route(self, choices: Tensor, gates: Tensor) -> tuple[Routes, Tensor]:
        """A choice past the last expert stands for none, so its gate closes."""
        last = self.num_experts - 1
        return Routes.of(choices.clamp_max(last), self.num_experts), gates * (choices <= last)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (routes, gates), top_k = self.route(top_k_index, top_k_weights), top_k_index.shape[-1]
        # No index comes twice in either direction, so a GPU adds up in the same order on every run.
        if hidden_states.requires_grad:
            rows = hidden_states[:, None].expand(-1, top_k, -1).flatten(0, 1).index_select(0, routes.places)
        else:
            rows = hidden_states.index_select(0, routes.places // top_k)
        outputs, unsorted = self.outputs(rows, routes), routes.places.argsort()
        if outputs.is_cpu and outputs.dtype == torch.float32 and not outputs.requires_grad and len(outputs):
            weights = gates.float()  # one pass over the outputs, in place of three
            mixed = nn.functional.embedding_bag(
                unsorted.view(-1, top_k), outputs, mode="sum", per_sample_weights=weights
            )
            return mixed.to(hidden_states.dtype)
        outputs = outputs.index_select(0, unsorted).unflatten(0, (-1, top_k))
        return (outputs * gates[..., None]).sum(1).to(hidden_states.dtype)


class GroupedExperts(_Routed):
    def __init__(self, gate: Tensor, up: Tensor, down: Tensor, combine: Combine) -> None:
        super().__init__(len(gate), combine)
        self.gate_proj, self.up_proj, self.down_proj = map(GroupedLinear, (gate, up, down))

    def outputs(self, rows: Tensor, routes: Routes) -> Tensor:
        both = torch.cat([self.gate_proj(rows, routes), self.up_proj(rows, routes)], -1)
        return self.down_proj(self.combine(both), routes)


class Expert(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate, up, down


class FloatExpertLayer(nn.Linear):
    """An expert's layer that stays float. It has no accelerate hook, so it follows its input's device by itself."""

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight.to(inputs.device))


class Experts(_Routed):
    """Its children are named 0, 1, and so on. Their layers may be float or packed."""

    def __init__(self, experts: Sequence[Expert], combine: Combine) -> None:
        super().__init__(len(experts), combine)
        for index, expert in enumerate(experts):
            self.add_module(str(index), expert)

    def __getitem__(self, index: int) -> Expert:
        expert = self._modules[str(index)]
        assert isinstance(expert, Expert)
        return expert

    def outputs(self, rows: Tensor, routes: Routes) -> Tensor:
        counts = routes.counts.tolist()  # the one wait for the device, which spares it the experts that are not in use
        active = [index for index, count in enumerate(counts) if count]
        layers: list[list[Any]] = [[getattr(self[index], name) for index in active] for name in PROJECTIONS]
        # A CPU gains nothing from fewer calls, and its kernel reads the codes without unpacking them.
        if rows.is_cpu or not all(_is_bare(layer) for same in layers for layer in same):
            shares = rows.split([counts[index] for index in active])
            parts = [
                down(self.combine(torch.cat([gate(share), up(share)], -1)))
                for share, gate, up, down in zip(shares, *layers, strict=True)
            ]
            return torch.cat(parts) if parts else rows
        ends, parts, done = routes.ends[torch.tensor(active, device=rows.device)], [], 0
        size = max(_WEIGHTS_AT_ONCE // (layers[0][0].in_features * layers[0][0].out_features), 1)
        for start in range(0, len(active), size):
            chunk = slice(start, start + size)
            share, own = rows[done : done + sum(counts[index] for index in active[chunk])], ends[chunk] - done
            both = torch.cat([grouped_linear(share, _weights(same[chunk], rows), own) for same in layers[:2]], -1)
            parts.append(grouped_linear(self.combine(both), _weights(layers[2][chunk], rows), own))
            done += len(share)
        return torch.cat(parts)


def _is_bare(layer: Any) -> bool:
    """Whether its weights alone tell what a call would give. An adapter or a hook needs the call itself."""
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return False
    return type(layer) is PackedLinear or (type(layer) is FloatExpertLayer and not layer.weight.requires_grad)


def _weights(layers: Sequence[Any], like: Tensor) -> Tensor:
    """[layers, rows, columns], in one pass for each scheme among them."""
    kinds = defaultdict(list)
    for place, layer in enumerate(layers):
        kinds[(layer.scheme, layer.packing) if type(layer) is PackedLinear else None].append(place)
    found = []
    for kind, places in kinds.items():
        held = [layers[place].parts() if kind else {"weight": layers[place].weight} for place in places]
        parts = {name: torch.stack([one[name] for one in held]).to(like.device) for name in held[0]}
        found.append(dequantized(Packed(parts, *kind), like.dtype) if kind else parts["weight"].to(like))
    if len(found) == 1:
        return found[0]
    order = torch.tensor([place for places in kinds.values() for place in places]).argsort()
    return torch.cat(found)[order.to(like.device)]
