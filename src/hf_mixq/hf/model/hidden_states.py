"""Carries batches of hidden states through the blocks, with each block's own arguments."""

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
    """Holds a block's arguments other than the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_skipped: bool = False  # the model didn't call the block, as with cross-attention to an image on plain text
    # Whether the block takes several parallel residual streams as [streams, batch, tokens, hidden]. We store such a
    # state as [batch, tokens, streams, hidden].
    streams_first: bool = False
    added: CachedTensor | None = None  # what the model adds to the state before this block, such as image features

    def shared_state(self) -> SharedState | None:
        """Returns the empty mapping that some models pass to all blocks, so that they can share keys and values."""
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
    """Returns `calls` with each tensor that equals its counterpart in `earlier` replaced by that counterpart.

    Batches often have the same rotary tables and masks, which are then held in memory only once.
    """
    shared: dict[int, Tensor] = {}

    def share(new: Any, old: Any) -> Any:
        if type(new) is type(old) is tuple and len(new) == len(old):
            return tuple(map(share, new, old))
        if not (type(new) is type(old) is Tensor and (new.dtype, new.device) == (old.dtype, old.device)):
            return new
        if id(new) not in shared:
            shared[id(new)] = old if new.equal(old) else new
        return shared[id(new)]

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
        """Returns a stream that advances independently of this one. Nothing large is copied."""
        return self.only(range(len(self)))

    def only(self, batches: Sequence[int]) -> "HiddenStates":
        """Returns a stream of only the given batches, which advances independently of this one."""
        calls = [self.calls[batch] for batch in batches]
        hidden = [self.hidden[batch] for batch in batches]
        return HiddenStates(self.store, calls, hidden, [copy.copy(self.shared[batch]) for batch in batches])

    def run(self, block: nn.Module, index: int, batch: int) -> Tensor:
        hidden = self.hidden[batch].get().to(device_of(block))
        return self.calls[batch][index].run(block, hidden, self.shared[batch])

    def advance(self, block: nn.Module, index: int) -> None:
        for batch in range(len(self)):
            self.hidden[batch] = self.store.put(self.run(block, index, batch))


def device_of(module: nn.Module) -> torch.device:
    return next(itertools.chain(module.parameters(), module.buffers())).device
