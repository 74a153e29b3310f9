"""Refuses a model whose config has settings that llama.cpp ignores. This works without llama.cpp installed."""

from collections.abc import Iterator, Mapping
from typing import Any

from hf_mixq.hf.model.settings import (
    NEGLIGIBLE_EPSILON,
    changed_activations,
    full_attention_period,
    local_rope_of,
    other_values,
    rope_of,
    rope_switch,
    sliding_window,
)
from hf_mixq.spec import MixqError

SHORTEST_CONTEXT = 256  # llama.cpp pads every context to a multiple of this

# llama.cpp applies a sliding window for these model types only. For any other, it attends to the whole context.
_WITH_WINDOWS = """
afmoe cohere2 cohere2_moe exaone4 exaone_moe gemma2 gemma3 gemma3n gemma4 gemma4_unified gpt_oss mimo_v2_flash
modernbert olmo3 plamo3 smallthinker step3p5
"""
_GEMMAS = "gemma gemma2 gemma3 gemma3n gemma4"
_QWENS = "qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe"
_DEEPSEEKS = "deepseek_v2 deepseek_v3 glm4_moe_lite"
# The values that llama.cpp assumes for these model types, whatever the config says.
_BUILT_IN: dict[str, dict[str, object]] = {
    f"{_GEMMAS} {_QWENS} {_DEEPSEEKS} arcee cohere hunyuan_v1_dense olmo2 olmo3 olmoe smollm3": {
        "attention_bias": False
    },
    "arcee deepseek_v2 seed_oss smollm3": {"mlp_bias": False},
    "seed_oss": {"attention_out_bias": False},
    "gpt_neox": {"attention_bias": True},
    "qwen3_moe qwen3_next qwen3_5_moe qwen3_vl_moe": {"norm_topk_prob": True},
    "deepseek_v2 olmoe qwen2_moe": {"norm_topk_prob": False},
    "olmoe": {"clip_qkv": None},
    _DEEPSEEKS: {"rope_interleave": True},
    "gemma3": {"attn_logit_softcapping": None},
    "granitemoehybrid": {"mamba_conv_bias": True, "mamba_proj_bias": False},
    "gpt_oss": {"swiglu_limit": 7.0, "attention_bias": True},
    "qwen4_exp": {"output_gate_type": "sigmoid", "norm_topk_prob": True, "attention_bias": False},
    "llama4": {"attention_chunk_size": 8192},
}
_WITH_LLAMA3_ROPE = "apertus arcee exaone exaone4 llama llama4 mistral mixtral"
_WITH_LONGROPE = "minicpm minicpm3 phi3 phimoe"
_WITH_REGULAR_BLOCKS = "cohere2 exaone4 gemma2 gemma3 gemma3n gpt_oss olmo3 qwen3_next qwen3_5 qwen3_5_moe"
# In these model types every Nth block has full attention, and llama.cpp builds such as b9222 read no other N from the
# file.
_FIXED_PERIODS = {"exaone4": 4, "gemma3n": 5, "olmo3": 4}
_GEMMA_27B_DEPTHS = {"gemma2": 46, "gemma3": 62}


def _kind(config: Any) -> str:
    return str(config.model_type).removesuffix("_text")


def has_windows(config: Any) -> bool:
    return _kind(config) in _WITH_WINDOWS.split()


def ignored_window(config: Any) -> int | None:
    """Returns the model's sliding window if llama.cpp ignores it. Only that many tokens are computed correctly."""
    return None if has_windows(config) else sliding_window(config)


