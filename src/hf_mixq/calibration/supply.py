"""Calibration rows from one source or two, fetched as late as possible."""

import itertools
from collections.abc import Iterable, Iterator

from torch import Tensor


class Supply:
    """Calibration rows, read or written only when they are first asked for."""

    def __init__(self, rows: Iterator[Tensor]) -> None:
        self._source = rows
        self._rows: list[Tensor] = []

    def first(self, count: int) -> list[Tensor]:
        self._rows += itertools.islice(self._source, max(count - len(self._rows), 0))
        return self._rows[:count]


def blended(given: Supply, count: int, added: Iterable[Tensor]) -> Iterator[Tensor]:
    """`count` given rows with the added ones spread evenly among them, and then the rest of the given ones.

    Gradients are taken on the first rows only, so those must hold both kinds.
    """
    kinds = given.first(count), list(added)
    placed = [(place / len(rows), row) for rows in kinds for place, row in enumerate(rows)]
    yield from (row for _, row in sorted(placed, key=lambda pair: pair[0]))
    for done in itertools.count(count):
        if not (following := given.first(done + 1)[done:]):
            return
        yield from following
