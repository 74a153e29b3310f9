"""Tiny seeded models of each family, built from their configs, and a tokenizer for them."""

import json
import random

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCABULARY = 320
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
WORDS = "the a cat dog runs sleeps over under quickly 12 + 7 = ( ) def return río 水 , . ? Zebra QUIZ {x}".split()  # noqa: SIM905


def texts(count=40, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(5, 30))) for _ in range(count)]


def tokenizer():
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)


TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TEXT = {
    **TOKENS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LINEAR_ATTENTION = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN_MOE = {**TEXT, **LINEAR_ATTENTION, **ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 64}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
GEMMA3 = {**TEXT, "head_dim": 32, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {
    **GEMMA3,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MLA = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
QWEN4_EXP = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_budget": 16, "indexer_compress_ratio": 4}
QWEN4_EXP |= {"ple_layer_ids": [1], "ple_embed_dim": 64, "heads_per_ngram": 1, "ngram_vocab_size_base": 200}
QWEN4_EXP |= {"split_ngram_parts": 2, "output_gate_type": "sigmoid"}

CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**TEXT),
    "llama_tied": lambda: tf.LlamaConfig(**TEXT, tie_word_embeddings=True),
    "qwen2": lambda: tf.Qwen2Config(**TEXT),
    "qwen3": lambda: tf.Qwen3Config(**TEXT, head_dim=32),
    "phi3": lambda: tf.Phi3Config(**TEXT),
    "gpt2": lambda: tf.GPT2Config(**TOKENS, n_embd=64, n_layer=2, n_head=2, n_positions=256),
    "gpt_neox": lambda: tf.GPTNeoXConfig(**TEXT),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(**TEXT, **ROUTED, num_experts=4, head_dim=32),
    "mixtral": lambda: tf.MixtralConfig(**TEXT, num_local_experts=4),
    "granitemoe": lambda: tf.GraniteMoeConfig(
        **TEXT, num_local_experts=4, residual_multiplier=0.22, embedding_multiplier=3.0, logits_scaling=2.0
    ),
    "deepseek_v3": lambda: tf.DeepseekV3Config(
        **TEXT | {"num_key_value_heads": 2},
        **ROUTED,
        **MLA,
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
    ),
    "qwen3_5": lambda: tf.Qwen3_5TextConfig(**TEXT, **LINEAR_ATTENTION),
    "qwen3_5_moe": lambda: tf.Qwen3_5MoeTextConfig(**QWEN_MOE),
    "gemma3": lambda: tf.Gemma3TextConfig(**GEMMA3),
    "gemma4": lambda: tf.Gemma4TextConfig(**GEMMA4),
    "gpt_oss": lambda: tf.GptOssConfig(**GEMMA3, num_local_experts=4, num_experts_per_tok=2),
    "nemotron_h_moe": lambda: tf.NemotronHConfig(
        **{key: value for key, value in TEXT.items() if key != "num_hidden_layers"},
        **ROUTED,
        head_dim=32,
        n_routed_experts=4,
        moe_shared_expert_intermediate_size=64,
        layers_block_type=["attention", "moe"],
    ),
    "gemma3_vision": lambda: tf.Gemma3Config(
        text_config=GEMMA3,
        vision_config={**SIGLIP, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=319,
    ),
    "gemma4_vision": lambda: tf.Gemma4Config(
        text_config=GEMMA4,
        vision_config={**SIGLIP, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "qwen3_5_moe_vision": lambda: tf.Qwen3_5MoeConfig(text_config=QWEN_MOE, vision_config=QWEN_VISION),
}
# Stock Transformers loads no fully packed checkpoint of these.
NATIVE_ONLY = {
    "gemma3n": lambda: tf.Gemma3nTextConfig(
        **{key: value for key, value in GEMMA4.items() if key != "global_head_dim"},
        activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0],
        laurel_rank=32,
    ),
    "llama4": lambda: tf.Llama4TextConfig(**TEXT, head_dim=32, num_local_experts=4, intermediate_size_mlp=128),
}


def auto_class(family):
    return tf.AutoModelForImageTextToText if family.endswith("_vision") else tf.AutoModelForCausalLM


def randomized(model):
    """Default weights are so small that every prediction is nearly uniform, and no error would show."""
    for parameter in model.parameters():
        if parameter.ndim >= 2:
            parameter.data.normal_(0, 0.08)
        elif not parameter.any():
            parameter.data.normal_(0, 0.02)
    return model


def build(family, folder, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = (CONFIGS | NATIVE_ONLY)[family]()
    config.update(changes)
    randomized(auto_class(family).from_config(config, dtype=torch.float32)).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if family.endswith("_vision"):
        (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def add_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
