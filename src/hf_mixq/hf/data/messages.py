"""The forms in which chat templates expect a message: text or typed parts, and arguments as text or as a mapping."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Message = dict[str, Any]


def message_forms(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """The same conversation in each form, first as it was given."""
    parsed = [_with_parsed_arguments(message) for message in messages]
    forms = [list(messages)] + [parsed] * (parsed != list(messages))
    yield from forms
    for form in forms:
        yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in form]


def lost_texts(messages: Sequence[Message], rendered: str) -> int:
    """How many messages are not in the rendering. One word stands for each, since templates trim and escape text."""
    words = (max(re.findall(r"\w+", message["content"][-200:]), key=len, default="") for message in messages)
    rendered = rendered.casefold()
    return sum(word.casefold() not in rendered for word in words)


def lost_arguments(messages: Sequence[Message], rendered: str) -> int:
    """How many calls have arguments as text that the template dropped, or quoted a second time."""
    calls = (call for message in messages for call in _calls(message) if isinstance(call, Mapping))
    functions = (call.get("function", call) for call in calls)
    given = (function.get("arguments") for function in functions if isinstance(function, Mapping))
    return sum(isinstance(arguments, str) and arguments not in rendered for arguments in given)


def _calls(message: Message) -> list[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list) else []


def _with_parsed_arguments(message: Message) -> Message:
    return message | {"tool_calls": [_parsed(call) for call in calls]} if (calls := _calls(message)) else message


def _parsed(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _parsed(call["function"])}
    try:
        return {**call, "arguments": json.loads(call["arguments"] or "{}")}
    except (KeyError, TypeError, ValueError, RecursionError):  # they are a mapping already, or no JSON
        return call
