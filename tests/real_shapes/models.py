"""One or two blocks of much downloaded models, with their widths, heads and settings. Experts and tokens are few."""

import transformers as tf

from tests import gguf_families, tiny

TOKENS = tiny.TOKENS | {"vocab_size": gguf_families.SIZE}
SLIDING, LINEAR = ["sliding_attention", "full_attention"], ["linear_attention", "full_attention"]


def shape(hidden, inner, heads, kv_heads, context, blocks=1):
    widths = {"hidden_size": hidden, "intermediate_size": inner}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": context}
    return TOKENS | widths | attention | {"num_hidden_layers": blocks}


def rope(theta, kind="default", **more):
    return {"rope_type": kind, "rope_theta": float(theta), **more}


def llama3(factor):
    frequencies = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return rope(5e5, "llama3", factor=factor, **frequencies)


LONGROPE = rope(1e4, "longrope", partial_rotary_factor=0.75, original_max_position_embeddings=4096)
LONGROPE |= {"short_factor": [1.0] * 48, "long_factor": [1.08**index for index in range(48)]}


def qwen3_5(text):
    vision = tiny.QWEN_VISION | {"out_hidden_size": text["hidden_size"]}
    mrope = rope(1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True)
    attention = {"head_dim": 256, "layer_types": LINEAR, "full_attention_interval": 2, "rope_parameters": mrope}
    return {"text_config": text | attention, "vision_config": vision}


# By name: the family of gguf_families that has its kind of tokenizer, and the config.
MODELS = {
    "Qwen3-0.6B": (
        "qwen3",
        lambda: tf.Qwen3Config(
            **shape(1024, 3072, 16, 8, 40960), head_dim=128, rope_parameters=rope(1e6), tie_word_embeddings=True
        ),
    ),
    "Qwen3-8B": ("qwen3", lambda: tf.Qwen3Config(**shape(4096, 12288, 32, 8, 40960), rope_parameters=rope(1e6))),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        lambda: tf.Qwen3MoeConfig(
            **shape(2048, 6144, 32, 4, 40960),
            head_dim=128,
            rope_parameters=rope(1e6),
            moe_intermediate_size=768,
            num_experts=4,
            num_experts_per_tok=2,
            norm_topk_prob=True,
        ),
    ),
    "Qwen2.5-1.5B": (
        "qwen2",
        lambda: tf.Qwen2Config(**shape(1536, 8960, 12, 2, 32768), rope_parameters=rope(1e6), tie_word_embeddings=True),
    ),
    "Qwen3.5-0.8B": (
        "qwen3_5_vision",
        lambda: tf.Qwen3_5Config(**qwen3_5(shape(1024, 3584, 8, 2, 262144, blocks=2) | {"linear_num_value_heads": 16})),
    ),
    "Qwen3.5-35B-A3B": (
        "qwen3_5_vision",
        lambda: tf.Qwen3_5MoeConfig(
            **qwen3_5(shape(2048, 512, 16, 2, 262144, blocks=2) | {"num_experts": 4, "num_experts_per_tok": 2})
        ),
    ),
    "Llama-3.2-1B": (
        "llama3",
        lambda: tf.LlamaConfig(
            **shape(2048, 8192, 32, 8, 131072),
            rope_parameters=llama3(32.0),
            rms_norm_eps=1e-5,
            tie_word_embeddings=True,
        ),
    ),
    "Llama-3.1-8B": (
        "llama3",
        lambda: tf.LlamaConfig(**shape(4096, 14336, 32, 8, 131072), rope_parameters=llama3(8.0), rms_norm_eps=1e-5),
    ),
    "Gemma-3-1B": (
        "gemma3",
        lambda: tf.Gemma3TextConfig(
            **shape(1152, 6912, 4, 1, 32768, blocks=2), sliding_window=512, layer_types=SLIDING
        ),
    ),
    "Gemma-4-E2B": (
        "gemma4",
        lambda: tf.Gemma4TextConfig(
            **shape(1536, 6144, 8, 1, 131072, blocks=2),
            layer_types=SLIDING,
            final_logit_softcapping=30.0,
            vocab_size_per_layer_input=gguf_families.SIZE,
        ),
    ),
    "Ministral-3-3B": (
        "llama3",
        lambda: tf.Ministral3Config(**shape(3072, 9216, 32, 8, 262144), tie_word_embeddings=True),
    ),
    "Phi-4-mini": (
        "llama3",
        lambda: tf.Phi3Config(
            **shape(3072, 8192, 24, 8, 131072),
            sliding_window=262144,
            rope_parameters=LONGROPE,
            tie_word_embeddings=True,
        ),
    ),
    "GLM-4.5-Air": (
        "glm4_moe",
        lambda: tf.Glm4MoeConfig(
            **shape(4096, 10944, 96, 8, 131072),
            head_dim=128,
            attention_bias=True,
            rope_parameters=rope(1e6, partial_rotary_factor=0.5),
            n_routed_experts=2,
            num_experts_per_tok=2,
            first_k_dense_replace=0,
        ),
    ),
    "GPT-OSS-20B": (
        "llama3",
        lambda: tf.GptOssConfig(
            **shape(2880, 2880, 64, 8, 131072, blocks=2),
            layer_types=SLIDING,
            num_local_experts=2,
            num_experts_per_tok=2,
        ),
    ),
    "DeepSeek-V3": (
        "deepseek_v3",
        lambda: tf.DeepseekV3Config(
            **shape(7168, 18432, 128, 128, 163840),
            rope_parameters=rope(
                1e4, "yarn", factor=40.0, original_max_position_embeddings=4096, mscale=1.0, mscale_all_dim=1.0
            ),
            n_routed_experts=2,
            num_experts_per_tok=2,
            n_group=1,
            topk_method="noaux_tc",
            scoring_func="sigmoid",
            topk_group=1,
            first_k_dense_replace=0,
        ),
    ),
}
