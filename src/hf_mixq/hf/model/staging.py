"""Runs a block in stages, repeating little work and storing little."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.hidden_states import HiddenStates, watch_input
from hf_mixq.hf.model.offload import home_device
from hf_mixq.hf.model.runner import Stop, until_stop
from hf_mixq.hf.model.tracing import Stage, without_experts

KEPT_TOKENS = 65_536


class Reached(NamedTuple):
    """Holds what a batch has on reaching a stage. Each tensor has a row for each token."""

    inputs: tuple[Tensor, ...]  # the stage's arguments
    residual: Tensor | None  # the residual stream that the stage's output will be added to
    product: Tensor | None  # the stage's output without its bias, if `StagedBlock.reach` computed it


class StagedBlock:
    """Runs a stream through one block, stopping before each stage so that the stage's weights can be changed.

    A stage "closes" a module if it is the module's last layer, as o_proj is the attention's. The input of such a stage
    is kept, and later passes apply the layer to that input instead of running the whole module. So all stages together
    cost about one forward pass. Inputs are kept for the first `KEPT_TOKENS` tokens only, since they are several times
    as large as the stream; for later batches the module runs again. Once the attention is done, the stream's hidden
    states are replaced with ones that include its output, so nothing more is kept for it.
    """

    def __init__(
        self, block: nn.Module, index: int, stream: HiddenStates, stages: Sequence[Stage], tokens: Sequence[int]
    ) -> None:
        """`tokens` gives the number of tokens in each batch."""
        self.block = block
        self._index = index
        self._stream = stream
        self._stages = stages
        self._resuming = next((stage for stage in stages if stage.resumes), None)
        self._kept = sum(total <= KEPT_TOKENS for total in itertools.accumulate(tokens))
        # By unfinished batch, then by stage: a kept tensor, and whether it is the stage's output rather than its input.
        self._closed: dict[int, dict[Stage, tuple[CachedTensor, bool]]] = {batch: {} for batch in range(len(stream))}
        # For some batches, the stored hidden state already includes the `_resuming` stage's output. That stage must
        # then return these zeros, or its output would be added twice.
        self._zeros: dict[int, Tensor] = {}

    def reach(self, stage: Stage, batch: int, is_final: bool = False) -> Reached:
        """Runs a batch up to a stage.

        `is_final` says that the stage's weights won't change. If such a stage also closes a module (is its last layer),
        the stage's output is computed too.
        """
        layer = self.block.get_submodule(stage.names[0])
        closed = self._closed[batch]
        residuals: list[Tensor] = []

        def stop(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            raise Stop(*args, *kwargs.values())

        with ExitStack() as hooks:
            if stage.residual is not None:
                tapped = self.block.get_submodule(stage.residual)
                hooks.enter_context(watch_input(tapped, lambda hidden: residuals.append(hidden.flatten(0, -2))))
            if stage.bypasses:
                hooks.enter_context(without_experts(self.block, stage.bypasses, 0))
            hooks.enter_context(layer.register_forward_pre_hook(stop, with_kwargs=True))
            given = until_stop(self._run, batch)
        product = None
        if stage.closes and is_final:
            output = layer(given[0])
            closed[stage] = (self._stream.store.put(output), True)
            product = (output if layer.bias is None else output - layer.bias).flatten(0, -2)
            # If the hidden state can advance past the stage, the stage's output needn't be kept.
            if stage == self._stages[-1]:
                self._finish(batch)
            elif stage.resumes:
                until_stop(partial(self._run, batch, stops=True))
        elif stage.closes and batch < self._kept:
            closed[stage] = (self._stream.store.put(given[0]), False)
        if batch >= self._kept:
            closed.pop(stage, None)
        rows = tuple(tensor.flatten(0, -2) for tensor in given)
        return Reached(rows, next(iter(residuals), None), product)

    def finish(self) -> None:
        for batch in list(self._closed):
            self._finish(batch)

    def _finish(self, batch: int) -> None:
        self._stream.hidden[batch] = self._stream.store.put(self._run(batch))
        del self._closed[batch]

    def _run(self, batch: int, stops: bool = False) -> Tensor:
        """Runs the block with stand-ins for its closed modules. With `stops`, it ends where it can later resume."""
        closed = self._closed[batch]
        resuming = self._resuming

        def recall(stage: Stage) -> Tensor:
            layer = self.block.get_submodule(stage.names[0])
            kept, is_output = closed[stage]
            output = kept.get().to(home_device(layer))
            if not is_output:
                output = layer(output)
                closed[stage] = (self._stream.store.put(output), True)
            return output.clone()

        def resume(stage: Stage, hidden: Tensor) -> None:
            # Some blocks add to their state in place.
            self._stream.hidden[batch] = self._stream.store.put(hidden.clone())
            self._zeros[batch] = hidden.new_zeros(()).expand_as(hidden)
            closed.pop(stage, None)
            if stops:
                raise Stop

        with ExitStack() as changes:
            for stage in closed:
                changes.enter_context(stage.standing_in(self.block, partial(recall, stage)))
            if resuming and batch in self._zeros:
                changes.enter_context(resuming.standing_in(self.block, self._zeros[batch].clone))
            elif resuming and not self._stream.calls[batch][self._index].added:
                tapped = self.block.get_submodule(resuming.resumes or "")
                changes.enter_context(watch_input(tapped, partial(resume, resuming), prepend=True))
            return self._stream.run(self.block, self._index, batch)
