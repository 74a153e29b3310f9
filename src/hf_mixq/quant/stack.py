"""Layers that are worked on as one tensor: a dense layer alone, or one projection of several experts."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.layer import Layer


@dataclass(frozen=True)
class Stack:
    """Its tensors have a first axis of experts if it `is_batched`, and no such axis otherwise."""

    layers: tuple[Layer, ...]

    @property
    def first(self) -> Layer:
        return self.layers[0]

    @property
    def holder(self) -> str:
        return self.first.module_name

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    @property
    def is_batched(self) -> bool:
        return self.module_name != self.first.name

    def experts(self, device: torch.device) -> Tensor:
        return torch.tensor([layer.expert.index for layer in self.layers if layer.expert], device=device)

    def take(self, whole: Tensor) -> Tensor:
        """Its share of a tensor that belongs to its holder."""
        return whole.index_select(0, self.experts(whole.device)) if self.is_batched else whole

    def join(self, each: list[Tensor]) -> Tensor:
        return torch.stack(each) if self.is_batched else each[0]

    def each(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.unbind() if self.is_batched else (tensor,)


def stacks(layers: Iterable[Layer], kind: Callable[[Layer], Hashable], device: torch.device) -> Iterator[Stack]:
    """Layers with one holder and of one `kind`, as many at a time as `device` has room for in fp32."""
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.module_name, kind(layer)].append(layer)
    for same in alike.values():
        size = max((1 << (22 if device.type == "cpu" else 27)) // same[0].weights, 1)
        yield from (Stack(tuple(same[start : start + size])) for start in range(0, len(same), size))
