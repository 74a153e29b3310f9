"""Small operations on tensors, which the types and the rounding share."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor


def padded(tensor: Tensor, multiple: int, axis: int = -1) -> Tensor:
    """Appends zeros to an axis, which is counted from the end, until its length is a multiple of `multiple`."""
    missing = -tensor.shape[axis] % multiple
    later_axes = (0, 0) * (-axis - 1)
    return torch.nn.functional.pad(tensor, (*later_axes, 0, missing)) if missing else tensor


def look_up(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.int().flatten()).view(places.shape)


def reciprocal(scales: Tensor) -> Tensor:
    """Returns 1/scale, with 0 for the scale of an all-zero group."""
    return scales.reciprocal().nan_to_num_(0.0, 0.0, 0.0)


def best_of(tries: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
    """Chooses element by element among tries, each of which is a gain followed by results of the same shape.

    Returns the results with the largest gain. Of equal tries, the first wins.
    """
    gains, *results = map(torch.stack, zip(*tries, strict=True))
    best = gains.max(0, keepdim=True).indices
    return [result.gather(0, best)[0] for result in results]


@functools.cache
def constants(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Returns `values` as a tensor. It is kept, since each copy to an accelerator would wait for that device."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def steps_like(param: Tensor, steps: tuple[float, ...]) -> Tensor:
    """Returns `steps` as a tensor that broadcasts against `param` along a new first axis."""
    return constants(steps, param.device).view(-1, *[1] * param.ndim)
