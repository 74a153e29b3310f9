"""The search of `search.py`, with one call of a compiled kernel for all groups in a block of columns.

In plain torch a group takes about a hundred small calls, and those cost far more than its arithmetic.

A kernel takes contiguous tensors, whose first axis is a batch of matrices, and overwrites the last three:

- `targets`, [columns, rows]: how far each value should move, were it not for the moves of the columns before it;
- `shares`, [columns, columns]: how much of an earlier column's move is subtracted from that;
- `variances`, [columns]: the weights of the squared misses;
- `operands`, [groups, candidates, rows], with `Rule.operands` as an axis before the batch;
- `values` and `codes`, [columns, rows]. The values are zero in the first pass;
- `best`, [groups, rows]: the winning candidate, or −1 if a sweep found none better than the values that it was given.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from hf_mixq.quant.hessian import Compensation, diagonal, plan_compensation
from hf_mixq.quant.levels import IQ4_LEVELS
from hf_mixq.quant.scheme import Params, Scheme, piece_size
from hf_mixq.quant.search import SearchedGrids, Sweep
from hf_mixq.quant.steps import COLUMN_BLOCK
from hf_mixq.utils import cuda_precision
from hf_mixq.utils.devices import kernel_works

Kernel = Callable[[tuple[Tensor, ...], bool, bool], None]


class FusedGrids(SearchedGrids):
    def __init__(
        self, kernel: Kernel, weight: Tensor, scheme: Scheme, plan: Compensation, outer: Tensor | None
    ) -> None:
        super().__init__(weight, scheme, plan, outer)
        self.columns_at_once = COLUMN_BLOCK
        self._kernel = kernel
        # Candidates are made for many blocks at once, as far as memory allows.
        self._span = COLUMN_BLOCK * max(piece_size(weight) // (COLUMN_BLOCK * weight[..., 0].numel()), 1)
        self._tries: Params = ()
        self._operands = self._best = torch.empty(0)
        self._has_table = False

    def round(self, targets: Tensor, places: slice) -> tuple[Tensor, Tensor]:
        within = self._plan.within(places)
        return self.search(targets, within.shares, within.variances, places.start)

    def search(
        self, targets: Tensor, shares: Tensor, variances: Tensor, start: int, old: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the codes and values for the block of columns at `start`. A pass must take the blocks in order.

        A sweep gives the `old` values and codes, which may be overwritten.
        """
        values, codes = old or (torch.zeros_like(targets), torch.empty_like(targets, dtype=torch.uint8))
        size = self._scheme.group_size
        count, rows = targets.shape[-2:]
        offset = start % self._span
        params = [param[..., (start - offset) // size :, :][..., : self._span // size, :] for param in self._by_group]
        if not offset:
            self._make_candidates(params)
        groups = slice(offset // size, (offset + count) // size)
        operands = self._operands[:, :, groups].contiguous()
        best = torch.empty(*targets.shape[:-2], count // size, rows, dtype=torch.long, device=targets.device)
        given = [
            tensor.reshape(-1, *tensor.shape[-2:]).contiguous() for tensor in (targets, shares, values, codes, best)
        ]
        tensors = (*given[:2], variances.reshape(-1, count).contiguous(), operands, *given[2:])
        self._kernel(tensors, old is not None, self._has_table)
        self._best[..., groups, :] = best
        if groups.stop == self._best.shape[-2]:
            winners = self._best.clamp_min(0)[None]  # the first candidate is what the group had
            for param, tried in zip(params, self._tries, strict=True):
                param.copy_(tried[..., 0].gather(0, winners)[0])
        return given[3].view_as(targets), given[2].view_as(targets)

    def _make_candidates(self, params: list[Tensor]) -> None:
        self._tries = self._scheme.nearby(tuple(param[..., None] for param in params))
        self._best = torch.empty_like(params[0], dtype=torch.long)
        *_, groups, rows = self._best.shape
        count = len(self._tries[0])
        shape = (5, self._best.numel() // (groups * rows), groups, count, rows)
        self._operands = torch.empty(shape, device=self._best.device)
        rule = self._scheme.rule(self._scheme.grid(self._tries))
        self._has_table = rule.levels is IQ4_LEVELS
        for place, operand in enumerate(rule.operands):
            if isinstance(operand, Tensor):
                operand = operand.reshape(count, -1, groups, rows).movedim(0, 2)
            self._operands[place] = operand


class FusedSweep(Sweep):
    """Restates the sweep as what the kernel computes.

    Within a group, the Hessian is (I + S)ᵀ · D · (I + S), with the group's own shares S and variances D. A gradient g
    then asks for the moves D⁻¹ · (I + S)⁻ᵀ · g, from which GPTQ's steps go on as they do in the first pass.
    """

    def __init__(self, scheme: Scheme, plan: Compensation) -> None:
        super().__init__(scheme, plan)
        within = self._within
        size = scheme.group_size
        identity = torch.eye(size, device=within.shares.device)
        inverses = torch.linalg.solve_triangular((within.shares + identity).mT, identity, upper=True)
        self._to_moves = (inverses / within.variances[..., None]).movedim(0, -3)
        self._variances = within.variances.movedim(0, -2).flatten(-2)
        self._shares = {}
        for start, hessian in self._hessians.items():
            shares = self._as_moves(hessian, start)
            by_group = shares.unflatten(-2, (-1, size)).unflatten(-1, (-1, size))
            own = within.shares[start // size : (start + COLUMN_BLOCK) // size]
            diagonal(by_group.movedim((-4, -2), (-2, -1))).copy_(own.movedim(0, -1))
            self._shares[start] = shares.tril_(-1)

    def _as_moves(self, gradients: Tensor, start: int) -> Tensor:
        size = self._scheme.group_size
        groups = slice(start // size, (start + COLUMN_BLOCK) // size)
        return (self._to_moves[..., groups, :, :] @ gradients.unflatten(-2, (-1, size))).flatten(-3, -2)

    def _moves(self, start: int, gradients: Tensor, values: Tensor, codes: Tensor, grids: SearchedGrids) -> Tensor:
        assert isinstance(grids, FusedGrids)
        targets = self._as_moves(gradients, start)
        variances = self._variances[..., start : start + COLUMN_BLOCK]
        new_codes, new = grids.search(targets, self._shares[start], variances, start, (values.clone(), codes.clone()))
        codes.copy_(new_codes)
        return new.sub_(values)


def _numba_kernel(tensors: tuple[Tensor, ...], is_sweep: bool, has_table: bool) -> None:
    from hf_mixq.quant.search_numba import search

    search(tensors, is_sweep, has_table)


def _triton_kernel(tensors: tuple[Tensor, ...], is_sweep: bool, has_table: bool) -> None:
    from hf_mixq.quant.search_triton import search

    search(tensors, is_sweep, has_table)


@functools.cache
@cuda_precision("ieee")
def search_kernel(scheme: Scheme, device: torch.device) -> Kernel | None:
    """Returns the device's kernel, if it has one for this scheme that agrees with the plain search."""
    if not scheme.is_searched or scheme.vector > 1 or device.type not in ("cpu", "cuda"):
        return None
    library, kernel = ("Numba", _numba_kernel) if device.type == "cpu" else ("Triton", _triton_kernel)
    works = kernel_works(library, lambda: matches_plain_search(kernel, scheme, device), "rounding is slower")
    return kernel if works else None


def matches_plain_search(kernel: Kernel, scheme: Scheme, device: torch.device) -> bool:
    """Compares the two on the first group of a sample. A near tie may tip either way, so one row may differ."""
    seeded = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randn(count, 256, generator=seeded, device="cpu").to(device) for count in (11, 512))
    plan = plan_compensation(inputs.T @ inputs, [scheme])
    group = slice(0, scheme.group_size)
    targets = weight.T[plan.order[group]]
    codes, values = FusedGrids(kernel, weight, scheme, plan, None).round(targets, group)
    wanted = SearchedGrids(weight, scheme, plan, None).round(targets, group)
    is_same = (codes == wanted[0]) & values.isclose(wanted[1], 1e-5, 1e-6)
    return bool((~is_same.all(-2)).sum() <= 1)
