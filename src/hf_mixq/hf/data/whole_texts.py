"""Samples for models that read a text whole and give one output for it. Each document is a sample of its own."""

import itertools
import json
from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from hf_mixq.core.task import Task
from hf_mixq.hf.data.columns import Conversation, Record, to_document, to_pair
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.images import media_kinds, split_media

_QUERY_EVERY = 4


def whole_samples(records: Iterable[Record], encoder: Encoder, column: str | None, length: int) -> Iterator[Tensor]:
    for given, where in records:
        record, media = split_media(given, column)
        if pair := None if column else to_pair(record):
            for texts in [pair] if encoder.task == Task.SCORE else zip(pair):
                yield _sample(texts, encoder, length, where)
        elif document := to_document(record, where, column):
            encoder.leave_out({*media, *media_kinds(document)}, where)
            if isinstance(document, Conversation) and not encoder.tokenizer.chat_template:
                document = "\n".join(message["content"] for message in document.messages)
            if isinstance(document, str):
                yield _sample((document,), encoder, length, where)
            else:
                yield torch.tensor(encoder.encode(document, where, most=length)[:length])


def _sample(texts: tuple[str, ...], encoder: Encoder, length: int, where: str) -> Tensor:
    for text in texts:
        encoder.require_unicode(text, where)
    if len(texts) == 2 and encoder.tokenizer.chat_template:  # a reward model's prompt and answer
        turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)]
        return torch.tensor(encoder.encode(Conversation(turns), where, most=length)[:length])
    texts = tuple(encoder.opening(text, length, encoder.tokenizer.truncation_side == "left") for text in texts)
    found = encoder.tokenizer(*texts, truncation=True, max_length=min(length, encoder.tokenizer.model_max_length))
    ids, segments = torch.tensor(encoder.encode(found["input_ids"], where)), found.get("token_type_ids", ())
    return encoder.attach(ids, {"token_type_ids": torch.tensor([segments])}) if any(segments) else ids


def packaged_lines(name: str) -> list[dict[str, Any]]:
    return list(map(json.loads, (files("hf_mixq.hf.data") / name).read_text("utf-8").splitlines()))


def packaged_records(name: str, as_pairs: bool) -> list[Record]:
    """From the package's queries and passages. Of pairs, every second one doesn't belong together."""
    rows = packaged_lines(name)
    found: list[Any] = []
    for number, (row, following) in enumerate(itertools.pairwise([*rows, rows[0]])):
        if as_pairs:
            found.append(((following if number % 2 else row)["query"], row["text"]))
        else:
            found += [row["text"]] + [row["query"]] * (number % _QUERY_EVERY == 0)
    return [(record, name) for record in found]
