"""A type's levels are the numbers that its scales multiply. A code is the unsigned number that stands for a level."""

from dataclasses import dataclass

from torch import Tensor

from hf_mixq.quant.tensors import constants, look_up

IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Entry i of the next two tables is for values from i/2 − 128 to i/2 − 127.5. A lookup is faster than a search.
IQ4_NEAREST = tuple(min(IQ4_TABLE, key=lambda level: abs(i / 2 - 127.75 - level)) for i in range(512))
IQ4_CODES = tuple(map(IQ4_TABLE.index, IQ4_NEAREST))


@dataclass(frozen=True)
class Levels:
    """The whole numbers between two limits, which may be tensors. Subclasses have other levels between their limits."""

    lowest: Tensor | float
    highest: Tensor | float

    def round_(self, steps: Tensor) -> Tensor:
        """Returns the nearest levels, and overwrites `steps`."""
        return steps.round_().clamp_(self.lowest, self.highest)  # type: ignore[arg-type]

    def codes(self, levels: Tensor) -> Tensor:
        return levels - self.lowest

    def values(self, codes: Tensor) -> Tensor:
        """Returns the levels that fp32 codes stand for, and may overwrite the codes."""
        return codes.add_(self.lowest)


def integers(bits: float, is_signed: bool) -> Levels:
    count = 2 ** int(bits)
    return Levels(-count // 2, count // 2 - 1) if is_signed else Levels(0, count - 1)


class Iq4Levels(Levels):
    """The uneven levels of llama.cpp's IQ4_NL and IQ4_XS."""

    def round_(self, steps: Tensor) -> Tensor:
        return _by_half_step(IQ4_NEAREST, steps)

    def codes(self, levels: Tensor) -> Tensor:
        return _by_half_step(IQ4_CODES, levels.clone())

    def values(self, codes: Tensor) -> Tensor:
        return look_up(constants(IQ4_TABLE, codes.device), codes)


def _by_half_step(table: tuple[int, ...], steps: Tensor) -> Tensor:
    """Returns each value's entry in `table`, and overwrites `steps`."""
    return look_up(constants(table, steps.device), steps.mul_(2).add_(256).clamp_(0, 511))


IQ4_LEVELS = Iq4Levels(-128, 127.5)
