"""Keeps other libraries from leaving the caller's process changed."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def preserved_randomness() -> Iterator[None]:
    """optimum and auto-round reseed all three generators, and auto-round makes torch deterministic."""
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
