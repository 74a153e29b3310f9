"""GPTQ with asymmetric calibration.

A stage is a set of layers that read the same input. Each is rounded on the activations that the already quantized
stages produce ("actual"), and is fitted to the outputs of the float model ("exact").
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.materialize import set_stack
from hf_mixq.hf.model.staging import StagedBlock
from hf_mixq.hf.model.tracing import Stage, StageTracer
from hf_mixq.quant import QTensor, Stack
from hf_mixq.quant.gptq import ColumnRounder
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.stages.calibration.statistics import Needs, Statistics
from hf_mixq.stages.rounding.block import OpenBlock
from hf_mixq.stages.rounding.linear import Twins, round_dense
from hf_mixq.stages.rounding.moe import ExpertRounder, RoutedTokens
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.stages.rounding.rounders.rtn import ImatrixRounder
from hf_mixq.stages.rounding.scaling import ChannelScaler
from hf_mixq.utils import grouped


class GptqRounder(ImatrixRounder):
    name = "gptq"
    needs = Needs.HESSIANS

    def table_rounder(self, stack: Stack, hessian: Tensor | None, tokens: int) -> Callable[[Tensor], QTensor]:
        if hessian is None:
            return super().table_rounder(stack, hessian, tokens)
        scheme = self.schemes[stack.first.name]
        return ColumnRounder(scheme, plan_compensation(hessian, [scheme], tokens))

    def begin(self, embeddings: Rounded) -> None:
        measurement = self.inputs.measurement
        assert measurement is not None
        samples = measurement.swapped
        weights = measurement.relative_weights()
        # All samples of a batch must count equally in the Hessians, so they are batched by weight. Samples past the
        # first round get batches of their own too, since they go only to the experts that had too few tokens.
        mine = self.group.shard(range(len(samples)))
        alike = grouped(mine, lambda number: (number >= measurement.first_round, weights[number]))
        groups = [
            group for numbers in alike.values() for group in batch_indices(samples, numbers, measurement.batch_size)
        ]
        batches = stacked(samples, groups)
        self._lacking = measurement.lacking
        self._first_batches = sum(group[0] < measurement.first_round for group in groups)
        self._weights = [weights[group[0]] for group in groups]
        self._tokens = [batch.numel() for batch in batches]
        self._tracer = StageTracer()
        self._scaler = None
        if self.inputs.scales_channels:
            self._scaler = ChannelScaler(self.runner, self.schemes, self.inputs.vectors)
        with self.runner.shell() as shell:
            self._exact = shell.enter(batches)  # through the float model
        self._actual = self._exact.fork()  # through the quantized one
        if embeddings.layers.keys() - {self.runner.structure.head}:
            self._actual = self.runner.enter(batches, embeddings.around_blocks(self.runner))

    def prepare(self, index: int, module: nn.Module, statistics: Mapping[str, Statistics]) -> dict[str, Tensor]:
        # The batches past the first round are dropped once no block from here on has experts that need them.
        ahead = (layer for layer in self.runner.structure.layers if (layer.block or 0) >= index)
        if not any(layer.expert_group in self._lacking for layer in ahead):
            first = range(self._first_batches)
            self._exact = self._exact.only(first)
            self._actual = self._actual.only(first)
        if self._scaler is None:
            return {}
        stages = [stage.names for stage in self._tracer(module, index, self._exact)]
        sites = self.group.on_main(partial(self._scaler.sites, index, module, stages))
        return self._scaler.scale(index, module, sites, statistics)

    def skip_block(self, block: OpenBlock, rounded: Rounded) -> None:
        self._exact.advance(block.module, block.index)
        self._actual.advance(rounded.apply(block.module, self.runner), block.index)

    def round_block(self, block: OpenBlock) -> Iterator[tuple[Stack, QTensor]]:
        runner = self.runner
        index = block.index
        quantized = block.rounded.apply(runner.materializer(index)(block.module), runner)
        stages = self._tracer(block.module, index, self._exact)
        exact = StagedBlock(block.module, index, self._exact, stages, self._tokens)
        actual = StagedBlock(quantized, index, self._actual, stages, self._tokens)
        for stack, matrix in self._by_stage(block, Twins(exact, actual, self._weights), stages):
            set_stack(runner.module_of(quantized, stack.first), stack, matrix)
            yield stack, matrix
        if index + 1 < runner.structure.depth:
            exact.finish()
            actual.finish()

    def _by_stage(self, block: OpenBlock, twins: Twins, stages: Sequence[Stage]) -> Iterator[tuple[Stack, QTensor]]:
        by_module = grouped(block.layers, self.runner.structure.kind)
        staged = {stage: [layer for name in stage.names for layer in by_module.pop(name, [])] for stage in stages}
        # Layers that are in no stage have no Hessian, so they are rounded to nearest under the imatrix.
        unstaged = [layer for layers in by_module.values() for layer in layers]
        yield from super().round_block(replace(block, layers=unstaged))
        for stage, layers in staged.items():
            if layers:
                round_stage = self._round_experts if layers[0].expert else self._round_dense
                yield from round_stage(replace(block, layers=layers), twins, stage)

    def _round_dense(self, block: OpenBlock, twins: Twins, stage: Stage) -> Iterable[tuple[Stack, QTensor]]:
        rounded: dict[Stack, QTensor] = {}
        # Layers that round their inputs in different ways need a Hessian each.
        for layers in grouped(block.layers, lambda layer: self.schemes[layer.name].inputs).values():
            stacks = [Stack((layer,)) for layer in layers]
            weights = {stack: self.runner.weight(block.module, stack) for stack in stacks}
            pairs = twins.pairs(stage, self._first_batches, block.input_rounding(layers))
            rounded |= round_dense(block, weights, pairs, self.group)
        return rounded.items()

    def _round_experts(self, block: OpenBlock, twins: Twins, stage: Stage) -> Iterable[tuple[Stack, QTensor]]:
        exact: Any = twins.exact.block.get_submodule(stage.names[0])
        actual: Any = twins.actual.block.get_submodule(stage.names[0])
        name = block.layers[0].expert_group or ""
        lacking = self._lacking.get(name, [])
        batches = len(self._exact) if lacking else self._first_batches
        readers = (layer for layer in block.layers if layer.role != "expert.down")
        pairs = twins.pairs(stage, batches, block.input_rounding(readers))
        first_round = sum(self._tokens[: self._first_batches])
        tokens = RoutedTokens(pairs, sum(self._tokens[:batches]), first_round, lacking, actual, self.runner.store)
        return ExpertRounder(block, exact, actual, tokens, self.group).run(name)
