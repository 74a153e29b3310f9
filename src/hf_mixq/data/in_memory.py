"""The rows of Python objects: lists, generators, tables, and mappings of splits or of columns."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hf_mixq.data.columns import Record
from hf_mixq.data.splits import choose_split
from hf_mixq.errors import MixqError, listing


def numbered(rows: Iterable[Any], name: object) -> Iterator[Record]:
    return ((row, f"{name}, row {number}") for number, row in enumerate(rows, 1))


def object_records(dataset: Any, split: str, name: str) -> Iterator[Record]:
    if isinstance(dataset, Mapping):
        dataset = mapping_rows(dataset, split, name)
    elif hasattr(dataset, "iterrows"):  # a DataFrame iterates over its column names
        dataset = (dict.fromkeys(row.index) | dict(row.dropna()) for _, row in dataset.iterrows())
    return numbered(dataset, name)


def mapping_rows(mapping: Mapping[Any, Any], split: str, name: str) -> Iterable[Any]:
    if chosen := choose_split(mapping, split):
        rows = mapping[chosen]
        return (
            mapping_rows(rows, split, name) if isinstance(rows, Mapping) else [rows] if isinstance(rows, str) else rows
        )
    values = list(mapping.values())
    if any(hasattr(value, "features") for value in values):
        if len(values) == 1:
            return values[0]
        raise MixqError(f"{name} has no {split!r} split. Pass one of its splits: {listing(mapping)}.")
    are_lists = all(hasattr(value, "__len__") and not isinstance(value, str | Mapping) for value in values)
    if not are_lists or len(set(map(len, values))) > 1:
        raise MixqError(f"{name} is one mapping, but not of equally long columns. Give a list of rows.")
    return (dict(zip(mapping, row, strict=True)) for row in zip(*values, strict=True))
