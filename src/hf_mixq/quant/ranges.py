"""Records how large a layer's activations get, and tells whether they are too large for fp16."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hf_mixq.quant.scheme import FP16_MAX

SUMMED_INPUTS = 32  # llama.cpp's kernels for several types keep the sum of this many inputs in fp16
# Other text may give larger activations than the calibration text, by these factors.
_ROOM_IN_KERNELS = 1.5  # small, since barring a type raises the KL, or fails a run that asked for that type
_ROOM_IN_LOADERS = 4  # large, since running in bfloat16 costs next to nothing


class ActivationRange(NamedTuple):
    """The largest magnitudes on the calibration text."""

    inputs: float
    input_sums: float
    outputs: float


Ranges = Mapping[str, ActivationRange]  # by module


def overflows_fp16(magnitude: float) -> bool:
    """Whether a kernel that keeps this value in fp16 is unsafe."""
    return _ROOM_IN_KERNELS * magnitude > FP16_MAX


def large_ranges(ranges: Ranges) -> Ranges:
    """Returns the ranges that come so near to fp16's limit that they may bar a type, or running the model in fp16."""
    return {name: peaks for name, peaks in ranges.items() if _ROOM_IN_LOADERS * max(peaks) > FP16_MAX}


def needs_bfloat16(ranges: Ranges) -> bool:
    """Whether it is unsafe to run the whole model in fp16."""
    return any(_ROOM_IN_LOADERS * max(peaks.inputs, peaks.outputs) > FP16_MAX for peaks in ranges.values())


def widest(*several: Mapping[str, Sequence[float]]) -> dict[str, ActivationRange]:
    """Merges the ranges from several texts, keeping the largest of each magnitude."""
    merged: dict[str, ActivationRange] = {}
    for ranges in several:
        for name, peaks in ranges.items():
            merged[name] = ActivationRange(*map(max, peaks, merged.get(name, peaks)))
    return merged
