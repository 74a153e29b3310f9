"""Time and anonymous memory for quantizing a random-weight Llama from disk, at several depths."""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import processes
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from hf_mixq.utils.shards import LazyTensor, write_shards

SHAPE = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "tie_word_embeddings": True}


def random_weight(shape: torch.Size) -> torch.Tensor:
    return (torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape)).bfloat16()


def write_model(folder: Path, depth: int, tokenizer: str) -> int:
    words = AutoTokenizer.from_pretrained(tokenizer)
    words.save_pretrained(folder)
    config = LlamaConfig(**SHAPE, num_hidden_layers=depth, vocab_size=len(words), dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in LlamaForCausalLM(config).named_parameters()}
    tensors = {name: LazyTensor(shape, torch.bfloat16, partial(random_weight, shape)) for name, shape in shapes.items()}
    write_shards(folder, tensors, "model", 500_000_000)
    return sum(tensor.nbytes for tensor in tensors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[57, 114])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    torch.manual_seed(0)
    for depth in args.depths:
        with tempfile.TemporaryDirectory() as scratch:
            work = Path(scratch)
            size = write_model(work / "model", depth, args.tokenizer)
            (work / "text.txt").write_text(argparse.__doc__)
            command = [sys.executable, "-m", "hf_mixq", "quantize", work / "model", "-o", work / "out", "--no-eval"]
            command += ["--dataset", work / "text.txt", "--num-samples", 2, "--seq-len", 64]
            command += ["--max-memory", "cpu=100MB", "--cache-dir", work / "cache"]
            found = processes.run(command, Path(tempfile.gettempdir(), "hf-mixq-offloading.log"))
            packed = sum(path.stat().st_size for path in (work / "out").glob("*.safetensors"))
            print(json.dumps({"depth": depth, "source_bytes": size, "result_bytes": packed, **found}), flush=True)


if __name__ == "__main__":
    main()
