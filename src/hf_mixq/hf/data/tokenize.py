"""Turns datasets into samples, and samples into batches."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.data.columns import Conversation, Record, to_document, to_pair
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.images import illustrated, media_kinds, split_media
from hf_mixq.hf.data.load import read_records
from hf_mixq.hf.data.sample import extras_of, with_extras
from hf_mixq.hf.model.tasks import Task
from hf_mixq.spec import MixqError, first_line
from hf_mixq.spec.datasets import PRESETS
from hf_mixq.utils import preserved_randomness

_QUERY_EVERY = 4


def dataset_samples(
    dataset: Any, encoder: Encoder, *, column: str | None, most: int, seed: int = 0, held_out: bool = False
) -> Iterator[Tensor]:
    """Returns samples from the start of a dataset, which is read only as far as they are asked for."""
    length = encoder.length
    if isinstance(dataset, str) and dataset in PRESETS:
        samples = _preset_samples(dataset, encoder, length, most, seed, "validation" if held_out else "train")
        if encoder.task == Task.TEXT:
            return iter(samples)
        texts = ((encoder.tokenizer.decode(ids, skip_special_tokens=True), dataset) for ids in samples)
        return whole_samples(texts, encoder, None, length)
    records = read_records(dataset, column, "test" if held_out else "train")
    if encoder.task != Task.TEXT:
        return itertools.islice(whole_samples(records, encoder, column, length), most)
    place = Path(dataset).expanduser() if isinstance(dataset, str | os.PathLike) else Path()
    encoded = _encoded(records, encoder, column, place if place.is_dir() else place.parent, most * length)
    return itertools.islice(encoder.pack(encoded, length), most)


def _encoded(
    records: Iterable[Record], encoder: Encoder, column: str | None, folder: Path, tokens: int
) -> Iterator[list[int] | Tensor]:
    for given, where in records:
        record, media = split_media(given, column)
        document = to_document(record, where, column)
        kinds = {*media, *media_kinds(document)}
        if "image" in kinds and encoder.processor:
            encoder.leave_out(kinds - {"image"}, where)
            yield encoder.with_images(*illustrated(document, media.get("image", []), folder, where), where)
        else:
            encoder.leave_out(kinds, where)
            if document:
                yield encoder.encode(document, where, most=tokens)


def passages(name: str, encoder: Encoder) -> list[Tensor]:
    """Returns samples of a text file that ships with the package, for models that can't generate text."""
    return list(whole_samples(packaged_records(name, encoder.reads_pairs), encoder, None, encoder.length))


@preserved_randomness()
def _preset_samples(name: str, encoder: Encoder, length: int, count: int, seed: int, split: str) -> list[Tensor]:
    try:
        from optimum.gptq.data import get_dataset

        samples = get_dataset(name, encoder.tokenizer, nsamples=count, seqlen=length, seed=seed, split=split)
    except Exception as error:  # datasets and the Hub client raise errors with no common base
        raise MixqError(
            f"Could not fetch the {name} dataset ({first_line(error):.200}). Give a local file instead."
        ) from error
    samples = (encoder.with_bos(sample["input_ids"].flatten().tolist())[:length] for sample in samples)
    return [torch.tensor(encoder.encode(sample, name)) for sample in samples]


def packaged(name: str, encoder: Encoder, as_prompt: bool = False) -> list[list[int]]:
    """Returns the token ids of each record in a text file that ships with the package."""
    documents = (to_document(record, name, None) for record in packaged_lines(name))
    return [encoder.encode(document, name, as_prompt) for document in documents if document]


def batch_indices(samples: Sequence[Tensor], indices: Iterable[int], size: int) -> list[list[int]]:
    """Groups consecutive samples of equal length into batches of at most `size`, so that nothing needs padding.

    A sample with further inputs beside its ids, such as an image's pixels, is a batch of its own.
    """

    def kind(index: int) -> int:
        return -1 - index if extras_of(samples[index]) else len(samples[index])

    runs = (list(run) for _, run in itertools.groupby(indices, key=kind))
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def stacked(samples: Sequence[Tensor], batches: Iterable[Sequence[int]]) -> list[Tensor]:
    return [
        with_extras(torch.stack([samples[index] for index in batch]), extras_of(samples[batch[0]])) for batch in batches
    ]


def whole_samples(records: Iterable[Record], encoder: Encoder, column: str | None, length: int) -> Iterator[Tensor]:
    """Makes each document a sample of its own, for models that give one output for a whole text."""
    for given, where in records:
        record, media = split_media(given, column)
        pair = None if column else to_pair(record)
        if pair and encoder.task == Task.SCORE:
            yield _sample(pair, encoder, length, where)
        elif pair:
            for text in pair:
                yield _sample((text,), encoder, length, where)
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
    encoded = encoder.tokenizer(*texts, truncation=True, max_length=min(length, encoder.tokenizer.model_max_length))
    ids = torch.tensor(encoder.encode(encoded["input_ids"], where))
    segments = encoded.get("token_type_ids", ())
    return encoder.attach(ids, {"token_type_ids": torch.tensor([segments])}) if any(segments) else ids


def packaged_lines(name: str) -> list[dict[str, Any]]:
    return list(map(json.loads, (files("hf_mixq.hf.data") / name).read_text("utf-8").splitlines()))


def packaged_records(name: str, as_pairs: bool) -> list[Record]:
    """Returns the queries and passages that ship with the package, singly or as pairs.

    Every second pair is mismatched on purpose, so that a reranker sees low scores too.
    """
    rows = packaged_lines(name)
    records: list[Any] = []
    for number, (row, following) in enumerate(itertools.pairwise([*rows, rows[0]])):
        if as_pairs:
            query = (following if number % 2 else row)["query"]
            records.append((query, row["text"]))
        else:
            records.append(row["text"])
            if number % _QUERY_EVERY == 0:
                records.append(row["query"])
    return [(record, name) for record in records]
