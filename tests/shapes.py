"""Configs of real proportions with few blocks, one for each way of caching."""

import transformers as tf

from tests import tiny

TEXT = {"vocab_size": 32000, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
TEXT |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 65536, "pad_token_id": 0}
SLIDING = {"head_dim": 128, "sliding_window": 1024, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
MLA = {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
MLA |= {"num_key_value_heads": 8, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [6, 5, 5]}
LINEAR = {"head_dim": 128, "linear_num_key_heads": 4, "linear_num_value_heads": 8, "rope_parameters": MROPE}
MAMBA = {"mamba_n_heads": 16, "mamba_d_state": 128, "num_local_experts": 0, "num_experts_per_tok": 0}
MAMBA |= {"shared_intermediate_size": 1536}
SHARED = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 2}
SHARED |= {"global_head_dim": 256, "vocab_size_per_layer_input": 32000, "hidden_size_per_layer_input": 32}
# By the family of gguf_families that has a tokenizer for it.
SHAPES = {
    "qwen3": lambda: tf.Qwen3Config(**TEXT, head_dim=128),
    "mistral": lambda: tf.MistralConfig(**TEXT, sliding_window=32768),
    "gemma3": lambda: tf.Gemma3TextConfig(**TEXT | SLIDING, query_pre_attn_scalar=128),
    "gemma4": lambda: tf.Gemma4TextConfig(**TEXT | SLIDING | SHARED),
    "deepseek_v3": lambda: tf.DeepseekV3Config(**TEXT | MLA | tiny.ROUTED | {"moe_intermediate_size": 256}),
    "qwen3_5": lambda: tf.Qwen3_5TextConfig(**TEXT, **LINEAR),
    "granite4_hybrid": lambda: tf.GraniteMoeHybridConfig(**TEXT, **MAMBA, layer_types=["mamba"] * 3 + ["attention"]),
}


def write_config(family, folder):
    config = SHAPES[family]()
    config.architectures = [tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    return folder
