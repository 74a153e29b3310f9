"""Finds what GPTQ will absorb, from Hessians that last only as long as their block is open."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.algorithms.hessian import add_gram, mirror, token_scales, unabsorbed_share
from hf_mixq.model.tracing import Stage
from hf_mixq.nn.moe import Experts
from hf_mixq.utils.distributed import ProcessGroup

_SAMPLED_EXPERTS = 2  # whose down projections stand for all


class Discounts:
    def __init__(self, block: nn.Module, stages: Sequence[Stage]) -> None:
        self.active = False
        self._groups: list[tuple[list[str], list[Tensor]]] = []  # layers, and the Hessians that stand for them
        for stage in stages:
            name = stage.names[0]
            module: Any = block.get_submodule(name)
            if not isinstance(module, Experts):
                self._groups.append((list(stage.names), [self._watch(module, module)]))
                continue
            every = range(module.num_experts)
            readers = [f"{name}.{expert}.{projection}" for expert in every for projection in ("gate_proj", "up_proj")]
            self._groups.append((readers, [self._watch(module, module[0].gate_proj)]))
            sampled = [module[expert].down_proj for expert in every[:_SAMPLED_EXPERTS]]
            self._groups.append(
                ([f"{name}.{e}.down_proj" for e in every], [self._watch(down, down) for down in sampled])
            )

    def _watch(self, module: nn.Module, reader: nn.Module) -> Tensor:
        weight = reader.get_parameter("weight")
        total = torch.zeros(weight.shape[1], weight.shape[1], device=weight.device)

        def add(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            if self.active:
                inputs = args[0].detach().flatten(0, -2).float()
                add_gram(total, inputs * token_scales(inputs))

        module.register_forward_pre_hook(add)
        return total

    def finish(self, group: ProcessGroup) -> Iterator[tuple[str, Tensor]]:
        for names, hessians in self._groups:
            group.sum(*hessians)
            shares = [unabsorbed_share(mirror(hessian)) for hessian in hessians]
            discount = shares[0] if len(shares) == 1 else torch.stack(shares).mean().expand_as(shares[0])
            yield from ((name, discount) for name in names)
