"""Turns a conversation into text, with the model's chat template."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hf_mixq.hf.data.columns import Conversation, Message, as_list, text_of
from hf_mixq.spec import MixqError, first_line

# What a valid template raises for messages in a form that it doesn't expect.
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, AttributeError, KeyError)
_DATE_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


def with_fixed_date(template: str) -> str:
    """Fixes the date that some templates put in the prompt, so that runs on different days give the same files.

    The template's source is edited, since Transformers passes no function into a template.
    """
    return _DATE_CALL.sub(lambda call: json.dumps(datetime(2025, 1, 15).strftime(call[2])), template)


def render(tokenizer: PreTrainedTokenizerBase, chat: Conversation, as_prompt: bool) -> str:
    """Applies the chat template to each form of the messages in turn, and returns the text that loses the least.

    Templates disagree on the form of a message, and some silently drop a form that they don't read.
    """
    messages = [message | {"content": text_of(message["content"])} for message in chat.messages]
    options = {"tools": chat.tools, "add_generation_prompt": as_prompt, "tokenize": False}
    if chat.thinks:
        options.update(enable_thinking=True, thinking=True)
    refusals = []
    texts: dict[tuple[int, int], str] = {}
    with_text = _lost_texts(messages, "")  # how many messages have any text
    for form in _forms(messages):
        try:
            template = with_fixed_date(tokenizer.get_chat_template(tools=chat.tools))
            text = tokenizer.apply_chat_template(form, chat_template=template, **options)
        except TEMPLATE_ERRORS as error:
            refusals.append(error)
            continue
        lost = (_lost_texts(messages, text), _lost_arguments(form, text))
        if not any(lost):
            return text
        if lost[0] < with_text or not with_text:  # a form that loses all of the text is of no use
            texts.setdefault(lost, text)
    if texts:
        return texts[min(texts)]
    cause = first_line(refusals[0]) if refusals else "it leaves out all of the text. Check the roles."
    raise MixqError(f"the model's chat template refuses this conversation: {cause}")


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the messages with parsed tool arguments, as most templates expect, then as given, then in typed parts."""
    parsed = _with_parsed_arguments(messages)
    yield parsed
    yield messages
    for form in (parsed, messages):
        yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in form]


def _with_parsed_arguments(messages: list[Message]) -> list[Message]:
    parsed = copy.deepcopy(messages)
    for function in _called_functions(parsed):
        with suppress(KeyError, TypeError, ValueError, RecursionError):  # they are absent, parsed already, or not JSON
            function["arguments"] = json.loads(function["arguments"] or "{}")
    return parsed


def with_calls_as_text(message: Message, prompt: str) -> Message:
    """Moves a message's tool calls into its text, for a template that shows tools but leaves calls to the model.

    Such a template's `prompt` says how to mark a call: in Granite's way, in that of Hermes, or not at all.
    """
    functions = _called_functions(_with_parsed_arguments([message]))
    calls = [json.dumps({key: one.get(key) for key in ("name", "arguments")}, ensure_ascii=False) for one in functions]
    if "<|tool_call|>" in prompt:
        calls = [f"<|tool_call|>[{', '.join(calls)}]"]
    elif "<tool_call>" in prompt:
        calls = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    return {"role": message["role"], "content": text_of(message["content"]) + "\n".join(calls)}


def _called_functions(messages: list[Message]) -> list[dict[str, Any]]:
    """Lists the messages' tool calls. Each has its "arguments" either directly, or within a "function"."""
    calls = [call for message in messages for call in as_list(message.get("tool_calls")) if isinstance(call, dict)]
    functions = [call.get("function", call) for call in calls]
    return [function for function in functions if isinstance(function, dict)]


def _lost_texts(messages: list[Message], rendered: str) -> int:
    """Counts the messages that are missing from `rendered`.

    Templates trim and escape text, so only one word of each is looked for: the longest in its last 200 characters.
    """
    words = (max(re.findall(r"\w+", message["content"][-200:]), key=len, default="") for message in messages)
    rendered = rendered.casefold()
    return sum(word.casefold() not in rendered for word in words)


def _lost_arguments(messages: list[Message], rendered: str) -> int:
    """Counts the tool calls whose arguments the template dropped, quoted a second time, or wrote as a Python dict."""

    def is_lost(arguments: object) -> bool:
        if isinstance(arguments, str):
            return arguments not in rendered or json.dumps(arguments) in rendered
        is_filled = isinstance(arguments, dict) and bool(arguments)
        return is_filled and str(arguments) in rendered

    return sum(is_lost(function.get("arguments")) for function in _called_functions(messages))
