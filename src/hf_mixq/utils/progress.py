"""Progress bars on stderr, and the time that each stage took."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub.utils import are_progress_bars_disabled
from tqdm.auto import tqdm

T = TypeVar("T")


def track(items: Iterable[T], stage: str, total: int | None = None) -> Iterable[T]:
    return bar(stage, total, items)


def bar(stage: str, total: int | None, items: Iterable[T] | None = None) -> tqdm:
    layout = "{desc:<22} {percentage:3.0f}% |{bar:24}| {n_fmt}/{total_fmt}, {elapsed} gone, {remaining} left"
    return tqdm(items, desc=stage, total=total, bar_format=layout, mininterval=1, disable=are_progress_bars_disabled())


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start
