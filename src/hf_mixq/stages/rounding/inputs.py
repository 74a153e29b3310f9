"""Two streams through one block: the float model's, and the one through everything quantized so far."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from hf_mixq.quant.hessian import token_scales
from hf_mixq.hf.model.tracing import Stage, StagedBlock


@dataclass(frozen=True)
class Pair:
    """One batch at a stage's input, as fp32 rows of tokens."""

    exact: Tensor
    actual: Tensor
    routing: tuple[Tensor, ...]  # the quantized stream's experts and weights, for a stage of experts
    owed: Tensor | None  # what the stage's output would have to add to bring the residual stream back to float
    scales: Tensor  # what each token's rows are multiplied by before they are summed


@dataclass(frozen=True)
class Twins:
    exact: StagedBlock
    actual: StagedBlock

    def pairs(self, stage: Stage, batches: int) -> Iterator[Pair]:
        for batch in range(batches):
            (exact, *_), exact_residual = self.exact.inputs(stage, batch)
            (actual, *routing), residual = self.actual.inputs(stage, batch)
            # A token can become an attention sink in one stream alone, so its size counts in both.
            owed, states = None, [exact, actual]
            if exact_residual is not None and residual is not None:
                owed = (exact_residual.float() - residual.float()) / stage.multiplier
                states += [exact_residual, residual]
            yield Pair(exact.float(), actual.float(), tuple(routing), owed, token_scales(*states))
