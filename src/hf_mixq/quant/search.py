"""Chooses each group's scales while GPTQ rounds it, and then sweeps once more over the groups.

A scale that is searched in advance fits its weights partly by luck, which is lost once error compensation moves them.
So when GPTQ reaches a group, it tries the storable scales near the first fit, and keeps those with the least error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.hessian import Compensation, add_product, compensation_of, take_rows
from hf_mixq.quant.nearest import choose_params
from hf_mixq.quant.scheme import Params, Scheme, piece_size
from hf_mixq.quant.steps import COLUMN_BLOCK, Block, round_block
from hf_mixq.utils.cpu_matmul import small_matmuls


@dataclass(frozen=True)
class _Choice:
    """The best rounding of one group, for every row. The last axis of each tensor is the rows."""

    codes: Tensor
    values: Tensor
    params: Params  # each [..., 1, rows]


def _best_choice(scheme: Scheme, targets: Tensor, params: Params, within: Compensation) -> _Choice:
    """Rounds a group with each candidate near `params` and keeps the best. Candidates are batched as extra rows."""
    tries = scheme.nearby(tuple(param.mT for param in params))
    count = len(tries[0])
    grids = [constant.expand_as(tries[0]).movedim(0, -3)[..., 0] for constant in scheme.grid(tries)]
    threads = torch.get_num_threads() if targets.is_cpu else 1
    step = max(threads * piece_size(targets) // (count * targets[..., 0].numel()), 1)

    codes, values, places = [], [], []
    for start in range(0, targets.shape[-1], step):
        rows = slice(start, start + step)
        repeated = targets[..., rows].tile(count)
        grid = tuple(constant[..., rows].flatten(-2).unsqueeze(-2).expand_as(repeated) for constant in grids)
        all_codes, all_values = round_block(Block(repeated.clone(), within.shares, scheme, grid, within.metrics))
        residuals = add_product(repeated.sub_(all_values), within.shares, all_values, -1)
        costs = within.importance.unsqueeze(-2) @ residuals.square_()
        best = costs.unflatten(-1, (count, -1)).min(-2).indices  # [..., 1, rows]
        columns = best * best.shape[-1] + torch.arange(best.shape[-1], device=best.device)
        columns = columns.expand(*columns.shape[:-2], scheme.group_size, -1)
        codes.append(all_codes.gather(-1, columns))
        values.append(all_values.gather(-1, columns))
        places.append(best)

    best = torch.cat(places, -1)
    chosen = tuple(tried.movedim(0, -3)[..., 0].gather(-2, best) for tried in tries)
    return _Choice(torch.cat(codes, -1), torch.cat(values, -1), chosen)


class SearchedGrids:
    """Rounds group by group, trying several parameters for each group, and holds the best in the order of rounding.

    The scales that a whole super-block shares are not searched, and stay as they were first fitted.
    """

    def __init__(self, weight: Tensor, scheme: Scheme, plan: Compensation, outer: Tensor | None) -> None:
        self.scheme = scheme
        self._plan = plan
        self._importance = plan.importance.gather(-1, plan.order)
        self._first_fit = choose_params(weight, scheme, plan.importance, outer)
        self._groups = plan.order[..., :: scheme.group_size] // scheme.group_size
        count = self._groups.shape[-1]
        super_blocks = self._groups // (scheme.block // scheme.group_size)
        self._by_group = [
            take_rows(param.mT.contiguous(), self._groups if param.shape[-1] == count else super_blocks)
            for param in self._first_fit
        ]

    def params(self) -> Params:
        places = self._groups.argsort(-1)
        return tuple(
            take_rows(searched, places).mT if first.shape == searched.mT.shape else first
            for first, searched in zip(self._first_fit, self._by_group, strict=True)
        )

    def of_group(self, column: int) -> Params:
        """Returns views of the parameters of the group that starts at `column`."""
        group = column // self.scheme.group_size
        return tuple(param[..., group : group + 1, :] for param in self._by_group)

    def round(self, targets: Tensor, shares: Tensor, block: slice) -> tuple[Tensor, Tensor]:
        scheme = self.scheme
        metrics = self._plan.metrics
        codes = torch.empty_like(targets, dtype=torch.uint8)
        rounded = torch.empty_like(targets)
        for start in range(0, targets.shape[-2], scheme.group_size):
            group = slice(start, start + scheme.group_size)
            first, last = block.start + group.start, block.start + group.stop
            within = Compensation(
                self._plan.order[..., first:last],
                shares[..., group, group],
                self._importance[..., first:last],
                None if metrics is None else metrics[..., first // scheme.vector : last // scheme.vector, :, :],
            )
            waiting = targets[..., group, :] - shares[..., group, :start] @ rounded[..., :start, :]
            choice = _best_choice(scheme, waiting, self.of_group(first), within)
            codes[..., group, :] = choice.codes
            rounded[..., group, :] = choice.values
            for param, chosen in zip(self.of_group(first), choice.params, strict=True):
                param.copy_(chosen)
        return codes, rounded


class Sweep:
    """Rounds each group again, given the errors of all the others, and keeps the result where it is better.

    The damped Hessian needn't be kept: it is (I + shares)ᵀ · diag(importance) · (I + shares), where `shares` and
    `importance` are the fields of the `Compensation`.
    """

    def __init__(self, scheme: Scheme, plan: Compensation) -> None:
        self._scheme = scheme
        self._shares = plan.shares
        self._importance = plan.importance.gather(-1, plan.order)[..., None]
        self._starts = range(0, plan.order.shape[-1], COLUMN_BLOCK)
        self._hessians = []  # the damped Hessian's diagonal block for each block of columns
        for start in self._starts:
            factor = self._factor(start)
            self._hessians.append(factor.mT @ (self._importance[..., start:, :] * factor))

        size = scheme.group_size
        groups = [
            hessian[..., start : start + size, start : start + size]
            for hessian in self._hessians
            for start in range(0, hessian.shape[-1], size)
        ]
        stacked = torch.stack(groups)
        # A group's columns may be almost linearly dependent, and then Cholesky fails in fp32 without this damping.
        stacked.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-4)
        self._uppers = torch.linalg.cholesky(stacked.flip(-2, -1)).flip(-2, -1)
        natural = torch.arange(size, device=stacked.device).expand(stacked.shape[:-1])
        self._within = compensation_of(natural, self._uppers.clone()).for_vectors(scheme.vector)

    def _factor(self, start: int) -> Tensor:
        """Returns the `COLUMN_BLOCK` columns of I + shares that begin at `start`, from the diagonal down."""
        factor = self._shares[..., start:, start : start + COLUMN_BLOCK].clone()
        factor.diagonal(dim1=-2, dim2=-1).fill_(1)
        return factor

    def run(self, columns: Tensor, errors: Tensor, codes: Tensor, grids: SearchedGrids) -> None:
        """Sweeps once over the groups, and updates `codes` and `grids` in place.

        All tensors are [..., columns in the order of rounding, rows].
        """
        residuals = errors.clone()
        for start in self._starts:
            stop = start + COLUMN_BLOCK
            residuals[..., start:stop, :] += self._shares[..., start:stop, :stop] @ errors[..., :stop, :]

        size = self._scheme.group_size
        for start, hessian in zip(self._starts, self._hessians, strict=True):
            factor = self._factor(start)
            gradients = (self._importance[..., start:, :] * factor).mT @ residuals[..., start:, :]
            changes = torch.zeros_like(gradients)
            with small_matmuls():
                for offset in range(0, hessian.shape[-1], size):
                    in_block = slice(offset, offset + size)
                    group = slice(start + offset, start + offset + size)
                    gradient = gradients[..., in_block, :] + hessian[..., in_block, :offset] @ changes[..., :offset, :]
                    values = columns[..., group, :] - errors[..., group, :]
                    changes[..., in_block, :] = values - self._improved(values, gradient, group, codes, grids)
            add_product(residuals[..., start:, :], factor, changes)

    def _improved(self, values: Tensor, gradient: Tensor, group: slice, codes: Tensor, grids: SearchedGrids) -> Tensor:
        """Returns the group's new values, and updates `codes` and `grids` in the rows that improve.

        `gradient` is half the gradient of the layer's total error with respect to this group's weight errors.
        """
        number = group.start // self._scheme.group_size
        upper = self._uppers[number]
        within = self._within[number]
        whitened = torch.linalg.solve_triangular(upper, gradient, upper=True)
        ideal = values + torch.linalg.solve_triangular(upper.mT, whitened, upper=False)
        params = grids.of_group(group.start)
        choice = _best_choice(self._scheme, ideal + within.shares @ ideal, params, within)

        new_cost = (upper.mT @ (ideal - choice.values)).square_().sum(-2, keepdim=True)
        is_better = new_cost < whitened.square_().sum(-2, keepdim=True)
        codes[..., group, :] = choice.codes.to(torch.uint8).where(is_better, codes[..., group, :])
        for param, chosen in zip(params, choice.params, strict=True):
            param.copy_(chosen.where(is_better, param))
        return choice.values.where(is_better, values)
