"""Datasets to samples, and samples to batches."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.data.sample import extras_of, with_extras
from hf_mixq.core.task import Task
from hf_mixq.hf.data.columns import Record, to_document
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.images import illustrated, media_kinds, split_media
from hf_mixq.hf.data.load import PRESETS, read_records
from hf_mixq.hf.data.whole_texts import packaged_lines, packaged_records, whole_samples
from hf_mixq_spec.errors import MixqError, first_line
from hf_mixq.utils.process_state import preserved_randomness


def dataset_samples(
    dataset: Any, encoder: Encoder, *, column: str | None, length: int, most: int, seed: int = 0, held_out: bool = False
) -> Iterator[Tensor]:
    """Samples from the top of a dataset, reading no further than they are asked for."""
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


def passages(name: str, encoder: Encoder, length: int) -> list[Tensor]:
    """One of the package's own texts for models that can't write any."""
    return list(whole_samples(packaged_records(name, encoder.reads_pairs), encoder, None, length))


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
