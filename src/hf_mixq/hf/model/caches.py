"""Sizes the KV cache and recurrent state that each block keeps in serving. Works on a model without weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.structure import ModelStructure, context_length, head_counts
from hf_mixq.hf.nn.kv_cache import attention_modules
from hf_mixq.quant import Layer
from hf_mixq.spec import MixqError


@dataclass(frozen=True)
class KeysAndValues:
    width: int  # cached values per token, over all heads
    heads: int  # KV heads, by which tensor-parallel ranks can split the cache; 1 for MLA's latent
    window: int | None = None
    is_chunked: bool = False  # chunked attention: the window doesn't slide, but starts afresh when it is full
    is_latent: bool = False


@dataclass(frozen=True)
class RecurrentState:
    """Counts the values in a recurrent module's two states. Neither grows with the text."""

    convolution: int
    recurrence: int


@dataclass(frozen=True)
class ServedShape:
    attention: Sequence[KeysAndValues]
    states: Sequence[RecurrentState]
    inner: int  # the number of gate and up outputs that one token produces, in the block where it is largest
    hidden: int
    vocabulary: int
    config: Any

    @property
    def longest_context(self) -> int | None:
        return context_length(self.config)


def served_shape(model: nn.Module, structure: ModelStructure, config: Any) -> ServedShape:
    blocks = [structure.by_block[index] for index in range(structure.depth)]
    unshared = blocks[: structure.depth - (getattr(config, "num_kv_shared_layers", 0) or 0)]
    states: dict[str, RecurrentState] = {}
    for index in range(structure.depth):
        states.update(_states(model, structure.block_name(index)))
    attending = ([layer for layer in layers if layer.name.rpartition(".")[0] not in states] for layers in unshared)
    attention = (_attention(model, layers, index, config) for index, layers in enumerate(attending))
    roles = ("mlp.gate", "mlp.up", "expert.gate", "expert.up")
    active = (
        [layer for layer in layers if layer.role in roles and layer.counts_as_active(top_k(config))]
        for layers in blocks
    )
    inner = max(sum(layer.rows for layer in layers) for layers in active) or 4 * config.hidden_size
    caches = [cache for cache in attention if cache.width]
    return ServedShape(caches, [*states.values()], inner, config.hidden_size, config.vocab_size, config)


def _states(model: nn.Module, block: str) -> Iterator[tuple[str, RecurrentState]]:
    """Finds recurrent modules by their Conv1d, which Mamba, linear attention and short convolutions all have."""
    for name, module in model.get_submodule(block).named_modules(prefix=block):
        convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
        if convolutions:
            sizes = {key: value for key, value in vars(module).items() if isinstance(value, int)}
            if "ssm_state_size" in sizes:
                recurrence = sizes["ssm_state_size"] * sizes.get("intermediate_size", convolutions[0].in_channels)
            else:
                heads = sizes.get("num_v_heads", sizes.get("num_heads", 0))
                size = sizes.get("head_dim", 0)
                recurrence = heads * sizes.get("head_k_dim", size) * sizes.get("head_v_dim", size)
            convolution = sum(conv.in_channels * (conv.kernel_size[0] - 1) for conv in convolutions)
            yield name, RecurrentState(convolution, recurrence)


def _attention(model: nn.Module, layers: Sequence[Layer], index: int, config: Any) -> KeysAndValues:
    named = {layer.name.rpartition(".")[2]: layer for layer in layers}
    kinds = getattr(config, "layer_types", None)
    kind = kinds[min(index, len(kinds) - 1)] if kinds else "sliding_attention"
    window_key = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}.get(kind, "")
    window = getattr(config, window_key, None)
    is_chunked = kind == "chunked_attention"
    if latent := named.get("kv_a_proj_with_mqa"):
        return KeysAndValues(latent.rows, 1, window, is_chunked, is_latent=True)
    queries, heads = head_counts(config)
    if keys := named.get("k_proj"):
        head_size = getattr(model.get_submodule(keys.name.rpartition(".")[0]), "head_dim", None)
        heads = keys.rows // head_size if head_size else heads
        return KeysAndValues(keys.rows + named.get("v_proj", keys).rows, heads or queries or 1, window, is_chunked)
    attention = [layer for layer in layers if layer.role == "attention"]
    if len(attention) < 2:
        return KeysAndValues(0, 1)
    # All attention layers but the output projection produce queries, keys and values. The output projection's input is
    # as wide as the queries, so subtracting it leaves the width of the keys and values.
    output = next((layer for layer in reversed(attention) if layer.rows <= layer.columns), attention[-1])
    width = max(sum(layer.rows for layer in attention if layer is not output) - output.columns, 0)
    return KeysAndValues(width, heads or queries or 1, window, is_chunked)


def require_plain_caches(model: nn.Module, structure: ModelStructure) -> None:
    attending = {layer.block for layer in structure.layers if layer.name.endswith((".k_proj", ".qkv_proj"))} - {None}
    blocks = model.get_submodule(structure.block_list)
    if not attending or not all(attention_modules(blocks.get_submodule(str(index))) for index in attending):
        raise MixqError(
            f'kv_cache="fp8": hf-mixq can\'t calibrate the cache of {type(model).__name__}, which has no '
            "self_attn modules with whole keys and values. Leave it out. vLLM's --kv-cache-dtype fp8 needs no scales."
        )
