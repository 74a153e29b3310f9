"""Carries batches of hidden states through the blocks, with each block's own arguments."""

import copy
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hf_mixq.hf.model.activation_cache import ActivationCache, CachedTensor
from hf_mixq.hf.model.offload import home_device
from hf_mixq.utils.devices import moved

SharedState = MutableMapping[Any, Any]


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the hidden state among a module's arguments, or None."""
    return args[0] if args else kwargs.get("hidden_states")


def watch_input(module: nn.Module, take: Callable[[Tensor], object], prepend: bool = False) -> RemovableHandle:
    """Calls `take` with the hidden state that the module is given, before the module runs."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden = hidden_input(args, kwargs)
        if isinstance(hidden, Tensor):
            take(hidden)

    return module.register_forward_pre_hook(hook, with_kwargs=True, prepend=prepend)


def first_output(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def as_output(hidden: Tensor, length: int) -> Any:
    """Returns `hidden` as a module would: bare if `length` is 0, or else in a tuple filled up with None."""
    return (hidden, *[None] * (length - 1)) if length else hidden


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
    # All blocks get the same few tensors, and comparing one waits for the device, so each pair is compared only once.
    share = partial(_shared, cache(torch.equal))
    return [
        replace(
            call,
            args=share(call.args, other.args),
            kwargs={key: share(value, other.kwargs.get(key)) for key, value in call.kwargs.items()},
        )
        for call, other in zip(calls, earlier, strict=True)
    ]


def _shared(are_equal: Callable[[Tensor, Tensor], bool], new: Any, old: Any) -> Any:
    if type(new) is type(old) is tuple and len(new) == len(old):
        return tuple(map(partial(_shared, are_equal), new, old))
    is_alike = type(new) is type(old) is Tensor and (new.dtype, new.device) == (old.dtype, old.device)
    return old if is_alike and are_equal(new, old) else new


@dataclass
class HiddenStates:
    store: ActivationCache
    calls: list[list[Call]]  # by batch, then by block
    hidden: list[CachedTensor]
    shared: list[SharedState | None]

    def __len__(self) -> int:
        return len(self.hidden)

    def fork(self) -> "HiddenStates":
        """Returns a stream that advances independently of this one. Nothing large is copied."""
        return self.only(range(len(self)))

    def only(self, batches: Sequence[int]) -> "HiddenStates":
        """Returns a stream of only the given batches, which advances independently of this one."""
        calls = [self.calls[batch] for batch in batches]
        hidden = [self.hidden[batch] for batch in batches]
        return HiddenStates(self.store, calls, hidden, [copy.copy(self.shared[batch]) for batch in batches])

    def run(self, block: nn.Module, index: int, batch: int) -> Tensor:
        hidden = moved(self.hidden[batch].get(), home_device(block))
        return self.calls[batch][index].run(block, hidden, self.shared[batch])

    def advance(self, block: nn.Module, index: int) -> None:
        for batch in range(len(self)):
            self.hidden[batch] = self.store.put(self.run(block, index, batch))
