"""Learns a block's order of work from one traced call, and runs it in stages without repeating work."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.hidden_states import HiddenStates, first_output, split_hidden
from hf_mixq.hf.model.materialize import with_forward
from hf_mixq.hf.model.modules import is_dense
from hf_mixq.hf.model.runner import Stop
from hf_mixq.hf.nn.moe import GroupedExperts


@dataclass(frozen=True)
class Stage:
    """Layers that read the same input, or one module of experts. Names are within the block."""

    names: tuple[str, ...]
    closes: str | None = None  # a module whose whole output is this layer's
    closed_rest: tuple[None, ...] | None = None  # what it returns after that output; None for a bare tensor
    residual: str | None = None  # the module whose input this stage's output is added to; "" is the block
    multiplier: float = 1.0  # what the output is multiplied by before that


@dataclass(frozen=True)
class _Event:
    name: str
    input: Tensor
    output: Any


def trace_stages(block: nn.Module, index: int, stream: HiddenStates) -> list[Stage]:
    """Layers that don't see each token exactly once are left out: two streams' rows wouldn't pair up in them."""
    events: list[_Event] = []

    def record(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        given = args[0] if args else kwargs.get("hidden_states")
        if isinstance(given, Tensor):
            events.append(_Event(name, given, output))

    expert_groups = tuple(f"{name}." for name, module in block.named_modules() if isinstance(module, GroupedExperts))
    with ExitStack() as hooks:
        for name, module in block.named_modules():
            if not name.startswith(expert_groups):
                hooks.enter_context(module.register_forward_hook(partial(record, name), with_kwargs=True))
        output = stream.fork().run(block, index, 0)

    # The residual stream shows in the inputs of the block's own children, and in its output.
    taps = [(event.name, event.input) for event in events if "." not in event.name and event.name]
    taps = [("", stream.hidden[0].get().to(output)), *taps, (None, output)]  # type: ignore[list-item]
    called = [event.name for event in events]
    groups: dict[tuple[object, ...], list[_Event]] = {}
    for event in events:
        module = block.get_submodule(event.name)
        if (is_dense(module) or isinstance(module, GroupedExperts)) and called.count(event.name) == 1:
            if event.input.shape[:-1].numel() == output.shape[:2].numel() and ".experts." not in f".{event.name}":
                key = (
                    event.input.data_ptr(),
                    event.input.shape[-1],
                    event.name if isinstance(module, GroupedExperts) else "",
                )
                groups.setdefault(key, []).append(event)
    stages = []
    for group in groups.values():
        stage = Stage(tuple(event.name for event in group))
        if len(group) == 1:
            stage = _with_residual(stage, group[0].output, taps)
            if isinstance(block.get_submodule(group[0].name), nn.Linear):
                stage = _with_closed(stage, group[0].output, events)
        stages.append(stage)
    return stages


def _with_closed(stage: Stage, output: Tensor, events: Sequence[_Event]) -> Stage:
    for event in events:
        if event.name and stage.names[0].startswith(f"{event.name}."):
            returned = first_output(event.output)
            rest = () if returned is event.output else event.output[1:]
            same = isinstance(returned, Tensor) and returned.data_ptr() == output.data_ptr()
            is_plain = type(rest) is tuple and all(item is None for item in rest)  # so that `_recall` can stand in
            if same and returned.shape == output.shape and is_plain:
                return replace(stage, closes=event.name, closed_rest=None if returned is event.output else rest)
    return stage


def _with_residual(stage: Stage, output: Tensor, taps: Sequence[tuple[str, Tensor]]) -> Stage:
    """Look for two successive states of the residual stream that differ by a multiple of the stage's output."""
    sample = slice(64)
    branch = output.flatten(0, -2)[sample].float()
    states = [(name, state.flatten(0, -2)[sample].float()) for name, state in taps if state.numel() == output.numel()]
    for place, (name, before) in enumerate(states):
        for _, after in states[place + 1 :]:
            added = after - before
            multiplier = ((added * branch).sum(-1) / branch.square().sum(-1)).median()
            misfit = ((added - multiplier * branch).norm(dim=-1) / added.norm(dim=-1)).median()
            if misfit < 0.05:
                return replace(stage, residual=name, multiplier=float(multiplier))
    return stage


class StageTracer:
    """Traces once for each kind of block."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], list[Stage]] = {}

    def __call__(self, block: nn.Module, index: int, stream: HiddenStates) -> list[Stage]:
        kind = tuple(f"{name}:{type(module).__name__}" for name, module in block.named_modules())
        if kind not in self._known:
            self._known[kind] = trace_stages(block, index, stream)
        return self._known[kind]


class StagedBlock:
    """One stream's way through one block, stopping before each stage so that its weights can be changed.

    Once a stage that closes a module has been seen, that module is never run again: its last layer is applied to the
    stored input instead. So all stages together cost about one forward pass.
    """

    def __init__(self, block: nn.Module, index: int, stream: HiddenStates) -> None:
        self.block, self._index, self._stream = block, index, stream
        self._batch = 0
        # By batch: the input, or (True) the output.
        self._closed: dict[Stage, dict[int, tuple[CachedTensor, bool]]] = {}

    def inputs(self, stage: Stage, batch: int) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The stage's arguments as rows of tokens, and the residual stream that its output will join."""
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
        if stage.closes:
            self._closed.setdefault(stage, {})[batch] = (self._stream.store.put(given[0]), False)
        return tuple(tensor.flatten(0, -2) for tensor in given), residuals[0] if residuals else None

    def finish(self) -> None:
        for batch in range(len(self._stream)):
            self._stream.hidden[batch] = self._stream.store.put(self._run(batch))

    def _run(self, batch: int) -> Tensor:
        self._batch = batch
        closed = [stage for stage, batches in self._closed.items() if batch in batches]
        modules = [with_forward(self.block.get_submodule(s.closes or ""), partial(self._recall, s)) for s in closed]
        try:
            return self._stream.run(self.block, self._index, batch)
        finally:
            for module in modules:
                del vars(module)["forward"]

    def _recall(self, stage: Stage, *_: Any, **__: Any) -> Any:
        layer = self.block.get_submodule(stage.names[0])
        held, is_output = self._closed[stage][self._batch]
        output = held.get().to(layer.get_parameter("weight").device)
        if not is_output:
            output = layer(output)
            self._closed[stage][self._batch] = (self._stream.store.put(output), True)
        output = output.clone()
        return output if stage.closed_rest is None else (output, *stage.closed_rest)
