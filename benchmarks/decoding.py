"""Speed, memory and exactness of the packed modules on a CPU, against the fp32 model."""

import argparse
import time
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_mixq
from hf_mixq.hf.nn import cpu_kernel
from hf_mixq.hf.nn.qlinear import PackedLinear
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.qtensor import Packed
from hf_mixq.quant.types.bitstream import BitPacking
from hf_mixq.quant.types.integer import Integer

NEW_TOKENS, PROMPT_TOKENS, REPEATS = 24, 512, 3


def uniform(base: str, bits: int) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings():
            packed = Packed.of(round_to_nearest(layer.weight.detach(), Integer(bits, 64)), BitPacking(zero_offset=1))
            model.set_submodule(name, PackedLinear(packed, layer.bias))
    return model


def ratios(model: torch.nn.Module, plain: torch.nn.Module, ids: torch.Tensor) -> list[float]:
    """The two models take turns, and the best time of each counts, so that a busy moment hurts neither."""
    jobs = [
        lambda one: one.generate(ids[:, :1], min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False),
        lambda one: one(ids, logits_to_keep=1),
    ]
    found = []
    for job in jobs:
        best = {model: float("inf"), plain: float("inf")}
        for one in [model, plain] * REPEATS:
            start = time.perf_counter()
            job(one)
            best[one] = min(best[one], time.perf_counter() - start)
        found.append(best[plain] / best[model])
    return found


def memory_share(model: torch.nn.Module) -> float:
    layers = [layer for layer in model.modules() if isinstance(layer, PackedLinear)]
    held = [
        t for layer in layers for t in (*layer.buffers(), *vars(layer._cpu or layer).values()) if torch.is_tensor(t)
    ]
    return sum({t.data_ptr(): t.nbytes for t in held}.values()) / sum(
        2 * layer.rows * layer.columns for layer in layers
    )


def kernel_kl(model: torch.nn.Module, ids: torch.Tensor) -> float:
    exact = model(ids).logits.log_softmax(-1)
    with patch.object(cpu_kernel, "MOST_KERNEL_TOKENS", ids.numel()):
        return float((exact.exp() * (exact - model(ids).logits.log_softmax(-1))).sum(-1).mean())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("models", nargs="+", help="checkpoints, or widths for uniform round-to-nearest")
    args = parser.parse_args()
    plain = AutoModelForCausalLM.from_pretrained(args.base, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(args.base)(argparse.__doc__, return_tensors="pt")["input_ids"][
        :, :PROMPT_TOKENS
    ]
    for name in args.models:
        model = uniform(args.base, int(name)) if name.isdecimal() else hf_mixq.load(name)
        decoding, prefill = ratios(model, plain, ids)
        print(
            f"{name}: decoding {decoding:.2f} ×, prefill {prefill:.2f} × fp32's speed; "
            f"{memory_share(model):.2f} × bf16's memory; the kernel's KL is {kernel_kl(model, ids[:, :128]):.5f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
