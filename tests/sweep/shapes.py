"""A tiny config for any model type of Transformers."""

import dataclasses
import re

import transformers as tf

from tests import tiny

# The first pattern that matches a config's field gives its value. Other fields keep their defaults.
TEXT = {
    r"vocab_size\w*": tiny.VOCABULARY,
    r"hidden_size|n_embd|d_model|emb_dim|embed(ding)?_(dim|size)|word_embed_proj_dim|lru_width": 64,
    r"(moe_|shared_)\w*intermediate_size|expert_ffn_hidden_size|index(er)?_head_dim": 64,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|dff|mamba_d_ssm": 128,
    r"mamba_n(um)?_heads|n_mamba_heads|(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_(hidden_)?layers|n_layers?|\w*n(um)?_\w*heads?|num_experts_per_tok|moe_(k|topk)|top_k_experts": 2,
    r"\w*head_dim|mamba_d_head|\w+_lora_rank|hc_lowrank|laurel_rank|hidden_size_per_layer_input": 32,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
    r"sliding_window|attention_window_size|\w*chunk_size|\w*state_size|mamba_d_state|index_topk|rotary_dim": 16,
    r"(mamba_)?n_groups?|topk_group": 1,
    r"n_shared_experts|first_k_dense_replace|num_dense_layers|moe_layer_end_index|bos_token_id": 1,
    r"eos_token_id": 2,
    r"pad_token_id": 0,
}
VISION = {
    r"hidden_size|embed_dim|intermediate_size": 32,
    r"num_hidden_layers|depth|num_blocks": 1,
    r"num_\w*heads": 2,
    r"head_dim": 16,
    r"out_hidden_size": 64,
    r"patch_size": 14,
    r"image_size": 28,
}
MULTIMODAL = "gemma3 gemma4 llava mistral3 mllama qwen2_5_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm"


def _blocks(*kinds, times=1):
    return {"num_hidden_layers": len(kinds) * times, "layer_types": list(kinds) * times}


_LINEAR, _SLIDING = _blocks("linear_attention", "full_attention"), _blocks("sliding_attention", "full_attention")
_SHARING = _blocks("sliding_attention", "full_attention", times=2) | {"num_kv_shared_layers": 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
# For the language model, so that two or three blocks still have every kind, and sizes agree.
SPECIAL = {
    r"qwen3_(next|5|5_moe)(_text)?|kimi_linear|olmo_hybrid|bailing_hybrid": _LINEAR,
    r"qwen4(_moe)?(_text)?": _LINEAR | _MROPE,
    r"qwen4_exp(_text)?": _LINEAR | _MROPE | tiny.QWEN4_EXP,
    r"cohere_compass_text": {"rope_parameters": dict.fromkeys(("full_attention",), _MROPE["rope_parameters"])},
    r"inkling2(_loop)?_text": {"unpadded_vocab_size": tiny.VOCABULARY},
    r"kolibri1_1": _blocks("sliding_attention", "indexed_attention")
    | {"index_num_heads": 1, "index_layers": [1], "kv_source_layers": [0, 1]},
    r"longcat_flash": {"qk_head_dim": 64, "zero_expert_num": 2},
    r"xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    r"zamba2?": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    r"qwen\w+_vl\w*": _MROPE,
    r"exaone4|gemma3(_text)?": _SLIDING,
    r"gemma4(_text)?": _SHARING | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
    r"gemma3n_text": _SHARING | {"activation_sparsity_pattern": [0.0] * 4},
    r"lfm2(_moe)?": _blocks("conv", "full_attention"),
    r"granitemoehybrid": _blocks("mamba", "attention"),
    r"nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"]},
    r"bamba": {"attn_layer_indices": [1]},
    r"jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    r"recurrent_gemma": {"num_hidden_layers": 3},
    r"mamba2": {"num_heads": 4},
    r"codegen": {"n_head": 4},
    r"gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    r"mimo_v2_flash": {"num_key_value_heads": 1},
    r"zaya": {"num_experts_per_tok": 1},
    r"dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2},
    },
}
HEARING = ("phi4_multimodal",)
_QUANTIZER = {"codebook_size": 32, "base_channels": 32, "channel_multiplier": [1], "hidden_size": 32}
WHOLE = {
    "dots3_note": {"audio_config": None, "vision_config": None},
    "emu3": {
        "vocabulary_map": {"<|extra_200|>": 3, "<image>": 4, "<|visual token 000000|>": 5},
        "vq_config": _QUANTIZER,
    },
}
# These predict no next token from text alone: they draft for another model, or write sound.
NO_DECODERS = ("gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody")


def model_types():
    """The decoders, without BERT and its like, which can act as one only on request."""
    names = tf.models.auto.modeling_auto
    others = {*names.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *names.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    known = {*names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES} - others - {*NO_DECODERS}
    return sorted(known | {name for name in MULTIMODAL.split() if name in tf.CONFIG_MAPPING})


def _lookup(table, name):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def _sizes(kind, table):
    found = {field.name: _lookup(table, field.name) for field in dataclasses.fields(kind)}
    return {name: value for name, value in found.items() if value is not None}


def tiny_config(model_type):
    kind, special = tf.CONFIG_MAPPING[model_type], _lookup(SPECIAL, model_type) or {}
    is_nested = "text_config" in kind.sub_configs
    fields = {} if is_nested else _sizes(kind, TEXT) | special
    towers = [
        key for key in kind.sub_configs if key == "vision_config" or (key == "audio_config" and model_type in HEARING)
    ]
    default = kind() if is_nested or towers else None
    if is_nested:
        text = type(default.text_config)
        fields["text_config"] = text(**_sizes(text, TEXT) | special).to_dict()
    for key in towers:
        if key not in WHOLE.get(model_type, {}) and (tower := getattr(default, key, None)) is not None:
            early = {"deepstack_visual_indexes": [0]} if hasattr(tower, "deepstack_visual_indexes") else {}
            fields[key] = type(tower)(**_sizes(type(tower), VISION) | early).to_dict()
    return kind(**fields | WHOLE.get(model_type, {}))
