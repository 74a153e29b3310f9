"""Turns a record of any common shape into text, a conversation or token ids.

The errors here don't say which record is at fault. The caller adds that with `located`.
"""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hf_mixq.spec import MixqError, listing

Message = dict[str, Any]  # its "content" is a text, or a list of parts such as texts and images


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    thinks: bool = False  # turns reasoning on, in chat templates that have a switch for it

    @property
    def text(self) -> str:
        """The conversation as it is given to a model that has no chat template."""
        return "\n".join(text_of(message["content"]) for message in self.messages)


Document = str | Conversation | list[int]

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
    *itertools.product(("query", "anchor"), ("passage", "document", "positive", "text")),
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


def is_header(cells: Iterable[object], column: str | None = None) -> bool:
    names = set(map(normal, cells))
    if column:
        return normal(column) in names
    return bool(names & {*_IDS, *_CHATS, *_TEXTS}) or any(map(names.issuperset, _PAIRS + _TWO_TEXTS))


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value)) or (isinstance(value, list) and not value)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def text_of(content: Any) -> str:
    """Returns the text of a message's content, or of one part of it. Images and other media have none."""
    return "".join(str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in as_list(content))


def require_distinct(columns: Iterable[object]) -> None:
    for name, count in Counter(map(normal, columns)).items():
        if name and count > 1:
            raise MixqError(f"two columns have the same name, {name!r}. Rename one.")


def from_cell(value: Any, name: str) -> Any:
    """Parses the value of a column of lists if it is a string, since a table can only hold a list as JSON."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        parsed = json.loads(value)
        if isinstance(parsed, list):
            return _plain(parsed)
    raise MixqError(f"{name} must be a JSON list, not {value!r:.60}.")


def to_document(record: Any, column: str | None = None) -> Document | None:
    """Returns the record as text, a conversation or token ids, or None if it is empty."""
    record = _plain(record)
    if is_empty(record):
        return None
    if isinstance(record, str):
        return record
    if isinstance(record, Mapping):
        return _from_columns(record, column)
    if isinstance(record, list | tuple):
        if all(isinstance(item, int) and not isinstance(item, bool) for item in record):
            return list(record)
        if all(isinstance(item, Mapping) for item in record):
            return Conversation(list(map(_message, record)))
    raise MixqError(f"{record!r:.60} is not text, a conversation or a list of token ids.")


def to_pair(record: Any) -> tuple[str, str] | None:
    """Returns the two texts that a reranker or a classifier would read together, if the record has them."""
    match record:
        case [str(first), str(second)]:
            return first, second
    texts = {name: value for name, value in _cells(record).items() if isinstance(value, str) and value.strip()}
    for first, second in _TWO_TEXTS:
        if first in texts and second in texts:
            return texts[first], texts[second]
    return None


def _plain(value: Any) -> Any:
    """Turns an array into a list, and a tokenizer's batch of one row into that row."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    match value:
        case [list(row)]:
            return row
    return value


def _cells(record: object) -> dict[str, Any]:
    return {normal(key): value for key, value in record.items()} if isinstance(record, Mapping) else {}


def _from_columns(record: Mapping[Any, Any], column: str | None) -> Document | None:
    if all(is_empty(_plain(value)) for value in record.values()):
        return None
    cells = _cells(record)
    if column and column in record:  # an exact name settles which of two columns such as "text" and "Text" is meant
        cells[normal(column)] = record[column]
    else:
        require_distinct(record)
    filled = {name: _plain(value) for name, value in cells.items() if not is_empty(_plain(value))}
    advice = f"it has {listing(map(repr, record), 12)}. {PICK_A_COLUMN}"
    if column:
        if normal(column) not in cells:
            raise MixqError(f"the record has no column {column!r}; {advice}")
        return _from_column(normal(column), filled)
    if "role" in filled and "content" in cells:
        raise MixqError('this is a single chat message. Put each conversation in a list of its own, or in "messages".')
    # Token ids beside a text were made from that text, so they come first. Of a text and a chat, either could be meant.
    present = [name for name in _IDS if name in filled] or [name for name in _CHATS + _TEXTS if name in filled]
    if len(present) > 1:
        raise MixqError(f"both {present[0]} and {present[1]} could be the text; {advice}")
    if present:
        return _from_column(present[0], filled)
    for asked, answered in _PAIRS:
        if asked in cells and answered in cells:
            return _exchange(filled, asked, answered)
    if is_header(cells) and not to_pair(record):  # the record has a column for its text, but that is empty
        return None
    match list(cells.values()):
        case [str(only_cell)]:
            return only_cell
    raise MixqError(f"can't tell which column holds the text; {advice}")


def _from_column(name: str, filled: Mapping[str, Any]) -> Document | None:
    value = filled.get(name)
    if name in _IDS + _CHATS:
        value = from_cell(value, name)
    elif isinstance(value, int | float):
        value = str(value)
    document = to_document(value)
    if isinstance(document, Conversation) and "tools" in filled:
        return Conversation(document.messages, from_cell(filled["tools"], "tools"))
    if isinstance(document, list) and "attention_mask" in filled:
        mask = from_cell(filled["attention_mask"], "attention_mask")
        if not isinstance(mask, list | tuple) or len(mask) != len(document):
            raise MixqError(f"attention_mask must be as long as the {len(document)} token ids.")
        return list(itertools.compress(document, mask))
    return document


def _exchange(filled: Mapping[str, Any], asked: str, answered: str) -> Conversation | None:
    turns = {"system": filled.get("system"), "user": filled.get(asked), "assistant": filled.get(answered)}
    if asked == "instruction":
        parts = [_words(filled[key]) for key in (asked, "input", "context") if key in filled]
        turns["user"] = "\n\n".join(parts) or None
    messages: list[Message] = []
    for role, value in turns.items():
        if isinstance(value, list):
            messages += map(_message, value)
        elif value is not None:
            messages.append({"role": role, "content": _words(value)})
    return Conversation(messages) if messages else None


def _words(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise MixqError(f"{value!r:.60} is not text. {PICK_A_COLUMN}")
    return str(value)


def _message(item: object) -> Message:
    fields = _cells(item)
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str) or not fields.keys() & {"content", "value", "tool_calls"}:
        raise MixqError(f'a message needs "role" and "content" (or "from" and "value"), unlike {item!r:.60}.')
    fields = {key: value for key, value in fields.items() if value is not None}
    content = fields.pop("content" if "content" in fields else "value", "")
    if isinstance(content, Mapping):  # a tool's result
        content = json.dumps(content, ensure_ascii=False, default=str)
    return fields | {"role": _SPEAKERS.get(normal(role), normal(role)), "content": content}
