"""The 4- and 8-bit numbers that tensor cores multiply, worked out in fp32 so that any device can do it."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.levels import Levels
from hf_mixq.quant.tensors import look_up

EXPONENT_BITS = 0x7F800000  # the mask for the exponent of an fp32


@dataclass(frozen=True)
class Minifloat(Levels):
    """Describes a small float type: a sign bit, then the exponent, then the mantissa. It has no infinity."""

    highest: float
    bits: int
    mantissa: int
    least_normal: float

    @property
    def largest(self) -> float:
        return self.highest

    @property
    def swamping(self) -> float:
        """Adding this to a value in [1, 2) and subtracting it again makes fp32 round the value to this mantissa."""
        return float(1.5 * 2 ** (23 - self.mantissa))

    def _power(self, values: Tensor) -> Tensor:
        """Returns the power of two that sets the spacing at each value."""
        return (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_min_(self.least_normal)

    def round_(self, values: Tensor) -> Tensor:
        """Rounds in place to the nearest value of this type. Ties go to the even code."""
        large = self._power(values.clamp_(-self.highest, self.highest)).mul_(self.swamping)
        return values.add_(large).sub_(large)

    def codes(self, values: Tensor) -> Tensor:
        """Returns the bit patterns of values that are already rounded to this type."""
        power = self._power(values)
        octaves = (power / self.least_normal).view(torch.int32).bitwise_right_shift_(23).sub_(127)
        return (values.abs() / power + octaves) * 2**self.mantissa + (values < 0) * 2 ** (self.bits - 1)

    def values(self, codes: Tensor) -> Tensor:
        return look_up(_table(self.bits, codes.device), codes)


class Int8(Levels):
    """An 8-bit integer, whose codes are two's complement."""

    bits = 8
    largest = 127.5  # a scale maps the largest magnitude to this, which is half of the 255 steps

    def codes(self, levels: Tensor) -> Tensor:
        return levels.remainder(256)

    def values(self, codes: Tensor) -> Tensor:
        return (codes.float() + 128).remainder_(256).sub_(128)


@functools.cache
def _table(bits: int, device: torch.device) -> Tensor:
    """Returns the value of each code of FP4 or of FP8."""
    if bits == 4:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=device)
        return torch.cat([sizes, -sizes])
    # The host converts them, since not every device has the dtype.
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().to(device)


def power_of_two(values: Tensor) -> Tensor:
    """Rounds each fp32 magnitude down to a power of two, but not below fp32's least normal number."""
    return (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_min(2.0**-126)


FP4 = Minifloat(-6.0, 6.0, bits=4, mantissa=1, least_normal=1.0)  # E2M1
FP8 = Minifloat(-448.0, 448.0, bits=8, mantissa=3, least_normal=2.0**-6)  # E4M3
INT8 = Int8(-128, 127)
