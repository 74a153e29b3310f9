"""The 4- and 8-bit numbers that tensor cores multiply, worked out in fp32 so that any device can do it."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

EXPONENT_BITS = 0x7F800000  # the mask for the exponent of an fp32


@dataclass(frozen=True)
class Minifloat:
    """Describes a small float type: a sign bit, then the exponent, then the mantissa. It has no infinity."""

    bits: int
    mantissa: int
    least_normal: float
    largest: float

    @property
    def name(self) -> str:
        return f"FP{self.bits}"

    @property
    def swamping(self) -> float:
        """Adding this to a value in [1, 2) and subtracting it again makes fp32 round the value to this mantissa."""
        return float(1.5 * 2 ** (23 - self.mantissa))

    def _power(self, values: Tensor) -> Tensor:
        """Returns the power of two that sets the spacing at each value."""
        return (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_min_(self.least_normal)

    def round_(self, values: Tensor) -> Tensor:
        """Rounds in place to the nearest value of this type. Ties go to the even code."""
        large = self._power(values.clamp_(-self.largest, self.largest)).mul_(self.swamping)
        return values.add_(large).sub_(large)

    def codes(self, values: Tensor) -> Tensor:
        """Returns the bit patterns of values that are already rounded to this type."""
        power = self._power(values)
        octaves = (power / self.least_normal).view(torch.int32).bitwise_right_shift_(23).sub_(127)
        return (values.abs() / power + octaves) * 2**self.mantissa + (values < 0) * 2 ** (self.bits - 1)

    def values(self, codes: Tensor) -> Tensor:
        return _table(self, codes.device).index_select(0, codes.int().flatten()).view(codes.shape)


@dataclass(frozen=True)
class Int8(Minifloat):
    """An 8-bit integer with the interface of a `Minifloat`. Its codes are two's complement."""

    @property
    def name(self) -> str:
        return "INT8"

    def round_(self, values: Tensor) -> Tensor:
        return values.clamp_(-128, 127).round_()

    def codes(self, values: Tensor) -> Tensor:
        return values.remainder(256)

    def values(self, codes: Tensor) -> Tensor:
        return (codes.float() + 128).remainder_(256).sub_(128)


@functools.cache
def _table(kind: Minifloat, device: torch.device) -> Tensor:
    steps = 2**kind.mantissa
    fields = (divmod(code, steps) for code in range(2 ** (kind.bits - 1)))
    sizes = [kind.least_normal * 2 ** max(octave - 1, 0) * ((octave > 0) + rest / steps) for octave, rest in fields]
    sizes = [size if size <= kind.largest else torch.nan for size in sizes]
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float32, device="cpu").to(device)


def power_of_two(values: Tensor) -> Tensor:
    """Rounds each fp32 magnitude down to a power of two, but not below fp32's least normal number."""
    return (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_min(2.0**-126)


FP4 = Minifloat(4, 1, 1.0, 6.0)  # E2M1
FP8 = Minifloat(8, 3, 2.0**-6, 448.0)  # E4M3
INT8 = Int8(8, 7, 128.0, 127.5)  # `largest` is 127.5, so a scale maps the largest magnitude to half of the 255 steps
