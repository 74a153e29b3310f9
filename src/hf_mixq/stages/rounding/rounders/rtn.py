"""Round-to-nearest, plain and under an importance matrix. Other rounders subclass these two."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant import ImportedImatrix, Layer, QTensor, Scheme, Stack, round_to_nearest
from hf_mixq.quant.layer import stacks
from hf_mixq.quant.scheme import Peaks
from hf_mixq.spec import MixqError
from hf_mixq.stages.calibration.statistics import Measurement, Needs, Statistics
from hf_mixq.stages.rounding.block import OpenBlock
from hf_mixq.stages.rounding.peaks import PeakFinder
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.utils import ProcessGroup

_COPY_ERROR = 0.02  # the float model has the released values in 16 bits, so they differ a little
Matrices = Iterable[tuple[Stack, QTensor]]


@dataclass(frozen=True)
class RoundingInputs:
    measurement: Measurement | None
    imported: ImportedImatrix | None
    seed: int
    scales_channels: bool = False
    vectors: frozenset[str] = frozenset()  # the norms' weights and the biases that may change
    rounds_cache: bool = False  # whether the KV cache is rounded to FP8
    # By layer, a function that reads its codes from a quantized source.
    released: Mapping[str, Callable[[], QTensor]] = field(default_factory=dict)


@dataclass
class Rounder:
    """Rounds to nearest. The driver rounds the embedding and the head, calls `begin`, then goes block by block."""

    runner: Runner
    group: ProcessGroup
    schemes: Mapping[str, Scheme]
    inputs: RoundingInputs

    name = "rtn"  # as reports give it
    needs = Needs.NOTHING
    takes_images = True

    @staticmethod
    def require_fit(runner: Runner, group: ProcessGroup) -> None:
        """Refuse, before the long work, a model that this rounder can't take."""

    def layers(self, block: int | None) -> list[Layer]:
        return [layer for layer in self.runner.structure.by_block[block] if layer.name in self.schemes]

    def statistics(self, block: int | None) -> dict[str, Statistics]:
        """Returns a block's statistics by module. Those of a module that wasn't measured are all None."""
        measurement = self.inputs.measurement
        measured = measurement.of_block(block, self.runner.structure.by_block[block]) if measurement else {}
        return defaultdict(Statistics, measured)

    def table_rounder(self, stack: Stack, hessian: Tensor | None, tokens: int) -> Callable[[Tensor], QTensor]:
        """Returns a function that rounds some rows of a layer outside the blocks. `hessian` is a sum over `tokens`."""
        return partial(self.round_stack, stack, squares=None if hessian is None else hessian.diag(), peaks=None)

    @staticmethod
    def share(team: Sequence["Rounder"]) -> None:
        """Lets rounders of this kind, which will go through each stage together, set up what they have in common."""

    def begin(self, embeddings: Rounded) -> None:
        """Sets up what rounding the blocks needs. It is not called if an earlier run finished all blocks."""

    def open(self, index: int) -> OpenBlock:
        """Opens a block to round or to skip. It must be called on every block, in order."""
        module = self.runner.open(index)
        layers = self.layers(index)
        statistics = self.statistics(index)
        vectors = self.prepare(index, module, statistics)
        reads_peaks = any(self.schemes[layer.name].reads_peaks for layer in layers)
        peaks, caches = self._peak_finder(index, module, layers, reads_peaks)
        rounded = Rounded(vectors=vectors, caches=caches)
        return OpenBlock(index, module, layers, self.schemes, statistics, peaks, rounded)

    def prepare(self, index: int, module: nn.Module, statistics: Mapping[str, Statistics]) -> dict[str, Tensor]:
        """May change a working copy's weights but not its output. Returns the changed norms and biases, by name."""
        return {}

    @cached_property
    def _peak_finder(self) -> PeakFinder:
        inputs = self.inputs
        needs_text = inputs.rounds_cache or any(scheme.has_input_scale for scheme in self.schemes.values())
        return PeakFinder(self.runner, self.group, inputs.measurement if needs_text else None, inputs.rounds_cache)

    def stages(self, block: OpenBlock) -> Iterator[Matrices]:
        """Yields this process's share of the rounded stacks, a stage at a time. Use each up before the next."""
        yield self.to_nearest(block)

    def leave(self, block: OpenBlock, rounded: Rounded) -> None:
        """Ends a block, with all processes' results. If an earlier run made those, `stages` wasn't called."""

    def to_nearest(self, block: OpenBlock) -> Matrices:
        """Rounds the block's layers without compensation, and copies those whose schemes hold their released values."""
        device = self.runner.devices[block.index]
        all_stacks = stacks(block.layers, lambda layer: (self.schemes[layer.name], self.copies(layer)), device)
        for stack in self.group.shard(list(all_stacks)):
            if self.copies(stack.first):
                matrix = self._copy(stack, block.peaks[stack.module_name]).to(device)
                _require_same(stack, matrix, self.runner.weight(block.module, Stack(stack.layers[:1])))
                yield stack, matrix
                continue
            weight = self.runner.weight(block.module, stack).float()
            squares = block.statistics[stack.module_name].input_squares
            squares = None if squares is None else stack.take(squares)
            yield stack, self.round_stack(stack, weight, squares, block.peaks[stack.module_name])

    def copies(self, layer: Layer) -> bool:
        is_held = layer.release is not None and layer.release.is_held_by(self.schemes[layer.name])
        return is_held and layer.name in self.inputs.released

    def _copy(self, stack: Stack, peaks: Peaks) -> QTensor:
        scheme = self.schemes[stack.first.name]
        matrices = [scheme.holding(self.inputs.released[name]()) for name in stack.names]
        codes, *params = (
            stack.join(list(parts)) for parts in zip(*((m.codes, *m.params) for m in matrices), strict=True)
        )
        if scheme.has_input_scale:
            measured = scheme.outer_scales(params[-1], peaks)
            assert measured is not None
            params[-1] = torch.cat([params[-1], measured[..., -1:]], -1)
        return QTensor(scheme, codes, tuple(params))

    def round_stack(self, stack: Stack, weight: Tensor, squares: Tensor | None, peaks: Peaks | None) -> QTensor:
        require_finite(weight.sum(), stack.module_name, "weights")
        return round_to_nearest(weight, self.schemes[stack.first.name], self.importance(stack, weight, squares), peaks)

    def importance(self, stack: Stack, weight: Tensor, squares: Tensor | None) -> Tensor | None:
        """Returns each column's weight in the search for scales, or None for no search."""
        return None


def _require_same(stack: Stack, copy: QTensor, first: Tensor) -> None:
    """Compares a stack's first layer with its copy, since loading might have rearranged it in a way that we miss."""
    values = (copy[:1] if stack.is_batched else copy).dequantize()
    if (values - first).norm() > _COPY_ERROR * values.norm():
        raise MixqError(
            f"{stack.first.name} is not loaded as the source stores it, so its codes can't be copied. Name other "
            "types with --bits (bits=)."
        )


class ImatrixRounder(Rounder):
    name = "imatrix"
    needs = Needs.IMATRIX

    def importance(self, stack: Stack, weight: Tensor, squares: Tensor | None) -> Tensor:
        squares = torch.ones_like(weight[..., 0, :]) if squares is None else squares
        imported = self.inputs.imported
        if imported:
            by_layer = zip(stack.names, stack.each(squares.cpu()), strict=True)
            squares = stack.join([imported.importance.get(name, measured) for name, measured in by_layer])
        return squares.to(weight.device)
