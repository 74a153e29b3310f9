"""GPTQ's column-by-column steps over one block of columns.

Each step is tiny, so its time goes into the overhead of calls, not into arithmetic.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_mixq.quant.hessian import add_product
from hf_mixq.quant.levels import IQ4_LEVELS, IQ4_NEAREST
from hf_mixq.quant.minifloat import EXPONENT_BITS, Minifloat
from hf_mixq.quant.nearest import choose_params
from hf_mixq.quant.scheme import Grid, Scheme
from hf_mixq.quant.tensors import constants
from hf_mixq.utils import cuda_precision
from hf_mixq.utils.devices import kernel_works

COLUMN_BLOCK = 128
_COLUMN_RUN = 16  # a block is rounded this many columns at a time, so that a step's data fits in a CPU's cache
_MOST_NUMPY_ROWS = 8192  # with more rows, torch's threads save more time than NumPy's cheaper calls do


class Block(NamedTuple):
    targets: Tensor  # the weights to round, as [..., columns, rows] like the tensors of `grid`. They may be overwritten
    shares: Tensor
    scheme: Scheme
    grid: Grid
    variances: Tensor  # [..., columns]; a codebook type weights the errors within a vector by these


Steps = Callable[[Block], tuple[Tensor, Tensor]]


def corrected_runs(targets: Tensor, shares: Tensor, done: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields each run of `size` columns with its targets, less their shares of the earlier columns of `done`.

    The caller writes a run's results to `done` before it takes the next run.
    """
    for start in range(0, targets.shape[-2], size):
        run = slice(start, start + size)
        yield run, targets[..., run, :] - shares[..., run, :start] @ done[..., :start, :]


def round_block(block: Block) -> tuple[Tensor, Tensor]:
    """Returns the codes and their values, from the fastest implementation for the block's device and size."""
    targets = block.targets
    if targets.is_cuda:
        return fastest_steps(block.scheme, targets.device)(block)
    is_small = targets.is_cpu and targets.ndim == 2 and targets.shape[1] <= _MOST_NUMPY_ROWS
    has_numpy_steps = block.scheme.vector == 1 and block.scheme.follows_rule
    return _numpy_steps(block) if is_small and has_numpy_steps else plain_steps(block)


def plain_steps(block: Block) -> tuple[Tensor, Tensor]:
    targets, shares, scheme, grid, variances = block
    rounded = torch.zeros_like(targets)
    if scheme.vector > 1:
        for run, waiting in corrected_runs(targets, shares, rounded, scheme.vector):
            own_grid = tuple(constant[..., run, :] for constant in grid)
            targets[..., run, :], rounded[..., run, :] = scheme.round_vectors(waiting, own_grid, variances[..., run])
        return targets, rounded
    for start in range(0, targets.shape[-2], _COLUMN_RUN):
        run = slice(start, start + _COLUMN_RUN)
        add_product(targets[..., run, :], shares[..., run, :start], rounded[..., :start, :], -1)
        waiting = targets[..., run, :].contiguous()
        done = torch.zeros_like(targets[..., run, :])
        tensors = (waiting, shares[..., run, run], done, *(constant[..., run, :] for constant in grid))
        for column in zip(*(tensor.split(1, -2) for tensor in tensors), strict=True):
            target, column_shares, value = column[:3]
            scheme.round_(target.sub_(column_shares @ done), column[3:], out=value)
        targets[..., run, :] = waiting
        rounded[..., run, :] = done
    return scheme.codes(targets, grid), rounded


def _numpy_steps(block: Block) -> tuple[Tensor, Tensor]:
    """Does what `plain_steps` does, in NumPy, where a call takes a fifth of torch's time."""
    targets = block.targets
    rounded = torch.zeros_like(targets)
    rule = block.scheme.rule(block.grid)
    levels = rule.levels
    table = constants(IQ4_NEAREST, targets.device).numpy()
    arrays: list[Any] = [
        part.numpy() if isinstance(part, Tensor) else np.full(len(targets), part, np.float32)
        for part in (targets, *rule.operands)
    ]
    shares = block.shares.numpy()
    values = rounded.numpy()
    has_offsets = rule.offsets is not None
    for column, (steps, scale, inverse, low, high, offset) in enumerate(zip(*arrays, strict=True)):
        start = column - column % _COLUMN_RUN
        if start < column:
            steps -= shares[column, start:column].dot(values[start:column])
        elif column:
            run = slice(start, start + _COLUMN_RUN)
            add_product(targets[run], block.shares[run, :start], rounded[:start], -1)
        if has_offsets:
            steps -= offset
        steps *= inverse
        np.minimum(np.maximum(steps, low, out=steps), high, out=steps)
        if isinstance(levels, Minifloat):
            large = np.maximum((steps.view(np.int32) & EXPONENT_BITS).view(np.float32), levels.least_normal)
            large *= levels.swamping
            steps += large
            steps -= large
        elif levels is IQ4_LEVELS:
            table.take((2 * steps + 256).astype(np.intp), out=steps, mode="clip")
        else:
            np.rint(steps, out=steps)
        np.multiply(steps, scale, out=values[column])
        if has_offsets:
            values[column] += offset
    return block.scheme.codes(targets, block.grid), rounded


def _kernel(block: Block) -> tuple[Tensor, Tensor]:
    from hf_mixq.quant.steps_triton import fused_steps

    return fused_steps(block)


@functools.cache
@cuda_precision("ieee")  # the plain steps multiply matrices, and in TF32 they would differ from any kernel
def fastest_steps(scheme: Scheme, device: torch.device) -> Steps:
    """Returns the Triton kernel if it matches the plain steps for this scheme, and otherwise the plain steps."""
    works = kernel_works("Triton", lambda: matches_plain_steps(_kernel, scheme, device), "rounding is slower")
    return _kernel if works else plain_steps


def sample_block(scheme: Scheme, device: torch.device, rows: int = 11, columns: int = 24) -> Block:
    seeded = torch.Generator().manual_seed(0)
    weight, shares = (
        torch.randn(2, *shape, generator=seeded).to(device) for shape in ((rows, 256), (columns, columns))
    )
    params = choose_params(weight, scheme)
    vectors = torch.arange(columns, device=device) // scheme.vector
    grid = tuple(constant[..., :1].expand(2, rows, columns).mT.contiguous() for constant in scheme.grid(params))
    targets = weight[..., :columns].mT.contiguous()
    return Block(targets, shares * (vectors[:, None] > vectors) / 8, scheme, grid, shares[..., 0].square() + 0.2)


def matches_plain_steps(steps: Steps, scheme: Scheme, device: torch.device) -> bool:
    """Whether `steps` gives the results of `plain_steps` on a sample block, in all rows but at most one.

    A sum in another order may tip a near tie, which then changes the rest of that row.
    """
    (codes, values), wanted = (way(sample_block(scheme, device)) for way in (steps, plain_steps))
    is_same = (codes == wanted[0]) & values.isclose(wanted[1], 1e-5, 1e-6)
    return bool((~is_same.all(-2)).sum() <= 1)
