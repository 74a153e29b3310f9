"""Matrix products for all experts at once, on rows that are sorted by expert. Nothing here waits for the device."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.utils.devices import kernel_works

_ALIGNMENT = 16  # torch's `grouped_mm` needs every row that it reads or writes to be aligned to this many bytes


@dataclass(frozen=True)
class Routes:
    """Holds the router's choices, one for each token and chosen expert, sorted by expert."""

    places: Tensor  # each choice's index in the flattened [tokens, top k]
    experts: Tensor
    ends: Tensor  # int32: where each expert's choices end

    @classmethod
    def of(cls, choices: Tensor, count: int) -> "Routes":
        experts, places = choices.flatten().long().sort(stable=True)
        all_experts = torch.arange(count, device=choices.device)
        return cls(places, experts, torch.searchsorted(experts, all_experts, right=True, out_int32=True))

    @functools.cached_property
    def counts(self) -> Tensor:
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    def sum(self, rows: Tensor) -> Tensor:
        """Adds up each expert's rows, and returns [experts, width]."""
        if rows.is_cpu:
            return rows.new_zeros(len(self.ends), rows.shape[1]).index_add_(0, self.experts, rows)
        # On a GPU, index_add_ sums in an order that changes from run to run.
        return (torch.arange(len(self.ends), device=rows.device)[:, None] == self.experts).to(rows.dtype) @ rows

    def padded(self, experts: Tensor | slice, start: int, length: int) -> tuple[Tensor, Tensor]:
        """Returns the indices of `length` rows for each expert, from its `start`-th row on, as [experts, length].

        Also returns a mask, which is False where an expert has run out of rows and the index is only padding.
        """
        steps = torch.arange(start, start + length, device=self.ends.device)
        counts = self.counts[experts, None]
        return (self.ends[experts, None] - counts + steps).clamp_max(len(self.places) - 1), steps < counts


@functools.cache
def _has_grouped_product(device: torch.device, dtype: torch.dtype) -> bool:
    """Tries `grouped_mm`, since support for it depends on torch's release, the GPU's generation and the dtype."""
    try:
        ones = torch.ones(1, 8, 8, device=device, dtype=dtype)
        nn.functional.grouped_mm(ones[0], ones.mT, offs=torch.full((1,), 8, device=device, dtype=torch.int32))
    except (AttributeError, RuntimeError):
        return False
    return True


def _one_by_one(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    shares = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([share @ matrix for share, matrix in zip(shares, matrices, strict=True)])


def _kernel(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    from hf_mixq.hf.nn.grouped_triton import product

    return product(rows, matrices, ends)


def kernel_matches(device: torch.device, dtype: torch.dtype) -> bool:
    """Checks the Triton kernel against plain products.

    The test has experts with no rows, with fewer rows than a tile, and with several tiles of rows. It tries both
    row-major and column-major matrices.
    """
    seeded = torch.Generator().manual_seed(0)
    ends = torch.tensor([0, 1, 131, 131, 195], dtype=torch.int32, device=device)
    rows = torch.randn(195, 72, generator=seeded).to(device, dtype)
    matrices = torch.randn(5, 72, 136, generator=seeded).to(device, dtype)
    expected = _one_by_one(rows.float(), matrices.float(), ends)
    results = [_kernel(rows, layout, ends).float() for layout in (matrices, matrices.mT.contiguous().mT)]
    return all((result - expected).norm() <= 0.01 * expected.norm() for result in results)


@functools.cache
def uses_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Tells whether our Triton kernel replaces torch's `grouped_mm`.

    `grouped_mm` is a single launch only for bf16 on sm90 and sm100 GPUs. Elsewhere it waits for the GPU, and then loops
    over the experts.
    """
    if device.type != "cuda" or dtype.itemsize != 2:
        return False
    if dtype == torch.bfloat16 and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10):
        return False
    return kernel_works("Triton", lambda: kernel_matches(device, dtype), "experts are slower")


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each expert's rows by its matrix. The last of `ends` must be the number of rows."""
    if len(rows) and uses_kernel(rows.device, rows.dtype):
        return _kernel(rows, matrices, ends)
    sizes = (rows.data_ptr(), matrices.data_ptr(), *(size * rows.itemsize for size in matrices.shape[1:]))
    if len(rows) and not any(size % _ALIGNMENT for size in sizes) and _has_grouped_product(rows.device, rows.dtype):
        return nn.functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
    return _one_by_one(rows, matrices, ends)


class _FrozenLinear(torch.autograd.Function):
    """The grouped product, with a gradient for the input rows only and none for the weights.

    torch's own backward pass for `grouped_mm` refuses gradients that have certain strides.
    """

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        context.save_for_backward(weight)
        context.ends = ends
        return grouped_product(rows, weight.mT, ends)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        weight = context.saved_tensors[0].to(gradients[0].dtype)  # under autocast, the two types may differ
        return grouped_product(gradients[0], weight, context.ends), None, None


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return _FrozenLinear.apply(rows, weight, ends)


class GroupedLinear(nn.Module):
    """One projection of all experts. Its weight is [experts, rows, columns]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self._private: list[Tensor] = []

    def forward(self, rows: Tensor, routes: Routes) -> Tensor:
        outputs = grouped_linear(rows, self.weight, routes.ends)
        return outputs if self.bias is None else outputs + self.bias.index_select(0, routes.experts)

    def take(self, experts: Sequence[int]) -> Tensor:
        return self.weight.index_select(0, torch.tensor(experts, device=self.weight.device))

    def largest(self) -> Tensor:
        return torch.stack(self.weight.aminmax()).abs().max()

    def overwrite(self, experts: Sequence[int], weights: Tensor) -> None:
        """Sets the given experts' weights. The first call copies `self.weight`, which the user's model may share."""
        if not (self._private and self._private[0] is self.weight):
            self.weight = nn.Parameter(self.weight.clone(memory_format=torch.contiguous_format), requires_grad=False)
            self._private = [self.weight]
        self.weight.index_copy_(0, torch.tensor(experts, device=self.weight.device), weights.to(self.weight.dtype))
