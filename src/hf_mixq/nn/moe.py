"""Routed experts as three layers each, named as checkpoints name them. The layers may be float or packed."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn


class Expert(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate, up, down


class Experts(nn.Module):
    """Stands in for Transformers' fused experts. Its children are named 0, 1, and so on."""

    def __init__(self, experts: Sequence[Expert], combine: Callable[[Tensor], Tensor]) -> None:
        """`combine` is the model's activation, from gate and up outputs side by side to the down input."""
        super().__init__()
        self.num_experts, self.combine = len(experts), combine
        for index, expert in enumerate(experts):
            self.add_module(str(index), expert)

    def __getitem__(self, index: int) -> Expert:
        expert = self._modules[str(index)]
        assert isinstance(expert, Expert)
        return expert

    def activate(self, index: int, inputs: Tensor) -> Tensor:
        expert = self[index]
        return self.combine(torch.cat([expert.gate_proj(inputs), expert.up_proj(inputs)], -1))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states)
        for index, tokens, slots in routes(top_k_index, self.num_experts):
            outputs = self[index].down_proj(self.activate(index, hidden_states[tokens]))
            total.index_add_(0, tokens, (outputs * top_k_weights[tokens, slots, None]).to(total.dtype))
        return total


def routes(top_k_index: Tensor, count: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each expert in use: its number, its tokens, and its place among each token's choices."""
    flat, top_k = top_k_index.flatten(), top_k_index.shape[-1]
    shares = flat.argsort(stable=True).split(flat.bincount(minlength=count).tolist())
    for index, places in enumerate(shares[:count]):
        if len(places):
            yield index, places // top_k, places % top_k
