"""The processes that torchrun or `accelerate launch` started. In a single process, every method is a no-op."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hf_mixq.spec import MixqError, first_line

T = TypeVar("T")
# The timeout is long, since the others wait while one process loads or saves. A dead process is still noticed at once.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def sum(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size == 1:
            return
        device = "cpu" if "gloo" in dist.get_backend() else "cuda"
        for tensor in tensors:
            carried = tensor.to(device).contiguous()
            _collective(dist.all_reduce, carried)
            tensor.copy_(carried)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        _collective(dist.all_gather_object, values, value)
        return values

    def unshard(self, mine: Sequence[T]) -> list[T]:
        """Returns the results for all items, in order, given this process's results for its `shard` of them."""
        shares = self.gather(mine)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def on_main(self, job: Callable[[], T]) -> T:
        """Run `job` in the first process only; all get its result or its error."""
        if self.size == 1:
            return job()
        outcome: Any = None
        if self.is_main:
            try:
                outcome = job()
            except MixqError as error:
                outcome = MixqError(str(error))
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, MixqError):
            raise outcome
        return outcome


def _collective(operation: Callable[..., object], *arguments: object) -> None:
    try:
        operation(*arguments)
    except RuntimeError as error:
        raise MixqError(
            f"Lost contact with another process ({first_line(error):.200}). Start the same command again to resume."
        ) from error


def current_group() -> ProcessGroup:
    """Returns the group that has been started, or else a group of this process alone."""
    is_started = dist.is_available() and dist.is_initialized()
    return ProcessGroup(dist.get_rank(), dist.get_world_size()) if is_started else ProcessGroup()


def _is_launched() -> bool:
    return dist.is_available() and not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0" if _is_launched() else current_group().is_main


def process_group() -> ProcessGroup:
    """Returns the caller's group if it has started one. Otherwise the launched processes form one."""
    if _is_launched():
        from accelerate import PartialState

        atexit.register(PartialState(cpu=not torch.cuda.is_available(), timeout=_PATIENCE).destroy_process_group)
    return current_group()
