"""Second moments of activations: summing, damping and factorizing them. Leading axes are batches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hf_mixq.quant.scheme import Scheme
from hf_mixq.quant.triangular import cholesky, solve

ROUNDING_DAMPING = 0.05
SHRINKAGE = 4.0  # the extra damping is SHRINKAGE × columns / tokens, in units of the median variance
_MOST_SHRINKAGE = 2.0
ASYMMETRIC_DAMPING = 0.25
ASYMMETRIC_SHARE = 0.75
_TOKEN_RANGE = 3.0  # how many times larger or smaller than the median a token's norm may be
_LONGEST_SHIFT = 0.75
_BAND = 192
_MOST_DISCOUNT = 1.2
_TRACE_PROBES = 64
Tokens = float | Tensor  # how many tokens a Hessian was summed over; [batch, 1] for a batch of Hessians


def add_gram(total: Tensor, rows: Tensor) -> None:
    """total += rowsᵀ·rows on and above the diagonal, which is about half of the work. Finish with `mirror`."""
    for start in range(0, total.shape[-1], _BAND):
        band = slice(start, start + _BAND)
        add_product(total[..., band, start:], rows[..., band].mT, rows[..., start:])


def add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    return total.addmm_(left, right, alpha=alpha) if total.ndim == 2 else total.baddbmm_(left, right, alpha=alpha)


def mirror(total: Tensor) -> Tensor:
    """Copies the upper half to the lower one. It goes by bands, since a CPU transposes a large matrix slowly."""
    for start in range(0, total.shape[-1], _BAND):
        band = slice(start, start + _BAND)
        total[..., band.stop :, band] = total[..., band, band.stop :].mT
        corner = total[..., band, band]
        corner.triu_().add_(corner.triu(1).mT)
    return total


def take_rows(matrix: Tensor, rows: Tensor) -> Tensor:
    """Selects rows without `take_along_dim`, whose index for every element would be twice as large as the matrix."""
    if matrix.ndim == 2:
        return matrix.index_select(0, rows)
    return matrix[torch.arange(len(matrix), device=rows.device)[:, None], rows]


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def token_scales(*states: Tensor, valid: Tensor | None = None, evens: bool = False) -> Tensor:
    """Returns [..., tokens, 1] factors that cap each token's norm in `states` at a few times the median norm.

    A token that is not `valid` gets 0. Attention sinks have activations hundreds of times the other tokens', and the
    next normalization layer divides that out again. Uncapped, their errors can draw the fit away from every other
    token.

    With `evens`, the tokens that aren't capped are scaled to the median norm, by a factor of at most `_TOKEN_RANGE`.
    That suits a layer whose output is normalized before it reaches the residual stream, since the loss then depends on
    the layer's relative errors.
    """
    sizes = torch.stack([torch.linalg.vector_norm(state, dim=-1, dtype=torch.float32) for state in states])
    valid = torch.ones_like(sizes[0], dtype=torch.bool) if valid is None else valid
    middle = (valid.sum(-1, keepdim=True) - 1).clamp_min(0) // 2
    medians = sizes.where(valid, torch.inf).sort(-1).values.take_along_dim(middle[None], -1)
    relative = torch.where(medians > 0, sizes / medians, 1.0).amax(0)
    evening = 1 / relative.clamp(1 / _TOKEN_RANGE, _TOKEN_RANGE) if evens else torch.ones_like(relative)
    factors = evening * _TOKEN_RANGE / (evening * relative).clamp_min(_TOKEN_RANGE)
    return (factors * valid)[..., None]


def _damped_cholesky(hessian: Tensor, damping: float, tokens: Tokens) -> Tensor:
    """Returns the lower Cholesky factor of the damped Hessian. It overwrites `hessian`.

    Fewer tokens per column mean more damping: the small eigenvalues are then noise, which compensation would overfit.
    """
    shrinkage = SHRINKAGE * hessian.shape[-1] / (tokens + 1)
    shrinkage = (
        shrinkage.clamp_max(_MOST_SHRINKAGE) if isinstance(shrinkage, Tensor) else min(shrinkage, _MOST_SHRINKAGE)
    )
    variances = diagonal(hessian).clone()
    mean = variances.mean(-1, keepdim=True)
    floor = torch.maximum((0.01 + shrinkage) * variances.median(-1, keepdim=True).values, 1e-6 * mean) + (mean == 0)
    diagonal(hessian).add_(damping * variances + floor)
    return cholesky(hessian)


def upper_factor(
    hessian: Tensor, damping: float, tokens: Tokens = math.inf, run: int = 1, keeps_runs: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns the act-order permutation, and the upper triangular R with R·Rᵀ = the damped Hessian in that order.

    Act-order sorts columns by falling variance. Each `run` of neighbouring columns moves as a whole. With `keeps_runs`
    the columns within a run keep their order; otherwise they are sorted too.
    """
    variances = diagonal(hessian).unflatten(-1, (-1, run))
    runs = variances.sum(-1).argsort(dim=-1, stable=True)[..., None]
    within = torch.arange(run - 1, -1, -1, device=hessian.device)
    within = within if keeps_runs else variances.take_along_dim(runs, -2).argsort(dim=-1, stable=True)
    rising = (run * runs + within).flatten(-2)
    lower = _damped_cholesky(
        take_rows(hessian, rising).gather(-1, rising.unsqueeze(-2).expand_as(hessian)), damping, tokens
    )
    return rising.flip(-1), lower.flip(-2, -1)


