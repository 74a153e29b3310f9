"""llama.cpp's codebook types. Each 4 or 8 neighbouring weights are one entry of a fixed grid, times a group's scale.

A group's scale is an odd multiple of an fp16 factor that its super-block shares, which the code calls the unit. In IQ2
and IQ3 the entries hold magnitudes, and signs are stored apart. In IQ1 they hold −1, 0 and 1, shifted by ±⅛. A weight's
code is the index of its level, plus the count of levels if its sign or shift is negative.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mixq.quant.scheme import Grid, Params, Scheme, as_fp16, piece_size
from hf_mixq.quant.tensors import best_of, look_up, reciprocal, steps_like
from hf_mixq.quant.types.ggml import SCALAR_TYPES, SUPER_BLOCK, times_units
from hf_mixq.quant.types.ggml_blocks import BlockType
from hf_mixq.utils.devices import kernel_works

SHIFT = 1 / 8
# A group's RMS is weighted by its columns' importance to this power. At full power, one important weight would set the
# scale, and all the others would be clipped.
_SIZE_POWER = 0.4
# For each number of bits, the factors on `Codebook.typical` that give the first scales to try for a group.
_STARTS: dict[float, tuple[float, ...]] = {1: (1.05,), 2: (0.95, 1.15), 3: (0.9, 1.05, 1.2)}
# Fitted scales are multiplied by this. Error compensation spreads the weights out, and rounding to the nearest entries
# tends to shrink the layer's output.
_WIDENING = 1.02


class Tables(NamedTuple):
    levels: Tensor  # uint8 [entries, weights in an entry]: the index of each weight's level
    entries: Tensor  # the reverse lookup: an entry's index, by its level indices read as the digits of one number
    values: Tensor  # the value of each code, before it is scaled
    terms: Tensor  # [2 × weights in an entry, entries]: each entry's squares, and −2 times its values
    grid: Tensor  # [entries, weights in an entry]: each entry's values


@functools.cache
def tables(name: str, device: torch.device) -> Tables:
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    grid = torch.tensor(kind.grid[0, 0], device="cpu")
    steps = torch.tensor(kind.grid_map, device="cpu").float()
    levels = torch.searchsorted(steps, grid)
    entries = torch.zeros(len(steps) ** grid.shape[1], dtype=torch.int32, device="cpu")
    entries[_as_digits(levels, len(steps))] = torch.arange(len(grid), dtype=torch.int32, device="cpu")
    values = torch.cat([steps + SHIFT, steps - SHIFT] if steps[0] < 0 else [steps, -steps])
    on_host = (levels.to(torch.uint8), entries, values, torch.cat([grid.square(), -2 * grid], 1).T, grid)
    return Tables(*(table.contiguous().to(device) for table in on_host))


def _as_digits(levels: Tensor, base: int) -> Tensor:
    return (levels.int() * base ** torch.arange(levels.shape[-1], dtype=torch.int32, device=levels.device)).sum(-1)


def plain_nearest(steps: Tensor, weights: Tensor, book: Tables) -> Tensor:
    """Returns the index of the entry with the least weighted error for each row, from a product, a piece at a time."""
    factors = torch.cat([weights, weights * steps], 1)
    return torch.cat([(piece @ book.terms).argmin(-1) for piece in factors.split(piece_size(steps) // len(book.grid))])


def compiled_nearest(steps: Tensor, weights: Tensor, book: Tables) -> Tensor:
    from hf_mixq.quant.types.codebook_numba import nearest_entries

    return nearest_entries(steps, weights, book.grid)


@functools.cache
def _has_compiled_search() -> bool:
    book = tables("IQ3_XXS", torch.device("cpu"))
    places = torch.arange(len(book.grid), device="cpu")
    return kernel_works(
        "Numba",
        lambda: compiled_nearest(book.grid, torch.ones_like(book.grid), book).equal(places),
        "IQ types are slower",
    )


@dataclass(frozen=True, kw_only=True)
class Codebook(BlockType):
    """Its parameters are an fp16 factor for each super-block (the unit), and an integer for each group (the multiple).

    In IQ1_S, 8 is added to a group's multiple if the group's levels are shifted down by ⅛ instead of up.
    """

    step: float  # a group's scale is its super-block's fp16 factor × step × (2 × the group's integer + 1)
    typical: float  # the usual root mean square of a group's weights, once they are divided by their best scale
    has_even_signs: bool = False  # whether 8 weights store only 7 signs; the eighth makes the count of negatives even

    block = SUPER_BLOCK
    trainable = 1

    @property
    def vector(self) -> int:  # type: ignore[override]
        return 8 if self.has_even_signs else self.entry

    @property
    def precision(self) -> float:
        return 8 * self.block_bytes / SUPER_BLOCK - 0.25

    @property
    def level_count(self) -> int:
        import gguf

        return len(getattr(gguf.quants, self.name).grid_map)

    @property
    def _is_ternary(self) -> bool:
        return self.bits == 1

    @property
    def _shifts_groups(self) -> bool:
        return self.name == "IQ1_S"

    def split_codes(self, codes: Tensor) -> dict[str, Tensor]:
        levels = (codes % self.level_count).unflatten(-1, (-1, self.entry))
        entries = tables(self.name, codes.device).entries[_as_digits(levels, self.level_count)]
        return {"q": (entries & 255).byte(), "high": (entries >> 8).byte(), "sign": codes // self.level_count}

    def joined_codes(self, values: Mapping[str, Tensor]) -> Tensor:
        entries = values["q"].int()
        if "high" in values:
            entries += values["high"].int() << 8
        if self._shifts_groups:
            signs = (values["s"] >> 3).repeat_interleave(self.group_size, -1)
        elif self._is_ternary:  # only the first weight of an entry stores the sign of its shift
            signs = values["sign"][..., ::8].repeat_interleave(8, -1)
        else:
            signs = values["sign"]
        if self.has_even_signs:
            signs[..., 7::8] = signs.unflatten(-1, (-1, 8)).sum(-1, dtype=torch.uint8) & 1
        return self._levels_of(entries).view_as(signs) + signs * self.level_count

    def _levels_of(self, entries: Tensor) -> Tensor:
        return tables(self.name, entries.device).levels.index_select(0, entries.flatten())

    def _search(self, steps: Tensor, emphasis: Tensor) -> Tensor:
        """Returns the levels of the entries with the least weighted error. The last axis holds whole entries."""
        weights = emphasis.expand_as(steps).reshape(-1, self.entry)
        weights = weights / weights.amax(-1, keepdim=True).clamp_min(1e-30)
        nearest = compiled_nearest if steps.is_cpu and _has_compiled_search() else plain_nearest
        entries = nearest(steps.reshape(-1, self.entry), weights, tables(self.name, steps.device))
        return self._levels_of(entries).view(steps.shape)

    def _codes(self, steps: Tensor, emphasis: Tensor, is_lowered: Tensor | None = None) -> Tensor:
        """Returns the codes for weights divided by their scale. In IQ1, `is_lowered` fixes the sign of the shift."""
        if is_lowered is not None:
            return self._search(steps - SHIFT + 2 * SHIFT * is_lowered, emphasis) + 3 * is_lowered.to(torch.uint8)
        if self._is_ternary:
            return self._better_shift(steps, emphasis)
        is_negative = steps < 0
        if self.has_even_signs:  # 8 weights need an even count of negatives, so flip the cheapest sign if it is odd
            signs = is_negative.unflatten(-1, (-1, 8))
            costs = (steps.abs() * emphasis).unflatten(-1, (-1, 8))
            cheapest = costs.argmin(-1, keepdim=True) == torch.arange(8, device=steps.device)
            is_negative = (signs ^ (cheapest & (signs.sum(-1, keepdim=True) % 2 == 1))).flatten(-2)
        levels = self._search(steps.where(~is_negative, -steps), emphasis)
        return levels + is_negative.to(torch.uint8) * self.level_count

    def _better_shift(self, steps: Tensor, emphasis: Tensor) -> Tensor:
        """Returns IQ1_M's codes. Each entry takes the shift, +⅛ or −⅛, that gives it less error."""
        both = [self._codes(steps, emphasis, torch.full_like(steps, shift)) for shift in (0, 1)]
        squares = ((self._values(codes) - steps).square_() * emphasis for codes in both)
        raised, lowered = (errors.unflatten(-1, (-1, self.entry)).sum(-1) for errors in squares)
        return both[0].where((raised <= lowered).repeat_interleave(self.entry, -1), both[1])

    def _values(self, codes: Tensor) -> Tensor:
        return look_up(tables(self.name, codes.device).values, codes)

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        """Tries a few scales based on each group's RMS, and refits each by least squares to the entries it selects."""
        groups = groups.float()
        emphasis = torch.ones_like(groups[..., :1, :, :]) if emphasis is None else emphasis
        share = emphasis.pow(_SIZE_POWER)
        size = ((groups.square() * share).sum(-1, keepdim=True) / share.sum(-1, keepdim=True)).sqrt_()
        steps = groups * reciprocal(size)
        tries = []
        is_lowered = ((groups * emphasis).sum(-1, keepdim=True) < 0).float() if self._is_ternary else None
        for start in _STARTS[self.bits]:
            values = self._values(self._codes(steps * (self.typical * start), emphasis, is_lowered))
            overlap, energy = ((values * emphasis * other).sum(-1) for other in (steps, values))
            scale = overlap.clamp_min_(0) / energy
            tries.append((overlap * scale, scale))
        (best,) = best_of(tries)
        scales = (_WIDENING * best * size[..., 0]).unflatten(-1, (-1, SUPER_BLOCK // self.group_size))
        unit = as_fp16(scales.amax(-1, keepdim=True) / (self.step * (2 * self._most + 1)))
        odd = scales * reciprocal(unit.float()[..., None] * self.step)
        multiples = ((odd - 1) / 2).round_().clamp_(0, self._most).flatten(-2)
        if is_lowered is not None and self._shifts_groups:
            multiples += 8 * is_lowered[..., 0]
        return unit, multiples.to(torch.int8)

    def nearby(self, params: Params) -> Params:
        unit, stored = params
        multiple = stored & self._most
        multiples = (multiple + steps_like(multiple, (0, -1, 1))).clamp_(0, self._most).to(torch.int8)
        return unit.expand_as(multiples), multiples + (stored - multiple)

    @property
    def _most(self) -> int:
        return 7 if self._is_ternary else 15

    def group_scales(self, params: Params) -> Grid:
        """Returns each group's scale and, in IQ1_S, whether its levels are shifted down."""
        unit, multiples = params
        odd = 2 * (multiples & self._most).float() + 1
        scales = times_units(odd, unit.float() * self.step, self.group_size)
        return (scales, (multiples >> 3).float()) if self._shifts_groups else (scales,)

    def nearest_codes(self, groups: Tensor, grid: Grid, emphasis: Tensor | None) -> Tensor:
        emphasis = torch.ones_like(groups[..., :1, :, :]) if emphasis is None else emphasis
        return self._codes(groups * grid[1], emphasis, *grid[2:])

    def round_vectors(self, weights: Tensor, grid: Grid, emphasis: Tensor) -> tuple[Tensor, Tensor]:
        by_row = tuple(constant.mT for constant in grid)
        codes = self.nearest_codes(weights.mT, by_row, emphasis.unsqueeze(-2)).mT
        return codes, self._values(codes) * grid[0]

    def values(self, codes: Tensor, params: Params) -> Tensor:
        return self._values(codes) * self.group_scales(params)[0][..., None]


TYPES = (
    Codebook(1, 32, name="IQ1_S", block_bytes=50, entry=8, step=1, typical=0.75),
    Codebook(1, 16, name="IQ1_M", block_bytes=56, entry=8, step=1, typical=0.75),
    Codebook(2, 32, name="IQ2_XXS", block_bytes=66, entry=8, step=1 / 8, typical=22, has_even_signs=True),
    Codebook(2, 16, name="IQ2_XS", block_bytes=74, entry=8, step=1 / 8, typical=22, has_even_signs=True),
    Codebook(2, 16, name="IQ2_S", block_bytes=82, entry=8, step=1 / 8, typical=22),
    Codebook(3, 32, name="IQ3_XXS", block_bytes=98, entry=4, step=1 / 4, typical=26, has_even_signs=True),
    Codebook(3, 32, name="IQ3_S", block_bytes=110, entry=4, step=1, typical=6.5),
)
GGML_TYPES: dict[str, Scheme] = {scheme.name: scheme for scheme in TYPES} | SCALAR_TYPES
