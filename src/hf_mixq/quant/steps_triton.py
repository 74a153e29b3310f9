"""The sequential steps of GPTQ as one GPU launch for a block of columns, not several for each column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mixq.quant.levels import IQ4_LEVELS, IQ4_NEAREST
from hf_mixq.quant.minifloat import Minifloat
from hf_mixq.quant.steps import COLUMN_BLOCK, Block
from hf_mixq.quant.tensors import constants
from hf_mixq.quant.types.codebook import SHIFT, Codebook, tables

_ROWS_A_PROGRAM = 8  # with so few rows, one warp holds their whole block of columns in its registers
_ENTRIES_AT_ONCE = 256

# Triton reads annotations as its own types, so the kernels have none.


@triton.jit(do_not_specialize=["count", "rows"])
def _scalar_steps(  # type: ignore[no-untyped-def]
    targets, shares, rounded, scales, inverse, lowest, highest, offsets, table, count, rows, least_normal, swamping,
    kind: tl.constexpr, most: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    matrix = tl.program_id(1).to(tl.int64)
    columns, mine = tl.arange(0, most), tl.program_id(0) * tile + tl.arange(0, tile)
    real, first = mine < rows, matrix * count * rows + mine
    waiting = tl.load(targets + first[None, :] + columns[:, None] * rows, (columns < count)[:, None] & real[None, :], 0)
    for column in range(count):
        at = first + column * rows
        target = tl.sum(tl.where(columns[:, None] == column, waiting, 0.0), 0)
        scale, second = tl.load(scales + at, real, 0), tl.load(inverse + at, real, 0)
        if kind == "ternary":  # for this kind, `second` is the scale of the negative level, not 1/scale
            level = tl.where(target > scale / 2, 1.0, 0.0) - tl.where(target < -second / 2, 1.0, 0.0)
            value = level * tl.where(level > 0, scale, second)
        else:
            offset = tl.load(offsets + at, real, 0)
            steps = tl.maximum((target - offset) * second, tl.load(lowest + at, real, 0))
            steps = tl.minimum(steps, tl.load(highest + at, real, 0))
            if kind == "table":
                level = tl.load(table + (2 * steps + 256).to(tl.int32))
            elif kind == "float":
                power = (steps.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
                large = tl.maximum(power, least_normal) * swamping
                level = (steps + large) - large
            else:
                level = tl.floor(steps + 0.5)
            value = level * scale + offset
        tl.store(targets + at, level, real)
        tl.store(rounded + at, value, real)
        share = tl.load(shares + (matrix * count + column) * count + columns, columns < count, 0)
        waiting -= share[:, None] * value[None, :]


@triton.jit
def _nearest_entries(  # type: ignore[no-untyped-def]
    steps, weights, grid, entries: tl.constexpr, entry: tl.constexpr, vector: tl.constexpr, chunk: tl.constexpr
):
    """Finds the codebook entries nearest to one vector of weights.

    Returns each weight's index into the flattened table of entries, and the vector's weighted squared error.
    """
    lanes, some = tl.arange(0, vector), tl.arange(0, chunk)
    places, total = lanes % entry, 0.0
    for part in tl.static_range(vector // entry):
        own, least, best = tl.where(lanes // entry == part, weights, 0.0), float("inf"), 0
        for start in range(0, entries, chunk):
            gaps = tl.load(grid + (start + some)[:, None] * entry + (lanes % entry)[None, :]) - steps[None, :]
            errors = tl.sum(gaps * gaps * own[None, :], 1)
            lowest = tl.min(errors, 0)
            best = tl.where(lowest < least, start + tl.argmin(errors, 0), best)
            least = tl.minimum(lowest, least)
        places += tl.where(lanes // entry == part, best * entry, 0)
        total += least
    return places, total


@triton.jit(do_not_specialize=["count", "rows"])
def _vector_steps(  # type: ignore[no-untyped-def]
    targets, shares, rounded, scales, inverse, lowered, emphasis, grid, levels, values, count, rows, level_count, shift,
    kind: tl.constexpr, entries: tl.constexpr, entry: tl.constexpr, vector: tl.constexpr, most: tl.constexpr,
    chunk: tl.constexpr,
):  # fmt: skip
    """Runs GPTQ's steps for a codebook type. Each Triton program rounds one row."""
    matrix, columns, lanes = tl.program_id(1).to(tl.int64), tl.arange(0, most), tl.arange(0, vector)
    first = matrix * count * rows + tl.program_id(0)
    waiting = tl.load(targets + first + columns * rows, columns < count, 0)
    for start in range(0, count, vector):
        at, weights = first + (start + lanes) * rows, tl.load(emphasis + matrix * count + start + lanes)
        target = tl.sum(tl.where(columns[None, :] == (start + lanes)[:, None], waiting[None, :], 0.0), 1)
        steps = target * tl.load(inverse + at)
        if kind == "given shifts":
            is_negative = tl.load(lowered + at) > 0
            places, _ = _nearest_entries(
                steps + tl.where(is_negative, shift, -shift), weights, grid, entries, entry, vector, chunk
            )
        elif kind == "free shifts":
            raised, above = _nearest_entries(steps - shift, weights, grid, entries, entry, vector, chunk)
            dropped, below = _nearest_entries(steps + shift, weights, grid, entries, entry, vector, chunk)
            is_negative = tl.zeros_like(steps) + below < above
            places = tl.where(is_negative, dropped, raised)
        else:
            is_negative = steps < 0
            if kind == "even signs":
                is_odd = tl.sum(is_negative.to(tl.int32), 0) % 2 == 1
                is_negative = is_negative ^ (is_odd & (lanes == tl.argmin(tl.abs(steps) * weights, 0)))
            places, _ = _nearest_entries(
                tl.where(is_negative, -steps, steps), weights, grid, entries, entry, vector, chunk
            )
        codes = tl.load(levels + places).to(tl.int32) + tl.where(is_negative, level_count, 0)
        value = tl.load(values + codes) * tl.load(scales + at)
        tl.store(targets + at, codes.to(tl.float32))
        tl.store(rounded + at, value)
        own = shares + (matrix * count + start + lanes)[:, None] * count + columns[None, :]
        waiting -= tl.sum(tl.load(own, (columns < count)[None, :] & (lanes >= 0)[:, None], 0) * value[:, None], 0)


