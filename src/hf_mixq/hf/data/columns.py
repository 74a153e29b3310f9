"""Turns a record of any common shape into text, a conversation or token ids."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hf_mixq.spec import MixqError, listing


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    thinks: bool = False  # turns reasoning on, in chat templates that have a switch for it


class Message(dict[str, Any]):
    """A chat message whose "content" is text only. `parts` keeps the content as it was given, images included."""

    parts: list[Any]


Document = str | Conversation | list[int]
Record = tuple[Any, str]  # a row as it was read, and its location for error messages

_IDS = ("input_ids", "token_ids")
_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content")
_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
)
_TWO_TEXTS = (
    *((first, second) for first in ("query", "anchor") for second in ("passage", "document", "positive", "text")),
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "answer"),
)
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "chatgpt": "assistant"}
PICK_A_COLUMN = (
    "Pick one with text_column= (--text-column), or eval_text_column= (--eval-text-column) for held-out text."
)


def normal(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().strip('"').lower())


def is_header(cells: Iterable[object], column: str | None) -> bool:
    names = set(map(normal, cells))
    if column:
        return normal(column) in names
    return bool(names & {*_IDS, *_CHATS, *_TEXTS}) or any(names >= set(pair) for pair in (*_PAIRS, *_TWO_TEXTS))


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value)) or (isinstance(value, list) and not value)


def to_document(record: Any, where: str, column: str | None) -> Document | None:
    """Returns the record as text, a conversation or token ids, or None if it is empty."""
    if hasattr(record, "tolist"):
        record = record.tolist()
    if is_empty(record):
        return None
    if isinstance(record, str):
        return record
    if isinstance(record, Mapping):
        return _from_columns(record, where, column)
    if isinstance(record, list | tuple):
        if all(isinstance(item, int) and not isinstance(item, bool) for item in record):
            return list(record)
        if all(isinstance(item, Mapping) for item in record):
            return Conversation([_message(item, where) for item in record])
        if len(record) == 1 and isinstance(record[0], list):  # a tokenizer's batch of one
            return to_document(record[0], where, column)
    raise MixqError(f"{where}: {record!r:.60} is not text, a conversation or a list of token ids.")


def to_pair(record: Any) -> tuple[str, str] | None:
    """Returns the two texts that a reranker or a classifier would read together, if the record has them."""
    if isinstance(record, list | tuple) and len(record) == 2 and all(isinstance(text, str) for text in record):
        return record[0], record[1]
    cells = {normal(key): value for key, value in record.items()} if isinstance(record, Mapping) else {}
    texts = {key: value for key, value in cells.items() if isinstance(value, str) and value.strip()}
    return next(
        ((texts[first], texts[second]) for first, second in _TWO_TEXTS if {first, second} <= texts.keys()), None
    )


def _from_columns(record: Mapping[Any, Any], where: str, column: str | None) -> Document | None:
    cells = {normal(key): value.tolist() if hasattr(value, "tolist") else value for key, value in record.items()}
    filled = {key: value for key, value in cells.items() if not is_empty(value)}
    columns = listing((repr(key) for key in record), 12)
    if all(map(is_empty, record.values())):
        return None
    twins = _twins(record) if len(cells) < len(record) else []
    if twins:
        if column not in twins:
            raise MixqError(f"{where}: the columns {listing(map(repr, twins))} have the same name. Rename one.")
        return _from_columns({column: record[column]}, where, column)
    if column:
        if normal(column) not in cells:
            raise MixqError(f"{where} has no column {column!r}; it has {columns}. {PICK_A_COLUMN}")
        return _cell(normal(column), filled, where)
    if "role" in filled and "content" in cells:
        raise MixqError(
            f'{where} is a single chat message. Put each conversation in a list of its own, or in "messages".'
        )
    for names in (_IDS, _CHATS, _TEXTS):
        present = [name for name in names if name in filled]
        # If a record has both text and token ids, the ids were made from the text, so they are used. If it has both
        # text and a conversation, either could be meant, which is an error.
        rivals = [name for name in _TEXTS if name in filled and names is _CHATS]
        if present and len(present + rivals) > 1:
            both = " and ".join((present + rivals)[:2])
            raise MixqError(f"{where}: both {both} could be the text, among {columns}. {PICK_A_COLUMN}")
        if present:
            return _cell(present[0], filled, where)
    for asked, answered in _PAIRS:
        if asked in cells and answered in cells:
            return _exchange(filled, asked, answered, where)
    if is_header(cells, None) and not to_pair(record):
        return None
    if not filled:
        return None
    if len(cells) == 1:
        (only_cell,) = filled.values()
        if isinstance(only_cell, str):
            return only_cell
    raise MixqError(f"{where}: can't tell which column holds the text; it has {columns}. {PICK_A_COLUMN}")


def _twins(record: Mapping[Any, Any]) -> list[Any]:
    """Returns the columns whose names are the same once they are normalized."""
    names = Counter(map(normal, record))
    return [key for key in record if normal(key) and names[normal(key)] > 1]


def _cell(name: str, filled: Mapping[str, Any], where: str) -> Document | None:
    value = filled.get(name)
    if isinstance(value, str) and name in (*_IDS, *_CHATS):  # a table can only hold a list as JSON
        value = json_list(value, name, where)
    if isinstance(value, int | float) and name not in (*_IDS, *_CHATS):
        value = str(value)
    document = to_document(value, where, None)
    if isinstance(document, list) and "attention_mask" in filled:
        return _without_padding(document, filled["attention_mask"], where)
    if isinstance(document, Conversation) and "tools" in filled:
        tools = filled["tools"]
        return Conversation(document.messages, json_list(tools, "tools", where) if isinstance(tools, str) else tools)
    return document


def _without_padding(ids: list[int], mask: Any, where: str) -> list[int]:
    mask = json_list(mask, "attention_mask", where) if isinstance(mask, str) else mask
    if isinstance(mask, list) and len(mask) == 1 and isinstance(mask[0], list):
        mask = mask[0]
    if not isinstance(mask, list | tuple) or len(mask) != len(ids):
        raise MixqError(f"{where}: attention_mask must be as long as the {len(ids)} token ids.")
    return list(itertools.compress(ids, mask))


def json_list(text: str, name: str, where: str) -> list[Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise MixqError(f"{where}: {name} must be a JSON list, not {text!r:.60}.")
    return value


def _exchange(filled: Mapping[str, Any], asked: str, answered: str, where: str) -> Conversation | None:
    turns = {"system": filled.get("system"), "user": filled.get(asked), "assistant": filled.get(answered)}
    if asked == "instruction":
        parts = [_words(filled[key], where) for key in (asked, "input", "context") if key in filled]
        turns["user"] = "\n\n".join(parts) or None
    messages = []
    for role, value in turns.items():
        if isinstance(value, list):
            messages += [_message(item, where) for item in value]
        elif value is not None:
            messages.append({"role": role, "content": _words(value, where)})
    return Conversation(messages) if messages else None


def _words(value: object, where: str) -> str:
    if not isinstance(value, str | int | float):
        raise MixqError(f"{where}: {value!r:.60} is not text. {PICK_A_COLUMN}")
    return str(value)


def _message(item: object, where: str) -> dict[str, Any]:
    fields = {normal(key): value for key, value in item.items()} if isinstance(item, Mapping) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str) or not fields.keys() & {"content", "value", "tool_calls"}:
        raise MixqError(f'{where}: a message needs "role" and "content" (or "from" and "value"), unlike {item!r:.60}.')
    content = next((text for key in ("content", "value") if (text := fields.pop(key, None)) is not None), "")
    parts = content if isinstance(content, list) else None
    if isinstance(content, Mapping):  # a tool's result
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content = "".join(str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in content)
    extras = {key: value for key, value in fields.items() if value is not None}
    message = Message(extras, role=_SPEAKERS.get(normal(role), normal(role)), content=str(content))
    message.parts = parts or [message["content"]]
    return message
