"""A device's memory, the precision of its matmuls, its compiled kernels, and the state of its random numbers."""

import ctypes
import os
import platform
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from hf_mixq.spec import first_line, warn

# A container's memory limit, in version 2 and in version 1 of Linux's control groups.
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# Estimates of time assume these rates where they haven't measured the machine's.
USUAL_FLOPS = {"cpu": 1e11, "accelerator": 2e14}
DISK_BYTES_A_SECOND = 2e9
_LEAST_PINNED_BYTES = 1 << 20
_PINNED_BYTES = 32 << 20  # at a time
_NEEDS = {"Triton": "It needs Linux and a C compiler.", "Numba": "Upgrade it, or set NUMBA_CACHE_DIR."}
_MKLDNN: Any = torch.backends.mkldnn


def accelerator(index: int | None = None) -> torch.device:
    """Returns the accelerator with this index, which is what a bare number means as a device in accelerate."""
    current = torch.accelerator.current_accelerator()
    kind = "cuda" if current is None else current.type
    return torch.device(kind) if index is None else torch.device(kind, index)


def container_memory() -> tuple[int, int] | None:
    """Returns the free and total bytes under a container's limit, if that is less than the host has.

    psutil and accelerate see only the host's memory, but the process is killed once it passes the limit.
    """
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # the file says "max" if there is no limit
            limit = int(path.read_text())
            if limit < psutil.virtual_memory().total:
                process = psutil.Process().memory_info()
                # Pages of mapped files count as free, as they do on the host, since the system can drop them.
                return max(limit - (process.rss - process.shared), 0), limit
    return None


def _memory(device: torch.device) -> tuple[int, int]:
    """Returns the free and total bytes. What torch holds for reuse counts as free."""
    if device.type != "cpu":
        with suppress(RuntimeError):  # not every release of torch can tell for MPS, which shares the host's memory
            free, total = torch.accelerator.get_memory_info(device)
            return free + torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device), total
    host = psutil.virtual_memory()
    free, total = container_memory() or (host.available, host.total)
    return min(free, host.available), total


def free_bytes(device: torch.device) -> int:
    """Returns the bytes that this process may use. Processes launched together on a machine share host memory."""
    return _memory(device)[0] // (int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if device.type == "cpu" else 1)


def total_bytes(device: torch.device) -> int:
    return _memory(device)[1]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Does what `tensor.to(device)` does, through pinned memory. A plain copy reaches only about 3 GB a second."""
    if not (
        device.type == "cuda" and tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= _LEAST_PINNED_BYTES
    ):
        return tensor.to(device)
    result = torch.empty_like(tensor, device=device)
    targets, pieces = (whole.view(-1).view(torch.uint8).split(_PINNED_BYTES) for whole in (result, tensor.detach()))
    for target, piece in zip(targets, pieces, strict=True):
        target.copy_(piece.pin_memory(), non_blocking=True)
    return result


def peak_bytes() -> dict[str, int]:
    """Returns the peak of allocated memory on each accelerator, where torch can tell."""
    with suppress(RuntimeError):
        numbers = range(torch.accelerator.device_count())
        return {str(accelerator(number)): torch.accelerator.max_memory_allocated(number) for number in numbers}
    return {}


@contextmanager
def matmul_precision(cuda: str, cpu: str) -> Iterator[None]:
    """Sets the precision of fp32 matmuls within the `with` block.

    torch has a newer setting for each backend, and the older `set_float32_matmul_precision`. Both are set, since
    reading the older one, as Inductor does, raises unless they agree.
    """
    with ExitStack() as undo:
        for backend in (torch.backends.cuda.matmul, _MKLDNN.matmul):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        try:
            older = torch.get_float32_matmul_precision()
        except RuntimeError:  # the caller has set only the newer `fp32_precision`, so the two settings disagree
            older = "highest"
        undo.callback(torch.set_float32_matmul_precision, older)
        torch.set_float32_matmul_precision("medium" if cpu == "bf16" else "high" if cuda == "tf32" else "highest")
        _MKLDNN.matmul.fp32_precision = cpu
        yield


@contextmanager
def cuda_precision(name: str) -> Iterator[None]:
    """Sets the precision of fp32 matmuls on CUDA to "ieee" or "tf32".

    "tf32" is several times faster, and keeps more digits than bf16 inputs have.
    """
    cpu = _MKLDNN.matmul.fp32_precision
    with matmul_precision(name, "ieee" if torch.cuda.is_available() or cpu != "bf16" else cpu):
        yield


def kernel_works(library: str, matches: Callable[[], bool], loss: str) -> bool:
    """Calls `matches`, which compares a kernel with torch, and warns of the `loss` if it is false or raises."""
    try:
        if matches():
            return True
        cause = "its results differ"
    except Exception as error:  # a compiler can fail at import, while compiling or at launch, each in its own way
        cause = first_line(error)
    warn(f"{library} is unusable ({cause}), so {loss}. {_NEEDS[library]}")
    return False


@contextmanager
def preserved_randomness() -> Iterator[None]:
    """Restores the random generators of Python, NumPy and torch, and torch's deterministic mode, on exit.

    lm-eval and auto-round reseed all three generators, and auto-round makes torch deterministic.
    """
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        undo.enter_context(
            torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0))
        )
        yield


def trim_heap() -> None:
    """Returns the memory of freed tensors to the operating system.

    glibc can't put an aligned tensor in the hole that one of the same size left, so cached activations whose
    batches are replaced one by one would come to take twice their size.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def size_of(device: torch.device) -> int | None:
    """Returns a device as estimates of memory take it: an accelerator's total bytes, or None for a CPU."""
    return None if device.type == "cpu" else total_bytes(device)
