"""Finds which rows of some matrices another matrix is made of, from their values. Either side may be quantized."""

from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor

_PROBES = 64
_COLUMNS = 2048  # at most this many columns of a row are compared
_ROWS_AT_ONCE = 2048
_MOST_ROUNDS = 64
_VANISHING = 1e-12
# Rows count as the same, apart from quantization, if their squared distance is under this share of the sum of their
# squared lengths. Unrelated rows give 1, and a row rounded to 2 bits about 0.1.
_RELATED = 0.35


def apartness(first: Tensor, second: Tensor) -> float:
    """Returns the squared distance of two tensors, as a share of their squared lengths."""
    lengths = torch.stack(
        [torch.linalg.vector_norm(tensor, dim=-1).norm() for tensor in (first - second, first, second)]
    )
    distance, *sizes = lengths.tolist()
    return distance**2 / max(sizes[0] ** 2 + sizes[1] ** 2, 1e-60)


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


def _without_vanishing(matrix: Tensor) -> Tensor:
    """Rows so small that no type stores them become zeros, since their distances would underflow."""
    return matrix.where(matrix.abs().amax(1, keepdim=True) > _VANISHING, 0.0) + 0.0  # the sum turns −0 into 0


def _pair_up(rows: Tensor, among: Tensor) -> Tensor:
    """Pairs each row with a near row of `among`, and returns that row's index, or −1 if it gets none.

    No index is used twice. If several rows are nearest to the same one, the closest of them gets it.
    """
    places = _pair_equal(rows, among)
    for _ in range(_MOST_ROUNDS):
        waiting = (places < 0).nonzero()[:, 0]
        free = torch.ones(len(among) + 1, dtype=torch.bool)  # an index of −1 lands on the extra last element
        free[places] = False
        if not len(waiting):
            break
        left = free[:-1].nonzero()[:, 0]
        if not len(left):
            break
        wanted = left[_nearest(rows[waiting], among[left])]
        order = (rows[waiting] - among[wanted]).norm(dim=1).argsort(stable=True)
        first = torch.full((len(among),), len(rows)).scatter_reduce_(0, wanted[order], torch.arange(len(order)), "amin")
        winners = order[first[first < len(rows)]]
        places[waiting[winners]] = wanted[winners]
    return places


def match_rows(target: Tensor, candidates: Sequence[Tensor]) -> tuple[list[int], Tensor | None] | None:
    """Finds the candidates that `target` is made of. Returns None if there is no match.

    It returns their indices and, for each row of `target`, that row's index among their joined rows. The second item is
    None if `target` is a single candidate with its rows in order. Of candidates that are alike, the first is taken.
    """
    step = -(-target.shape[1] // _COLUMNS)
    target, *candidates = (_without_vanishing(matrix[:, ::step]) for matrix in (target, *candidates))
    probed = probe_rows(len(target))
    probes = target[probed]
    if not candidates:
        return None
    if not probes.any():
        return next((([number], None) for number, matrix in enumerate(candidates) if matrix.equal(target)), None)
    distances = torch.stack([(probes - matrix[_nearest(probes, matrix)]).square().sum(1) for matrix in candidates])
    sizes = probes.square().sum(1)
    least, nearest = distances.min(0)
    for number, matrix in enumerate(candidates):
        in_order = (probes - matrix[probed]).square().sum(1) if len(matrix) == len(target) else sizes + torch.inf
        if (in_order <= 1.1 * least).float().mean() > 0.95 and is_related(probes, matrix[probed]):
            return [number], None
    if least.sum() >= 2 * _RELATED * sizes.sum():
        return None
    owners = nearest[least < 2 * _RELATED * sizes].unique().tolist()
    among = torch.cat([candidates[number] for number in owners])
    places = _pair_up(target.contiguous(), among)
    if (places < 0).any() or not is_related(target, among[places]):
        return None
    ends = torch.tensor([len(candidates[number]) for number in owners]).cumsum(0)
    return (owners, places) if len(torch.bucketize(places, ends, right=True).unique()) == len(owners) else None
