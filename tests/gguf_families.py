"""Tiny models that llama.cpp's converter takes, each with its family's kind of tokenizer as Transformers 5 saves it."""

import functools
import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from hf_mixq.formats.gguf.vocabulary import PROBE
from tests import tiny

SIZE = 448
TEXT = tiny.TEXT | {"vocab_size": SIZE}
MARKERS = ["<pad>", "<s>", "</s>", "<unk>"]
NAMES = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
ROUTED = tiny.ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
GEMMA3, GEMMA4 = tiny.GEMMA3 | TEXT, TEXT | tiny.GEMMA4 | {"vocab_size": SIZE, "vocab_size_per_layer_input": SIZE}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
LINEAR = TEXT | tiny.LINEAR_ATTENTION | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
LINEAR |= {"full_attention_interval": 2}
QWEN35 = LINEAR | {"rope_parameters": MROPE}
EXPERTS = tiny.ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 64}
GRANITE4 = TEXT | {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 128,
    "mamba_n_heads": 4,
    "mamba_d_state": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@functools.cache
def trained(is_byte_level):
    core = Tokenizer(models.BPE())
    if is_byte_level:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"special_tokens": MARKERS, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        core.normalizer = normalizers.Replace(" ", "▁")
        options = {"special_tokens": MARKERS + [f"<0x{byte:02X}>" for byte in range(256)]}
    # Merges that cross words and digits show any difference in how text is split.
    trainer = trainers.BpeTrainer(vocab_size=SIZE - 8, max_token_length=4, show_progress=False, **options)
    core.train_from_iterator(PROBE.splitlines(), trainer)
    model = json.loads(core.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def tokenizer(kind, **options):
    is_byte_level = kind not in (tf.LlamaTokenizer, tf.GemmaTokenizer)
    return kind(**trained(is_byte_level), **NAMES, chat_template=tiny.TEMPLATE, **options)


GPT2, QWEN = (functools.partial(tokenizer, kind) for kind in (tf.GPT2Tokenizer, tf.Qwen2Tokenizer))
LLAMA, GEMMA = (
    functools.partial(tokenizer, kind, add_bos_token=True) for kind in (tf.LlamaTokenizer, tf.GemmaTokenizer)
)
QWEN_35 = functools.partial(tokenizer, tf.Qwen3_5Tokenizer)
FAMILIES = {
    "llama3": (GPT2, lambda: tf.LlamaConfig(**TEXT, rope_parameters=LLAMA3)),
    "mistral": (LLAMA, lambda: tf.MistralConfig(**TEXT)),
    "mixtral": (LLAMA, lambda: tf.MixtralConfig(**TEXT, num_local_experts=4)),
    "phi3": (LLAMA, lambda: tf.Phi3Config(**TEXT, original_max_position_embeddings=256)),
    "qwen2": (QWEN, lambda: tf.Qwen2Config(**TEXT, rope_parameters=YARN)),
    "qwen3": (QWEN, lambda: tf.Qwen3Config(**TEXT, head_dim=32, tie_word_embeddings=True)),
    "qwen3_moe": (QWEN, lambda: tf.Qwen3MoeConfig(**TEXT, **tiny.ROUTED, num_experts=4, norm_topk_prob=True)),
    "qwen3_next": (QWEN, lambda: tf.Qwen3NextConfig(**LINEAR, **EXPERTS)),
    "qwen3_5": (QWEN_35, lambda: tf.Qwen3_5TextConfig(**QWEN35)),
    "qwen3_5_mtp": (QWEN_35, lambda: tf.Qwen3_5TextConfig(**QWEN35, mtp_num_hidden_layers=1)),
    "qwen3_5_moe": (QWEN_35, lambda: tf.Qwen3_5MoeTextConfig(**QWEN35, **EXPERTS)),
    "qwen3_5_vision": (QWEN_35, lambda: tf.Qwen3_5Config(text_config=QWEN35, vision_config=tiny.QWEN_VISION)),
    "gemma2": (GEMMA, lambda: tf.Gemma2Config(**GEMMA3, query_pre_attn_scalar=32)),
    "gemma3": (GEMMA, lambda: tf.Gemma3TextConfig(**GEMMA3, query_pre_attn_scalar=32)),
    "gemma3_vision": (
        GEMMA,
        lambda: tf.Gemma3Config(
            text_config=GEMMA3 | {"query_pre_attn_scalar": 32},
            vision_config={**tiny.SIGLIP, "image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
            image_token_index=SIZE - 1,
        ),
    ),
    "gemma4": (GEMMA, lambda: tf.Gemma4TextConfig(**GEMMA4)),
    "granite": (GPT2, lambda: tf.GraniteConfig(**TEXT, residual_multiplier=0.5, attention_multiplier=0.1)),
    "granitemoe": (GPT2, lambda: tf.GraniteMoeConfig(**TEXT, num_local_experts=4, attention_multiplier=0.1)),
    "granite4": (
        GPT2,
        lambda: tf.GraniteMoeHybridConfig(**GRANITE4, layer_types=["attention"] * 2, position_embedding_type="rope"),
    ),
    "granite4_hybrid": (GPT2, lambda: tf.GraniteMoeHybridConfig(**GRANITE4, layer_types=["mamba", "attention"])),
    "smollm3": (GPT2, lambda: tf.SmolLM3Config(**TEXT | {"num_hidden_layers": 4})),
    "deepseek_v3": (GPT2, lambda: tf.DeepseekV3Config(**TEXT | {"num_key_value_heads": 2}, **ROUTED, **tiny.MLA)),
    "glm4": (GPT2, lambda: tf.Glm4Config(**TEXT, head_dim=32)),
    "glm4_moe": (GPT2, lambda: tf.Glm4MoeConfig(**TEXT, **ROUTED, head_dim=32)),
    "olmo2": (GPT2, lambda: tf.Olmo2Config(**TEXT)),
    "gpt_oss": (GPT2, lambda: tf.GptOssConfig(**TEXT, head_dim=32, num_local_experts=4, num_experts_per_tok=2)),
    "gpt_neox": (GPT2, lambda: tf.GPTNeoXConfig(**TEXT | {"num_key_value_heads": 2})),
}


def build(family, folder, config=None, fill=tiny.randomized):
    words, config = FAMILIES[family][0], config or FAMILIES[family][1]
    torch.manual_seed(0)
    model = tiny.auto_class(family).from_config(config(), dtype=torch.float32)
    fill(model).to(torch.bfloat16).save_pretrained(folder)
    words = words()
    if family.startswith("glm"):  # the converter looks these up
        words.add_tokens(["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]"], special_tokens=True)
    words.save_pretrained(folder)
    if family.endswith("_vision"):
        tiny.edit_json(folder / "preprocessor_config.json", image_mean=[0.5] * 3, image_std=[0.5] * 3)
    if family.endswith("_mtp"):
        stored = load_file(file := folder / "model.safetensors")
        block = {key.replace("model.layers.1", "mtp.layers.0"): one for key, one in stored.items() if ".1." in key}
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        block |= {f"mtp.{name}.weight": stored["model.norm.weight"] for name in norms}
        block["mtp.fc.weight"] = stored["model.layers.0.mlp.down_proj.weight"]
        save_file(stored | {key: one.clone() for key, one in block.items()}, file, {"format": "pt"})
    return folder


def qwen4_exp():
    """Only a llama.cpp that is newer than b9222 converts and runs it."""
    return tf.Qwen4ExpTextConfig(**QWEN35 | EXPERTS | tiny.QWEN4_EXP | {"indexer_head_dim": 32, "hc_lowrank": 32})
