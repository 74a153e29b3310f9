"""Round-to-nearest, plain and under an importance matrix. Other rounders subclass these two."""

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
    rounds_cache: bool = False  # whether the KV cache is rounded to FP8


class Rounder:
    """Rounds to nearest. The driver rounds the embedding and the head, calls `begin`, then goes block by block."""

    name = "rtn"  # as reports give it
    needs = Needs.NOTHING
    takes_images = True

    def __init__(
        self, runner: Runner, group: ProcessGroup, schemes: Mapping[str, Scheme], inputs: RoundingInputs
    ) -> None:
        self.runner = runner
        self.group = group
        self.schemes = schemes
        self.inputs = inputs
        self.structure = runner.structure
        self.peaks: dict[str, Peaks] = {}  # the peaks of the block being rounded, by module
        self.cache_scales: dict[str, Tensor] = {}

    @staticmethod
    def require_fit(runner: Runner, group: ProcessGroup) -> None:
        """Refuse, before the long work, a model that this rounder can't take."""

    def table_rounder(self, stack: Stack, hessian: Tensor | None, tokens: int) -> Callable[[Tensor], QTensor]:
        """Returns a function that rounds some rows of a layer outside the blocks. `hessian` is a sum over `tokens`."""
        return partial(self.round_stack, stack, squares=None if hessian is None else hessian.diag())

    def begin(self, embeddings: Rounded) -> None:
        """Sets up what rounding the blocks needs. It is not called if an earlier run finished all blocks."""

    def skip_block(self, index: int, block: nn.Module, rounded: Rounded) -> None:
        """Takes the place of `round_block` for a block that an earlier run finished."""

    def transform(self, index: int, block: nn.Module) -> dict[str, Tensor]:
        """May change a working copy's weights but not its output. Returns the changed norms and biases, by name."""
        return {}

    def find_peaks(self, index: int, block: nn.Module) -> None:
        """Finds the block's peaks and KV cache scales. It must be called on every block in order, after `transform`."""
        self.peaks, self.cache_scales = self._peak_finder(index, block)

    @cached_property
    def _peak_finder(self) -> PeakFinder:
        return PeakFinder(self.runner, self.group, self.schemes, self.inputs.measurement, self.inputs.rounds_cache)

    def round_block(self, index: int, block: nn.Module, layers: Sequence[Layer]) -> Iterator[tuple[Stack, QTensor]]:
        statistics = self.statistics(index)
        all_stacks = list(stacks(layers, lambda layer: self.schemes[layer.name], self.runner.devices[index]))
        rounded = []
        for stack in self.group.shard(all_stacks):
            squares = statistics.get(stack.module_name, Statistics()).input_squares
            weight = self.runner.weight(block, stack).float()
            rounded.append(self.round_stack(stack, weight, None if squares is None else stack.take(squares)))
        return zip(all_stacks, self.group.unshard(rounded), strict=True)

    def round_stack(self, stack: Stack, weight: Tensor, squares: Tensor | None) -> QTensor:
        require_finite(weight.sum(), stack.module_name, "weights")
        importance = self.importance(stack, weight, squares)
        return round_to_nearest(
            weight, self.schemes[stack.first.name], importance, self.peaks.get(stack.module_name)
        ).to("cpu")

    def importance(self, stack: Stack, weight: Tensor, squares: Tensor | None) -> Tensor | None:
        """Returns each column's weight in the search for scales, or None for no search."""
        return None

    def statistics(self, block: int | None) -> dict[str, Statistics]:
        measurement = self.inputs.measurement
        return measurement.of_block(block, self.structure.by_block[block]) if measurement else {}


class ImatrixRounder(Rounder):
    name = "imatrix"
    needs = Needs.IMATRIX

    def importance(self, stack: Stack, weight: Tensor, squares: Tensor | None) -> Tensor:
        squares = stack.join([torch.ones(weight.shape[-1])] * len(stack.layers)) if squares is None else squares
        imported = self.inputs.imported
        if imported:
            by_layer = zip(stack.names, stack.each(squares.cpu()), strict=True)
            squares = stack.join([imported.importance.get(name, measured) for name, measured in by_layer])
        return squares.to(weight.device)
