"""Finds the tool calls in conversations, and counts how often two models would write the same one.

Nothing is generated. Both models read the conversation with its call, and they make the same call if they would choose
the same token at every place of it.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.data.chat import render, with_calls_as_text
from hf_mixq.hf.data.columns import Conversation, Message, as_list, to_document
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.images import media_kinds
from hf_mixq.hf.data.load import read_records
from hf_mixq.hf.data.tokenize import packaged_lines
from hf_mixq.hf.errors import located
from hf_mixq.hf.sources.tokenizers import stop_tokens
from hf_mixq.spec import Figures, MixqError, note
from hf_mixq.stages.evaluation.metrics import Z95

OWN_NAME = "hf-mixq tool calls v1"
_MOST_ROWS = 1000  # how far a user's dataset is searched for calls
_MOST_CALLS = 64
_MOST_TOKENS = 65_536  # for all of the conversations together
_LONGEST = 8192


@dataclass(frozen=True)
class Call:
    ids: Tensor  # the conversation, which ends with the call
    length: int  # how many of those tokens are the call's, with the token that ends the turn
    is_compared: Tensor  # for each of the call's tokens; false for its id, which no model can know


@dataclass(frozen=True)
class ToolCalls:
    name: str
    calls: Sequence[Call]

    @property
    def batches(self) -> list[Tensor]:
        return [call.ids[None, :-1] for call in self.calls]

    def agreement(self, floats: Sequence[Tensor], quantized: Sequence[Tensor]) -> Figures:
        """Takes each model's first choices at the places of each call."""

        def equal(first: Iterable[Tensor], second: Iterable[Tensor]) -> int:
            rows = zip(self.calls, first, second, strict=True)
            return sum(bool((one == other)[call.is_compared].all()) for call, one, other in rows)

        same = equal(floats, quantized)
        written = (call.ids[-call.length :] for call in self.calls)
        return {
            "dataset": self.name,
            "calls": len(self.calls),
            "same": same,
            "ci95": wilson_interval(same, len(self.calls)),
            "float_as_written": equal(floats, written),
        }


def wilson_interval(hits: int, count: int) -> list[float]:
    """Returns a share's 95% interval. Unlike the normal approximation, it holds when all or none are hits."""
    middle = hits + Z95**2 / 2
    spread = Z95 * math.sqrt(hits * (count - hits) / count + Z95**2 / 4)
    return [min(max(end / (count + Z95**2), 0.0), 1.0) for end in (middle - spread, middle + spread)]


def own_calls(encoder: Encoder, is_brief: bool) -> ToolCalls | None:
    """Returns the package's calls, or None if the model's template shows no tools."""
    if not encoder.tokenizer.chat_template:
        return None
    chats: Any = list(map(to_document, packaged_lines("tool_calls.jsonl")))
    with suppress(MixqError):  # the template refuses tools
        first = replace(chats[0], messages=chats[0].messages[:1])
        if first.tools[0]["function"]["name"] in render(encoder.tokenizer, first, as_prompt=True):
            used = chats[: len(chats) // 2] if is_brief else chats
            return _gathered(OWN_NAME, filter(None, (_call_at(chat, 1, encoder) for chat in used)))
    return None


def given_calls(dataset: Any, column: str | None, encoder: Encoder, name: str) -> ToolCalls | None:
    """Returns the first calls in a user's chats that the model could make, or None if there are none."""
    left_out = []

    def calls() -> Iterator[Call]:
        for record, where in itertools.islice(read_records(dataset, column, "test"), _MOST_ROWS):
            with located(where):
                chat = to_document(record, column) if "tool_calls" in repr(record) else None
            if not isinstance(chat, Conversation) or media_kinds(chat):
                continue
            for place, message in enumerate(chat.messages):
                if place and message["role"] == "assistant" and message.get("tool_calls"):
                    try:
                        call = _call_at(chat, place, encoder)
                    except MixqError:  # as Llama 3.1's template refuses two calls in one turn
                        call = None
                    if call is None:
                        left_out.append(where)
                        break
                    yield call

    found = _gathered(name, calls()) if encoder.tokenizer.chat_template else None
    if left_out:
        note(
            f"The tool-call figure leaves out calls in {len(left_out)} chats, which are too long or which the model's "
            f"template refuses. The first is {left_out[0]}."
        )
    return found


def _gathered(name: str, calls: Iterable[Call]) -> ToolCalls | None:
    kept = []
    tokens = 0
    for call in itertools.islice(calls, _MOST_CALLS):
        tokens += len(call.ids)
        if tokens > _MOST_TOKENS:
            break
        kept.append(call)
    return ToolCalls(name, kept) if kept else None


def _call_at(chat: Conversation, place: int, encoder: Encoder) -> Call | None:
    """Templates write calls in many ways, so a call starts where the text first differs from that without it."""
    before = replace(chat, messages=chat.messages[:place])
    message = chat.messages[place]

    def encoded(last: Message) -> list[int]:
        return encoder.encode(replace(chat, messages=[*before.messages, last]))

    ids = encoded(message)
    without = encoded({key: value for key, value in message.items() if key != "tool_calls"})
    writes_calls = ids != without
    if not writes_calls:
        ids = encoded(with_calls_as_text(message, render(encoder.tokenizer, before, as_prompt=True)))
    is_compared = torch.ones(len(ids), dtype=torch.bool)
    for other in map(encoded, _with_other_ids(message) if writes_calls else ()):
        if other != ids:
            is_compared[_shared(ids, other) : len(ids) - _shared(ids[::-1], other[::-1])] = False
    start = _shared(ids, without)
    # A template may put more text after the token that ends the turn, which no model writes.
    stops = stop_tokens(encoder.tokenizer)
    end = next((at + 1 for at in range(start, len(ids)) if ids[at] in stops), len(ids))
    fits = 0 < start < end <= min(encoder.context or _LONGEST, _LONGEST)
    return Call(torch.tensor(ids[:end]), end - start, is_compared[start:end]) if fits else None


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """Counts the tokens that both start with."""
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second))))


def _with_other_ids(message: Message) -> Iterator[Message]:
    """Yields the message once for each of its calls, with every character of that call's id changed."""
    calls = as_list(message["tool_calls"])
    for place, call in enumerate(calls):
        if isinstance(call, dict) and isinstance(call.get("id"), str):
            other = "".join("y" if letter == "x" else "x" for letter in call["id"])
            yield message | {"tool_calls": [*calls[:place], call | {"id": other}, *calls[place + 1 :]]}
