"""Random models with the widths of Qwen3-30B-A3B or of DeepSeek-V3. None is ever whole in memory."""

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
_FP8_BLOCK = 128


def config(blocks, experts, toy=False):
    """The real model has 48 blocks of 128 experts. Its vocabulary is cut, so that the blocks decide every figure."""
    shape = tiny.TOKENS | (TOY if toy else WIDTHS) | {"norm_topk_prob": True}
    return tf.Qwen3MoeConfig(
        **shape, num_hidden_layers=blocks, num_experts=experts, dtype="bfloat16", architectures=["Qwen3MoeForCausalLM"]
    )


def deepseek_config(toy=False):
    """A dense block, and one with 64 of the real model's 256 experts. The blocks' layers are in FP8, as released."""
    small = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "vocab_size": 512}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 128}
    coding = {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK] * 2}
    depth = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16 if toy else 64}
    names = {"dtype": "bfloat16", "architectures": ["DeepseekV3ForCausalLM"], "quantization_config": coding}
    return tf.DeepseekV3Config(**(small if toy else {}), **depth, **names)


def _weight(shape, dtype, size, device):
    return (torch.ones(shape) if len(shape) == 1 else size * torch.randn(shape, device=device)).to(dtype).cpu()


def write(config, folder, device="cpu"):
    """Each expert has tensors of its own, as in the released files."""
    config.save_pretrained(folder)
    gguf_families.QWEN().save_pretrained(folder)
    with torch.device("meta"):
        state = getattr(tf, config.architectures[0])(config).state_dict()
    shapes = {name: tensor.shape for name, tensor in state.items() if ".experts." not in name}
    for name, down in state.items():
        if name.endswith(".experts.down_proj"):
            count, hidden, inner = down.shape
            projections = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
            for expert in range(count):
                prefix = name.replace("down_proj", str(expert))
                shapes |= {f"{prefix}.{projection}.weight": shape for projection, shape in projections.items()}
    torch.manual_seed(0)
    tensors = {}
    for name, shape in shapes.items():
        dtype, size = torch.bfloat16, 0.02
        if hasattr(config, "quantization_config") and "_proj" in name:
            grid = tuple(-(-side // _FP8_BLOCK) for side in shape)
            tensors[f"{name}_scale_inv"] = LazyTensor(grid, torch.float32, partial(torch.full, grid, size / 50))
            dtype, size = torch.float8_e4m3fn, 50
        tensors[name] = LazyTensor(shape, dtype, partial(_weight, shape, dtype, size, device))
    write_shards(folder, tensors, "model", 2_000_000_000)
    return folder


def text_flags(config, folder, count, length):
    """Writes random calibration and held-out text, and returns the flags that make a run take just that."""
    for name, rows, seed in (("text", count, 0), ("held-out", 2, 1)):
        lines = (json.dumps({"input_ids": row}) + "\n" for row in token_rows(config, rows, length, seed))
        (folder / f"{name}.jsonl").write_text("".join(lines))
    flags = ["--dataset", folder / "text.jsonl", "--eval-dataset", folder / "held-out.jsonl"]
    return [*flags, "--num-samples", count, "--max-samples", count, "--seq-len", length]
