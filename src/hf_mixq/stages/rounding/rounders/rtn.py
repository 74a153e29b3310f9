"""Round-to-nearest, plain and under an importance matrix. Other rounders override its methods."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant import ImportedImatrix, Layer, QTensor, Scheme, Stack, round_to_nearest
from hf_mixq.quant.layer import stacks
from hf_mixq.quant.scheme import Peaks
from hf_mixq.stages.calibration.statistics import Measurement, Needs, Statistics
from hf_mixq.stages.rounding.peaks import PeakFinder
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.utils import ProcessGroup


@dataclass(frozen=True)
class RoundingInputs:
    measurement: Measurement | None
    imported: ImportedImatrix | None
    seed: int
    scales_channels: bool = False
    vectors: frozenset[str] = frozenset()  # the norms' weights and the biases that may change
    rounds_cache: bool = False  # the keys and values, to FP8


class Rounder:
    """One pass over a model: its embedding and head, then `begin`, then each block in order."""

    name = "rtn"  # as reports give it
    needs = Needs.NOTHING
    takes_images = True

    def __init__(
        self, runner: Runner, group: ProcessGroup, schemes: Mapping[str, Scheme], inputs: RoundingInputs
    ) -> None:
        self.runner, self.group, self.schemes, self.inputs = runner, group, schemes, inputs
        self.structure = runner.structure
        self.peaks: dict[str, Peaks] = {}  # of the block at hand, by module
        self.cache_scales: dict[str, Tensor] = {}

    @staticmethod
    def require_fit(runner: Runner, group: ProcessGroup) -> None:
        """Refuse, before the long work, a model that this rounder can't take."""

    def table_rounder(self, stack: Stack, hessian: Tensor | None, tokens: int) -> Callable[[Tensor], QTensor]:
        """What rounds a slice of rows of a layer outside the blocks. `hessian` sums `tokens`."""
        return partial(self.round_stack, stack, squares=None if hessian is None else hessian.diag())

    def begin(self, embeddings: Rounded) -> None:
        """Called unless every block is finished already."""

    def skip_block(self, index: int, block: nn.Module, rounded: Rounded) -> None:
        """Called in place of `round_block` for a block that an earlier run finished."""

    def transform(self, index: int, block: nn.Module) -> dict[str, Tensor]:
        """May give a working copy other weights that compute the same. Returns the vectors among them, by name."""
        return {}

    def find_peaks(self, index: int, block: nn.Module) -> None:
        """Called for every block, once it is transformed."""
        self.peaks, self.cache_scales = self._peak_finder(index, block)

    @cached_property
    def _peak_finder(self) -> PeakFinder:
        return PeakFinder(self.runner, self.group, self.schemes, self.inputs.measurement, self.inputs.rounds_cache)

    def round_block(self, index: int, block: nn.Module, layers: Sequence[Layer]) -> Iterator[tuple[Stack, QTensor]]:
        statistics, mine = self.statistics(index), []
        every = list(stacks(layers, lambda layer: self.schemes[layer.name], self.runner.devices[index]))
        for stack in self.group.shard(every):
            squares = statistics.get(stack.module_name, Statistics()).input_squares
            weight = self.runner.weight(block, stack).float()
            mine.append(self.round_stack(stack, weight, None if squares is None else stack.take(squares)))
        return zip(every, self.group.unshard(mine), strict=True)

    def round_stack(self, stack: Stack, weight: Tensor, squares: Tensor | None) -> QTensor:
        require_finite(weight.sum(), stack.module_name, "weights")
        importance = self.importance(stack, weight, squares)
        return round_to_nearest(
            weight, self.schemes[stack.first.name], importance, self.peaks.get(stack.module_name)
        ).to("cpu")

    def importance(self, stack: Stack, weight: Tensor, squares: Tensor | None) -> Tensor | None:
        """What each column counts for in the search for scales; None for no search."""
        return None

    def statistics(self, block: int | None) -> dict[str, Statistics]:
        measurement = self.inputs.measurement
        return measurement.of_block(block, self.structure.by_block[block]) if measurement else {}


class ImatrixRounder(Rounder):
    name = "imatrix"
    needs = Needs.IMATRIX

    def importance(self, stack: Stack, weight: Tensor, squares: Tensor | None) -> Tensor:
        squares = stack.join([torch.ones(weight.shape[-1])] * len(stack.layers)) if squares is None else squares
        if imported := self.inputs.imported:
            own = zip(stack.names, stack.each(squares.cpu()), strict=True)
            squares = stack.join([imported.importance.get(name, measured) for name, measured in own])
        return squares.to(weight.device)
