"""How much memory a device has, and how precisely it multiplies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch


def accelerator(index: int | None = None) -> torch.device:
    """What accelerate means by a device's number."""
    found = torch.accelerator.current_accelerator()
    kind = "cuda" if found is None else found.type
    return torch.device(kind) if index is None else torch.device(kind, index)


def _memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes. What torch holds for reuse counts as free."""
    if device.type != "cpu":
        with suppress(RuntimeError):  # not every release of torch can tell for MPS, which shares the host's memory
            free, total = torch.accelerator.get_memory_info(device)
            return free + torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device), total
    host = psutil.virtual_memory()
    return int(host.available), int(host.total)


def free_bytes(device: torch.device) -> int:
    return _memory(device)[0]


def total_bytes(device: torch.device) -> int:
    return _memory(device)[1]


def peak_bytes() -> dict[str, int]:
    """By accelerator, where torch can tell."""
    with suppress(RuntimeError):
        numbers = range(torch.accelerator.device_count())
        return {str(accelerator(number)): torch.accelerator.max_memory_allocated(number) for number in numbers}
    return {}


@contextmanager
def cuda_precision(name: str) -> Iterator[None]:
    """Of fp32 matmuls: "ieee", or "tf32", which is several times faster and keeps more digits than bf16 inputs have."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    settings.fp32_precision = name
    try:
        yield
    finally:
        settings.fp32_precision = before
