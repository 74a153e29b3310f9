"""The calibration text's way through the float model, which the sizes of a family follow together."""

from collections.abc import Sequence

from torch import Tensor, nn

from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.offload import home_device
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.staging import Reached, StagedBlock
from hf_mixq.hf.model.tracing import Stage, StageTracer
from hf_mixq.stages.calibration.statistics import Measurement
from hf_mixq.utils import ProcessGroup, grouped


class FloatStream:
    """Batches this process's samples, and runs them through each block once, however many rounders ask.

    All rounders must be done with a stage before any goes on to the next, and with a block before any calls `leave`.
    """

    def __init__(self, runner: Runner, group: ProcessGroup, measurement: Measurement, is_shared: bool = False) -> None:
        samples = measurement.swapped
        weights = measurement.relative_weights()
        # All samples of a batch must count equally in the Hessians, so they are batched by weight. Samples past the
        # first round get batches of their own too, since they go only to the experts that had too few tokens.
        mine = group.shard(range(len(samples)))
        alike = grouped(mine, lambda number: (number >= measurement.first_round, weights[number]))
        groups = [
            some
            for numbers in alike.values()
            for some in batch_indices(samples, numbers, measurement.forward_batch_size)
        ]
        self.batches = stacked(samples, groups)
        self.first_batches = sum(numbers[0] < measurement.first_round for numbers in groups)
        self.weights = [weights[numbers[0]] for numbers in groups]  # how much each batch counts in the Hessians
        self.tokens = [batch.numel() for batch in self.batches]
        self.hidden = runner.enter(self.batches)
        self._store = runner.store
        self._is_shared = is_shared
        self._tracer = StageTracer()
        self._index = 0  # the block that the stream is about to enter, or is in
        self._staged: StagedBlock | None = None
        self._reached: dict[Stage, dict[int, list[CachedTensor | None]]] = {}  # of the present stage alone, by batch

    def stages(self, block: nn.Module, index: int) -> Sequence[Stage]:
        return self._tracer(block, index, self.hidden)

    def enter(self, block: nn.Module) -> StagedBlock:
        if self._staged is None:
            self._staged = StagedBlock(block, self._index, self.hidden, self.stages(block, self._index), self.tokens)
        return self._staged

    def reach(self, stage: Stage, batch: int) -> Reached:
        assert self._staged is not None
        if not self._is_shared:
            return self._staged.reach(stage, batch, is_final=True)
        if stage not in self._reached:
            self._reached = {stage: {}}
        by_batch = self._reached[stage]
        if batch not in by_batch:
            (inputs, *_), *others = self._staged.reach(stage, batch, is_final=True)
            by_batch[batch] = [None if part is None else self._store.put(part) for part in (inputs, *others)]
        device = home_device(self._staged.block)
        given, residual, product = (kept.get().to(device) if kept else None for kept in by_batch[batch])
        assert isinstance(given, Tensor)
        return Reached((given,), residual, product)

    def leave(self, block: nn.Module, index: int, goes_on: bool) -> None:
        """Takes the stream past the block, unless another rounder has done so already."""
        if index != self._index:
            return
        self._reached = {}
        if goes_on and self._staged:
            self._staged.finish()
        elif goes_on:
            self.hidden.advance(block, index)
        self._staged = None
        self._index += 1
