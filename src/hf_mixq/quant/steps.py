"""GPTQ's column-by-column steps over one block of columns.

Each step is tiny, so its time goes into the overhead of calls, not into arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_mixq.quant.hessian import add_product
from hf_mixq.quant.minifloat import EXPONENT_BITS
from hf_mixq.quant.nearest import choose_params
from hf_mixq.quant.scheme import Grid, Rule, Scheme
from hf_mixq.spec import first_line, warn
from hf_mixq.utils import cuda_precision

COLUMN_BLOCK = 128
_COLUMN_RUN = 16  # a block is rounded this many columns at a time, so that a step's data fits in a CPU's cache
_MOST_NUMPY_ROWS = 8192  # with more rows, torch's threads save more time than NumPy's cheaper calls do


class Block(NamedTuple):
    targets: Tensor  # the weights to round, as [..., columns, rows] like the tensors of `grid`. They may be overwritten
    shares: Tensor
    scheme: Scheme
    grid: Grid
    # For a codebook type, a small Hessian for each vector of columns that is rounded at once.
    # The shape is [..., vectors, vector size, vector size].
    metrics: Tensor | None = None


Steps = Callable[[Block], tuple[Tensor, Tensor]]


def round_block(block: Block) -> tuple[Tensor, Tensor]:
    """Returns the codes and their values, from the fastest implementation for the block's device and size."""
    targets = block.targets
    if targets.is_cuda:
        return fastest_steps(block.scheme, targets.device)(block)
    is_small = targets.is_cpu and targets.ndim == 2 and targets.shape[1] <= _MOST_NUMPY_ROWS
    rule = block.scheme.rule(block.grid) if is_small and block.metrics is None else None
    return plain_steps(block) if rule is None else _numpy_steps(block, rule)


def plain_steps(block: Block) -> tuple[Tensor, Tensor]:
    targets, shares, scheme, grid, metrics = block
    rounded = torch.zeros_like(targets)
    if metrics is not None:
        for start, metric in zip(range(0, targets.shape[-2], scheme.vector), metrics.unbind(-3), strict=True):
            vector = slice(start, start + scheme.vector)
            waiting = targets[..., vector, :] - shares[..., vector, :start] @ rounded[..., :start, :]
            constants = tuple(constant[..., vector, :] for constant in grid)
            targets[..., vector, :], rounded[..., vector, :] = scheme.round_vectors(waiting, constants, metric)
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


def _numpy_steps(block: Block, rule: Rule) -> tuple[Tensor, Tensor]:
    """Does what `plain_steps` does, in NumPy, where a call takes a fifth of torch's time."""
    targets = block.targets
    rounded = torch.zeros_like(targets)
    element = rule.element
    lowest, highest = (-element.largest, element.largest) if element else (rule.lowest, rule.highest)
    table = None if rule.table is None else rule.table.numpy()
    if table is not None:
        lowest = -len(table) / 4
        highest = len(table) / 4 - 0.5
    parts = (targets, rule.scales, rule.inverse, lowest, highest, 0 if rule.offsets is None else rule.offsets)
    arrays: list[Any] = [
        part.numpy() if isinstance(part, Tensor) else np.full(len(targets), part, np.float32) for part in parts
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
        if element:
            large = np.maximum((steps.view(np.int32) & EXPONENT_BITS).view(np.float32), element.least_normal)
            large *= element.swamping
            steps += large
            steps -= large
        elif table is None:
            np.rint(steps, out=steps)
        else:
            table.take((2 * steps + len(table) // 2).astype(np.intp), out=steps, mode="clip")
        np.multiply(steps, scale, out=values[column])
        if has_offsets:
            values[column] += offset
    return block.scheme.codes(targets, block.grid), rounded


@functools.cache
def fastest_steps(scheme: Scheme, device: torch.device) -> Steps:
    """Returns the Triton kernel if it matches the plain steps for this scheme, and otherwise the plain steps."""
    try:
        from hf_mixq.quant.steps_triton import fused_steps

        with cuda_precision("ieee"):  # the plain steps multiply matrices, and in TF32 they would differ from any kernel
            if matches_plain_steps(fused_steps, scheme, device):
                return fused_steps
        cause = "its results differ"
    except Exception as error:  # Triton can fail at import, while compiling or at launch, each in its own way
        cause = first_line(error)
    warn(f"Triton is unusable ({cause}), so rounding is slower. It needs Linux and a C compiler.")
    return plain_steps


def sample_block(scheme: Scheme, device: torch.device, rows: int = 11, columns: int = 24) -> Block:
    seeded = torch.Generator().manual_seed(0)
    weight, shares = (
        torch.randn(2, *shape, generator=seeded).to(device) for shape in ((rows, 256), (columns, columns))
    )
    params = choose_params(weight, scheme)
    vectors = torch.arange(columns, device=device) // scheme.vector
    grid = tuple(constant[..., :1].expand(2, rows, columns).mT.contiguous() for constant in scheme.grid(params))
    metrics = shares[..., 0].square().add(0.2).view(2, -1, scheme.vector).diag_embed() if scheme.vector > 1 else None
    return Block(
        weight[..., :columns].mT.contiguous(), shares * (vectors[:, None] > vectors) / 8, scheme, grid, metrics
    )


def matches_plain_steps(steps: Steps, scheme: Scheme, device: torch.device) -> bool:
    """Whether `steps` gives the results of `plain_steps` on a sample block, in all rows but at most one.

    A sum in another order may tip a near tie, which then changes the rest of that row.
    """
    (codes, values), wanted = (way(sample_block(scheme, device)) for way in (steps, plain_steps))
    is_same = (codes == wanted[0]) & values.isclose(wanted[1], 1e-5, 1e-6)
    return bool((~is_same.all(-2)).sum() <= 1)
