"""Datasets to samples, and samples to batches."""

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
    """Samples from the top of a dataset, reading no further than they are asked for."""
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
            yield from [encoder.encode(document, where, most=tokens)] if document else []


def passages(name: str, encoder: Encoder) -> list[Tensor]:
    """One of the package's own texts for models that can't write any."""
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
    """The tokens of each record in one of the package's own texts."""
    documents = (to_document(record, name, None) for record in packaged_lines(name))
    return [encoder.encode(document, name, as_prompt) for document in documents if document]


def batch_indices(samples: Sequence[Tensor], indices: Iterable[int], size: int) -> list[list[int]]:
    """Runs of at most `size` samples of one length, so that nothing needs padding. One with extras goes alone."""

    def kind(index: int) -> int:
        return -1 - index if extras_of(samples[index]) else len(samples[index])

    runs = (list(run) for _, run in itertools.groupby(indices, key=kind))
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def stacked(samples: Sequence[Tensor], batches: Iterable[Sequence[int]]) -> list[Tensor]:
    return [
        with_extras(torch.stack([samples[index] for index in batch]), extras_of(samples[batch[0]])) for batch in batches
    ]


def whole_samples(records: Iterable[Record], encoder: Encoder, column: str | None, length: int) -> Iterator[Tensor]:
    """For models that give one output for a whole text. Each document is a sample of its own."""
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
