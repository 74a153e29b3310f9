"""The buffers that llama.cpp allocates beside the weights, for one sequence, with flash attention."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hf_mixq.formats.common.serving import HALF, SINGLE, Beside, Use, whole
from hf_mixq.formats.gguf.settings import has_windows
from hf_mixq.hf.model.served_shape import ServedShape
from hf_mixq.quant.spill import Spill
from hf_mixq.spec import MixqError

_BATCH = 512  # tokens
_PADDING = 256  # a cache's length is rounded up to a multiple of this many tokens
_Q8_0 = 34 / 32  # bytes a value
_Q8_0_BLOCK = 32
# For vision towers that take images of any size: the number of tokens in the image that llama.cpp reserves memory for.
_IMAGE_TOKENS = {"qwen": 46 * 46, "glm": 46 * 46, "gemma4": 256, "pixtral": 256}


class Buffers:
    """Sizes the cache, and the working memory for a batch of up to `_BATCH` tokens.

    llama.cpp uses one buffer on each device, first for the blocks and then for the logits, so only the larger need
    counts.
    """

    def __init__(self, shape: ServedShape, use: Use) -> None:
        if use.kv_cache:
            _require_whole_blocks(shape)
        slides = has_windows(shape.config) or shape.config.model_type.startswith("llama4")
        context = whole(use.context, _PADDING)
        self._shape = shape
        self._value_bytes = _Q8_0 if use.kv_cache else HALF
        self._cells = [
            whole(min(context, block.window + _BATCH), _PADDING) if block.window and slides else context
            for block in shape.attention
        ]
        self._batch = min(use.context, _BATCH)
        # Sliding blocks have a mask of their own, even if their window covers the whole context.
        self._mask_kinds = [
            (bool(cache.window and slides), cells) for cache, cells in zip(shape.attention, self._cells, strict=True)
        ]
        self._masks = self._mask_values(self._mask_kinds)  # they are made in fp32, and then cast to fp16

    def cache(self, blocks: float = math.inf) -> int:
        """Returns the bytes of the caches and recurrent states of the first `blocks` blocks."""
        shape = self._shape
        caches = zip(shape.attention, self._cells, strict=True)
        values = sum(cache.width * cells for cache, cells in caches if cache.block < blocks)
        states = sum(state.convolution + state.recurrence for state in shape.states if state.block < blocks)
        return round(values * self._value_bytes) + SINGLE * states

    @property
    def without_card(self) -> int:
        shape = self._shape
        # Latent attention and recurrent modules leave gaps that the masks don't fit into.
        channels = max((state.channels for state in shape.states), default=0)
        gaps = self._latent_width + 3 * shape.hidden if self._latent_width else 2 * channels
        masks = (SINGLE + HALF) * self._masks + self._bytes(2 * shape.hidden + gaps)
        return max(masks, HALF * self._masks + self._block(has_experts=True), self._logits) + SINGLE * shape.vocabulary

    def on_card(self, spill: Spill, has_experts: bool) -> int:
        """Returns the card's working memory, without any tensor that it borrows from RAM."""
        shape = self._shape
        uncast = self._masks - self._masks_in_ram(spill)
        casting = HALF * self._masks + SINGLE * uncast + self._bytes(2 * shape.hidden + shape.table_width)
        reading = sum(cache.block >= spill.blocks for cache in shape.attention)
        if not reading:
            return max(self._block(has_experts), self._logits)
        # The masks are held through a block's work only if a later block reads them.
        last_reader = max(cache.block for cache in shape.attention)
        waits = reading > 1 or any(spill.blocks <= state.block < last_reader for state in shape.states)
        lasting = HALF * self._masks if waits or not spill.blocks else 0
        return max(
            casting + self._bytes(2 * shape.hidden * (not lasting)), lasting + self._block(has_experts), self._logits
        )

    def while_borrowing(self, spill: Spill) -> int:
        """Returns what the card holds beside a tensor that it has borrowed from RAM, to multiply a batch by it."""
        shape = self._shape
        inner = shape.active_experts * shape.expert_width
        width = inner + max(inner, shape.active_experts * shape.hidden) + 6 * shape.hidden if inner else 0
        if spill.blocks:
            width = max(width, 2 * shape.mlp_width + 4 * shape.hidden)
        has_readers = any(cache.block >= spill.blocks for cache in shape.attention)
        return HALF * self._masks * has_readers + self._bytes(width + shape.table_width)

    def beside_card(self, spill: Spill) -> int:
        """Returns the working memory in RAM, which holds the graph's inputs and runs the blocks that are there."""
        shape = self._shape
        inputs = SINGLE * (self._masks + shape.vocabulary) + self._bytes(2 * shape.hidden + shape.table_width)
        if not spill.blocks:
            return inputs
        has_scan = any(state.is_scan and state.block < spill.blocks for state in shape.states)
        cast = self._masks if has_scan else self._masks_in_ram(spill)
        # A build with BLAS gives that library's products a buffer of their own.
        products = self._bytes(shape.hidden + max(2 * shape.mlp_width, shape.widest))
        attention = 0 if self._latent_width else self._bytes(shape.widest)
        between = max(self._bytes(shape.mlp_width) - SINGLE * self._masks, attention)
        return inputs + HALF * cast + products + between

    def _masks_in_ram(self, spill: Spill) -> int:
        """Counts the values of the masks that are cast in RAM. Each is cast beside the first block that reads it.

        Latent attention runs on the card even for a block in RAM.
        """
        caches = zip(self._shape.attention, self._mask_kinds, strict=True)
        return self._mask_values(kind for cache, kind in caches if cache.block < spill.blocks and not cache.is_latent)

    def _mask_values(self, kinds: Iterable[tuple[bool, int]]) -> int:
        return self._batch * sum(cells for _, cells in set(kinds))

    def _bytes(self, width: int) -> int:
        return SINGLE * self._batch * width

    @property
    def _logits(self) -> int:
        """A few tensors as wide as the hidden state outlast the blocks, and latent attention leaves more gaps."""
        return self._bytes(self._shape.vocabulary + (5 if self._latent_width else 2) * self._shape.hidden)

    def _block(self, has_experts: bool) -> int:
        shape = self._shape
        width = 3 * shape.inner // 2 + 4 * shape.hidden
        if has_experts and shape.active_experts:
            width = max(3 * shape.inner // 2, 2 * shape.active_experts * shape.hidden) + 6 * shape.hidden
        # A recurrent module holds about four tensors as wide as its convolution.
        width = max([width, *(4 * state.channels + 5 * shape.hidden // 2 for state in shape.states)])
        return self._bytes(width + self._latent_width + shape.table_width)

    @property
    def _latent_width(self) -> int:
        """In latent attention, each head's queries and outputs are as wide as the cache."""
        shape = self._shape
        latent = max((block.width for block in shape.attention if block.is_latent), default=0)
        return 2 * latent * shape.config.num_attention_heads if latent else 0


def in_llama_cpp(shape: ServedShape, use: Use) -> Beside:
    buffers = Buffers(shape, use)
    return Beside(buffers.cache(), buffers.without_card)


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


class Projector(NamedTuple):
    """Holds the memory that a projector takes with one image, its weights included."""

    without_card: int = 0
    on_card: int = 0
    beside_card: int = 0


def projector_memory(config: Mapping[str, Any], weight_bytes: int) -> Projector:
    """`config` is the whole model's config.json."""
    if not weight_bytes:
        return Projector()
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
    blocks = max((3 if is_gated else 1) * inner + 3 * hidden, 7 * hidden)
    frames = vision.get("temporal_patch_size") or 1  # a card unfolds the image for each at the same time

    def with_copies(count: int) -> int:
        return weight_bytes + SINGLE * patches * (pixels + max(count * pixels + 2 * hidden, blocks))

    return Projector(with_copies(1), with_copies(frames), SINGLE * patches * pixels)


def server_flags(config: Mapping[str, Any]) -> str:
    """Returns the flags that keep llama-server within the memory that we estimate.

    Without them, the server keeps up to 8 GB of past prompts and 32 checkpoints of a context's state, and it accepts
    larger images.
    """
    tokens = _image_tokens(config.get("vision_config") or {})
    return "--cache-ram 0 --ctx-checkpoints 0" + (f" --image-max-tokens {tokens}" if tokens else "")
