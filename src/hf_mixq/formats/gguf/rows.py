"""Finds which rows of some matrices another matrix is made of, from their values. Either side may be quantized."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hf_mixq.formats.gguf.placement import Placement

_PROBES = 64
_COLUMNS = 2048  # at most this many columns of a row are compared
_ROWS_AT_ONCE = 2048
_MOST_ROUNDS = 64
_VANISHING = 1e-12
# Rows count as the same, apart from quantization, if their squared distance is under this share of the sum of their
# squared lengths. Unrelated rows give 1, and a row rounded to 2 bits about 0.1.
_RELATED = 0.35


def _squared_length(tensor: Tensor) -> float:
    return float(tensor.norm(dim=-1).norm()) ** 2  # one sum over a whole matrix would be too inexact


def apartness(first: Tensor, second: Tensor) -> float:
    """Returns the squared distance of two tensors, as a share of their squared lengths."""
    return _squared_length(first - second) / max(_squared_length(first) + _squared_length(second), 1e-60)


def is_related(first: Tensor, second: Tensor) -> bool:
    return apartness(first, second) < _RELATED


def probe_rows(count: int) -> Tensor:
    """Picks rows that are spread evenly, but with jitter.

    A regular step may hit only each head's first row, which a reordering within heads leaves in place.
    """
    jitter = torch.rand(_PROBES, generator=torch.Generator().manual_seed(0), device="cpu")
    return ((torch.arange(_PROBES, device="cpu") + jitter) * (count / _PROBES)).long().clamp_max(count - 1).unique()


def _nearest(rows: Tensor, among: Tensor) -> Tensor:
    halves = among.square().sum(1) / 2
    return torch.cat([torch.addmm(halves, some, among.T, alpha=-1).argmin(1) for some in rows.split(_ROWS_AT_ONCE)])


def _pair_equal(rows: Tensor, among: Tensor) -> Tensor:
    """Returns for each row the index of an identical row in `among`, or −1.

    No index is used twice: copies, such as dead rows, pair up in order.
    """
    free: dict[bytes, deque[int]] = defaultdict(deque)
    for place, row in enumerate(among.numpy()):
        free[row.tobytes()].append(place)
    twins = (free.get(row.tobytes()) for row in rows.numpy())
    return torch.tensor([places.popleft() if places else -1 for places in twins])


def _comparable(matrix: Tensor) -> Tensor:
    """Keeps the columns that are compared, and zeroes rows so small that their distances would underflow."""
    matrix = matrix[:, :: math.ceil(matrix.shape[1] / _COLUMNS)]
    return matrix.where(matrix.abs().amax(1, keepdim=True) > _VANISHING, 0.0) + 0.0  # the sum turns −0 into 0


def _distances(rows: Tensor, others: Tensor) -> Tensor:
    return (rows - others).square().sum(1)


def _pair_up(rows: Tensor, among: Tensor) -> Tensor:
    """Pairs each row with a near row of `among`, and returns that row's index, or −1 if it gets none.

    No index is used twice. If several rows are nearest to the same one, the closest of them gets it.
    """
    places = _pair_equal(rows, among)
    for _ in range(_MOST_ROUNDS):
        waiting = (places < 0).nonzero()[:, 0]
        left = torch.from_numpy(np.setdiff1d(np.arange(len(among)), places))
        if not len(waiting) or not len(left):
            break
        wanted = left[_nearest(rows[waiting], among[left])]
        order = (rows[waiting] - among[wanted]).norm(dim=1).argsort(stable=True)
        _, firsts = np.unique(wanted[order], return_index=True)
        winners = order[firsts]
        places[waiting[winners]] = wanted[winners]
    return places


def match_rows(target: Tensor, layers: Mapping[str, Tensor]) -> Placement | None:
    """Finds the layers whose rows `target` is made of, if any. Of layers that are alike, it takes the first."""
    if not layers:
        return None
    target = _comparable(target)
    layers = {name: _comparable(weight) for name, weight in layers.items()}
    probed = probe_rows(len(target))
    probes = target[probed]
    if not probes.any():
        return next((Placement({name: len(target)}) for name, weight in layers.items() if weight.equal(target)), None)
    distances = [_distances(probes, weight[_nearest(probes, weight)]) for weight in layers.values()]
    least, nearest = torch.stack(distances).min(0)
    for name, weight in layers.items():
        if len(weight) == len(target) and is_related(probes, weight[probed]):
            is_in_order = _distances(probes, weight[probed]) <= 1.1 * least
            if is_in_order.float().mean() > 0.95:
                return Placement({name: len(target)})
    limits = 2 * _RELATED * probes.square().sum(1)
    if least.sum() >= limits.sum():
        return None
    owners = [name for number, name in enumerate(layers) if number in nearest[least < limits]]
    among = torch.cat([layers[name] for name in owners])
    places = _pair_up(target.contiguous(), among)
    if (places < 0).any() or not is_related(target, among[places]):
        return None
    uses = places.bincount(minlength=len(among)).split([len(layers[name]) for name in owners])
    counts = {name: int(rows.sum()) for name, rows in zip(owners, uses, strict=True)}
    return Placement(counts, places) if all(counts.values()) else None


def match_columns(target: Tensor, layers: Mapping[str, Tensor]) -> Placement | None:
    """Finds a layer that `target` is, with its columns in another order."""
    moved = match_rows(target.T, {name: weight.T for name, weight in layers.items() if weight.shape == target.shape})
    if moved is None or len(moved.layers) > 1:
        return None
    return Placement(dict.fromkeys(moved.layers, len(target)), columns=moved.rows)


def is_ambiguous(target: Tensor, placement: Placement, layers: Mapping[str, Tensor]) -> bool:
    """Tells whether another placement would give `target` too: if layers, or rows that move, are alike."""
    used = [_comparable(layers[name]) for name in placement.layers]
    if any(sum(_comparable(other).equal(own) for other in layers.values()) > 1 or not own.any() for own in used):
        return True
    moving = [
        matrix for matrix, order in ((target, placement.rows), (target.T, placement.columns)) if order is not None
    ]
    return any(len({row.tobytes() for row in _comparable(matrix).numpy()}) < len(matrix) for matrix in moving)
