"""The forms in which chat templates expect a message: text or typed parts, and arguments as text or as a mapping."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Message = dict[str, Any]


def message_forms(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """The same conversation in each form. Arguments as a mapping come first: `tojson` would quote a string twice."""
    parsed = [_with_parsed_arguments(message) for message in messages]
    forms = [parsed] + [list(messages)] * (parsed != list(messages))
    yield from forms
    for form in forms:
        yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in form]


def without_text(messages: Sequence[Message]) -> list[Message]:
    """Other words in the same form. A template that renders these the same has not read the text."""
    return [
        message | {"content": "\u2205" if isinstance(message["content"], str) else [{"type": "text", "text": "\u2205"}]}
        for message in messages
    ]


def _with_parsed_arguments(message: Message) -> Message:
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    return message | {"tool_calls": [_parsed(call) for call in calls]}


def _parsed(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _parsed(call["function"])}
    try:
        return {**call, "arguments": json.loads(call["arguments"] or "{}")}
    except (KeyError, TypeError, ValueError, RecursionError):  # they are a mapping already, or no JSON
        return call
