"""The configs of large released models, for dry runs, which read no weights."""

import transformers as tf


def _shape(hidden, inner, blocks, heads, kv_heads, vocabulary):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": blocks, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 131072}
    return sizes | attention | {"dtype": "bfloat16"}


CONFIGS = {
    "GLM-4.5-Air": lambda: tf.Glm4MoeConfig(
        **_shape(4096, 10944, 46, 96, 8, 151552), head_dim=128, attention_bias=True, moe_intermediate_size=1408
    ),
    "GPT-OSS-120B": lambda: tf.GptOssConfig(
        **_shape(2880, 2880, 36, 64, 8, 201088), quantization_config={"quant_method": "mxfp4"}
    ),
    "Qwen3-30B-A3B": lambda: tf.Qwen3MoeConfig(
        **_shape(2048, 6144, 48, 32, 4, 151936), head_dim=128, moe_intermediate_size=768, norm_topk_prob=True
    ),
    "Llama-3.3-70B": lambda: tf.LlamaConfig(**_shape(8192, 28672, 80, 64, 8, 128256)),
}


def write(name, root):
    config = CONFIGS[name]()
    config.architectures = [tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(root / name)
    return root / name
