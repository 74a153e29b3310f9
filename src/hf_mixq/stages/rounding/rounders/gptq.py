"""GPTQ with asymmetric calibration.

A stage is a set of layers that read the same input. Each is rounded on the activations that the already quantized
stages produce ("actual"), and is fitted to the outputs of the float model ("exact").
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from hf_mixq.hf.model.materialize import set_stack
from hf_mixq.hf.model.staging import StagedBlock
from hf_mixq.hf.model.tracing import Stage
from hf_mixq.quant import QTensor, Stack
from hf_mixq.quant.gptq import ColumnRounder
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.stages.calibration.statistics import Needs, Statistics
from hf_mixq.stages.rounding.block import OpenBlock
from hf_mixq.stages.rounding.float_stream import FloatStream
from hf_mixq.stages.rounding.linear import Twins, round_dense
from hf_mixq.stages.rounding.moe import ExpertRounder, RoutedTokens, of_all_processes
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.stages.rounding.rounders.rtn import ImatrixRounder, Matrices, Rounder
from hf_mixq.stages.rounding.scaling import ChannelScaler
from hf_mixq.utils import grouped


class GptqRounder(ImatrixRounder):
    name = "gptq"
    needs = Needs.HESSIANS
    exact: FloatStream  # `share` sets it

    def table_rounder(self, stack: Stack, hessian: Tensor | None, tokens: int) -> Callable[[Tensor], QTensor]:
        if hessian is None:
            return super().table_rounder(stack, hessian, tokens)
        scheme = self.schemes[stack.first.name]
        return ColumnRounder(scheme, plan_compensation(hessian, [scheme], tokens))

    @staticmethod
    def share(team: Sequence[Rounder]) -> None:
        first = team[0]
        assert first.inputs.measurement is not None
        exact = FloatStream(first.runner, first.group, first.inputs.measurement, is_shared=len(team) > 1)
        for rounder in team:
            assert isinstance(rounder, GptqRounder)
            rounder.exact = exact

    def begin(self, embeddings: Rounded) -> None:
        assert self.inputs.measurement is not None
        self._lacking = self.inputs.measurement.lacking
        self._scaler = None
        if self.inputs.scales_channels:
            self._scaler = ChannelScaler(self.runner, self.schemes, self.inputs.vectors)
        self._actual = self.exact.hidden.fork()  # the stream through the quantized model
        if embeddings.layers.keys() - {self.runner.structure.head}:
            self._actual = self.runner.enter(self.exact.batches, embeddings.around_blocks(self.runner))
        self._staged: StagedBlock | None = None

    def prepare(self, index: int, module: nn.Module, statistics: Mapping[str, Statistics]) -> dict[str, Tensor]:
        # The batches past the first round are dropped once no block from here on has experts that need them.
        ahead = (layer for layer in self.runner.structure.layers if (layer.block or 0) >= index)
        if not any(layer.expert_group in self._lacking for layer in ahead):
            first = range(self.exact.first_batches)
            self.exact.hidden = self.exact.hidden.only(first)
            self._actual = self._actual.only(first)
        if self._scaler is None:
            return {}
        stages = [stage.names for stage in self.exact.stages(module, index)]
        sites = self.group.on_main(partial(self._scaler.sites, index, module, stages))
        return self._scaler.scale(index, module, sites, statistics)

    def stages(self, block: OpenBlock) -> Iterator[Matrices]:
        runner = self.runner
        index = block.index
        quantized = block.rounded.apply(runner.materializer(index)(block.module), runner)
        stages = self.exact.stages(block.module, index)
        self.exact.enter(block.module)
        self._staged = StagedBlock(quantized, index, self._actual, stages, self.exact.tokens)
        twins = Twins(self.exact, block.module, self._staged)

        def applied(matrices: Matrices) -> Matrices:
            for stack, matrix in matrices:
                set_stack(runner.module_of(quantized, stack.first), stack, matrix)
                if stack.is_batched or self.group.is_main:  # every process gets the dense layers, and one stores them
                    yield stack, matrix

        by_module = grouped((layer for layer in block.layers if not self.copies(layer)), runner.structure.kind)
        staged = {stage: [layer for name in stage.names for layer in by_module.pop(name, [])] for stage in stages}
        # Layers that are in no stage have no Hessian, so they are rounded to nearest under the imatrix.
        unstaged = [layer for layers in by_module.values() for layer in layers]
        unstaged += filter(self.copies, block.layers)
        yield applied(self._unstaged(replace(block, layers=unstaged)))
        for stage, layers in staged.items():
            round_stage = self._round_experts if layers and layers[0].expert else self._round_dense
            yield applied(round_stage(replace(block, layers=layers), twins, stage))

    def leave(self, block: OpenBlock, rounded: Rounded) -> None:
        goes_on = block.index + 1 < self.runner.structure.depth
        self.exact.leave(block.module, block.index, goes_on)
        staged, self._staged = self._staged, None
        if goes_on and staged:
            if self.group.size > 1:  # other processes have rounded the other experts
                rounded.only(batched=True).apply(staged.block, self.runner)
            staged.finish()
        elif goes_on:
            quantized = self.runner.materializer(block.index)(block.module)
            self._actual.advance(rounded.apply(quantized, self.runner), block.index)

    def _unstaged(self, block: OpenBlock) -> Matrices:
        """Yields this process's share of the experts, and all dense layers, since later stages read their outputs."""
        mine = dict(self.to_nearest(block))
        yield from ((stack, matrix) for stack, matrix in mine.items() if stack.is_batched)
        dense = {stack: matrix.to("cpu") for stack, matrix in mine.items() if not stack.is_batched}
        for share in self.group.gather(dense):
            yield from share.items()

    def _round_dense(self, block: OpenBlock, twins: Twins, stage: Stage) -> Matrices:
        rounded: dict[Stack, QTensor] = {}
        # Layers that round their inputs in different ways need a Hessian each.
        for layers in grouped(block.layers, lambda layer: self.schemes[layer.name].inputs).values():
            stacks = [Stack((layer,)) for layer in layers]
            weights = {stack: self.runner.weight(block.module, stack) for stack in stacks}
            pairs = twins.pairs(stage, self.exact.first_batches, block.input_rounding(layers))
            rounded |= round_dense(block, weights, pairs, self.group)
        yield from rounded.items()

    def _round_experts(self, block: OpenBlock, twins: Twins, stage: Stage) -> Matrices:
        exact: Any = block.module.get_submodule(stage.names[0])
        actual: Any = twins.actual.block.get_submodule(stage.names[0])
        name = block.layers[0].expert_group or ""
        lacking = self._lacking.get(name, [])
        batches = len(self.exact.hidden) if lacking else self.exact.first_batches
        readers = (layer for layer in block.layers if layer.role != "expert.down")
        pairs = of_all_processes(twins.pairs(stage, batches, block.input_rounding(readers)), batches, self.group)
        count = sum(self.group.gather(sum(self.exact.tokens[:batches])))
        tokens = RoutedTokens(pairs, count, lacking, actual, self.runner.store)
        yield from ExpertRounder(block, exact, actual, tokens, self.group).run(name)
