"""Samples: token ids, with any further inputs such as an image's pixels, fetched as late as possible."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.hf.internals import Tagged


@dataclass(frozen=True)
class Extras:
    # By name: a function that fetches the input, maybe from disk, as a batch of one.
    inputs: Mapping[str, Callable[[], Tensor]]
    digest: str

    @property
    def has_images(self) -> bool:
        return any("pixel" in name or "image" in name for name in self.inputs)


class _Sample(Tagged):
    extras: Extras  # a slice is a plain tensor, so extras never stay on ids that they no longer match


def extras_of(ids: Tensor) -> Extras | None:
    return ids.extras if isinstance(ids, _Sample) else None


def with_extras(ids: Tensor, extras: Extras | None) -> Tensor:
    if extras is None:
        return ids
    sample = ids.as_subclass(_Sample)
    sample.extras = extras
    return sample


@dataclass
class SampleBuffer:
    """Holds calibration samples, each of which is read or generated only when it is first asked for."""

    _samples: Iterator[Tensor]

    def __iter__(self) -> Iterator[Tensor]:
        # `tee` remembers what was read. The iterator that is kept never advances, so each replay starts from the top.
        self._samples, replay = itertools.tee(self._samples)
        return replay

    def first(self, count: int) -> list[Tensor]:
        return list(itertools.islice(self, count))


def blended(given: SampleBuffer, count: int, added: Iterable[Tensor], weight: int = 1) -> Iterator[Tensor]:
    """Yields the first `count` samples of `given` with `added` spread evenly among them, and then the rest of `given`.

    Gradients are taken on the first samples only, so those must hold both kinds. `weight` makes the samples of `given`
    come that many times as often as an even spread would, until the first `count` are used up.
    """
    kinds = (given.first(count), weight), (list(added), 1)
    placed = [(index / (pace * len(group)), sample) for group, pace in kinds for index, sample in enumerate(group)]
    yield from (sample for _, sample in sorted(placed, key=lambda pair: pair[0]))
    yield from itertools.islice(given, count, None)


def has_images(sample: Tensor) -> bool:
    extras = extras_of(sample)
    return extras is not None and extras.has_images


def digest(samples: Sequence[Tensor]) -> str:
    lengths = torch.tensor([len(sample) for sample in samples], dtype=torch.long)
    digests = "".join(extras.digest for extras in map(extras_of, samples) if extras)
    return hashlib.sha256(torch.cat([lengths, *samples]).numpy().tobytes() + digests.encode()).hexdigest()
