"""The buffers that llama.cpp allocates beside the weights, for one sequence, with flash attention."""

from collections.abc import Mapping
from typing import Any

from hf_mixq.formats.common.serving import HALF, SINGLE, Beside, Use, whole
from hf_mixq.formats.gguf.settings import has_windows
from hf_mixq.hf.model.served_shape import ServedShape
from hf_mixq.spec import MixqError

_BATCH = 512  # tokens
_PADDING = 256  # a cache's length is rounded up to a multiple of this many tokens
_Q8_0 = 34 / 32  # bytes a value
_Q8_0_BLOCK = 32
# For vision towers that take images of any size: the number of tokens in the image that llama.cpp reserves memory for.
_IMAGE_TOKENS = {"qwen": 46 * 46, "glm": 46 * 46, "gemma4": 256, "pixtral": 256}


def in_llama_cpp(shape: ServedShape, use: Use) -> Beside:
    if use.kv_cache:
        _require_whole_blocks(shape)
    slides = has_windows(shape.config) or shape.config.model_type.startswith("llama4")
    context = whole(use.context, _PADDING)
    cells = [
        whole(min(context, block.window + _BATCH), _PADDING) if block.window and slides else context
        for block in shape.attention
    ]
    values = sum(block.width * count for block, count in zip(shape.attention, cells, strict=True))
    states = SINGLE * sum(state.convolution + state.recurrence for state in shape.states)
    # llama.cpp uses one buffer first for the blocks and then for the logits, so only the larger need counts. The
    # blocks' need includes the attention masks, in both fp32 and fp16.
    masks = _BATCH * sum(set(cells))
    blocks = (
        max((SINGLE + HALF) * masks, HALF * masks + SINGLE * _BATCH * 3 * shape.inner // 2)
        + SINGLE * _BATCH * 4 * shape.hidden
    )
    latent = max((block.width for block in shape.attention if block.is_latent), default=0)
    if latent:  # in latent attention, each head's queries and outputs are as wide as the cache
        blocks += SINGLE * _BATCH * 2 * latent * shape.config.num_attention_heads
    logits = SINGLE * _BATCH * (shape.vocabulary + 2 * shape.hidden)
    cache = round(values * (_Q8_0 if use.kv_cache else HALF)) + states
    return Beside(cache, max(blocks, logits) + SINGLE * shape.vocabulary)


def _require_whole_blocks(shape: ServedShape) -> None:
    for cache in shape.attention:
        head_size = cache.width if cache.is_latent else cache.width // (2 * cache.heads)
        if head_size % _Q8_0_BLOCK:
            raise MixqError(
                f'kv_cache="q8_0": llama.cpp needs heads in multiples of {_Q8_0_BLOCK} for that cache, and this '
                f"model's are {head_size} wide. Leave it out."
            )


def _image_tokens(vision: Mapping[str, Any]) -> int | None:
    kind = str(vision.get("model_type"))
    return next((count for family, count in _IMAGE_TOKENS.items() if kind.startswith(family)), None)


def projector_buffer(config: Mapping[str, Any]) -> int:
    """Returns the projector's working memory for one image. `config` is the whole model's config.json."""
    vision = config.get("vision_config") or {}
    hidden = vision.get("embed_dim") or vision.get("hidden_size") or 0
    inner = vision.get("intermediate_size") or 4 * hidden
    side = vision.get("patch_size") or 14
    if tokens := _image_tokens(vision):
        merged = (
            vision.get("spatial_merge_size") or vision.get("pooling_kernel_size") or config.get("spatial_merge_size")
        )
        patches = tokens * (merged or 1) ** 2
    else:
        patches = ((vision.get("image_size") or 224) // side) ** 2
    is_gated = vision.get("hidden_act") == "silu" or "gemma4" in str(vision.get("model_type"))
    pixels = 3 * side**2
    return (
        SINGLE * patches * (pixels + max(pixels + 2 * hidden, (3 if is_gated else 1) * inner + 3 * hidden, 7 * hidden))
    )


def server_flags(config: Mapping[str, Any]) -> str:
    """Returns the flags that keep llama-server within the memory that we estimate.

    Without them, the server keeps up to 8 GB of past prompts and 32 checkpoints of a context's state, and it accepts
    larger images.
    """
    tokens = _image_tokens(config.get("vision_config") or {})
    return "--cache-ram 0 --ctx-checkpoints 0" + (f" --image-max-tokens {tokens}" if tokens else "")
