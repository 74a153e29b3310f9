"""Finds what GPTQ will absorb, from Hessians that last only as long as their block is open."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.algorithms.hessian import add_gram, diagonal, mirror, token_scales, unabsorbed_share
from hf_mixq.model.tracing import Stage
from hf_mixq.nn.moe import GroupedExperts
from hf_mixq.utils.distributed import ProcessGroup

_SAMPLED_EXPERTS = 2  # whose down projections stand for all
_MOST_SHARES = 4  # of a batch's tokens that are read for each of those, counted in even shares


class Discounts:
    def __init__(self, block: nn.Module, stages: Sequence[Stage]) -> None:
        self.active = False
        self._hessians: list[tuple[list[str], Tensor]] = []  # holders, and what stands for them
        for stage in stages:
            name = stage.names[0]
            module = block.get_submodule(name)
            if isinstance(module, GroupedExperts):
                self._watch([f"{name}.{reader}" for reader in module.arithmetic.readers], module, module.readers[0])
                sampled = min(_SAMPLED_EXPERTS, module.num_experts)
                self._watch([f"{name}.down_proj"], module.down_proj, module.down_proj, sampled)
            else:
                self._watch(list(stage.names), module, module)

    def _watch(self, names: list[str], module: nn.Module, reader: nn.Module, *experts: int) -> None:
        weight = reader.get_parameter("weight")
        total = torch.zeros(*experts, weight.shape[-1], weight.shape[-1], device=weight.device)

        def add(_: nn.Module, args: tuple[Any, ...]) -> None:
            if self.active:
                inputs, valid = args[0].detach().flatten(0, -2), None
                if experts:
                    length = min(len(inputs), -(-_MOST_SHARES * len(inputs) // len(weight)))
                    rows, valid = args[1].padded(slice(*experts), 0, length)
                    inputs = inputs[rows]
                add_gram(total, inputs.float() * token_scales(inputs, valid=valid))

        module.register_forward_pre_hook(add)
        self._hessians.append((names, total))

    def finish(self, group: ProcessGroup) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each holder, with the share of each column's error that is left, and that share of its Hessian's diagonal."""
        while self._hessians:
            names, hessian = self._hessians.pop()
            group.sum(hessian)
            shares = unabsorbed_share(mirror(hessian))
            yield from (
                (name, shares if shares.ndim == 1 else shares.mean(), shares * diagonal(hessian)) for name in names
            )
