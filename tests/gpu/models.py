"""Random models of real shapes, and the device to run them on. Nothing here needs a download."""

import importlib.util
import sys
from contextlib import nullcontext

import torch
import transformers as tf
from tokenizers import Tokenizer, models

from hf_mixq import MixedQuantConfig
from hf_mixq.api import rehearsal as rehearse
from hf_mixq.api import result

_TOY = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 256, "head_dim": 32}


def dense(depth, toy):
    """Llama-3-8B has 32 such blocks."""
    real = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    return tf.LlamaConfig(**_TOY | {"intermediate_size": 128} if toy else real, num_hidden_layers=depth)


def sparse(experts, toy):
    """Qwen3-Next-80B has 48 blocks of 512 experts. These are one of each of its two kinds."""
    real = {"hidden_size": 2048, "moe_intermediate_size": 512, "num_experts_per_tok": 10, "vocab_size": 151936}
    small = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_experts_per_tok": 2}
    small |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    kinds = ["linear_attention", "full_attention"]
    return tf.Qwen3NextConfig(
        **_TOY | small if toy else real, num_experts=experts, num_hidden_layers=2, layer_types=kinds
    )


def write(config, folder, device="cpu"):
    """A real GPU draws the weights in seconds, where a CPU takes minutes."""
    torch.manual_seed(0)
    with torch.device("cpu" if str(device).startswith("pretend") else device):
        tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(config.vocab_size)}, "w0"))
    tf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def token_rows(config, count, length, seed=0):
    return torch.randint(config.vocab_size, (count, length), generator=torch.Generator().manual_seed(seed)).tolist()


def options(config, count, length, cache, **more):
    text = {"dataset": token_rows(config, count, length)}
    if more.get("evaluate", True):
        text["eval_dataset"] = token_rows(config, min(count, 8), length, seed=1)
    return MixedQuantConfig(
        **text | {"num_samples": count, "seq_len": length, "cache_dir": cache, "tensor_parallel": 1} | more
    )


def load(folder, device, **more):
    """Transformers' own grouped product asks which GPU it is on, so the pretend one gets the plain loop."""
    if str(device).startswith("pretend"):
        return tf.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **more).to(device)
    return tf.AutoModelForCausalLM.from_pretrained(folder, device_map=str(device), use_kernels=False, **more)


def chosen_device(name):
    """A context that gives the device."""
    if not importlib.util.find_spec("matplotlib"):
        result.bits_picture = lambda *_: b""
    if not importlib.util.find_spec("auto_round"):  # it runs on the CPU, so nothing about the GPU is missed
        rehearse.rehearse = lambda *_: rehearse.RehearsalResult()
    if name == "pretend":
        from tests.gpu import pretend

        return pretend.running()
    if name is None and not torch.accelerator.is_available():
        sys.exit('This machine has no GPU. To try the command at toy size, add ARGS="--device pretend --toy".')
    return nullcontext(torch.empty(0, device=name or torch.accelerator.current_accelerator()).device)


def add_arguments(parser):
    parser.add_argument("--device", help="cuda:N, mps, xpu or pretend (default: this machine's accelerator)")
    parser.add_argument("--toy", action="store_true", help="tiny models in place of real shapes")
