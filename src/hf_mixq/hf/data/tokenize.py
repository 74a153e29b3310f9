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

from hf_mixq.hf.data.columns import Conversation, Document, as_list, to_document, to_pair
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.images import image_sample, media_kinds, split_media
from hf_mixq.hf.data.load import Record, read_records
from hf_mixq.hf.data.presets import preset_windows
from hf_mixq.hf.data.sample import extras_of, with_extras
from hf_mixq.hf.errors import located
from hf_mixq.hf.model.tasks import Task
from hf_mixq.spec import warn
from hf_mixq.spec.datasets import PRESETS

_QUERY_EVERY = 4


def dataset_samples(
    dataset: Any, encoder: Encoder, *, column: str | None, most: int, seed: int = 0, held_out: bool = False
) -> Iterator[Tensor]:
    """Returns samples from the start of a dataset, which is read only as far as they are asked for."""
    if isinstance(dataset, str) and dataset in PRESETS:
        return iter(_preset_samples(dataset, encoder, most, seed, held_out))
    records = read_records(dataset, column, "test" if held_out else "train")
    place = Path(dataset).expanduser() if isinstance(dataset, str | os.PathLike) else Path()
    encoded = _encoded(records, encoder, column, place if place.is_dir() else place.parent, most * encoder.length)
    return itertools.islice(encoder.pack(encoded, encoder.length), most)


def _encoded(
    records: Iterable[Record], encoder: Encoder, column: str | None, folder: Path, tokens: int
) -> Iterator[list[int] | Tensor]:
    """Yields each record as a complete sample, or as up to `tokens` token ids that are still to be packed."""
    is_text = encoder.task == Task.TEXT
    warned: set[str] = set()
    for given, where in records:
        with located(where):
            record, media = split_media(given, column)
            pair = None if is_text or column else to_pair(record)
            if pair:  # a scoring model reads the two texts together, and an embedding model reads each alone
                for texts in [pair] if encoder.task == Task.SCORE else pair:
                    yield _whole_sample(texts, encoder)
                continue
            document = to_document(record, column)
            kinds = {*media, *media_kinds(document)}
            reads_images = "image" in kinds and is_text and encoder.processor
            for kind in sorted(kinds - warned - ({"image"} if reads_images else set())):
                _warn_of_ignored(kind, where)
                warned.add(kind)
            if reads_images:
                yield image_sample(document, media.get("image", []), folder, encoder)
            elif document:
                yield encoder.encode(document, most=tokens) if is_text else _whole_sample(document, encoder)


def _warn_of_ignored(kind: str, where: str) -> None:
    reason = f"hf-mixq doesn't calibrate or evaluate on {kind}"
    if kind == "image":
        reason = "the model has no processor or no vision tower (AutoModelForCausalLM may leave that out)"
    warn(f"{where} has {kind} input, but {reason}. Only the text of such rows is used.")


def _whole_sample(document: Document | tuple[str, str], encoder: Encoder) -> Tensor:
    """Makes a document or a pair of texts a sample of its own, for models that give one output for a whole text."""
    tokenizer = encoder.tokenizer
    if isinstance(document, tuple) and tokenizer.chat_template:  # a reward model's prompt and answer
        prompt, answer = document
        document = Conversation([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])
    elif isinstance(document, Conversation) and not tokenizer.chat_template:
        document = document.text
    if isinstance(document, Conversation | list):
        return torch.tensor(encoder.encode(document, most=encoder.length))
    texts = [encoder.opening(text, encoder.length, tokenizer.truncation_side == "left") for text in as_list(document)]
    encoded = tokenizer(*texts, truncation=True, max_length=min(encoder.length, tokenizer.model_max_length))
    ids = torch.tensor(encoder.encode(encoded["input_ids"]))
    segments = encoded.get("token_type_ids", ())
    return encoder.attach(ids, {"token_type_ids": torch.tensor([segments])}) if any(segments) else ids


def _preset_samples(name: str, encoder: Encoder, count: int, seed: int, held_out: bool) -> list[Tensor]:
    windows = preset_windows(name, encoder, count, seed, held_out)
    with located(name):
        samples = [encoder.encode(window, most=encoder.length) for window in windows]
    if encoder.task == Task.TEXT:
        return list(map(torch.tensor, samples))
    texts = encoder.tokenizer.batch_decode(samples, skip_special_tokens=True)
    return [_whole_sample(text, encoder) for text in texts if text.strip()]


def packaged_lines(name: str) -> list[dict[str, Any]]:
    return list(map(json.loads, (files("hf_mixq.hf.data") / name).read_text("utf-8").splitlines()))


def packaged(name: str, encoder: Encoder, as_prompt: bool = False) -> list[list[int]]:
    """Returns the token ids of each record in a text file that ships with the package."""
    documents = filter(None, map(to_document, packaged_lines(name)))
    with located(name):
        return [encoder.encode(document, as_prompt=as_prompt) for document in documents]


def passages(name: str, encoder: Encoder) -> list[Tensor]:
    """Returns samples of the queries and passages that ship with the package, for models that can't generate text.

    Every second pair is mismatched on purpose, so that a reranker sees low scores too.
    """
    rows = packaged_lines(name)
    texts = []
    for number, (row, following) in enumerate(itertools.pairwise([*rows, rows[0]])):
        if encoder.reads_pairs:
            query = (following if number % 2 else row)["query"]
            texts.append((query, row["text"]))
        else:
            texts.append(row["text"])
            if number % _QUERY_EVERY == 0:
                texts.append(row["query"])
    with located(name):
        return [_whole_sample(text, encoder) for text in texts]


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
