"""GPTQ with asymmetric calibration.

A stage is a set of layers that read the same input. Each is rounded on the activations that the already quantized
stages produce ("actual"), and is fitted to the outputs of the float model ("exact").
"""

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
        weights = measurement.relative_weights()
        # All samples of a batch must count equally in the Hessians, so they are batched by weight. Samples past the
        # first round get batches of their own too, since they go only to the experts that had too few tokens.
        alike = defaultdict(list)
        for number in self.group.shard(range(len(samples))):
            alike[number >= measurement.first_round, weights[number]].append(number)
        groups = [
            group for numbers in alike.values() for group in batch_indices(samples, numbers, measurement.batch_size)
        ]
        batches = stacked(samples, groups)
        self._lacking = measurement.lacking
        self._first_batches = sum(group[0] < measurement.first_round for group in groups)
        self._weights = [weights[group[0]] for group in groups]
        self._tokens = [batch.numel() for batch in batches]
        lacking_blocks = [layer.block or 0 for layer in self.structure.layers if layer.expert_group in self._lacking]
        self._last_lacking = max(lacking_blocks, default=-1)
        self._tracer = StageTracer()
        self._scaler = None
        if self.inputs.scales_channels:
            self._scaler = ChannelScaler(self.runner, self.schemes, self.inputs.vectors)
        with self.runner.shell() as shell:
            self._exact = shell.enter(batches)  # through the float model
        self._actual = self._exact.fork()  # through the quantized one
        if embeddings.layers.keys() - {self.structure.head}:
            with self.runner.shell(packed_modules(self.runner.model, self.structure, embeddings.layers)) as shell:
                self._actual = shell.enter(batches)

    def _open_streams(self, index: int) -> None:
        """Drops the batches past the first round once no block from here on has experts that need them."""
        if index > self._last_lacking:
            first = range(self._first_batches)
            self._exact = self._exact.only(first)
            self._actual = self._actual.only(first)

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
        stages = self._tracer(block, index, self._exact)
        exact = StagedBlock(block, index, self._exact, stages, self._tokens)
        quantized = StagedBlock(actual, index, self._actual, stages, self._tokens)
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
        prefix = self.structure.block_name(index)
        statistics = self.statistics(index)
        block = twins.exact.block
        by_module = defaultdict(list)
        for layer in layers:
            by_module[layer.expert_group or layer.name].append(layer)
        stages = {
            stage: [layer for name in stage.names for layer in by_module.pop(f"{prefix}.{name}", [])] for stage in order
        }
        # Layers that are in no stage have no Hessian, so they are rounded to nearest under the imatrix.
        yield from super().round_block(index, block, [layer for unstaged in by_module.values() for layer in unstaged])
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
