"""Traces one call of a block, to learn the order of its layers and how they join the residual stream."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.hidden_states import HiddenStates, device_of, first_output, split_hidden
from hf_mixq.hf.model.materialize import with_forward
from hf_mixq.hf.model.modules import is_dense
from hf_mixq.hf.nn.moe import GroupedExperts


@dataclass(frozen=True)
class Stage:
    """A stage is the layers that read the same input, or one module of experts. Names are relative to the block."""

    names: tuple[str, ...]
    closes: str | None = None  # the enclosing module that returns this layer's output, as attention does o_proj's
    # If the `closes` module returns a tuple, these are its items after the first. None if it returns a bare tensor.
    closed_rest: tuple[None, ...] | None = None
    residual: str | None = None  # the module whose input this stage's output is added to; "" is the block itself
    multiplier: float = 1.0  # what the stage's output is multiplied by before it is added to the residual stream
    norm: str | None = None  # an RMS norm between the output and the residual stream, as in OLMo 2 and Gemma
    # A later module whose input is the residual stream with this stage's output added. The block can restart from that
    # input, with the `closes` module replaced by zeros.
    resumes: str | None = None

    is_relative: bool = False  # whether the block normalizes its last stage's output, so only relative errors matter

    def as_closed(self, output: Tensor) -> Any:
        return output if self.closed_rest is None else (output, *self.closed_rest)


@dataclass(frozen=True)
class _Event:
    name: str
    input: Tensor
    output: Any


def trace_stages(block: nn.Module, index: int, stream: HiddenStates) -> list[Stage]:
    """Returns the block's stages in the order in which they run.

    Layers that don't see each token exactly once are left out: their input rows in the float and the quantized stream
    wouldn't pair up.
    """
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
            if stage.closes and stage.residual is None:
                stage = _with_normalized_residual(stage, group[0].output, block, events, taps)
        stages.append(stage)
    if stages and _norm_after(list(groups.values())[-1][0].output, block, events):
        stages = [replace(stage, is_relative=True) for stage in stages]
    if first := next((stage for stage in stages[:-1] if stage.closes), None):
        stages[stages.index(first)] = _with_resumption(first, block, index, stream, events)
    return stages


def _norm_after(output: Tensor, block: nn.Module, events: Sequence[_Event]) -> _Event | None:
    """Returns the call of the norm that a layer's output goes straight into, if there is one."""
    readers = (event for event in events if event.input.data_ptr() == output.data_ptr())
    return next((event for event in readers if "Norm" in type(block.get_submodule(event.name)).__name__), None)


def _with_normalized_residual(
    stage: Stage, output: Tensor, block: nn.Module, events: Sequence[_Event], taps: Sequence[tuple[str, Tensor]]
) -> Stage:
    """Looks for an RMS norm between the stage's output and the residual stream."""
    call = _norm_after(output, block, events)
    if call is None or not isinstance(call.output, Tensor) or call.output.shape != output.shape:
        return stage
    expected = norm_gains(block.get_submodule(call.name), output) * output.float() / root_mean_square(output)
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
    place = [event.name for event in events].index(stage.closes or "")
    closed = block.get_submodule(stage.closes or "")
    hidden = stream.hidden[0].get().to(device_of(block))
    shape = first_output(events[place].output).shape
    later = [event for event in events[place + 1 :] if event.name and "." not in event.name]
    counts = Counter(event.name for event in events)
    names = [event.name for event in later if event.input.shape == hidden.shape == shape and counts[event.name] == 1]
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(hidden) * hidden.std()
    states: dict[str, Tensor] = {}

    def run(start: Tensor, stand_in: Tensor) -> Tensor:
        with standing_in(closed, lambda *_, **__: stage.as_closed(stand_in.clone())):
            return replace(stream.calls[0][index], added=None).run(block, start, stream.fork().shared[0]).float()

    def tap(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        states[name] = split_hidden(args, kwargs)[0].clone()

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(
                block.get_submodule(name).register_forward_pre_hook(partial(tap, name), with_kwargs=True)
            )
        whole = run(hidden, noise)
    gaps = ((name, (run(state, torch.zeros_like(noise)) - whole).norm()) for name, state in states.items())
    return replace(stage, resumes=next((name for name, gap in gaps if gap <= 1e-3 * whole.norm()), None))


@contextmanager
def standing_in(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    try:
        with_forward(module, forward)
        yield
    finally:
        del vars(module)["forward"]


def _with_closed(stage: Stage, output: Tensor, events: Sequence[_Event]) -> Stage:
    for event in events:
        if event.name and stage.names[0].startswith(f"{event.name}."):
            returned = first_output(event.output)
            rest = () if returned is event.output else event.output[1:]
            same = isinstance(returned, Tensor) and returned.data_ptr() == output.data_ptr()
            # `Stage.as_closed` can rebuild the module's result only if all its other items are None.
            is_plain = type(rest) is tuple and all(item is None for item in rest)
            if same and returned.shape == output.shape and is_plain:
                return replace(stage, closes=event.name, closed_rest=None if returned is event.output else rest)
    return stage


def _with_residual(stage: Stage, output: Tensor, taps: Sequence[tuple[str, Tensor]]) -> Stage:
    """Looks for two successive states of the residual stream that differ by a multiple of the stage's output."""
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
    """Calls `trace_stages` once for each kind of block, and reuses the result for blocks with the same modules."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], list[Stage]] = {}

    def __call__(self, block: nn.Module, index: int, stream: HiddenStates) -> list[Stage]:
        kind = tuple(f"{name}:{type(module).__name__}" for name, module in block.named_modules())
        if kind not in self._known:
            self._known[kind] = trace_stages(block, index, stream)
        return self._known[kind]
