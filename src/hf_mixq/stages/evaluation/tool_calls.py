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

from hf_mixq.hf.data.columns import Conversation, to_document
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.images import media_kinds
from hf_mixq.hf.data.load import read_records
from hf_mixq.hf.data.tokenize import packaged_lines
from hf_mixq.hf.errors import located
from hf_mixq.hf.sources.tokenizers import stop_tokens
from hf_mixq.spec import Figures, MixqError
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


@dataclass(frozen=True)
class ToolCalls:
    name: str
    calls: Sequence[Call]

    @property
    def batches(self) -> list[Tensor]:
        return [call.ids[None, :-1] for call in self.calls]

    def agreement(self, floats: Sequence[Tensor], quantized: Sequence[Tensor]) -> Figures:
        """Takes each model's first choices at the places of each call."""
        same = sum(map(torch.equal, floats, quantized))
        written = (call.ids[-call.length :] for call in self.calls)
        return {
            "dataset": self.name,
            "calls": len(self.calls),
            "same": same,
            "ci95": wilson_interval(same, len(self.calls)),
            "float_as_written": sum(map(torch.equal, floats, written)),
        }


def wilson_interval(hits: int, count: int) -> list[float]:
    """Returns a share's 95% interval. Unlike the normal approximation, it holds when all or none are hits."""
    middle = hits + Z95**2 / 2
    spread = Z95 * math.sqrt(hits * (count - hits) / count + Z95**2 / 4)
    return [min(max(end / (count + Z95**2), 0.0), 1.0) for end in (middle - spread, middle + spread)]


def own_calls(encoder: Encoder, is_brief: bool) -> ToolCalls | None:
    """Returns the package's calls, or None if the model's template shows no tools or writes no calls."""
    if not encoder.tokenizer.chat_template:
        return None
    chats: Any = list(map(to_document, packaged_lines("tool_calls.jsonl")))
    with suppress(MixqError):  # the template refuses tools
        first = replace(chats[0], messages=chats[0].messages[:1])
        if encoder.encode(first) != encoder.encode(replace(first, tools=None)):
            used = chats[: len(chats) // 2] if is_brief else chats
            return _gathered(OWN_NAME, (call for chat in used for call in _calls_in(chat, encoder)))
    return None


def given_calls(dataset: Any, column: str | None, encoder: Encoder, name: str) -> ToolCalls | None:
    """Returns the first calls in a user's chats, or None if they have none that the template writes."""

    def calls() -> Iterator[Call]:
        for record, where in itertools.islice(read_records(dataset, column, "test"), _MOST_ROWS):
            if "tool_calls" in repr(record):
                with located(where):
                    chat = to_document(record, column)
                    if isinstance(chat, Conversation) and not media_kinds(chat):
                        yield from _calls_in(chat, encoder)

    return _gathered(name, calls()) if encoder.tokenizer.chat_template else None


def _gathered(name: str, calls: Iterable[Call]) -> ToolCalls | None:
    kept = []
    tokens = 0
    for call in itertools.islice(calls, _MOST_CALLS):
        tokens += len(call.ids)
        if tokens > _MOST_TOKENS:
            break
        kept.append(call)
    return ToolCalls(name, kept) if kept else None


def _calls_in(chat: Conversation, encoder: Encoder) -> Iterator[Call]:
    """Templates write calls in many ways, so a call starts where the text first differs from that without it."""
    stops = stop_tokens(encoder.tokenizer)
    longest = min(encoder.context or _LONGEST, _LONGEST)
    for place, message in enumerate(chat.messages):
        if not (place and message["role"] == "assistant" and message.get("tool_calls")):
            continue
        before = chat.messages[:place]
        silent = {key: value for key, value in message.items() if key != "tool_calls"}
        ids, without = (encoder.encode(replace(chat, messages=[*before, last])) for last in (message, silent))
        if len(ids) > longest:
            return
        start = len(list(itertools.takewhile(bool, map(operator.eq, ids, without))))
        # A template may put more text after the token that ends the turn, which no model writes.
        end = next((at + 1 for at in range(start, len(ids)) if ids[at] in stops), len(ids))
        if 0 < start < end:
            yield Call(torch.tensor(ids[:end]), end - start)
