"""The memory that servers and Transformers take beside the weights, for one sequence on one device."""

from dataclasses import dataclass
from typing import NamedTuple

from hf_mixq.hf.model.caches import KeysAndValues, ServedShape

HALF, SINGLE = 2, 4  # bytes
BATCHED_TOKENS, SEQUENCES = 2048, 16  # as the card's command sets them
_BLOCK, _MLA_BLOCK = 64, 128  # tokens a page of vLLM's cache, at least
_STEPS_IN_FLIGHT, _STATE_PAGES = 2, 3  # with its defaults: asynchronous scheduling and prefix caching
_GRAPHS = 600_000_000  # CUDA's context, libraries and graphs; an allowance, not a measurement
_USED_SHARE = 0.92  # of a GPU, by default, up to vLLM 0.35


@dataclass(frozen=True)
class Use:
    context: int
    kv_cache: str | None = None
    ways: int = 1  # tensor-parallel ranks


class Beside(NamedTuple):
    cache_bytes: int
    working_bytes: int
    used_share: float = 1.0  # of the device's memory
    is_unpacked: bool = False  # then the weights take as much as the float model's


def whole(count: int, step: int) -> int:
    return -(-count // step) * step


def _paged_tokens(one: KeysAndValues, context: int, block: int) -> int:
    """Pages that have left a window are freed only when the steps in flight have ended."""
    if not one.window:
        return whole(context, block)
    held = min(one.window - (not one.is_chunked) + _STEPS_IN_FLIGHT * BATCHED_TOKENS, context)
    return whole(held, block) + block * (not one.is_chunked)


def in_server(shape: ServedShape, use: Use, is_on_gpu: bool) -> Beside:
    widths = [one.width // min(use.ways, one.heads) * (1 if use.kv_cache else HALF) for one in shape.attention]
    is_single = getattr(shape.config, "mamba_ssm_dtype", None) == "float32" or "nemotron" in shape.config.model_type
    states = [
        (HALF * one.convolution + (SINGLE if is_single else HALF) * one.recurrence) // use.ways for one in shape.states
    ]
    block = _BLOCK
    if states and widths:  # a page of attention grows to hold a state, and the states are padded to that
        least = _MLA_BLOCK if shape.attention[0].is_latent else _BLOCK
        block = whole(-(-max(states) // widths[0]), least)
        states = [block * widths[0]] * len(states)
    paged = (width * _paged_tokens(one, use.context, block) for width, one in zip(widths, shape.attention, strict=True))
    activations = HALF * BATCHED_TOKENS * (3 * shape.inner // 2 // use.ways + 4 * shape.hidden)
    working = activations + 6 * SINGLE * SEQUENCES * shape.vocabulary  # sampling holds several copies of the logits
    cache = sum(paged) + _STATE_PAGES * sum(states)
    return Beside(cache, working + _GRAPHS, _USED_SHARE) if is_on_gpu else Beside(cache, working)


def plain_cache_bytes(shape: ServedShape, context: int) -> int:
    states = sum(HALF * one.convolution + SINGLE * one.recurrence for one in shape.states)
    return HALF * sum(one.width * min(context, one.window or context) for one in shape.attention) + states


def in_transformers(shape: ServedShape, use: Use) -> Beside:
    """It reads a whole prompt at once."""
    working = HALF * use.context * (3 * shape.inner // 2 + 4 * shape.hidden)
    return Beside(plain_cache_bytes(shape, use.context), working + _GRAPHS)
