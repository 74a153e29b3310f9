"""Runs a block in stages, repeating little work and storing little."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.hidden_states import HiddenStates, device_of, split_hidden
from hf_mixq.hf.model.runner import Stop
from hf_mixq.hf.model.tracing import Stage, standing_in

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
        # By batch, then by stage: a kept tensor, and whether it is the stage's output rather than its input.
        self._closed: list[dict[Stage, tuple[CachedTensor, bool]]] = [{} for _ in range(len(stream))]
        self._resumed: set[int] = set()
        self._finished: set[int] = set()

    def reach(self, stage: Stage, batch: int, is_final: bool = False) -> Reached:
        """Runs a batch up to a stage.

        `is_final` says that the stage's weights won't change. If such a stage also closes a module (is its last layer),
        the stage's output is computed too.
        """
        given: list[Tensor] = []
        residuals: list[Tensor] = []

        def stop(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            given.extend([*args, *kwargs.values()])
            raise Stop

        def tap(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            residuals.append(split_hidden(args, kwargs)[0].flatten(0, -2))

        with ExitStack() as hooks, suppress(Stop):
            if stage.residual is not None:
                tapped = self.block.get_submodule(stage.residual)
                hooks.enter_context(tapped.register_forward_pre_hook(tap, with_kwargs=True))
            first = self.block.get_submodule(stage.names[0])
            hooks.enter_context(first.register_forward_pre_hook(stop, with_kwargs=True))
            self._run(batch)
        product = None
        if stage.closes and is_final:
            output = first(given[0])
            self._closed[batch][stage] = (self._stream.store.put(output), True)
            product = (output if first.bias is None else output - first.bias).flatten(0, -2)
            self._pass(stage, batch)
        elif stage.closes and batch < self._kept:
            self._closed[batch][stage] = (self._stream.store.put(given[0]), False)
        if batch >= self._kept:
            self._closed[batch].pop(stage, None)
        rows = tuple(tensor.flatten(0, -2) for tensor in given)
        return Reached(rows, next(iter(residuals), None), product)

    def finish(self) -> None:
        for batch in range(len(self._stream)):
            self._finish(batch)

    def _finish(self, batch: int) -> None:
        if batch not in self._finished:
            self._stream.hidden[batch] = self._stream.store.put(self._run(batch))
            self._closed[batch] = {}
            self._finished.add(batch)

    def _pass(self, stage: Stage, batch: int) -> None:
        """Advances the batch's hidden state past the stage, if possible, so that the stage's output needn't be kept."""
        if stage == self._stages[-1]:
            self._finish(batch)
        elif stage.resumes:
            with suppress(Stop):
                self._run(batch, stops=True)

    def _run(self, batch: int, stops: bool = False) -> Tensor:
        stand_ins = {stage: partial(self._recall, stage, batch) for stage in self._closed[batch]}
        with ExitStack() as changes:
            stage = self._resuming
            if stage and batch in self._resumed:
                stand_ins[stage] = partial(_zeros, stage, self._stream.hidden[batch], device_of(self.block))
            elif stage and not self._stream.calls[batch][self._index].added:
                hook = partial(self._resume, stage, batch, stops)
                tapped = self.block.get_submodule(stage.resumes or "")
                changes.enter_context(tapped.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            for closing, forward in stand_ins.items():
                changes.enter_context(standing_in(self.block.get_submodule(closing.closes or ""), forward))
            return self._stream.run(self.block, self._index, batch)

    def _resume(
        self, stage: Stage, batch: int, stops: bool, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        # Some blocks add to their state in place.
        self._stream.hidden[batch] = self._stream.store.put(split_hidden(args, kwargs)[0].clone())
        self._resumed.add(batch)
        self._closed[batch].pop(stage, None)
        if stops:
            raise Stop

    def _recall(self, stage: Stage, batch: int, *_: Any, **__: Any) -> Any:
        layer = self.block.get_submodule(stage.names[0])
        kept, is_output = self._closed[batch][stage]
        output = kept.get().to(layer.get_parameter("weight").device)
        if not is_output:
            output = layer(output)
            self._closed[batch][stage] = (self._stream.store.put(output), True)
        return stage.as_closed(output.clone())


def _zeros(stage: Stage, like: CachedTensor, device: torch.device, *_: Any, **__: Any) -> Any:
    return stage.as_closed(torch.zeros(like.shape, dtype=like.dtype, device=device))
