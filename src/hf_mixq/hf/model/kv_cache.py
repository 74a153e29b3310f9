"""The size of the keys and values that a server keeps for one sequence."""

from collections.abc import Sequence
from typing import Any

from hf_mixq.quant.layer import Layer
from hf_mixq.hf.model.structure import ModelStructure

_VALUE_BYTES = 2


def kv_cache_bytes(structure: ModelStructure, config: Any, tokens: int) -> int:
    """In 16 bits. The state of a linear-attention block doesn't grow with the text, and is left out."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    total = 0
    for index in range(structure.depth - (getattr(config, "num_kv_shared_layers", 0) or 0)):
        is_sliding = window and (not kinds or kinds[min(index, len(kinds) - 1)] == "sliding_attention")
        total += _width(structure.by_block[index]) * (min(tokens, window or tokens) if is_sliding else tokens)
    return _VALUE_BYTES * total


def _width(layers: Sequence[Layer]) -> int:
    """Values a token."""
    named = {layer.name.rpartition(".")[2]: layer for layer in layers if ".linear_attn." not in layer.name}
    if latent := named.get("kv_a_proj_with_mqa"):
        return latent.rows
    if keys := named.get("k_proj"):
        return keys.rows + named.get("v_proj", keys).rows
    if len(attention := [layer for layer in layers if layer.role == "attention"]) < 2:
        return 0
    # Whatever their names, the others give queries, keys and values, and the output layer is as wide as the queries.
    output = next((one for one in reversed(attention) if one.rows <= one.columns), attention[-1])
    return max(sum(layer.rows for layer in attention if layer is not output) - output.columns, 0)
