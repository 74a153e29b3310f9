"""The model types whose mlx-lm conventions we can write. `make test-mlx` compares each with mlx-lm's own logits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hf_mixq.hf.model.settings import NEGLIGIBLE_EPSILON, changed_activations, other_values, sliding_window
from hf_mixq.hf.saved_config import older_rope
from hf_mixq.quant import expert_part
from hf_mixq.spec import MixqError


@dataclass(frozen=True)
class Naming:
    """Describes how a module's name in Transformers' files differs from its path in mlx-lm."""

    prefixes: tuple[tuple[str, str], ...] = ()
    experts: str = "switch_mlp"  # mlx-lm's name for the module that Transformers calls `experts`

    def theirs(self, name: str) -> str:
        if expert := expert_part(name):
            name = f"{expert.group.removesuffix('experts')}{self.experts}.{expert.projection}"
        return _with_prefix(name, self.prefixes)

    def ours(self, path: str, expert: int | None) -> str:
        name = _with_prefix(path, tuple((theirs, ours) for ours, theirs in self.prefixes))
        return name if expert is None else name.replace(f".{self.experts}.", f".experts.{expert}.")

    def is_stack(self, path: str) -> bool:
        return f".{self.experts}." in path


def _with_prefix(name: str, prefixes: tuple[tuple[str, str], ...]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes if f"{name}.".startswith(f"{old}.")), name)


_WRAPPED = (("model.language_model", "language_model.model"), ("lm_head", "language_model.lm_head"))
# Qwen3.5's norms and convolutions are saved as the source has them. As it loads, mlx-lm converts both kinds to its own
# form, or neither.
_SPECIAL = {
    "qwen3_5": Naming(_WRAPPED),
    "qwen3_5_moe": Naming(_WRAPPED),
    "gpt_neox": Naming((("gpt_neox.layers", "model.h"), ("embed_out", "model.embed_out"), ("gpt_neox", "model"))),
    "gemma4": Naming(_WRAPPED, "experts.switch_glu"),
    "gemma4_text": Naming((), "experts.switch_glu"),
}
_PLAIN = """
cohere cohere2 deepseek_v3 ernie4_5 falcon_mamba gemma gemma2 gemma3 gemma3_text glm4 glm4_moe glm4_moe_lite
gpt_bigcode granite granitemoe helium hunyuan_v1_dense internlm3 laguna llama mamba mellum ministral3 mistral mistral3
mixtral nemotron nemotron_h olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3
stablelm starcoder2
"""
FAMILIES = frozenset((*_PLAIN.split(), *_SPECIAL))

_SCALE_ANY_WAY = """
gemma3 gemma4 granite granitemoe laguna llama ministral3 mistral olmo2 olmo3 olmoe qwen2 qwen3 qwen3_5 qwen3_5_moe
seed_oss smollm3
"""
# The kinds of rope scaling that mlx-lm applies, by the language model's type. Other types get none.
_SCALINGS = {
    **dict.fromkeys(_SCALE_ANY_WAY.split(), ("linear", "dynamic", "yarn", "llama3", "longrope", "proportional")),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), ("linear", "yarn", "llama3")),
    "hunyuan_v1_dense": ("dynamic",),
    "internlm3": ("linear", "dynamic"),
    "mellum": ("yarn", "llama3", "longrope"),
    "nemotron": ("linear",),
    "phi3": ("longrope",),
}
_WINDOWLESS = "gemma2 ministral3 mistral mixtral phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 starcoder2"
# The values that mlx-lm takes for granted, by model type.
_BUILT_IN: dict[str, dict[str, object]] = {
    "gemma gemma2 gemma3 gemma4 laguna mellum nemotron_h qwen3 qwen3_moe": {"attention_bias": False},
    "deepseek_v3 glm4_moe_lite": {"rope_interleave": True},
    "falcon_mamba mamba": {"layer_norm_epsilon": 1e-5},
    "gemma3": {"final_logit_softcapping": None, "use_bidirectional_attention": False},
    "gpt_bigcode": {"scale_attn_weights": True, "multi_query": True},
    "gpt_neox": {"attention_bias": True},
    "nemotron_h": {"mamba_proj_bias": False, "use_bias": False},
    "olmoe": {"clip_qkv": None},
    "phi": {"qk_layernorm": False},
    "qwen2_moe": {"norm_topk_prob": False, "qkv_bias": True},
    "starcoder2": {"use_bias": True},
}


def naming_of(model_type: str) -> Naming:
    return _SPECIAL.get(model_type, Naming())


def with_older_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Adds to a config the keys that Transformers 5 renamed or dropped.

    mlx-lm reads the older keys, and silently takes a default for any that is missing.
    """
    kind = settings.get("model_type")
    older = older_rope(settings)
    text = settings.get("text_config")
    if isinstance(text, dict):
        if "tie_word_embeddings" in settings:
            text = text | {"tie_word_embeddings": settings["tie_word_embeddings"]}
        size = {"vocab_size": text["vocab_size"]} if "vocab_size" in text else {}
        return {**size, **settings, "text_config": with_older_keys(text)}
    if "num_local_experts" in settings:
        older["num_experts"] = settings["num_local_experts"]
    if kind in ("qwen3_moe", "glm4_moe"):
        older["head_dim"] = settings["hidden_size"] // settings["num_attention_heads"]
    if kind == "gemma4_text" and "per_layer_config" in settings:
        # Only full-attention blocks have an entry, so the first one gives their settings.
        full: dict[str, Any] = next(iter((settings["per_layer_config"] or {}).values()), {})
        older["global_head_dim"] = full.get("head_dim", settings.get("head_dim"))
        older["num_global_key_value_heads"] = full.get("num_key_value_heads")
    merged = older | dict(settings)
    layers = settings.get("layer_types") or ()
    # Transformers goes by `layer_types`, so the interval between full-attention blocks is taken from that list, even if
    # the config states another.
    if "full_attention" in layers:
        period = layers.index("full_attention") + 1
        if "linear_attention" in layers:
            merged["full_attention_interval"] = period
        if kind in ("gemma3_text", "cohere2"):
            merged["sliding_window_pattern"] = period
    return merged


