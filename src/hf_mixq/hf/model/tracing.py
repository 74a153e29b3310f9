"""Traces one call of a block, to learn the order of its layers and how they join the residual stream."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.dense import is_dense
from hf_mixq.hf.model.hidden_states import HiddenStates, as_output, first_output, hidden_input, watch_input
from hf_mixq.hf.model.offload import home_device
from hf_mixq.hf.nn.grouped import GroupedLinear
from hf_mixq.hf.nn.moe import GroupedExperts


@dataclass(frozen=True)
class Stage:
    """A stage is the layers that read the same input, or one module of experts. Names are relative to the block."""

    names: tuple[str, ...]
    closes: str | None = None  # the enclosing module that returns this layer's output, as attention does o_proj's
    closed_outputs: int = 0  # the length of the tuple that the `closes` module returns; 0 for a bare tensor
    residual: str | None = None  # the module whose input this stage's output is added to; "" is the block itself
    multiplier: float = 1.0  # what the stage's output is multiplied by before it is added to the residual stream
    norm: str | None = None  # an RMS norm between the output and the residual stream, as in OLMo 2 and Gemma
    # A later module whose input is the residual stream with this stage's output added. The block can restart from that
    # input, with the `closes` module replaced by zeros.
    resumes: str | None = None
    bypasses: str | None = None  # routed experts that run earlier, but whose output this stage doesn't read
    is_relative: bool = False  # whether the block normalizes its last stage's output, so only relative errors matter

    def standing_in(self, block: nn.Module, output: Callable[[], Tensor]) -> AbstractContextManager[object]:
        """Makes the `closes` module return what `output` gives, without running it, inside a `with`."""
        closed = block.get_submodule(self.closes or "")
        return patch.object(closed, "forward", lambda *_, **__: as_output(output(), self.closed_outputs))


@dataclass(frozen=True)
class _Event:
    """Records one call of a module."""

    name: str
    module: nn.Module
    input: Tensor
    output: Any

    @property
    def is_of_child(self) -> bool:
        """Whether the module is a child of the block itself, so that its input may be the residual stream."""
        return bool(self.name) and "." not in self.name


def trace_stages(block: nn.Module, index: int, stream: HiddenStates) -> list[Stage]:
    """Returns the block's stages in the order in which they run.

    Layers that don't see each token exactly once are left out: their input rows in the float and the quantized stream
    wouldn't pair up.
    """
    events: list[_Event] = []

    def record(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        given = hidden_input(args, kwargs)
        if isinstance(given, Tensor) and not isinstance(module, GroupedLinear):
            events.append(_Event(name, module, given, output))

    with ExitStack() as hooks:
        for name, module in block.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record, name), with_kwargs=True))
        output = stream.fork().run(block, index, 0)

    # The residual stream shows in the block's input, in the inputs of its children, and in its output.
    children = ((event.name, event.input) for event in events if event.is_of_child)
    taps = [("", stream.hidden[0].get().to(output)), *children, ("", output)]
    counts = Counter(event.name for event in events)
    once = [event for event in events if counts[event.name] == 1]
    groups = _by_input(once, output.shape[:2].numel())
    is_relative = bool(groups and _norm_after(groups[-1][0].output, events))
    stages = []
    for first, *others in groups:
        stage = Stage(tuple(event.name for event in (first, *others)), is_relative=is_relative)
        if not others:
            stage = _with_residual(stage, first.output, taps)
            if isinstance(first.module, nn.Linear):
                stage = _with_closed(stage, first.output, once)
            if stage.closes and stage.residual is None:
                stage = _with_normalized_residual(stage, first.output, events, taps)
        stages.append(stage)
    for place, stage in enumerate(stages[:-1]):
        if stage.closes:
            stages[place] = _with_resumption(stage, block, index, stream, once)
            break
    for place, (first, *_) in enumerate(groups[:-1]):
        if isinstance(first.module, GroupedExperts):
            stages[place + 1 :] = _with_bypass(stages[place + 1 :], first.name, block, index, stream)
    return stages


def without_experts(block: nn.Module, name: str, value: float) -> AbstractContextManager[object]:
    """Makes a module of experts return `value` everywhere, without running it, inside a `with`."""
    return patch.object(block.get_submodule(name), "forward", lambda hidden, *_, **__: torch.full_like(hidden, value))


def _with_bypass(
    stages: Sequence[Stage], experts: str, block: nn.Module, index: int, stream: HiddenStates
) -> list[Stage]:
    """Marks the stages, such as a shared expert's, whose inputs stay finite when the routed `experts` give NaN."""
    finite: dict[str, bool] = {}

    def note(name: str, hidden: Tensor) -> None:
        finite[name] = bool(hidden.isfinite().all())

    with ExitStack() as changes:
        changes.enter_context(without_experts(block, experts, torch.nan))
        for name in {name for stage in stages for name in (stage.names[0], stage.residual or "")}:
            changes.enter_context(watch_input(block.get_submodule(name), partial(note, name)))
        stream.fork().run(block, index, 0)
    return [
        replace(stage, bypasses=experts) if finite.get(stage.names[0]) and finite.get(stage.residual or "") else stage
        for stage in stages
    ]


