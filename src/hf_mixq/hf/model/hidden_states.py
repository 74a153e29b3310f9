"""Batches of hidden states on their way through the blocks, with each block's own arguments."""

import copy
import itertools
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from hf_mixq.hf.model.activation_cache import ActivationCache, CachedTensor

SharedState = MutableMapping[Any, Any]


def split_hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, "Call"]:
    if args:
        return args[0], Call(args[1:], kwargs)
    return kwargs["hidden_states"], Call((), {key: value for key, value in kwargs.items() if key != "hidden_states"})


def first_output(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def as_held(hidden: Tensor, streams_first: bool) -> Tensor:
    return hidden.movedim(0, 2) if streams_first else hidden


def as_given(hidden: Tensor, streams_first: bool) -> Tensor:
    return hidden.movedim(2, 0).contiguous() if streams_first else hidden


@dataclass(frozen=True)
class Call:
    """A block's arguments after the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_skipped: bool = False  # as blocks that attend to an image are on text
    streams_first: bool = False  # the block takes [streams, batch, tokens, hidden], which we hold tokens first
    added: CachedTensor | None = None  # by the model's own code before this block, as some add an image's features

    def shared_state(self) -> SharedState | None:
        """The empty mapping that some models pass to all blocks, for one to leave keys and values for another."""
        values = (*self.args, *self.kwargs.values())
        return next((value for value in values if isinstance(value, MutableMapping) and not value), None)

    def run(self, block: nn.Module, hidden: Tensor, shared: SharedState | None) -> Tensor:
        if self.is_skipped:
            return hidden.clone()
        captured = self.shared_state()

        def place(value: Any) -> Any:
            if captured is not None and value is captured and shared is not None:
                shared.update({key: send_to_device(item, hidden.device) for key, item in shared.items()})
                return shared
            return send_to_device(value, hidden.device)

        kwargs = {key: place(value) for key, value in self.kwargs.items()}
        # Some blocks add to their input in place.
        hidden = hidden.clone() if self.added is None else hidden + self.added.get().to(hidden)
        output = block(as_given(hidden, self.streams_first), *map(place, self.args), **kwargs)
        return as_held(first_output(output), self.streams_first)


def sharing_tensors(calls: Sequence[Call], earlier: Sequence[Call]) -> list[Call]:
    """One batch's calls, with another's rotary tables and masks where they are equal, so that they are held once."""
    shared: dict[int, Tensor] = {}

    def share(own: Any, other: Any) -> Any:
        if type(own) is type(other) is tuple and len(own) == len(other):
            return tuple(map(share, own, other))
        if not (type(own) is type(other) is Tensor and (own.dtype, own.device) == (other.dtype, other.device)):
            return own
        if id(own) not in shared:
            shared[id(own)] = other if own.equal(other) else own
        return shared[id(own)]

    return [
        replace(
            call,
            args=share(call.args, other.args),
            kwargs={key: share(value, other.kwargs.get(key)) for key, value in call.kwargs.items()},
        )
        for call, other in zip(calls, earlier, strict=True)
    ]


@dataclass
class HiddenStates:
    store: ActivationCache
    calls: Sequence[Sequence[Call]]  # by batch, then by block
    hidden: list[CachedTensor]
    shared: list[SharedState | None]

    def __len__(self) -> int:
        return len(self.hidden)

    def __add__(self, other: "HiddenStates") -> "HiddenStates":
        return HiddenStates(
            self.store, [*self.calls, *other.calls], self.hidden + other.hidden, self.shared + other.shared
        )

    def fork(self) -> "HiddenStates":
        """A stream that goes its own way from here. Nothing large is copied."""
        return self.only(range(len(self)))

    def only(self, batches: Sequence[int]) -> "HiddenStates":
        """A fork with some of the batches."""
        calls, hidden = [self.calls[batch] for batch in batches], [self.hidden[batch] for batch in batches]
        return HiddenStates(self.store, calls, hidden, [copy.copy(self.shared[batch]) for batch in batches])

    def run(self, block: nn.Module, index: int, batch: int) -> Tensor:
        hidden = self.hidden[batch].get().to(device_of(block))
        return self.calls[batch][index].run(block, hidden, self.shared[batch])

    def advance(self, block: nn.Module, index: int) -> None:
        for batch in range(len(self)):
            self.hidden[batch] = self.store.put(self.run(block, index, batch))


def device_of(module: nn.Module) -> torch.device:
    return next(itertools.chain(module.parameters(), module.buffers())).device
