"""Random models with the widths of Qwen3-30B-A3B, which llama.cpp's converter takes. None is ever whole in memory."""

import json
from functools import partial

import torch
import transformers as tf

from hf_mixq.utils.shards import LazyTensor, write_shards
from tests import gguf_families, tiny
from tests.gpu.models import token_rows

WIDTHS = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts_per_tok": 8, "vocab_size": 4096}
WIDTHS |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
TOY = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts_per_tok": 2, "vocab_size": 512}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}


def config(blocks, experts, toy=False):
    """The real model has 48 blocks of 128 experts. Its vocabulary is cut, so that the blocks decide every figure."""
    shape = tiny.TOKENS | (TOY if toy else WIDTHS) | {"norm_topk_prob": True}
    return tf.Qwen3MoeConfig(
        **shape, num_hidden_layers=blocks, num_experts=experts, dtype="bfloat16", architectures=["Qwen3MoeForCausalLM"]
    )


def _weight(shape, device):
    return (torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape, device=device)).bfloat16().cpu()


def write(config, folder, device="cpu"):
    """Each expert has tensors of its own, as in the released files."""
    config.save_pretrained(folder)
    gguf_families.QWEN().save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in tf.Qwen3MoeForCausalLM(config).named_parameters()}
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    projections = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    shapes = {name: shape for name, shape in shapes.items() if ".experts." not in name}
    for block in range(config.num_hidden_layers):
        for expert in range(config.num_experts):
            prefix = f"model.layers.{block}.mlp.experts.{expert}"
            shapes |= {f"{prefix}.{name}.weight": shape for name, shape in projections.items()}
    torch.manual_seed(0)
    tensors = {
        name: LazyTensor(shape, torch.bfloat16, partial(_weight, shape, device)) for name, shape in shapes.items()
    }
    write_shards(folder, tensors, "model", 2_000_000_000)
    return folder


def text_flags(config, folder, count, length):
    """Writes random calibration and held-out text, and returns the flags that make a run take just that."""
    for name, rows, seed in (("text", count, 0), ("held-out", 2, 1)):
        lines = (json.dumps({"input_ids": row}) + "\n" for row in token_rows(config, rows, length, seed))
        (folder / f"{name}.jsonl").write_text("".join(lines))
    flags = ["--dataset", folder / "text.jsonl", "--eval-dataset", folder / "held-out.jsonl"]
    return [*flags, "--num-samples", count, "--max-samples", count, "--seq-len", length]
