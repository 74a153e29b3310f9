"""Compares a float GGUF's metadata with the model, and mends what differs. What can't be mended is refused."""

import json
import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_mixq.formats.gguf.files import GgufModel, GgufTensor
from hf_mixq.formats.gguf.settings import has_windows
from hf_mixq.formats.gguf.vocabulary import special_keys, vocabulary_keys
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.settings import full_attention_period, local_rope_of, rope_of
from hf_mixq.hf.model.structure import context_length
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.tokenizers import stop_tokens
from hf_mixq.spec import MixqError

_POOLINGS = {"mean": "MEAN", "cls": "CLS", "lasttoken": "LAST"}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")
_USUAL_THETA = 10_000.0  # what llama.cpp assumes
# Unless the metadata says otherwise, llama.cpp gives full attention to every Nth block. This is N, by architecture.
_USUAL_PERIODS = {"gemma2": 2, "gpt-oss": 2, "gemma3": 6, "cohere2": 4, "olmo2": 4}
# Settings that mean the same in Transformers and in llama.cpp. This maps the config's name to the metadata's key.
PLAIN_SETTINGS = {
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "logit_scale": "logit_scale",
    "clip_qkv": "attention.clamp_kqv",
    "use_parallel_residual": "use_parallel_residual",
    "num_experts_per_tok": "expert_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}
# The converter leaves these settings out when they are off. llama.cpp looks for them in the listed architectures.
_OPTIONAL_SETTINGS = {
    "final_logit_softcapping": ("gemma3", "gemma4"),
    "norm_topk_prob": ("deepseek2", "glm4moe"),
    "routed_scaling_factor": ("deepseek2", "glm4moe"),
}
_LOCAL_PATH = re.compile(r"^(/|~|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|file:)|huggingface\.co/([/~.]|[A-Za-z]:)")
_LINEAGE = ("general.base_model.", "general.dataset.")


def mended(gguf: GgufModel, model: FloatModel, config: Any) -> GgufModel:
    """Returns `gguf` with the model's settings and tokenizer. `config` is the language model's, or its small copy's."""
    gguf = with_settings(gguf.changed(_pooling_keys(gguf, model) | _routing_keys(gguf)), config)
    tokenizer = model.tokenizer
    if tokenizer is None:
        return gguf
    predicts_tokens = model.structure.predicts_tokens
    gguf = gguf.changed(vocabulary_keys(gguf, tokenizer, predicts_tokens))
    tokens = gguf.get("tokenizer.ggml.tokens")
    if tokens and gguf.get("{}.vocab_size"):
        gguf = gguf.changed({"{}.vocab_size": len(tokens)})
    return gguf.changed(special_keys(gguf, tokenizer, _stops(model) if predicts_tokens else []))


def with_settings(gguf: GgufModel, config: Any) -> GgufModel:
    """Returns `gguf` with the config's settings that affect the forward pass: plain numbers, windows and the rope."""
    keys = _plain_keys(gguf, config) | _window_keys(gguf, config) | _rope_keys(gguf, config)
    keys |= _sparse_attention_keys(gguf, config)
    return _with_rope_factors(gguf.changed(keys), config)


def without_local_paths(gguf: GgufModel, is_public: bool) -> GgufModel:
    """Removes metadata that may reveal local paths.

    The converter copies a fine-tune's card, where trainers name the base model and the data by their folders.
    """

    leaking = []
    for key, datum in gguf.metadata.items():
        items = datum.value if isinstance(datum.value, list) else [datum.value]
        if key.startswith("general.") and any(_LOCAL_PATH.search(str(item)) for item in items):
            leaking.append(key)
    # The converter spreads a base model's or a dataset's path over several keys, and a relative path looks like a name
    # on the Hub. So all such keys are removed, unless the model is from the Hub and no key holds a path.
    lineage = [] if is_public and not leaking else [key for key in gguf.metadata if key.startswith(_LINEAGE)]
    return gguf.changed(dict.fromkeys([*leaking, *lineage]))


def _plain_keys(gguf: GgufModel, config: Any) -> dict[str, Any]:
    keys = {}
    for name, suffix in PLAIN_SETTINGS.items():
        key = f"{{}}.{suffix}"
        value = getattr(config, name, None)
        stored = gguf.get(key)
        if isinstance(stored, int | float) and isinstance(value, int | float):
            keys[key] = type(stored)(value)
        elif stored is None and value and gguf.architecture in _OPTIONAL_SETTINGS.get(name, ()):
            keys[key] = value if isinstance(value, bool) else float(value)
        elif stored and value is None and hasattr(config, name) and name == "final_logit_softcapping":
            keys[key] = 0.0
    return keys


def _sparse_attention_keys(gguf: GgufModel, config: Any) -> dict[str, Any]:
    """Transformers renames Qwen4-Exp's sparse blocks, which the converter then silently takes for dense ones."""
    key = "{}.attention.compress_ratios"
    if gguf.architecture != "qwen4exp" or not gguf.get(key):
        return {}
    ratios = [config.indexer_compress_ratio * (kind != "linear_attention") for kind in config.layer_types]
    return {key: ratios + gguf.get(key)[len(ratios) :]}


def _window_keys(gguf: GgufModel, config: Any) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    period = full_attention_period(config)
    if period and gguf.get("{}.full_attention_interval"):
        keys["{}.full_attention_interval"] = period
    kinds = getattr(config, "layer_types", None) or ()
    # An encoder's window reaches both ways, and its size is counted differently, so it is left as it is.
    is_causal = gguf.get("{}.attention.causal") is not False
    if "sliding_attention" not in kinds or not (is_causal and has_windows(config)):
        return keys
    keys["{}.attention.sliding_window"] = config.sliding_window
    pattern = gguf.get("{}.attention.sliding_window_pattern")
    usual = _USUAL_PERIODS.get(gguf.architecture)
    if isinstance(pattern, list):
        slides = [kind == "sliding_attention" for kind in kinds]
        keys["{}.attention.sliding_window_pattern"] = slides + pattern[len(kinds) :]
    elif usual and period and period != min(pattern or usual, len(kinds) + 1):
        keys["{}.attention.sliding_window_pattern"] = period
    return keys


def _routing_keys(gguf: GgufModel) -> dict[str, Any]:
    """DeepSeek-V3's routers use a sigmoid, which its config need not say. llama.cpp would take V2's softmax."""
    from gguf import ExpertGatingFuncType

    is_v3 = gguf.architecture == "deepseek2" and any("exp_probs_b" in name for name in gguf.tensors)
    return {"{}.expert_gating_func": int(ExpertGatingFuncType.SIGMOID)} if is_v3 else {}


def _stops(model: FloatModel) -> list[int]:
    given = getattr(getattr(model.runner.model, "generation_config", None), "eos_token_id", None)
    return [*stop_tokens(model.tokenizer), *([given] if isinstance(given, int) else given or ())]


def _rope_keys(gguf: GgufModel, config: Any) -> dict[str, Any]:
    """Returns the metadata that gives llama.cpp the config's rope.

    It returns nothing for kinds of scaling that are not listed below. The converter turns those into tensors or another
    base frequency, in ways that only it knows.
    """
    rope = rope_of(config)
    kind = rope.get("rope_type")
    if kind not in ("default", "linear", "yarn", "llama3", "longrope") or "rope_theta" not in rope:
        return {}
    keys: dict[str, Any] = {}
    bases = {"{}.rope.freq_base": rope["rope_theta"], "{}.rope.freq_base_swa": local_rope_of(config).get("rope_theta")}
    for key, theta in bases.items():
        if theta and (gguf.get(key) or theta != _USUAL_THETA):
            keys[key] = float(theta)
    if kind in ("linear", "yarn") and rope.get("factor"):
        keys |= {"{}.rope.scaling.type": kind, "{}.rope.scaling.factor": float(rope["factor"])}
    elif gguf.get("{}.rope.scaling.type") in ("linear", "yarn"):
        keys |= {key: None for key in gguf.metadata if re.search(r"\.rope\.scaling\.(?!finetuned)", key)}
    if kind in ("yarn", "longrope"):
        keys["{}.rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    # With `yarn_log_multiplier`, llama.cpp follows mscale_all_dim by itself.
    if kind != "yarn" or not gguf.get("{}.rope.scaling.yarn_log_multiplier"):
        factor = _attention_factor(config, kind)
        if not math.isclose(factor, gguf.get("{}.rope.scaling.attn_factor") or 1.0, rel_tol=1e-4):
            keys["{}.rope.scaling.attn_factor"] = factor
    if gguf.changed(keys).metadata != gguf.metadata and context_length(config):
        keys["{}.context_length"] = context_length(config)
    return keys


def _attention_factor(config: Any, kind: str) -> float:
    """llama.cpp multiplies the rope's sines and cosines by this factor, and under YaRN by YaRN's own factor too."""
    if kind not in ("yarn", "longrope"):
        return 1.0
    layer_type = "full_attention" if "full_attention" in config.rope_parameters else None
    _, factor = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if kind == "yarn":
        factor /= 1 + 0.1 * math.log(max(rope_of(config).get("factor") or 1, 1))
    return float(factor)


def _with_rope_factors(gguf: GgufModel, config: Any) -> GgufModel:
    """Mends the tensors that store Llama 3's scaling and LongRoPE. They hold a divisor for each frequency."""
    rope = rope_of(config)
    if not rope or gguf.architecture not in ("llama", "phi3"):
        return gguf
    wanted = {}
    if rope.get("rope_type") == "llama3":
        wanted["rope_freqs.weight"] = llama3_factors(config)
    if rope.get("rope_type") == "longrope":
        for kind in ("long", "short"):
            wanted[f"rope_factors_{kind}.weight"] = torch.tensor(rope[f"{kind}_factor"]).float()
    tensors = {name: tensor for name, tensor in gguf.tensors.items() if name in wanted or not name.startswith("rope_f")}
    for name, factors in wanted.items():
        stored = tensors.get(name)
        if not (stored and stored.shape == factors.shape and stored.values().allclose(factors, 1e-4)):
            tensors[name] = GgufTensor.of(name, factors)
    return replace(gguf, tensors=tensors)


def llama3_factors(config: Any) -> Tensor:
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return (plain / scaled).float()


def _pooling_keys(gguf: GgufModel, model: FloatModel) -> dict[str, Any]:
    from gguf import PoolingType

    if model.structure.task != Task.EMBEDDING:
        return {}
    name = model.source.origin.name
    way_out = 'Use runtime="transformers" or "vllm".'
    pooling = model.structure.pooling
    if pooling not in _POOLINGS:
        raise MixqError(f"{name} pools by {pooling}, which llama.cpp can't. {way_out}")
    modules = json.loads(model.side_files.get("modules.json", b"[]"))
    others = [module for module in modules if not module["type"].endswith(_PLAIN_MODULES)]
    for index, module in enumerate(others):
        settings = json.loads(model.side_files.get(f"{module['path']}/config.json", b"{}"))
        is_linear = str(settings.get("activation_function")).endswith("Identity")
        parts = ("weight", "bias") if settings.get("bias", True) else ("weight",)
        if not (is_linear and all(f"dense_{index + 2}.{part}" in gguf.tensors for part in parts)):
            raise MixqError(
                f"llama.cpp doesn't run the module {module['path']} of {name} in the architecture "
                f"{gguf.architecture}, so its vectors would be wrong. {way_out}"
            )
    return {"{}.pooling_type": int(PoolingType[_POOLINGS[pooling]])}