def gemma_query_scalar(config: Mapping[str, Any]) -> int:
    """Returns the `query_pre_attn_scalar` that llama.cpp assumes. It knows the largest Gemmas by their depth."""
    is_largest = config["num_hidden_layers"] == _GEMMA_27B_DEPTHS.get(config["model_type"].removesuffix("_text"))
    return int(config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"])


def require_followed(config: Any, predicts_tokens: bool) -> None:
    ignored = next(_ignored_settings(config, predicts_tokens), None)
    if ignored:
        raise MixqError(
            f"llama.cpp doesn't follow {ignored} in {config.model_type} models, so its output would be wrong. "
            'Quantize the model without that setting, or for runtime="vllm" or "transformers".'
        )


def _ignored_settings(config: Any, predicts_tokens: bool) -> Iterator[str]:
    kind = _kind(config)
    if kind != "modernbert":  # the only model type whose activation is in the metadata
        yield from changed_activations(config)
    yield from other_values(config, _BUILT_IN)
    yield from _ignored_rope(config)
    if predicts_tokens and getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        yield "use_bidirectional_attention"
    if kind in _GEMMA_27B_DEPTHS and config.query_pre_attn_scalar != gemma_query_scalar(config.to_dict()):
        yield f"query_pre_attn_scalar={config.query_pre_attn_scalar}"
    if kind in _WITH_REGULAR_BLOCKS.split() and not full_attention_period(config):
        yield "layer_types without a regular pattern"
    usual_period = _FIXED_PERIODS.get(kind)
    if usual_period and full_attention_period(config) != min(usual_period, config.num_hidden_layers + 1):
        if sliding_window(config):
            yield f"layer_types with full attention other than in every {usual_period}th block"
    if kind == "olmo3" and local_rope_of(config).get("rope_theta") not in (None, rope_of(config).get("rope_theta")):
        yield "a separate rope_theta for sliding blocks"
    # Even llama.cpp's shortest context is longer than such a window.
    if (ignored_window(config) or SHORTEST_CONTEXT) < SHORTEST_CONTEXT:
        yield f"sliding_window={config.sliding_window}"
    if kind == "smollm3" and any(
        has_rope != ((index + 1) % 4 > 0) for index, has_rope in enumerate(config.no_rope_layers)
    ):
        yield "no_rope_layers other than every fourth"
    if kind == "exaone4" and bool(config.sliding_window) != (config.num_hidden_layers == 64):
        yield f"sliding_window={config.sliding_window} at this depth"
    # In Transformers, these model types' norms within attention have a fixed epsilon, whatever `rms_norm_eps` says.
    if kind in (*_DEEPSEEKS.split(), "olmoe") and config.rms_norm_eps > NEGLIGIBLE_EPSILON:
        yield f"rms_norm_eps={config.rms_norm_eps}"


def _ignored_rope(config: Any) -> Iterator[str]:
    kind = _kind(config)
    rope = rope_of(config)
    scaling = rope.get("rope_type", "default")
    # Dynamic scaling counts as followed, since it only sets in past the model's context. So does Gemma 4's proportional
    # scaling, which the converter stores as a tensor.
    is_followed = {
        "default": True,
        "dynamic": True,
        "proportional": kind.startswith("gemma4"),
        "linear": kind not in _DEEPSEEKS.split(),
        "yarn": True,
        "llama3": kind in _WITH_LLAMA3_ROPE.split(),
        "longrope": kind in _WITH_LONGROPE.split(),
    }
    if not is_followed.get(scaling):
        yield f"{scaling} rope scaling"
    if (
        kind in ("gemma3", "gemma3n", "gemma4", "olmo3")
        and local_rope_of(config).get("rope_type", "default") != "default"
    ):
        yield "rope scaling in the sliding blocks"
    if scaling == "longrope" and (rope_switch(config) or SHORTEST_CONTEXT) < SHORTEST_CONTEXT:
        yield f"LongRoPE's short factors under a context of {SHORTEST_CONTEXT}"
    if scaling != "yarn":
        return
    if (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1) != (32, 1):
        yield "YaRN's beta_fast and beta_slow"
    # GPT-OSS was released with truncate=False. Every GGUF of it differs slightly for that reason, so we accept it.
    if not rope.get("truncate", True) and kind != "gpt_oss":
        yield "YaRN's truncate=False"
    has_equal_scales = rope.get("mscale_all_dim") and rope.get("mscale") == rope["mscale_all_dim"]
    if kind in _DEEPSEEKS.split() and (not has_equal_scales or rope.get("attention_factor") not in (None, 1)):
        yield "YaRN without equal mscale and mscale_all_dim"
