"""GPTQ with asymmetric calibration: each stage of a block is rounded on what the quantized ones before it give."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor, nn

from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.materialize import Materializer, set_stack
from hf_mixq.hf.model.replace import packed_modules
from hf_mixq.hf.model.staging import StagedBlock
from hf_mixq.hf.model.tracing import Stage, StageTracer
from hf_mixq.hf.nn.moe import GroupedExperts
from hf_mixq.quant import Layer, QTensor, Stack
from hf_mixq.quant.gptq import ColumnRounder
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.stages.calibration.statistics import Needs, Statistics
from hf_mixq.stages.rounding.linear import Twins, round_dense
from hf_mixq.stages.rounding.moe import ExpertRounder, RoutedTokens
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.stages.rounding.rounders.rtn import ImatrixRounder
from hf_mixq.stages.rounding.scaling import ChannelScaler


class GptqRounder(ImatrixRounder):
    name = "gptq"
    needs = Needs.HESSIANS

    def table_rounder(self, stack: Stack, hessian: Tensor | None, tokens: int) -> Callable[[Tensor], QTensor]:
        if hessian is None:
            return super().table_rounder(stack, hessian, tokens)
        scheme = self.schemes[stack.first.name]
        rounder = ColumnRounder(scheme, plan_compensation(hessian, [scheme], tokens))
        return lambda rows: rounder(rows).to("cpu")

    def begin(self, embeddings: Rounded) -> None:
        measurement = self.inputs.measurement
        assert measurement is not None
        samples = measurement.samples(swapped=True)
        # Samples past the first round are there for the experts that it didn't cover, and only those get them.
        weights, alike = measurement.relative_weights(), defaultdict(list)
        for number in self.group.shard(range(len(samples))):
            alike[number >= measurement.first_round, weights[number]].append(number)
        groups = [group for own in alike.values() for group in batch_indices(samples, own, measurement.batch_size)]
        batches, self._lacking = stacked(samples, groups), measurement.lacking
        self._first_batches = sum(group[0] < measurement.first_round for group in groups)
        self._weights = [weights[group[0]] for group in groups]
        self._tokens = [batch.numel() for batch in batches]
        needy = [layer.block or 0 for layer in self.structure.layers if layer.expert_group in self._lacking]
        self._last_lacking = max(needy, default=-1)
        self._tracer, self._scaler = StageTracer(), None
        if self.inputs.scales_channels:
            self._scaler = ChannelScaler(self.runner, self.schemes, self.inputs.vectors)
        with self.runner.shell() as shell:
            self._exact = shell.enter(batches)  # through the float model
        self._actual = self._exact.fork()  # through the quantized one
        if embeddings.layers.keys() - {self.structure.head}:
            with self.runner.shell(packed_modules(self.runner.model, self.structure, embeddings.layers)) as shell:
                self._actual = shell.enter(batches)

    def _open_streams(self, index: int) -> None:
        if index > self._last_lacking:
            first = range(self._first_batches)
            self._exact, self._actual = self._exact.only(first), self._actual.only(first)

    def transform(self, index: int, block: nn.Module) -> dict[str, Tensor]:
        if self._scaler is None:
            return {}
        stages = [stage.names for stage in self._tracer(block, index, self._exact)]
        folds = self.group.on_main(partial(self._scaler.folds, index, block, stages))
        return self._scaler.scale(index, block, folds, self.statistics(index))

    def skip_block(self, index: int, block: nn.Module, rounded: Rounded) -> None:
        self._open_streams(index)
        self._exact.advance(block, index)
        self._actual.advance(rounded.apply(block, self.runner), index)

    def round_block(self, index: int, block: nn.Module, layers: Sequence[Layer]) -> Iterator[tuple[Stack, QTensor]]:
        self._open_streams(index)
        actual = Materializer(self.runner.devices[index], self.runner.dtype)(block)
        Rounded(caches=self.cache_scales).apply(actual, self.runner)
        stages, streams = self._tracer(block, index, self._exact), ((block, self._exact), (actual, self._actual))
        exact, quantized = (StagedBlock(own, index, stream, stages, self._tokens) for own, stream in streams)
        twins = Twins(exact, quantized, self._weights)
        for stack, matrix in self._by_stage(index, twins, stages, layers):
            matrix = matrix.to(self.runner.devices[index])
            set_stack(self.runner.module_of(actual, stack.first), stack, matrix)
            yield stack, matrix
        if index + 1 < self.structure.depth:
            twins.exact.finish()
            twins.actual.finish()

    def _by_stage(
        self, index: int, twins: Twins, order: Sequence[Stage], layers: Sequence[Layer]
    ) -> Iterator[tuple[Stack, QTensor]]:
        prefix, statistics, block = self.structure.block_name(index), self.statistics(index), twins.exact.block
        owned = defaultdict(list)
        for layer in layers:
            owned[layer.expert_group or layer.name].append(layer)
        stages = {
            stage: [layer for name in stage.names for layer in owned.pop(f"{prefix}.{name}", [])] for stage in order
        }
        yield from super().round_block(index, block, [layer for unstaged in owned.values() for layer in unstaged])
        for stage, members in stages.items():
            floats, packed = (twin.block.get_submodule(stage.names[0]) for twin in (twins.exact, twins.actual))
            if members and isinstance(floats, GroupedExperts) and isinstance(packed, GroupedExperts):
                lacking = self._lacking.get(members[0].expert_group or "", [])
                batches = len(self._exact) if lacking else self._first_batches
                reader = next((layer for layer in members if layer.role != "expert.down"), None)
                pairs = twins.pairs(stage, batches, self._input_rounding(reader) if reader else None)
                tokens = RoutedTokens(pairs, sum(self._tokens[:batches]), packed, self.runner.store)
                tokens.select(sum(self._tokens[: self._first_batches]), lacking)
                covariances = statistics.get(members[0].expert_group or "", Statistics()).row_covariance
                rounder = ExpertRounder(members, floats, packed, self.schemes, self.peaks, covariances, self.group)
                yield from rounder.run(tokens)
            elif members:
                rounded: dict[str, QTensor] = {}
                for rule in dict.fromkeys(self.schemes[layer.name].inputs for layer in members):
                    alike = [layer for layer in members if self.schemes[layer.name].inputs == rule]
                    weights = {layer.name: self.runner.weight(block, Stack((layer,))) for layer in alike}
                    pairs = twins.pairs(stage, self._first_batches, self._input_rounding(alike[0]))
                    rounded |= round_dense(weights, self.schemes, statistics, self.peaks, pairs, self.group)
                yield from ((Stack((layer,)), rounded[layer.name]) for layer in members)

    def _input_rounding(self, layer: Layer) -> Callable[[Tensor], Tensor] | None:
        return self.schemes[layer.name].input_rounding(self.peaks[layer.module_name])
