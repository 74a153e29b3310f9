"""Rounding with error compensation: across columns (GPTQ), and across rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hf_mixq.quant.fused_search import FusedGrids, FusedSweep, search_kernel
from hf_mixq.quant.hessian import Compensation, shifted, take_rows, upper_factor
from hf_mixq.quant.qtensor import QTensor, join_rows
from hf_mixq.quant.scheme import Scheme
from hf_mixq.quant.search import FixedGrids, LateGrids, SearchedGrids, Sweep
from hf_mixq.quant.steps import COLUMN_BLOCK, corrected_runs
from hf_mixq.quant.triangular import solve
from hf_mixq.utils.cpu_matmul import small_matmuls

ROW_DAMPING = 0.4
ROW_PASSES = 8


class ColumnRounder:
    """GPTQ (Frantar et al., 2022) with act-order, for any rows that have the same scheme and inputs."""

    def __init__(self, scheme: Scheme, compensation: Compensation) -> None:
        self._scheme = scheme
        self._plan = compensation.for_vectors(scheme.vector)
        kernel = search_kernel(scheme, compensation.shares.device)
        self._grids: Callable[..., FixedGrids | LateGrids | SearchedGrids] = FixedGrids
        self._sweep = None
        if scheme.is_searched:
            self._grids = partial(FusedGrids, kernel) if kernel else SearchedGrids
            self._sweep = (FusedSweep if kernel else Sweep)(scheme, compensation)
        elif scheme.fits_late:
            self._grids = LateGrids

    def __call__(self, weight: Tensor, outer: Tensor | None = None) -> QTensor:
        """Rounds a [rows, columns] matrix, or a batch of matrices with a Hessian each."""
        scheme = self._scheme
        plan = self._plan
        # Groups stay where they are, whatever the order of rounding, so the checkpoint needs no g_idx.
        grids = self._grids(weight, scheme, plan, outer)
        columns = take_rows(weight.mT.contiguous(), plan.order)
        errors = torch.empty_like(columns)
        codes = torch.empty_like(columns, dtype=torch.uint8)
        for start in range(0, weight.shape[-1], COLUMN_BLOCK):
            block = slice(start, start + COLUMN_BLOCK)
            # A column's target includes shares of the earlier columns' errors (original − rounded). The columns of this
            # block aren't rounded yet, so only their originals are added here. Their rounded values are subtracted
            # as they become known.
            shares = plan.shares[..., block, block]
            targets = columns[..., block, :] + shares @ columns[..., block, :]
            targets += plan.shares[..., block, :start] @ errors[..., :start, :]
            rounded = torch.empty_like(targets)
            with small_matmuls():
                for run, waiting in corrected_runs(targets, shares, rounded, grids.columns_at_once):
                    places = slice(start + run.start, start + run.stop)
                    codes[..., places, :], rounded[..., run, :] = grids.round(waiting, places)
            errors[..., block, :] = columns[..., block, :] - rounded
        if self._sweep and isinstance(grids, SearchedGrids):
            self._sweep.run(columns, errors, codes, grids)
        return QTensor(scheme, take_rows(codes, plan.order.argsort(-1)).mT, grids.params())


@dataclass(frozen=True)
class Rows:
    """Holds rows of a matrix that compensate for each other's errors, and not for those of any other rows.

    If `weight` is a batch of matrices, they share one covariance.
    """

    weight: Tensor
    covariance: Tensor | None = None  # of the loss gradients at these rows' outputs
    outer: Tensor | None = None  # these rows' part of `Scheme.outer_scales`


class _RowPasses:
    """Splits rows into passes, the most sensitive first. Each pass is corrected for the errors of the earlier ones."""

    def __init__(self, rows: Rows) -> None:
        self.weight = rows.weight
        self.outer = rows.outer
        self.count = rows.weight.shape[-2]
        self.order = self.factor = None
        if rows.covariance is not None:
            self.order, self.factor = upper_factor(rows.covariance, ROW_DAMPING)
            self.weight = rows.weight.index_select(-2, self.order)
            self.outer = None if rows.outer is None else rows.outer.index_select(-2, self.order)
        self.now = slice(0, self.count if self.factor is None else -(-self.count // ROW_PASSES))
        self.parts: list[QTensor] = []

    def targets(self) -> Tensor:
        now = self.now
        weight = self.weight[..., now, :]
        if self.factor is None or not now.start:
            return weight
        shares = torch.linalg.solve_triangular(self.factor[now, now].T, self.factor[: now.start, now].T, upper=False)
        return shifted(weight, shares @ self.weight[..., : now.start, :])

    def accept(self, part: QTensor) -> None:
        if self.factor is not None:
            # `self.weight` is our own reordered copy, so finished rows can hold their errors for the later passes.
            self.weight[..., self.now, :] -= part.dequantize()
        self.parts.append(part)
        self.now = slice(self.now.stop, 2 * self.now.stop - self.now.start)

    def result(self) -> QTensor:
        joined = join_rows(self.parts)
        if self.order is None:
            return joined
        return joined.map(partial(Tensor.index_select, dim=-2, index=self.order.argsort()))


def round_rows(pieces: Sequence[Rows], scheme: Scheme, compensation: Compensation) -> list[QTensor]:
    """Rounds sets of rows that read the same input, with compensation across rows as in YAQA (Tseng et al., 2025)."""
    passes = [_RowPasses(rows) for rows in pieces]
    rounder = ColumnRounder(scheme, compensation)
    while active := [piece for piece in passes if piece.now.start < piece.count]:
        targets = [piece.targets() for piece in active]
        outer = [piece.outer[..., piece.now, :] for piece in active if piece.outer is not None]
        rounded = rounder(torch.cat(targets, -2), torch.cat(outer, -2) if outer else None)
        start = 0
        for piece, target in zip(active, targets, strict=True):
            piece.accept(rounded[..., start : start + target.shape[-2], :])
            start += target.shape[-2]
    return [piece.result() for piece in passes]


def split_rows(weight: Tensor, covariances: Tensor | None, outer: Tensor | None, count: int = 1) -> list[Rows]:
    """Splits `weight` into one `Rows` for each of `covariances`, or into `count` of them if that is None.

    `covariances` are the diagonal blocks of the covariance of the loss gradients at the outputs.
    """
    parts = weight.chunk(count if covariances is None else len(covariances), -2)
    blocks = [None] * len(parts) if covariances is None else covariances.to(weight.device)
    outers = [None] * len(parts) if outer is None else outer.split([part.shape[-2] for part in parts], -2)
    return list(map(Rows, parts, blocks, outers))


def _within_passes(factor: Tensor) -> Tensor:
    """Zeroes a triangular factor's entries, except those between rows of the same row pass.

    Such rows are rounded at once, so they can't compensate for each other.
    """
    passes = torch.arange(len(factor), device=factor.device) // -(-len(factor) // ROW_PASSES)
    return factor * (passes[:, None] == passes)


def unabsorbed_row_share(covariance: Tensor) -> Tensor:
    """Returns, for each row, the share of its error's cost that later passes can't compensate for."""
    # The factor's squares sum to the damped covariance, so damping raises this estimate more than it raises the real
    # cost. As a rough correction, the estimate takes half of the damping that rounding uses.
    order, factor = upper_factor(covariance, ROW_DAMPING / 2)
    left = _within_passes(factor).square().sum(1)[order.argsort()]
    return (left / covariance.diagonal().clamp_min(1e-30)).clamp_max(1.0)


def unabsorbed_row_energy(covariance: Tensor, gradients: Tensor) -> Tensor:
    """Returns the cost that is left after compensation across rows, for rounding errors of variance 1 in every row.

    The cost is summed over the tokens whose loss gradients are `gradients`, as [tokens, rows]. Without compensation, it
    would be the sum of the squared gradients.
    """
    order, factor = upper_factor(covariance, ROW_DAMPING)
    solved = solve(factor, gradients.T[order], upper=True)
    return (_within_passes(factor) @ solved).square_().sum()
