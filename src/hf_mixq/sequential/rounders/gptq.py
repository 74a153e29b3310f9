"""GPTQ with asymmetric calibration: each stage of a block is rounded on what the quantized ones before it give."""

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor, nn

from hf_mixq.algorithms.gptq import round_columns
from hf_mixq.algorithms.hessian import plan_compensation
from hf_mixq.calibration.statistics import Needs
from hf_mixq.core.qtensor import QTensor
from hf_mixq.data.tokenize import batch_indices, stacked
from hf_mixq.model.materialize import Materializer, set_weight
from hf_mixq.model.replace import packed_modules
from hf_mixq.model.tracing import StagedBlock, StageTracer
from hf_mixq.nn.moe import Experts
from hf_mixq.sequential.inputs import Twins
from hf_mixq.sequential.linear import round_dense
from hf_mixq.sequential.moe import ExpertRounder
from hf_mixq.sequential.resume import Rounded
from hf_mixq.sequential.rounders.imatrix import ImatrixRounder


class GptqRounder(ImatrixRounder):
    name = "feedback"
    needs = Needs.HESSIANS
    takes_imatrix_file = False

    def table_rounder(self, name: str, hessian: Tensor | None) -> Callable[[Tensor], QTensor]:
        if hessian is None:
            return super().table_rounder(name, hessian)
        compensation = plan_compensation(hessian)
        return lambda rows: round_columns(rows, self.schemes[name], compensation).to("cpu")

    def begin(self, embeddings: Rounded) -> None:
        measurement = self.inputs.measurement
        assert measurement is not None
        samples = measurement.samples(swapped=True)
        batches = stacked(
            samples, batch_indices(samples, self.group.shard(range(len(samples))), measurement.batch_size)
        )
        self._tracer = StageTracer()
        with self.runner.shell() as shell:
            self._exact = shell.enter(batches)  # through the float model
        self._actual = self._exact.fork()  # through the quantized one
        if self.structure.embedding in embeddings.layers:
            with self.runner.shell(packed_modules(self.runner.model, self.structure, embeddings.layers)) as shell:
                self._actual = shell.enter(batches)

    def skip_block(self, index: int, rounded: Rounded) -> None:
        block = self.runner.open(index)
        self._exact.advance(block, index)
        self._actual.advance(rounded.apply(block, self.structure), index)

    def round_block(self, index: int, block: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, QTensor]]:
        actual = Materializer(self.runner.devices[index], self.runner.dtype)(block)
        twins = Twins(
            StagedBlock(block, index, self._exact), StagedBlock(actual, index, self._actual), len(self._exact)
        )
        for name, matrix in self._by_stage(index, twins, weights):
            set_weight(actual.get_submodule(self.structure.local_name(name)), matrix.dequantize())
            yield name, matrix
        twins.exact.finish()
        twins.actual.finish()

    def _by_stage(self, index: int, twins: Twins, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, QTensor]]:
        prefix, statistics, block = self.structure.block_name(index), self.statistics(index), twins.exact.block
        stages = {
            stage: [f"{prefix}.{name}" for name in stage.names] for stage in self._tracer(block, index, self._exact)
        }
        staged = {name for names in stages.values() for name in names}
        layers = [layer for layer in self.structure.by_block[index] if layer.name in weights]
        owners = {layer.name: layer.expert_group or layer.name for layer in layers}
        yield from super().round_block(
            index, block, {n: weights[n] for n, owner in owners.items() if owner not in staged}
        )
        for stage, names in stages.items():
            floats, packed = (twin.block.get_submodule(stage.names[0]) for twin in (twins.exact, twins.actual))
            if isinstance(floats, Experts) and isinstance(packed, Experts) and names[0] in owners.values():
                rounder = ExpertRounder(names[0], floats, packed, self.schemes, self.group)
                yield from rounder.run(twins.pairs(stage), self.runner.store)
            elif dense := {name: weights[name] for name in names if name in weights}:
                yield from round_dense(dense, self.schemes, statistics, twins.pairs(stage), self.group).items()