@dataclass(frozen=True)
class Compensation:
    """How the error of each column is handed to the columns rounded after it."""

    order: Tensor  # columns in the order of rounding
    shares: Tensor  # [j, i] is how much of column i's error column j takes on; i and j are places in `order`
    variances: Tensor  # each column's input variance that later columns can't absorb, by its place in `order`

    @cached_property
    def importance(self) -> Tensor:
        """`variances` in the columns' original order."""
        return self.variances.gather(-1, self.order.argsort(-1))

    def __getitem__(self, batch: int | slice | Tensor) -> "Compensation":
        return Compensation(self.order[batch], self.shares[batch], self.variances[batch])

    def within(self, places: slice) -> "Compensation":
        """Returns the compensation among the columns at these places in `order`."""
        return Compensation(self.order[..., places], self.shares[..., places, places], self.variances[..., places])

    def for_vectors(self, size: int) -> "Compensation":
        """Returns the compensation for columns that are rounded `size` at a time.

        Columns that are rounded at once can't compensate for each other.
        """
        if size == 1:
            return self

        def within_vectors(shares: Tensor) -> Tensor:
            """Views [..., vectors, size, columns] as the shares among each vector's own columns."""
            return shares.unflatten(-1, (-1, size)).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)

        by_vector = self.shares.unflatten(-2, (-1, size))
        within = within_vectors(by_vector) + torch.eye(size, device=by_vector.device)
        shares = torch.linalg.solve_triangular(within, by_vector, upper=False)
        within_vectors(shares).zero_()
        # Of the Hessian that is left within a vector, only the diagonal is kept. Once later columns have compensated
        # for them, neighbouring columns are hardly correlated.
        left = within.mT @ (self.variances.unflatten(-1, (-1, size, 1)) * within)
        return Compensation(self.order, shares.flatten(-3, -2), diagonal(left).flatten(-2))


def plan_compensation(hessian: Tensor, schemes: Iterable[Scheme], tokens: Tokens = math.inf) -> Compensation:
    """Returns one `Compensation` that suits all `schemes`.

    Its order keeps together the columns of each codebook vector, and those of each group if a scheme is rounded group
    by group.
    """
    schemes = list(schemes)
    runs = {scheme.group_size for scheme in schemes if scheme.fits_late or scheme.is_searched}
    runs |= {scheme.vector for scheme in schemes if scheme.vector > 1}
    has_vectors = any(scheme.vector > 1 for scheme in schemes)
    keeps_runs = has_vectors or len(runs) > 1
    return compensation_of(*upper_factor(hessian, ROUNDING_DAMPING, tokens, max(runs, default=1), keeps_runs))


