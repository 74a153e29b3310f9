"""Progress on stderr, and the time that each stage took."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from huggingface_hub.utils import are_progress_bars_disabled
from tqdm.auto import tqdm

T = TypeVar("T")
Advance = Callable[[float], object]


def _bar(title: str, total: float) -> tqdm:
    layout = "{desc:<24} {percentage:3.0f}% |{bar:24}| {elapsed} gone, {remaining} left"
    return tqdm(
        desc=title,
        total=total,
        bar_format=layout,
        mininterval=1,
        miniters=0,
        smoothing=0,
        disable=are_progress_bars_disabled(),
    )


class _Overall:
    def __init__(self, expected: Sequence[tuple[str, float]]) -> None:
        self.bar = _bar("", sum(seconds for _, seconds in expected))
        self.bar.clear()  # a note may come before the first step
        self._expected = dict(expected)
        self._ahead = list(expected)

    @contextmanager
    def step(self, title: str, total: int) -> Iterator[Advance]:
        share = self._expected.get(title, 0.0)
        # This step and any that were skipped before it come off the total, and then this one is added back. A step that
        # runs more often than expected is thus counted again.
        titles = [expected for expected, _ in self._ahead]
        if title in titles:
            passed = titles.index(title) + 1
            share = self._ahead[passed - 1][1]
            self.bar.total -= sum(seconds for _, seconds in self._ahead[:passed])
            del self._ahead[:passed]
        self.bar.total += share
        self.bar.set_description_str(title)
        try:
            yield lambda count: self.bar.update(min(share * count / total, self.bar.total - self.bar.n))
        finally:
            self.bar.clear()  # so that a warning gets a line of its own


_OVERALL: ContextVar[_Overall | None] = ContextVar("overall", default=None)


@contextmanager
def overall(expected: Sequence[tuple[str, float]]) -> Iterator[None]:
    """Shows one progress bar for all steps within the `with` block.

    `expected` has each step's title and its relative time, in the order in which the steps run.
    """
    progress = _Overall(expected)
    token = _OVERALL.set(progress)
    with progress.bar:
        try:
            yield
        finally:
            _OVERALL.reset(token)
        progress.bar.total = progress.bar.n = 1
        progress.bar.set_description_str("Finished", refresh=False)


@contextmanager
def step(title: str, total: int) -> Iterator[Advance]:
    if progress := _OVERALL.get():
        with progress.step(title, total) as advance:
            yield advance
    else:
        with _bar(title, total) as bar:
            yield bar.update


def track(items: Collection[T], title: str) -> Iterator[T]:
    with step(title, len(items)) as advance:
        for item in items:
            yield item
            advance(1)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start
