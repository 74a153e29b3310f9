"""Sizes the KV cache and recurrent state that each block keeps in serving. Works on a model without weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.structure import ModelStructure, context_length, head_counts
from hf_mixq.quant import Layer

_INNER_ROLES = ("mlp.gate", "mlp.up", "expert.gate", "expert.up")


@dataclass(frozen=True)
class KeysAndValues:
    width: int  # cached values per token, over all heads
    heads: int  # KV heads, by which tensor-parallel ranks can split the cache; 1 for MLA's latent
    window: int | None
    is_chunked: bool  # chunked attention: the window doesn't slide, but starts afresh when it is full
    is_latent: bool
    block: int


@dataclass(frozen=True)
class RecurrentState:
    """Counts the values in a recurrent module's two states. Neither grows with the text."""

    convolution: int
    recurrence: int
    channels: int  # of its convolutions
    is_scan: bool  # Mamba's kind
    block: int


@dataclass(frozen=True)
class ServedShape:
    attention: Sequence[KeysAndValues]
    states: Sequence[RecurrentState]
    inner: int  # the number of gate and up outputs that one token produces, in the block where it is largest
    hidden: int
    vocabulary: int
    config: Any
    active_experts: int  # the routed experts that one token runs; 0 for a dense model
    expert_width: int  # the inner channels of one routed expert
    mlp_width: int  # the most inner channels of an MLP that is no routed expert
    widest: int  # the most outputs of any other layer in a block
    table_width: int  # the values that one token looks up in per-layer embeddings

    @property
    def longest_context(self) -> int | None:
        return context_length(self.config)


def served_shape(model: nn.Module, structure: ModelStructure, config: Any) -> ServedShape:
    states = dict(_states(model, structure.block_list))
    unshared = structure.depth - (getattr(config, "num_kv_shared_layers", 0) or 0)
    caches = []
    inner = 0
    for index, block in enumerate(structure.blocks):
        attending = [layer for layer in block if layer.parent_name not in states]
        cache = _attention(model, attending, index, config)
        if cache.width and index < unshared:
            caches.append(cache)
        active = (layer for layer in block if layer.counts_as_active(top_k(config)))
        inner = max(inner, sum(layer.rows for layer in active if layer.role in _INNER_ROLES))
    hidden = config.hidden_size
    layers = structure.block_layers
    has_experts = any(layer.expert for layer in layers)
    tables = (layer for layer in structure.layers if layer.role == "embedding" and "per_layer" in layer.name)
    return ServedShape(
        caches,
        [*states.values()],
        inner or 4 * hidden,
        hidden,
        config.vocab_size,
        config,
        active_experts=top_k(config) if has_experts else 0,
        expert_width=max((layer.columns for layer in layers if layer.role == "expert.down"), default=0),
        mlp_width=max((layer.columns for layer in layers if layer.role == "mlp.down"), default=0),
        widest=max((layer.rows for layer in layers if not layer.role.startswith(("mlp.", "expert."))), default=hidden),
        table_width=sum(layer.columns for layer in tables),
    )


def _states(model: nn.Module, block_list: str) -> Iterator[tuple[str, RecurrentState]]:
    """Finds recurrent modules by their Conv1d, which Mamba, linear attention and short convolutions all have."""
    for name, module in model.get_submodule(block_list).named_modules(prefix=block_list):
        convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
        if convolutions:
            sizes = {key: value for key, value in vars(module).items() if isinstance(value, int)}
            if "ssm_state_size" in sizes:
                recurrence = sizes["ssm_state_size"] * sizes.get("intermediate_size", convolutions[0].in_channels)
            else:
                heads = sizes.get("num_v_heads", sizes.get("num_heads", 0))
                size = sizes.get("head_dim", 0)
                recurrence = heads * sizes.get("head_k_dim", size) * sizes.get("head_v_dim", size)
            convolution = sum(conv.in_channels * (conv.kernel_size[0] - 1) * conv.dilation[0] for conv in convolutions)
            block = int(name.removeprefix(f"{block_list}.").partition(".")[0])
            channels = sum(conv.in_channels for conv in convolutions)
            yield name, RecurrentState(convolution, recurrence, channels, "ssm_state_size" in sizes, block)


def _attention(model: nn.Module, layers: Sequence[Layer], index: int, config: Any) -> KeysAndValues:
    """Returns what a block's attention caches. The width is 0 if the block has no attention."""
    named = {layer.own_name: layer for layer in layers}
    latent = named.get("kv_a_proj_with_mqa")
    keys = named.get("k_proj")
    attention = [layer for layer in layers if layer.role == "attention"]
    queries, heads = head_counts(config)
    width = 0
    if latent:
        width = latent.rows
        heads = 1
    elif keys:
        width = keys.rows + named.get("v_proj", keys).rows
        head_size = getattr(model.get_submodule(keys.parent_name), "head_dim", None)
        heads = keys.rows // head_size if head_size else heads
        if "index_qk_proj" in named:  # Qwen4-Exp's indexer keeps a key for each token, and a pooled one
            width += 2 * config.indexer_head_dim
    elif attention:
        # All attention layers but the output projection produce queries, keys and values. The output projection's
        # input is as wide as the queries, so subtracting it leaves the width of the keys and values.
        output = next((layer for layer in reversed(attention) if layer.rows <= layer.columns), attention[-1])
        width = max(sum(layer.rows for layer in attention) - output.rows - output.columns, 0)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    kind = kinds[min(index, len(kinds) - 1)]
    window_key = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}.get(kind, "")
    window = getattr(config, window_key, None)
    return KeysAndValues(width, heads or queries or 1, window, kind == "chunked_attention", bool(latent), index)
