"""Holds a float GGUF's metadata against the model, and mends what differs. What can't be mended is refused."""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gguf import ExpertGatingFuncType, PoolingType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_mixq.formats.gguf.files import GgufModel, GgufTensor
from hf_mixq.formats.gguf.vocabulary import special_keys, vocabulary_keys
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.tokenizers import stop_tokens
from hf_mixq_spec import MixqError

_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")
_USUAL_THETA, _GEMMA3_PERIOD = 10_000.0, 6  # what llama.cpp assumes
_FACTORS = "rope_freqs.weight"


def mended(gguf: GgufModel, model: FloatModel) -> GgufModel:
    config = model.runner.text_config
    keys = _rope_keys(gguf, config) | _pooling_keys(gguf, model) | _routing_keys(gguf)
    gguf = _with_rope_factors(gguf.changed(keys), config)
    if (tokenizer := model.tokenizer) is None:
        return gguf
    gguf = gguf.changed(vocabulary_keys(gguf, tokenizer))
    if gguf.get("{}.vocab_size") and (tokens := gguf.get("tokenizer.ggml.tokens")):
        gguf = gguf.changed({"{}.vocab_size": len(tokens)})
    return gguf.changed(special_keys(gguf, tokenizer, _stops(model)))


def _routing_keys(gguf: GgufModel) -> dict[str, Any]:
    """DeepSeek-V3's routers use a sigmoid, which its config need not say. llama.cpp would take V2's softmax."""
    is_v3 = gguf.get("general.architecture") == "deepseek2" and any("exp_probs_b" in name for name in gguf.tensors)
    return {"{}.expert_gating_func": int(ExpertGatingFuncType.SIGMOID)} if is_v3 else {}


def _stops(model: FloatModel) -> list[int]:
    if model.structure.task != Task.TEXT:
        return []
    given = getattr(getattr(model.runner.model, "generation_config", None), "eos_token_id", None)
    return [*stop_tokens(model.tokenizer), *([given] if isinstance(given, int) else given or ())]


def _rope_keys(gguf: GgufModel, config: Any) -> dict[str, Any]:
    """Other kinds of scaling than these become tensors or a changed base, which only the converter knows."""
    every = getattr(config, "rope_parameters", None) or {}
    rope, local = every.get("full_attention", every), every.get("sliding_attention") or {}
    if (kind := rope.get("rope_type")) not in ("default", "linear", "yarn", "llama3") or "rope_theta" not in rope:
        return {}
    keys: dict[str, Any] = {}
    for key, theta in (("{}.rope.freq_base", rope["rope_theta"]), ("{}.rope.freq_base_swa", local.get("rope_theta"))):
        if theta and (gguf.get(key) or theta != _USUAL_THETA):
            keys[key] = float(theta)
    if kind in ("linear", "yarn") and rope.get("factor"):
        keys |= {"{}.rope.scaling.type": kind, "{}.rope.scaling.factor": float(rope["factor"])}
        if kind == "yarn":
            keys["{}.rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    elif gguf.get("{}.rope.scaling.type") in ("linear", "yarn"):
        keys |= {key: None for key in gguf.metadata if re.search(r"\.rope\.scaling\.(?!finetuned)", key)}
    if gguf.changed(keys).metadata != gguf.metadata and (context := getattr(config, "max_position_embeddings", None)):
        keys["{}.context_length"] = context
    kinds = getattr(config, "layer_types", None) or ()
    if gguf.get("general.architecture") == "gemma3" and "full_attention" in kinds:
        period = kinds.index("full_attention") + 1
        keys |= {"{}.attention.sliding_window_pattern": period} if period != _GEMMA3_PERIOD else {}
    return keys


def _with_rope_factors(gguf: GgufModel, config: Any) -> GgufModel:
    """Llama 3's scaling is a tensor: what each frequency is divided by."""
    if gguf.get("general.architecture") != "llama" or not (rope := getattr(config, "rope_parameters", None)):
        return gguf
    if rope.get("rope_type") != "llama3":
        return replace(gguf, tensors={name: one for name, one in gguf.tensors.items() if name != _FACTORS})
    scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    factors = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    if (own := gguf.tensors.get(_FACTORS)) and own.shape == factors.shape and own.values().allclose(factors, 1e-4):
        return gguf
    data = factors.float().numpy().view(np.uint8)
    tensor = GgufTensor(_FACTORS, "F32", (len(factors),), data.nbytes, lambda: data)
    return replace(gguf, tensors=gguf.tensors | {_FACTORS: tensor})


def _pooling_keys(gguf: GgufModel, model: FloatModel) -> dict[str, Any]:
    if model.structure.task != Task.EMBEDDING:
        return {}
    name, way_out = model.source.origin.name, 'Use runtime="transformers" or "vllm".'
    if (pooling := model.structure.pooling) not in _POOLINGS:
        raise MixqError(f"{name} pools by {pooling}, which llama.cpp can't. {way_out}")
    modules = json.loads(model.side_files.get("modules.json", b"[]"))
    others = [one for one in modules if not one["type"].endswith(_PLAIN_MODULES)]
    for index, module in enumerate(others):
        settings = json.loads(model.side_files.get(f"{module['path']}/config.json", b"{}"))
        is_linear = str(settings.get("activation_function")).endswith("Identity")
        parts = ("weight", "bias") if settings.get("bias", True) else ("weight",)
        if not (is_linear and all(f"dense_{index + 2}.{part}" in gguf.tensors for part in parts)):
            raise MixqError(
                f"llama.cpp doesn't run the module {module['path']} of {name} in the architecture "
                f"{gguf.get('general.architecture')}, so its vectors would be wrong. {way_out}"
            )
    return {"{}.pooling_type": int(_POOLINGS[pooling])}
