"""One block as a rounder gets it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from hf_mixq.quant import Layer, Scheme
from hf_mixq.quant.scheme import Peaks
from hf_mixq.stages.calibration.statistics import Statistics
from hf_mixq.stages.rounding.results import Rounded


@dataclass(frozen=True)
class OpenBlock:
    """Holds a float working copy of a block, with all that is known of it before its layers are rounded."""

    index: int
    module: nn.Module
    layers: Sequence[Layer]  # those to round
    schemes: Mapping[str, Scheme]  # by layer
    statistics: Mapping[str, Statistics]  # by module
    peaks: Mapping[str, Peaks]  # by module
    rounded: Rounded  # at first it has only the changed norms and biases, and the scales of the KV cache

    def input_rounding(self, readers: Iterable[Layer]) -> Callable[[Tensor], Tensor]:
        """Returns what the quantized `readers` will do to their input. They all round it alike, or not at all."""
        first = next(iter(readers), None)
        rounding = first and self.schemes[first.name].input_rounding(self.peaks[first.module_name])
        return rounding or nn.Identity()