def fused_steps(block: Block) -> tuple[Tensor, Tensor]:
    scheme = block.scheme
    grid = block.grid
    # The kernels overwrite the targets: with codes if they round vectors, and otherwise with levels.
    targets = block.targets.clone(memory_format=torch.contiguous_format)
    rounded = torch.empty_like(targets)
    count, rows = targets.shape[-2:]
    given = (targets, block.shares.mT.contiguous(), rounded)
    matrices = targets.numel() // (count * rows)

    def spread(*parts: Tensor | float) -> list[Tensor]:
        return [part.contiguous() if isinstance(part, Tensor) else torch.full_like(targets, part) for part in parts]

    with torch.cuda.device_of(targets):
        if isinstance(scheme, Codebook):
            book = tables(scheme.name, targets.device)
            if scheme.bits > 1:
                kind = "even signs" if scheme.has_even_signs else "free signs"
            else:
                kind = "given shifts" if len(grid) > 2 else "free shifts"
            _vector_steps[rows, matrices](
                *given, *spread(*grid[:2], grid[-1], block.variances), book.grid, book.levels, book.values, count, rows,
                scheme.level_count, SHIFT, kind, len(book.grid), scheme.entry, scheme.vector, COLUMN_BLOCK,
                _ENTRIES_AT_ONCE,
            )  # fmt: skip
            return targets, rounded
        rule = scheme.rule(grid)
        kind = "integer" if scheme.follows_rule else "ternary"
        # The kernel takes the same arguments for every kind, though only one kind reads each of the next two.
        table = constants(IQ4_NEAREST, targets.device)
        floats = (0.0, 0.0)
        if isinstance(rule.levels, Minifloat):
            kind = "float"
            floats = (rule.levels.least_normal, rule.levels.swamping)
        elif rule.levels is IQ4_LEVELS:
            kind = "table"
        programs = (triton.cdiv(rows, _ROWS_A_PROGRAM), matrices)
        _scalar_steps[programs](
            *given, *spread(*rule.operands), table, count, rows, *floats, kind, COLUMN_BLOCK, _ROWS_A_PROGRAM,
            num_warps=1,
        )  # fmt: skip
    return scheme.codes(targets, grid), rounded
