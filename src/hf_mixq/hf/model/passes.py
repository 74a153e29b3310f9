"""Lets several pieces of work share one pass over the blocks, so that each block is read once for all of them.

Such a piece is a walk: a generator that sets up, then takes `each_block`'s steps, and then returns its result.
"""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

from hf_mixq.hf.model.runner import Runner
from hf_mixq.utils import cuda_precision, track

T = TypeVar("T")
Walk = Generator[None, None, T]


def each_block(runner: Runner, step: Callable[[int], object]) -> Walk[None]:
    """Calls `step` with each block's index, and waits for the other walks before each call and after the last."""
    for index in range(runner.structure.depth):
        yield
        step(index)
    yield


def together(runner: Runner, title: str, *walks: Walk[Any]) -> list[Any]:
    """Returns the walks' results. At each block they take their turns in the given order."""
    results: dict[int, Any] = {}

    def advance() -> None:
        for number, walk in enumerate(walks):
            try:
                if number not in results:
                    next(walk)
            except StopIteration as end:
                results[number] = end.value

    advance()
    if len(results) < len(walks):  # a walk returns at once if its result is in the cache
        for index in track(range(runner.structure.depth), title):
            with runner.holding(index):
                advance()
        advance()
    return [results[number] for number in range(len(walks))]


def at_precision(name: str, walk: Walk[T]) -> Walk[T]:
    """Runs `walk` under `cuda_precision`. A `with` inside the walk would hold during the other walks' turns too."""
    while True:
        try:
            with cuda_precision(name):
                next(walk)
        except StopIteration as end:
            return end.value
        yield