def require_faithful(model_type: str, text: Any) -> None:
    """Refuses a model type that we can't write, and settings that mlx-lm would load but then ignore.

    `text` is the language model's config object.
    """
    if model_type not in FAMILIES:
        whole = model_type.removesuffix("_text")
        hint = f" mlx-lm reads it as part of a {whole} checkpoint." if whole in FAMILIES else ""
        raise MixqError(
            f"hf-mixq can't write mlx-lm's names and conventions for a {model_type} model.{hint} docs/mlx.md lists "
            'the types that it can. runtime="llama.cpp" runs on a Mac too.'
        )
    if ignored := next(_ignored_settings(text), None):
        raise MixqError(
            f"mlx-lm ignores {ignored} in {model_type} models, so its output would be wrong. Quantize the model "
            'without that setting, or try runtime="llama.cpp" or "transformers", which run on a Mac too.'
        )


def _ignored_settings(text: Any) -> Iterator[str]:
    kind = text.model_type.removesuffix("_text")
    ropes = getattr(text, "rope_parameters", None) or {}
    yield from changed_activations(text)
    yield from other_values(text, _BUILT_IN)
    for rope in [value for value in ropes.values() if isinstance(value, dict)] or [ropes]:
        scaling = rope.get("rope_type", "default")
        if scaling not in ("default", *_SCALINGS.get(kind, ())):
            yield f"{scaling} rope scaling"
        elif scaling == "longrope" and rope["short_factor"] != rope["long_factor"]:
            yield "LongRoPE's short_factor"
        elif scaling == "yarn" and not _is_plain_yarn(rope):
            yield "YaRN's attention_factor and truncate"
    if kind == "glm4_moe_lite" and text.rms_norm_eps > NEGLIGIBLE_EPSILON:
        yield f"rms_norm_eps={text.rms_norm_eps}"
    if kind == "laguna" and not text.gating:
        yield "gating=False"
    if kind == "olmo3" and len({rope["rope_theta"] for rope in ropes.values() if isinstance(rope, dict)}) > 1:
        yield "a separate rope_theta for sliding blocks"


def _is_plain_yarn(rope: Mapping[str, Any]) -> bool:
    slope = 0.1 * math.log(max(rope.get("factor") or 1, 1))
    theirs = (1 + slope * rope.get("mscale", 1)) / (1 + slope * rope.get("mscale_all_dim", 0))
    return rope.get("truncate", True) and math.isclose(rope.get("attention_factor") or theirs, theirs, rel_tol=1e-3)


def ignored_window(text: Any) -> int | None:
    """Returns the model's sliding window if mlx-lm ignores it. Its output is correct only up to that many tokens."""
    return sliding_window(text) if text.model_type in _WINDOWLESS.split() else None
