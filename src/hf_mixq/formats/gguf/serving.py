"""The buffers that llama.cpp allocates beside the weights, for one sequence, with flash attention."""

from hf_mixq.formats.common.serving import HALF, SINGLE, Beside, Use, whole
from hf_mixq.hf.model.caches import ServedShape

_BATCH, _PADDING = 512, 256  # tokens
_Q8_0 = 34 / 32  # bytes a value


def in_llama_cpp(shape: ServedShape, use: Use) -> Beside:
    # It has no window for the architectures where every block would slide, such as Mistral's and Qwen2's.
    slides = getattr(shape.config, "layer_types", None) and not shape.config.model_type.startswith(("qwen", "mi"))
    context = whole(use.context, _PADDING)
    cells = [
        whole(min(context, one.window + _BATCH), _PADDING) if one.window and slides else context
        for one in shape.attention
    ]
    values = sum(one.width * count for one, count in zip(shape.attention, cells, strict=True))
    states = SINGLE * sum(one.convolution + one.recurrence for one in shape.states)
    # One buffer serves the blocks, with their masks in two types, and then the logits.
    masks = _BATCH * sum(set(cells))
    blocks = (
        max((SINGLE + HALF) * masks, HALF * masks + SINGLE * _BATCH * 3 * shape.inner // 2)
        + SINGLE * _BATCH * 4 * shape.hidden
    )
    if latent := max(
        (one.width for one in shape.attention if one.is_latent), default=0
    ):  # queries and outputs that wide
        blocks += SINGLE * _BATCH * 2 * latent * shape.config.num_attention_heads
    logits = SINGLE * _BATCH * (shape.vocabulary + 2 * shape.hidden)
    cache = round(values * (_Q8_0 if use.kv_cache else HALF)) + states
    return Beside(cache, max(blocks, logits) + SINGLE * shape.vocabulary)
