"""Tiny multimodal models whose towers are wide enough to be packed."""

import json
import re

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests import tiny

TEXT = tiny.TEXT | {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
VIT = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
VIT |= {"image_size": 28, "patch_size": 14}
QWEN_VIT = {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "num_heads": 4, "out_hidden_size": 128}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
LINEAR, LLAMA = TEXT | tiny.LINEAR_ATTENTION, TEXT | {"model_type": "llama"}
IMAGE = {"image_token_id": 319}
CONFIGS = {
    "gemma3": lambda: tf.Gemma3Config(text_config=tiny.GEMMA3 | TEXT, vision_config=VIT, mm_tokens_per_image=4),
    "gemma4": lambda: tf.Gemma4Config(
        text_config=tiny.GEMMA4 | {"num_key_value_heads": 2},
        vision_config=VIT | {"num_key_value_heads": 4, "head_dim": 32, "position_embedding_size": 16},
    ),
    "idefics3": lambda: tf.Idefics3Config(text_config=LLAMA, vision_config=VIT, pad_token_id=0, **IMAGE),
    "smolvlm": lambda: tf.SmolVLMConfig(text_config=LLAMA, vision_config=VIT, pad_token_id=0, **IMAGE),
    "qwen2_5_vl": lambda: tf.Qwen2_5_VLConfig(text_config=TEXT | ROPE, vision_config=QWEN_VIT),
    "qwen3_vl": lambda: tf.Qwen3VLConfig(
        text_config=TEXT | ROPE, vision_config=QWEN_VIT | {"deepstack_visual_indexes": [0]}
    ),
    "qwen3_5": lambda: tf.Qwen3_5Config(text_config=LINEAR, vision_config=QWEN_VIT),
    "qwen3_5_moe": lambda: tf.Qwen3_5MoeConfig(text_config=tiny.QWEN_MOE | LINEAR, vision_config=QWEN_VIT),
}


def build(family, folder):
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(CONFIGS[family](), dtype=torch.float32)
    tiny.randomized(model).half().save_pretrained(folder)
    if family == "gemma3":  # as in Google's files; vLLM doesn't know the shorter names that Transformers 5 saves
        stored = load_file(file := folder / "model.safetensors")
        save_file(
            {re.sub(r"^vision_tower\.", r"\g<0>vision_model.", key): one for key, one in stored.items()},
            file,
            {"format": "pt"},
        )
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    return folder
