"""The machine that an estimate is for: this one, or one that the user describes."""

import functools
import timeit
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from hf_mixq.hf.model.memory import LOADING_SHARE, OFFLOADED_SHARE
from hf_mixq.hf.model.runner import Runner
from hf_mixq.spec.sizes import parse_machine, parse_size
from hf_mixq.utils import cuda_precision, fast_matmuls
from hf_mixq.utils.devices import USUAL_FLOPS, accelerator, size_of, total_bytes

_HOST = torch.device("cpu")


class Places(NamedTuple):
    """The bytes of the float weights that lie in each place."""

    gpu: int
    ram: int
    disk: int


@dataclass(frozen=True)
class Machine:
    gpus: int  # each has a process of its own
    gpu_bytes: int | None  # of each, or None if the CPU computes
    ram_bytes: int
    measured_flops: float | None = None
    forced_place: str | None = None  # where all weights lie, if they have been loaded already
    gpu_limit: int | None = None  # from `max_memory`, for the weights and the working memory
    ram_limit: int | None = None

    @classmethod
    def described(cls, text: str) -> Self:
        gpus, gpu_bytes, ram_bytes = parse_machine(text)
        return cls(gpus, gpu_bytes or None, ram_bytes)

    @classmethod
    def here(cls) -> Self:
        device = accelerator() if torch.accelerator.is_available() else _HOST
        return cls(int(device != _HOST), size_of(device), total_bytes(_HOST), _flops(device))

    @classmethod
    def running(cls, runner: Runner) -> Self:
        """Is exact enough for the shares of a progress bar."""
        has_gpu = runner.device != _HOST
        place = "disk" if runner.offloaded else "gpu" if has_gpu and not runner.fetches_weights else "ram"
        return cls(int(has_gpu), size_of(runner.device), total_bytes(_HOST), forced_place=place)

    def limited(self, max_memory: Mapping[int | str, int | str]) -> Self:
        """As in `from_pretrained`, no weights go to a GPU that `max_memory` doesn't name."""
        limits = {key: parse_size(size, "max_memory") for key, size in max_memory.items() if size}
        on_gpus = [size for key, size in limits.items() if key != "cpu"]
        return replace(self, gpu_limit=min(on_gpus, default=0), ram_limit=limits.get("cpu")) if max_memory else self

    @property
    def kind(self) -> str:
        return "accelerator" if self.gpus else "cpu"

    @property
    def flops(self) -> float:
        return self.measured_flops or USUAL_FLOPS[self.kind]

    def places(self, weights: int, working: int, is_coded: bool = False) -> Places:
        """Places the weights as `device_map="auto"` does, around the `working` bytes of the device that computes."""
        if self.forced_place:
            return Places(0, 0, 0)._replace(**{self.forced_place: weights})
        gpu_bytes = (self.gpu_bytes or 0) if self.gpu_limit is None else min(self.gpu_bytes or 0, self.gpu_limit)
        on_gpu = min(max(gpu_bytes - working, 0), weights)
        if on_gpu < weights or is_coded:
            on_gpu = 0 if is_coded else min(on_gpu, gpu_bytes // OFFLOADED_SHARE)
        room = min(int(LOADING_SHARE * self.ram_bytes), self.ram_limit or self.ram_bytes)
        room -= 0 if self.gpu_bytes else working
        in_ram = min(max(room, 0), weights - on_gpu)
        return Places(on_gpu, in_ram, weights - on_gpu - in_ram)

    def offloads(self, places: Places) -> bool:
        return bool(places.disk or (self.gpus and places.ram))


@functools.cache
@cuda_precision("tf32")
@fast_matmuls()
def _flops(device: torch.device) -> float:
    side = 1024 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device)
    # Reading a value waits for an accelerator to finish.
    best = min(timeit.repeat(lambda: (matrix @ matrix.T)[0, 0].item(), number=1, repeat=6))
    return 2 * side**3 / best
