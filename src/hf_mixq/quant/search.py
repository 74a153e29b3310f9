"""Chooses each group's scales for GPTQ: in advance, just before the group is rounded, or by a search as it is rounded.

A scale that is searched in advance fits its weights partly by luck, which is lost once error compensation moves them.
So for most types, when GPTQ reaches a group, it tries the storable scales near the first fit, and keeps those with the
least error. It then sweeps once more over the groups.

Each of the three ways is a class. Its `round` takes the targets of `columns_at_once` columns, and the places of those
columns in the order of rounding. It returns their codes and their rounded values. All three are [..., columns, rows].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_mixq.quant.hessian import Compensation, add_product, compensation_of, diagonal, take_rows
from hf_mixq.quant.nearest import choose_params
from hf_mixq.quant.scheme import Params, Scheme, piece_size
from hf_mixq.quant.steps import COLUMN_BLOCK, Block, corrected_runs, round_block
from hf_mixq.utils.cpu_matmul import small_matmuls


class FixedGrids:
    """Fits the parameters of every group before the first column is rounded."""

    def __init__(self, weight: Tensor, scheme: Scheme, plan: Compensation, outer: Tensor | None) -> None:
        self.columns_at_once = COLUMN_BLOCK
        self._scheme = scheme
        self._plan = plan
        self._params = choose_params(weight, scheme, plan.importance, outer)
        shape = (*weight.shape[:-1], weight.shape[-1] // scheme.group_size)
        self._grid = [constant.expand(shape).mT.contiguous() for constant in scheme.grid(self._params)]

    def params(self) -> Params:
        return self._params

    def round(self, targets: Tensor, places: slice) -> tuple[Tensor, Tensor]:
        within = self._plan.within(places)
        grid = tuple(take_rows(constant, within.order // self._scheme.group_size) for constant in self._grid)
        return round_block(Block(targets, within.shares, self._scheme, grid, within.variances))


class LateGrids:
    """Fits each group's scale just before the group is rounded.

    If a small group were fitted in advance, error compensation would move its weights and undo much of the fit.
    """

    def __init__(self, weight: Tensor, scheme: Scheme, plan: Compensation, outer: Tensor | None) -> None:
        self.columns_at_once = scheme.group_size
        self._scheme = scheme
        self._plan = plan
        self._outer = scheme.outer_scales(weight, None) if outer is None else outer
        self._scales: list[Tensor] = []

    def params(self) -> Params:
        places = self._plan.order[..., :: self.columns_at_once].argsort(-1)
        scales = take_rows(torch.cat(self._scales, -1).mT, places).mT
        return (scales,) if self._outer is None else (scales, self._outer)

    def round(self, targets: Tensor, places: slice) -> tuple[Tensor, Tensor]:
        within = self._plan.within(places)
        weights = torch.linalg.solve_triangular(within.shares, targets, upper=False, unitriangular=True)
        params = choose_params(weights.mT, self._scheme, within.variances, self._outer)
        self._scales.append(params[0])
        grid = tuple(constant.mT.expand_as(targets) for constant in self._scheme.grid(params))
        return round_block(Block(targets, within.shares, self._scheme, grid, within.variances))


class _Choice(NamedTuple):
    """The best rounding of one group, for every row. The last axis of each tensor is the rows."""

    codes: Tensor
    values: Tensor
    params: Params  # each [..., 1, rows]


def _best_choice(scheme: Scheme, targets: Tensor, params: Params, within: Compensation) -> _Choice:
    """Rounds a group with each candidate near `params` and keeps the best. Candidates are batched as extra rows."""
    tries = scheme.nearby(tuple(param.mT for param in params))
    count = len(tries[0])
    grids = [_by_candidate(constant) for constant in scheme.grid(tries)]
    threads = torch.get_num_threads() if targets.is_cpu else 1
    rows_at_once = max(threads * piece_size(targets) // (count * targets[..., 0].numel()), 1)
    pieces = []
    for piece, *constants in zip(*(tensor.split(rows_at_once, -1) for tensor in (targets, *grids)), strict=True):
        repeated = piece.tile(count)
        grid = tuple(constant.flatten(-2).unsqueeze(-2).expand_as(repeated) for constant in constants)
        codes, values = round_block(Block(repeated.clone(), within.shares, scheme, grid, within.variances))
        residuals = add_product(repeated.sub_(values), within.shares, values, -1)
        costs = within.variances.unsqueeze(-2) @ residuals.square_()
        best = costs.unflatten(-1, (count, -1)).min(-2).indices  # [..., 1, rows]
        rows = piece.shape[-1]
        winners = (best * rows + torch.arange(rows, device=best.device)).expand_as(piece)
        pieces.append((codes.gather(-1, winners), values.gather(-1, winners), best))
    codes, values, best = (torch.cat(tensors, -1) for tensors in zip(*pieces, strict=True))
    return _Choice(codes, values, tuple(_by_candidate(tried).gather(-2, best) for tried in tries))


def _by_candidate(tries: Tensor) -> Tensor:
    """Views [candidates, ..., rows, 1] as [..., candidates, rows]."""
    return tries.movedim(0, -3)[..., 0]


class SearchedGrids:
    """Tries several parameters for each group as it is rounded, and holds the best in the order of rounding.

    The scales that a whole super-block shares are not searched, and stay as they were first fitted.
    """

    def __init__(self, weight: Tensor, scheme: Scheme, plan: Compensation, outer: Tensor | None) -> None:
        self.columns_at_once = scheme.group_size
        self._scheme = scheme
        self._plan = plan
        self._first_fit = choose_params(weight, scheme, plan.importance, outer)
        self._leaders = plan.order[..., :: scheme.group_size]  # a column of each group
        self._by_group = []
        for param in self._first_fit:
            columns_each = scheme.group_size if param.shape[-1] == self._leaders.shape[-1] else scheme.block
            self._by_group.append(take_rows(param.mT.contiguous(), self._leaders // columns_each))

    def params(self) -> Params:
        places = self._leaders.argsort(-1)
        return tuple(
            take_rows(searched, places).mT if first.shape == searched.mT.shape else first
            for first, searched in zip(self._first_fit, self._by_group, strict=True)
        )

    def of_group(self, places: slice) -> Params:
        """Returns views of the parameters of the group at these places."""
        return tuple(param.narrow(-2, places.start // self._scheme.group_size, 1) for param in self._by_group)

    def round(self, targets: Tensor, places: slice) -> tuple[Tensor, Tensor]:
        params = self.of_group(places)
        choice = _best_choice(self._scheme, targets, params, self._plan.within(places))
        for param, chosen in zip(params, choice.params, strict=True):
            param.copy_(chosen)
        return choice.codes, choice.values


class Sweep:
    """Rounds each group again, given the errors of all the others, and keeps the result where it is better.

    The damped Hessian needn't be kept: it is (I + shares)ᵀ · diag(variances) · (I + shares), where `shares` and
    `variances` are the fields of the `Compensation`.
    """

    def __init__(self, scheme: Scheme, plan: Compensation) -> None:
        self._scheme = scheme
        self._plan = plan
        self._hessians = {}  # the damped Hessian's diagonal block for each block of columns, by its first place
        size = scheme.group_size
        groups = []
        for start in range(0, plan.order.shape[-1], COLUMN_BLOCK):
            factor, weighted = self._factor(start)
            hessian = factor.mT @ weighted
            self._hessians[start] = hessian
            groups += [hessian[..., at : at + size, at : at + size] for at in range(0, hessian.shape[-1], size)]
        stacked = torch.stack(groups)
        # A group's columns may be almost linearly dependent, and then Cholesky fails in fp32 without this damping.
        diagonal(stacked).mul_(1 + 1e-4)
        self._uppers = torch.linalg.cholesky(stacked.flip(-2, -1)).flip(-2, -1)
        natural = torch.arange(size, device=stacked.device).expand(stacked.shape[:-1])
        self._within = compensation_of(natural, self._uppers.clone()).for_vectors(scheme.vector)

    def _factor(self, start: int) -> tuple[Tensor, Tensor]:
        """Returns the block of columns of I + shares that begins at `start`, from the diagonal down.

        The second result is the same, with each row multiplied by its variance.
        """
        factor = self._plan.shares[..., start:, start : start + COLUMN_BLOCK].clone()
        diagonal(factor).fill_(1)
        return factor, self._plan.variances[..., start:, None] * factor

    def run(self, columns: Tensor, errors: Tensor, codes: Tensor, grids: SearchedGrids) -> None:
        """Sweeps once over the groups, and updates `codes` and `grids` in place.

        All tensors are [..., columns in the order of rounding, rows].
        """
        residuals = errors.clone()
        for start in self._hessians:
            stop = start + COLUMN_BLOCK
            residuals[..., start:stop, :] += self._plan.shares[..., start:stop, :stop] @ errors[..., :stop, :]
        for start in self._hessians:
            block = (..., slice(start, start + COLUMN_BLOCK), slice(None))
            factor, weighted = self._factor(start)
            later = residuals[..., start:, :]
            moves = self._moves(start, weighted.mT @ later, columns[block] - errors[block], codes[block], grids)
            add_product(later, factor, moves, -1)

    def _moves(self, start: int, gradients: Tensor, values: Tensor, codes: Tensor, grids: SearchedGrids) -> Tensor:
        """Sweeps over the block of columns at `start`, and returns how far each of its `values` has moved."""
        moves = torch.zeros_like(gradients)
        with small_matmuls():
            for run, gradient in corrected_runs(gradients, self._hessians[start], moves, self._scheme.group_size):
                group = slice(start + run.start, start + run.stop)
                old = values[..., run, :]
                moves[..., run, :] = self._improved(old, gradient, group, codes[..., run, :], grids) - old
        return moves

    def _improved(self, values: Tensor, gradient: Tensor, group: slice, codes: Tensor, grids: SearchedGrids) -> Tensor:
        """Returns the group's new values, and updates its `codes` and `grids` in the rows that improve.

        `gradient` is half the gradient of the layer's total error with respect to this group's weight errors.
        """
        number = group.start // self._scheme.group_size
        upper = self._uppers[number]
        within = self._within[number]
        whitened = torch.linalg.solve_triangular(upper, gradient, upper=True)
        ideal = values + torch.linalg.solve_triangular(upper.mT, whitened, upper=False)
        params = grids.of_group(group)
        choice = _best_choice(self._scheme, ideal + within.shares @ ideal, params, within)
        new_cost = (upper.mT @ (ideal - choice.values)).square_().sum(-2, keepdim=True)
        is_better = new_cost < whitened.square_().sum(-2, keepdim=True)
        for kept, chosen in zip((codes, *params), (choice.codes.byte(), *choice.params), strict=True):
            kept.copy_(chosen.where(is_better, kept))
        return choice.values.where(is_better, values)
