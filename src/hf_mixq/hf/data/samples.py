"""Calibration samples from one source or two, fetched as late as possible."""

import itertools
from collections.abc import Iterable, Iterator

from torch import Tensor


class SampleBuffer:
    """Calibration samples, read or written only when they are first asked for."""

    def __init__(self, samples: Iterator[Tensor]) -> None:
        self._source = samples
        self._samples: list[Tensor] = []

    def first(self, count: int) -> list[Tensor]:
        self._samples += itertools.islice(self._source, max(count - len(self._samples), 0))
        return self._samples[:count]


def blended(given: SampleBuffer, count: int, added: Iterable[Tensor]) -> Iterator[Tensor]:
    """`count` given samples with the added ones spread evenly among them, and then the rest of the given ones.

    Gradients are taken on the first samples only, so those must hold both kinds.
    """
    kinds = given.first(count), list(added)
    placed = [(place / len(samples), sample) for samples in kinds for place, sample in enumerate(samples)]
    yield from (sample for _, sample in sorted(placed, key=lambda pair: pair[0]))
    for done in itertools.count(count):
        if not (following := given.first(done + 1)[done:]):
            return
        yield from following
