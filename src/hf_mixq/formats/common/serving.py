"""The memory that servers and Transformers take beside the weights, for one sequence on one device."""

from dataclasses import dataclass
from typing import NamedTuple

from hf_mixq.hf.model.served_shape import KeysAndValues, ServedShape

HALF = 2  # bytes of a 16-bit float
SINGLE = 4  # bytes of a 32-bit float
# The card's `vllm serve` command sets these two limits.
BATCHED_TOKENS = 2048
SEQUENCES = 16
# A page of vLLM's KV cache holds at least this many tokens.
_BLOCK = 64
_MLA_BLOCK = 128
_STEPS_IN_FLIGHT = 2  # steps that run at once, with vLLM's default of asynchronous scheduling
_STATE_PAGES = 3  # pages of the cache for each recurrent state, with vLLM's default of prefix caching
_GRAPHS = 600_000_000  # CUDA's context, libraries and graphs; an allowance, not a measurement
_USED_SHARE = 0.92  # the share of a GPU's memory that vLLM takes by default, up to version 0.35


@dataclass(frozen=True)
class Use:
    context: int
    kv_cache: str | None = None
    ways: int = 1  # tensor-parallel ranks


class Beside(NamedTuple):
    cache_bytes: int
    working_bytes: int
    used_share: float = 1.0  # of the device's memory
    is_unpacked: bool = False  # the loader unpacks the weights, so they take as much memory as the float model's


def whole(count: int, step: int) -> int:
    return -(-count // step) * step


def _paged_tokens(attention: KeysAndValues, context: int, block: int) -> int:
    """Counts the tokens that one layer's pages of the KV cache must have room for.

    vLLM frees the tokens that have left a sliding window only once the steps that are still running have ended.
    """
    if not attention.window:
        return whole(context, block)
    in_flight = _STEPS_IN_FLIGHT * BATCHED_TOKENS
    if attention.is_chunked:
        return whole(min(attention.window + in_flight, context), block)
    return whole(min(attention.window - 1 + in_flight, context), block) + block


def in_server(shape: ServedShape, use: Use, is_on_gpu: bool) -> Beside:
    widths = [layer.width // min(use.ways, layer.heads) * (1 if use.kv_cache else HALF) for layer in shape.attention]
    is_single = getattr(shape.config, "mamba_ssm_dtype", None) == "float32" or "nemotron" in shape.config.model_type
    states = [
        (HALF * state.convolution + (SINGLE if is_single else HALF) * state.recurrence) // use.ways
        for state in shape.states
    ]
    block = _BLOCK
    if states and widths:  # vLLM enlarges its attention pages to hold a recurrent state, and pads states to a page
        least = _MLA_BLOCK if shape.attention[0].is_latent else _BLOCK
        block = whole(-(-max(states) // widths[0]), least)
        states = [block * widths[0]] * len(states)
    paged = (
        width * _paged_tokens(layer, use.context, block) for width, layer in zip(widths, shape.attention, strict=True)
    )
    activations = HALF * BATCHED_TOKENS * (3 * shape.inner // 2 // use.ways + 4 * shape.hidden)
    working = activations + 6 * SINGLE * SEQUENCES * shape.vocabulary  # sampling holds several copies of the logits
    cache = sum(paged) + _STATE_PAGES * sum(states)
    return Beside(cache, working + _GRAPHS, _USED_SHARE) if is_on_gpu else Beside(cache, working)


def plain_cache_bytes(shape: ServedShape, context: int) -> int:
    states = sum(HALF * state.convolution + SINGLE * state.recurrence for state in shape.states)
    return HALF * sum(layer.width * min(context, layer.window or context) for layer in shape.attention) + states


def in_transformers(shape: ServedShape, use: Use) -> Beside:
    """Estimates the memory in Transformers, which runs the whole prompt in one forward pass."""
    working = HALF * use.context * (3 * shape.inner // 2 + 4 * shape.hidden)
    return Beside(plain_cache_bytes(shape, use.context), working + _GRAPHS)