def _by_input(events: Sequence[_Event], tokens: int) -> list[list[_Event]]:
    """Groups the calls of dense layers by the tensor that they read. A module of experts is a group by itself."""
    groups: dict[object, list[_Event]] = {}
    for event in events:
        if event.input.shape[:-1].numel() != tokens or ".experts." in f".{event.name}":
            continue
        if isinstance(event.module, GroupedExperts):
            groups[event.name] = [event]
        elif is_dense(event.module):
            groups.setdefault((event.input.data_ptr(), event.input.shape[-1]), []).append(event)
    return list(groups.values())


def _norm_after(output: Tensor, events: Sequence[_Event]) -> _Event | None:
    """Returns the call of the norm that a layer's output goes straight into, if there is one."""
    readers = (event for event in events if event.input.data_ptr() == output.data_ptr())
    return next((event for event in readers if "Norm" in type(event.module).__name__), None)


def _with_normalized_residual(
    stage: Stage, output: Tensor, events: Sequence[_Event], taps: Sequence[tuple[str, Tensor]]
) -> Stage:
    """Looks for an RMS norm between the stage's output and the residual stream."""
    call = _norm_after(output, events)
    if call is None or not isinstance(call.output, Tensor) or call.output.shape != output.shape:
        return stage
    expected = norm_gains(call.module, output) * output.float() / root_mean_square(output)
    if not (call.output - expected).norm() < 0.05 * expected.norm():
        return stage
    joined = _with_residual(stage, call.output, taps)
    return stage if joined.residual is None else replace(joined, norm=call.name)


def norm_gains(norm: nn.Module, inputs: Tensor) -> Tensor:
    """Returns an RMS norm's gain for each channel. It calls the norm, since some add one to their weight."""
    return norm(inputs.new_ones(1, 1, inputs.shape[-1])).flatten().float()


def root_mean_square(rows: Tensor) -> Tensor:
    return rows.float().square().mean(-1, keepdim=True).sqrt().clamp_min(1e-30)


def _with_resumption(stage: Stage, block: nn.Module, index: int, stream: HiddenStates, events: list[_Event]) -> Stage:
    """Sets `stage.resumes`, if the block can be restarted from the input of one of its later modules.

    A restart feeds that input to the block, and replaces the output of the `stage.closes` module with zeros. It must
    give the same result as a whole run. In the whole run, noise stands in for that module's real output, which in the
    traced block may be too small to show a difference.
    """
    closed, *later = itertools.dropwhile(lambda event: event.name != stage.closes, events)
    hidden = stream.hidden[0].get().to(home_device(block))
    if first_output(closed.output).shape != hidden.shape:
        return stage
    noise = (
        torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(hidden) * hidden.std()
    )
    states: dict[str, Tensor] = {}

    def run(start: Tensor, stand_in: Tensor) -> Tensor:
        with stage.standing_in(block, stand_in.clone):
            return replace(stream.calls[0][index], added=None).run(block, start, copy.copy(stream.shared[0])).float()

    def tap(name: str, state: Tensor) -> None:
        states[name] = state.clone()

    with ExitStack() as hooks:
        for event in later:
            if event.is_of_child and event.input.shape == hidden.shape:
                hooks.enter_context(watch_input(event.module, partial(tap, event.name)))
        whole = run(hidden, noise)
    for name, state in states.items():
        if (run(state, torch.zeros_like(noise)) - whole).norm() <= 1e-3 * whole.norm():
            return replace(stage, resumes=name)
    return stage


def _with_closed(stage: Stage, output: Tensor, events: Sequence[_Event]) -> Stage:
    """Looks for a module around the stage that returns the stage's output, and nothing else but None."""
    for event in events:
        if stage.names[0].startswith(f"{event.name}."):
            is_tuple = isinstance(event.output, tuple)
            returned, *rest = event.output if is_tuple else [event.output]
            is_same = isinstance(returned, Tensor) and returned.data_ptr() == output.data_ptr()
            if is_same and returned.shape == output.shape and all(item is None for item in rest):
                return replace(stage, closes=event.name, closed_outputs=len(event.output) if is_tuple else 0)
    return stage


def _with_residual(stage: Stage, output: Tensor, taps: Sequence[tuple[str, Tensor]]) -> Stage:
    """Looks for two successive states of the residual stream that differ by a multiple of the stage's output."""
    sample = slice(64)
    branch = output.flatten(0, -2)[sample].float()
    states = [(name, state.flatten(0, -2)[sample].float()) for name, state in taps if state.numel() == output.numel()]
    for (name, before), (_, after) in itertools.combinations(states, 2):
        added = after - before
        multiplier = ((added * branch).sum(-1) / branch.square().sum(-1)).median()
        misfit = ((added - multiplier * branch).norm(dim=-1) / added.norm(dim=-1)).median()
        if misfit < 0.05:
            return replace(stage, residual=name, multiplier=float(multiplier))
    return stage


class StageTracer:
    """Calls `trace_stages` once for each kind of block, and reuses the result for blocks with the same modules."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], list[Stage]] = {}

    def __call__(self, block: nn.Module, index: int, stream: HiddenStates) -> list[Stage]:
        kind = tuple(f"{name}:{type(module).__name__}" for name, module in block.named_modules())
        if kind not in self._known:
            self._known[kind] = trace_stages(block, index, stream)
        return self._known[kind]
