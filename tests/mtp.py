"""Tiny models with a block for multi-token prediction (MTP), stored as each family's makers store it."""

import functools
import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from hf_mixq.api.export import export
from tests import tiny

HIDDEN = 128  # Marlin runs no narrower experts
TEXT = tiny.TEXT | {"hidden_size": HIDDEN, "num_attention_heads": 4, "num_key_value_heads": 2}
QWEN = TEXT | tiny.LINEAR_ATTENTION | {"mtp_num_hidden_layers": 1}
QWEN_MOE = QWEN | tiny.ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 64}
VISION = tiny.QWEN_VISION | {"out_hidden_size": HIDDEN}
NEXT = {"num_nextn_predict_layers": 1}
DEEPSEEK = (
    TEXT | tiny.ROUTED | NEXT | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
)
MLA = tiny.MLA | {"num_key_value_heads": 4, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
ERNIE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64, "moe_layer_start_index": 1}

NORM, JOIN, TABLE = (HIDDEN,), (HIDDEN, 2 * HIDDEN), (tiny.VOCABULARY, HIDDEN)
# The block's name, which of the model's blocks it is shaped like, and the tensors that it has besides.
APART = (
    "mtp.layers.0",
    1,
    {"mtp.fc": JOIN, "mtp.norm": NORM, "mtp.pre_fc_norm_hidden": NORM, "mtp.pre_fc_norm_embedding": NORM},
)
_OWN = {"eh_proj": JOIN, "enorm": NORM, "hnorm": NORM, "shared_head.norm": NORM}
_TABLES = {"shared_head.head": TABLE, "embed_tokens": TABLE}
APPENDED = ("model.layers.2", 1, {f"model.layers.2.{name}": shape for name, shape in (_OWN | _TABLES).items()})
RENAMED = (
    "model.mtp_block.0",
    0,
    {"model.mtp_linear_proj.0": JOIN, "model.mtp_emb_norm.0": NORM, "model.mtp_hidden_norm.0": NORM},
)
FAMILIES = {
    "qwen3_next": (lambda: tf.Qwen3NextConfig(**QWEN_MOE, **NEXT), APART),
    "qwen3_5": (lambda: tf.Qwen3_5TextConfig(**QWEN), APART),
    "qwen3_5_moe": (lambda: tf.Qwen3_5MoeTextConfig(**QWEN_MOE), APART),
    "qwen3_5_vision": (lambda: tf.Qwen3_5Config(text_config=QWEN, vision_config=VISION), APART),
    "qwen3_5_moe_vision": (lambda: tf.Qwen3_5MoeConfig(text_config=QWEN_MOE, vision_config=VISION), APART),
    "deepseek_v3": (lambda: tf.DeepseekV3Config(**DEEPSEEK | MLA), APPENDED),
    "glm4_moe": (lambda: tf.Glm4MoeConfig(**DEEPSEEK, head_dim=32), APPENDED),
    "ernie4_5_moe": (lambda: tf.Ernie4_5_MoeConfig(**TEXT, **ERNIE, **NEXT), RENAMED),
}

# The format that a model is quantized in, and those that it is then exported to.
ROUTES = (
    ("auto-round",),
    ("gptq",),
    ("compressed-tensors",),
    ("auto-round", "gptq"),
    ("auto-round", "compressed-tensors"),
    ("auto-round", "compressed-tensors", "gptq"),
)


def build(family, folder):
    """Returns the MTP tensors."""
    torch.manual_seed(0)
    config, (block, like, others) = FAMILIES[family]
    tiny.randomized(tiny.auto_class(family).from_config(config(), dtype=torch.float32)).half().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if family.endswith("_vision"):
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    stored, mark = load_file(folder / "model.safetensors"), f".layers.{like}."
    shapes = {f"{block}.{key.partition(mark)[2]}": tensor.shape for key, tensor in stored.items() if mark in key}
    shapes |= {f"{name}.weight": shape for name, shape in others.items()}
    added = {key: (0.08 * torch.randn(shape)).half() for key, shape in shapes.items()}
    save_file(stored | added, folder / "model.safetensors", {"format": "pt"})
    return added


def checkpoints(quantize, root):
    """Gives made(family, route): a packed checkpoint's folder, and the MTP tensors of its source."""
    added = functools.cache(lambda family: build(family, root / family))
    # Blocks differ, so that no layer is right just by taking the default.
    options = {"overrides": {"layers.0.*_proj": "8:32"}, "bits": 4, "group_sizes": 32, "target_bpw": 16}

    @functools.cache
    def made(family, route):
        tensors, folder = added(family), root / "-".join((family, *route))
        if len(route) == 1:
            own = options | {"overrides": {}} if route == ("gptq",) else options  # its experts share one scheme
            quantize(root / family, format=route[0], tensor_parallel=2, rounding="rtn", **own).save_pretrained(folder)
        elif route[-1] == "gptq":
            export(made(family, route[:-1])[0], folder, "gptq")
        else:
            export(made(family, route[:-1])[0], folder, route[-1])
        return folder, tensors

    return made
