"""Rounds a model by a plan, block by block, passing over what the journal already holds."""

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor, nn

from hf_mixq.calibration.statistics import Statistics
from hf_mixq.core.qtensor import QTensor
from hf_mixq.data.tokenize import batch_indices, stacked
from hf_mixq.model.hidden_states import HiddenStates
from hf_mixq.model.materialize import Materializer, set_weight
from hf_mixq.model.replace import packed_modules
from hf_mixq.model.runner import Runner
from hf_mixq.model.tracing import StagedBlock, StageTracer
from hf_mixq.nn.moe import Experts
from hf_mixq.sequential.autoround import tune
from hf_mixq.sequential.embeddings import round_tables
from hf_mixq.sequential.inputs import Twins
from hf_mixq.sequential.linear import round_dense
from hf_mixq.sequential.moe import ExpertRounder
from hf_mixq.sequential.resume import Journal, Rounded
from hf_mixq.sequential.rtn import Method
from hf_mixq.utils.distributed import ProcessGroup
from hf_mixq.utils.progress import track


class SequentialQuantizer:
    def __init__(self, runner: Runner, method: Method, journal: Journal, group: ProcessGroup) -> None:
        self.runner, self.structure, self.method, self.journal, self.group = (
            runner,
            runner.structure,
            method,
            journal,
            group,
        )
        self.schemes = journal.schemes
        self._tracer = StageTracer()
        self._streams: tuple[HiddenStates, HiddenStates] | None = (
            None  # through the float model, and through the quantized one
        )
        self._tuned: dict[str, QTensor] = {}

    def __iter__(self) -> Iterator[tuple[int | None, Rounded]]:
        """The embedding and the head, then each block. A block's float weights aren't read after it is given."""
        ends = self._recalled(None) or self._keep(
            None, round_tables(self.runner, self.method, self.schemes, Rounded(self.journal.zero_offset), self.group)
        )
        if not all(self.group.gather(all(map(self.journal.has, range(self.structure.depth))))):
            self._prepare(ends)
        yield None, ends
        last = max((layer.block or 0 for layer in self.structure.layers if layer.name in self.schemes), default=0)
        for index in track(range(self.structure.depth), "Rounding"):
            if index > last:
                self._streams = None
            if rounded := self._recalled(index):
                self._replay(index, rounded)
            yield index, rounded or self._keep(index, self._block(index))
        self._streams = None

    def _recalled(self, index: int | None) -> Rounded | None:
        rounded = self.journal.read(index)
        return rounded if all(self.group.gather(rounded is not None)) else None

    def _keep(self, index: int | None, rounded: Rounded) -> Rounded:
        self.journal.write(index, rounded)
        return (self.runner.offloaded and self.journal.read(index)) or rounded

    def _prepare(self, ends: Rounded) -> None:
        if (measurement := self.method.measurement) is None:
            return
        rows = measurement.samples(swapped=True)
        if self.method.rounding == "autoround":
            self._tuned = tune(self.runner, self.schemes, rows, self.method.seed)
        elif self.method.rounding == "feedback":
            groups = batch_indices(rows, self.group.shard(range(len(rows))), measurement.batch_size)
            batches = stacked(rows, groups)
            with self.runner.shell() as shell:
                exact = shell.enter(batches)
            actual = exact.fork()
            if self.structure.embedding in ends.layers:
                with self.runner.shell(packed_modules(self.runner.model, self.structure, ends.layers)) as shell:
                    actual = shell.enter(batches)
            self._streams = exact, actual

    def _replay(self, index: int, rounded: Rounded) -> None:
        if self._streams:
            block = self.runner.open(index)
            self._streams[0].advance(block, index)
            self._streams[1].advance(rounded.apply(block, self.structure), index)

    def _block(self, index: int) -> Rounded:
        block, statistics = self.runner.open(index), self.method.statistics(self.structure, index)
        weights: dict[str, Tensor] = {
            layer.name: block.get_parameter(f"{self.structure.local_name(layer.name)}.weight")
            for layer in self.structure.by_block[index]
            if layer.name in self.schemes
        }

        def without_gptq(names: list[str]) -> Iterator[tuple[str, QTensor]]:
            mine = []
            for name in self.group.shard(names):
                importance = statistics.get(name, Statistics()).input_squares
                tuned = self._tuned.pop(name, None)
                mine.append(tuned or self.method.nearest(name, weights[name].float(), self.schemes[name], importance))
            return zip(names, self.group.unshard(mine), strict=True)

        rounded = Rounded(self.journal.zero_offset)
        found = self._with_gptq(index, block, weights, statistics, without_gptq)
        for name, matrix in found if self._streams else without_gptq(list(weights)):
            rounded.add(name, matrix.to(weights[name].device), weights[name])
        return rounded

    def _with_gptq(
        self,
        index: int,
        exact: nn.Module,
        weights: Mapping[str, Tensor],
        statistics: Mapping[str, Statistics],
        fallback: Callable[[list[str]], Iterator[tuple[str, QTensor]]],
    ) -> Iterator[tuple[str, QTensor]]:
        """Stage by stage, each seeing the ones before it quantized. Takes both streams through the block."""
        assert self._streams is not None
        actual, prefix = (
            Materializer(self.runner.devices[index], self.runner.dtype)(exact),
            self.structure.block_name(index),
        )
        first, second = self._streams
        twins = Twins(StagedBlock(exact, index, first), StagedBlock(actual, index, second), len(first))
        stages = {stage: [f"{prefix}.{name}" for name in stage.names] for stage in self._tracer(exact, index, first)}
        staged = {name for names in stages.values() for name in names}
        owners = {
            layer.name: layer.expert_group or layer.name
            for layer in self.structure.by_block[index]
            if layer.name in weights
        }

        def in_order() -> Iterator[tuple[str, QTensor]]:
            yield from fallback([name for name, owner in owners.items() if owner not in staged])
            for stage, names in stages.items():
                floats, packed = (block.get_submodule(stage.names[0]) for block in (exact, actual))
                if isinstance(floats, Experts) and isinstance(packed, Experts) and names[0] in owners.values():
                    rounder = ExpertRounder(names[0], floats, packed, self.schemes, self.group)
                    yield from rounder.run(twins.pairs(stage), self.runner.store)
                elif dense := {name: weights[name] for name in names if name in weights}:
                    yield from round_dense(dense, self.schemes, statistics, twins.pairs(stage), self.group).items()

        for name, matrix in in_order():
            set_weight(actual.get_submodule(self.structure.local_name(name)), matrix.dequantize())
            yield name, matrix
        twins.exact.finish()
        twins.actual.finish()
