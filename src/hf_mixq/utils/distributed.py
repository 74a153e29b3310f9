"""The processes that torchrun or `accelerate launch` started. Alone, every method is a no-op."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hf_mixq.errors import MixqError, first_line

T = TypeVar("T")
_PATIENCE = timedelta(hours=6)  # the others wait while one process loads or saves; a dead one is noticed at once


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
        """The results for all items, in order, given this process's results for its `share` of them."""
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


def join_process_group() -> ProcessGroup:
    if not dist.is_available():
        return ProcessGroup()
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return ProcessGroup()
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE)
    return ProcessGroup(dist.get_rank(), dist.get_world_size())
