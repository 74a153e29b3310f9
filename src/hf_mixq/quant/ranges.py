"""How large a layer's activations get, and what that rules out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hf_mixq.quant.scheme import FP16_MAX

SUMMED_INPUTS = 32  # llama.cpp's kernels for several types keep the sum of so many inputs in fp16
_ROOM = 1.25  # for other text, and for what rounding the weights adds


class ActivationRange(NamedTuple):
    """The largest magnitudes on the calibration text."""

    inputs: float
    input_sums: float
    outputs: float


Ranges = Mapping[str, ActivationRange]  # by module


def overflows_fp16(magnitude: float) -> bool:
    return _ROOM * magnitude > FP16_MAX


def largest_activation(ranges: Ranges) -> float:
    return max((max(found.inputs, found.outputs) for found in ranges.values()), default=0.0)


def widest(*several: Mapping[str, Sequence[float]]) -> dict[str, ActivationRange]:
    """The ranges over several texts."""
    merged: dict[str, ActivationRange] = {}
    for ranges in several:
        for name, found in ranges.items():
            merged[name] = ActivationRange(*map(max, found, merged.get(name, found)))
    return merged
