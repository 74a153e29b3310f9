"""Picks the library that multiplies fp32 matrices on a CPU."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from hf_mixq.utils.devices import matmul_precision

# Allowing bf16 is torch's only switch that sends fp32 matmuls to oneDNN. Unless the CPU has Intel's AMX, oneDNN makes
# no use of the permission, and computes in fp32.
_ONEDNN = "bf16"
# oneDNN and torch each keep a kernel for the last 1,024 matmul shapes, at 0.7 MB a shape. Experts get varying numbers
# of tokens, and so bring ever new shapes.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


@contextmanager
def _small_kernel_caches() -> Iterator[None]:
    """Sets the kernel caches' sizes in the environment. They are read only once, at the first matmul."""
    unset = {name: size for name, size in _KERNEL_CACHES.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _is_wide_amd() -> bool:
    """Whether this is an AMD CPU with AVX-512.

    MKL, torch's default, leaves AVX-512 unused on those, and oneDNN is over twice as fast there.
    """
    try:
        return (
            torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        )
    except OSError:
        return False


def _onednn_keeps_precision() -> bool:
    matrix = torch.arange(512 * 512, dtype=torch.float64, device="cpu").sin().view(512, 512)
    with matmul_precision(cuda="ieee", cpu=_ONEDNN), _small_kernel_caches():
        product = matrix.float() @ matrix.float().T
    exact = matrix @ matrix.T
    return bool((product - exact).norm() < 1e-5 * exact.norm())


@functools.cache
def _prefers_onednn() -> bool:
    # With a GPU there is nothing to gain, and allowing bf16 would lower the precision of the GPU's matmuls too.
    return not torch.cuda.is_available() and _is_wide_amd() and _onednn_keeps_precision()


@contextmanager
def fast_matmuls(precision: str = _ONEDNN) -> Iterator[None]:
    """Where oneDNN is the better library, sets the CPU's `precision`, which by default turns oneDNN on."""
    with matmul_precision(cuda="ieee", cpu=precision) if _prefers_onednn() else nullcontext():
        yield


def small_matmuls() -> AbstractContextManager[None]:
    """Turns oneDNN off for a loop of many small matmuls, where its cost for each call outweighs its speed."""
    return fast_matmuls("ieee")
