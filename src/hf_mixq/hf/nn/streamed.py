"""One projection of all experts, whose weights come to the device a few experts at a time, whenever they are used."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.nn.grouped import GroupedLinear, Routes, grouped_product

_ACCELERATOR_WEIGHTS = 1 << 27  # how many are brought over at once. A CPU takes one expert, which stays in its cache
Reader = Callable[[torch.device], Tensor]  # returns one expert's matrix on the given device


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a tensor that has a shape, a type and a device, but takes no memory. Any use of its values gives NaN."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(*shape)


class StreamedLinear(GroupedLinear):
    """Its `weight` is a `placeholder`, and `take` gives the values."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        readers: Sequence[Reader],
        keep: Callable[[Tensor], Callable[[], Tensor]],
    ) -> None:
        """`keep` stores a tensor, on disk if need be, and returns a function that gives it back."""
        super().__init__(weight, bias)
        self.keep = keep
        self._readers = readers

    def forward(self, rows: Tensor, routes: Routes) -> Tensor:
        outputs = _StreamedProduct.apply(rows, self, routes.counts.tolist())
        return outputs if self.bias is None else outputs + self.bias.index_select(0, routes.experts)

    def take(self, experts: Sequence[int]) -> Tensor:
        weights = self.weight.new_empty(len(experts), *self.weight.shape[1:])
        for weight, expert in zip(weights, experts, strict=True):
            weight.copy_(self._readers[expert](weight.device))
        return weights

    def chunks(self, experts: Sequence[int] | None = None) -> Iterator[Sequence[int]]:
        experts = range(len(self.weight)) if experts is None else experts
        size = 1 if self.weight.is_cpu else max(_ACCELERATOR_WEIGHTS // self.weight[0].numel(), 1)
        return (experts[start : start + size] for start in range(0, len(experts), size))

    def largest(self) -> Tensor:
        return torch.stack([self.take(chunk).abs_().max() for chunk in self.chunks()]).max()

    def overwrite(self, experts: Sequence[int], weights: Tensor) -> None:
        def reader(get: Callable[[], Tensor]) -> Reader:
            return lambda device: get().to(device)

        self.redirect({expert: reader(self.keep(weight)) for expert, weight in zip(experts, weights, strict=True)})

    def redirect(self, readers: Mapping[int, Reader]) -> None:
        """Takes some experts' weights from elsewhere. The old list is left as it is, since copies share it."""
        self._readers = [readers.get(expert, reader) for expert, reader in enumerate(self._readers)]

    def product(self, rows: Tensor, counts: Sequence[int], is_backward: bool) -> Tensor:
        """Multiplies rows that are sorted by expert. An expert without rows isn't read."""
        outputs = rows.new_empty(len(rows), self.weight.shape[2 if is_backward else 1])
        done = 0
        for chunk in self.chunks([expert for expert, count in enumerate(counts) if count]):
            ends = list(itertools.accumulate(counts[expert] for expert in chunk))
            own = slice(done, done + ends[-1])
            weights = self.take(chunk)
            offsets = torch.tensor(ends, dtype=torch.int32, device=rows.device)
            outputs[own] = grouped_product(rows[own], weights if is_backward else weights.mT, offsets)
            done = own.stop
        return outputs


class _StreamedProduct(torch.autograd.Function):
    """Reads the weights again for the backward pass, so that none are held in between."""

    @staticmethod
    def forward(context: Any, rows: Tensor, module: StreamedLinear, counts: Sequence[int]) -> Tensor:
        context.module = module
        context.counts = counts
        return module.product(rows, counts, is_backward=False)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.module.product(gradients[0].contiguous(), context.counts, is_backward=True), None, None