def compensation_of(order: Tensor, factor: Tensor) -> Compensation:
    """Builds a `Compensation` from the result of `upper_factor`, and overwrites `factor`.

    That factor is the inverse of the one in the GPTQ paper, and gives the same codes without inverting anything.
    """
    pivots = diagonal(factor).clone()
    shares = factor.div_(pivots.unsqueeze(-2)).triu_(1).mT.contiguous()
    return Compensation(order, shares, pivots.square())


def unabsorbed_share(hessian: Tensor, tokens: Tokens = math.inf) -> Tensor:
    """Returns, for each channel, the share of its rounding error's cost that is left after error compensation."""
    order, factor = upper_factor(hessian, ROUNDING_DAMPING, tokens)
    left = diagonal(factor).square().gather(-1, order.argsort(-1))
    return (left / diagonal(hessian).clamp_min(1e-30)).clamp_max(_MOST_DISCOUNT)


def unabsorbed_energy(hessian: Tensor, unseen: Tensor, tokens: Tokens = math.inf) -> tuple[Tensor, Tensor]:
    """Returns a row's squared output error after compensation, for independent rounding errors of variance 1.

    The first result is summed over the inputs that `hessian` was summed over, and the second over the held-out inputs
    in `unseen`. Without compensation, each would be the sum of the squares of those inputs.
    """
    order, factor = upper_factor(hessian, ROUNDING_DAMPING, tokens)
    pivots = diagonal(factor)

    def energy(columns: Tensor) -> Tensor:
        solved = solve(factor, columns, upper=True)
        return solved.mul_(pivots[..., None]).square_().sum((-2, -1))

    # The squared pivots include the damping, which is no real error. A trace estimate with random signs finds the
    # damping's part of their sum without inverting the factor.
    damping = (torch.linalg.vector_norm(factor, dim=-1).square() - diagonal(hessian).gather(-1, order)).clamp_min(0)
    signs = torch.randint(2, (order.shape[-1], _TRACE_PROBES), generator=torch.Generator().manual_seed(0)) * 2 - 1
    of_damping = energy(damping.sqrt()[..., None] * signs.to(damping)) / _TRACE_PROBES
    return (pivots.square().sum(-1) - of_damping).clamp_min(0), energy(take_rows(unseen.mT, order))


def calibrate_asymmetrically(weight: Tensor, hessian: Tensor, drift: Tensor, tokens: Tokens = math.inf) -> Tensor:
    """Shift weights so that, on the quantized model's inputs, they come nearer to the float model's outputs.

    After GPTAQ (Li et al., 2025) and QEP (Arai and Ichikawa, 2025).
    `drift` is (float output − output on quantized inputs)ᵀ · quantized inputs.
    """
    factor = _damped_cholesky(hessian.clone(), ASYMMETRIC_DAMPING, tokens)
    # Not cholesky_solve, which MPS lacks, and which copies the factor.
    shift = solve(factor.mT, solve(factor, drift.mT, upper=False), upper=True).mT
    return shifted(weight, shift.contiguous().mul_(ASYMMETRIC_SHARE))


def shifted(weight: Tensor, shift: Tensor) -> Tensor:
    """Returns weight + shift, with no row moved by more than a share of its own norm. Overwrites `shift`.

    The error in one huge row can be as large as other rows' weights. If those rows compensated for all of it, they
    would grow until inference in fp16 overflows.
    """
    room = _LONGEST_SHIFT * weight.norm(dim=-1, keepdim=True)
    wanted = shift.norm(dim=-1, keepdim=True)
    return shift.mul_(torch.where(wanted > room, room / wanted, 1.0)).add_(weight)
