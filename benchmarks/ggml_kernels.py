"""How long llama.cpp takes over a weight of each type when it decodes. It needs `llama-bench` on the PATH."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from hf_mixq.formats.gguf.presets import KERNEL_TIMES

WIDTH, INNER, BLOCKS, HEADS, VOCABULARY = 1024, 4096, 8, 8, 256
SHAPES = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
SHAPES |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}


def write(path: Path, kind: str) -> None:
    """A Llama whose matrices are all of one type. The kernels don't branch on values, so zeros do."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(BLOCKS)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    writer.add_tensor("token_embd.weight", np.ones((VOCABULARY, WIDTH), np.float32))
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    for index in range(BLOCKS):
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{index}.{norm}.weight", np.ones(WIDTH, np.float32))
        for name, (rows, columns) in SHAPES.items():
            blocks = np.zeros((rows, columns // block * block_bytes), np.uint8)
            writer.add_tensor(f"blk.{index}.{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds_a_token(path: Path, threads: int) -> float:
    command = ["llama-bench", "-m", path, "-p", 0, "-n", 32, "-t", threads, "-o", "json"]
    report = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    return 1 / max(json.loads(report)[0]["samples_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--types", nargs="+", default=sorted(KERNEL_TIMES.keys() - {"float"}))
    args = parser.parse_args()
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        for kind in dict.fromkeys(["Q4_0", *args.types]):
            write(path := Path(folder, "model.gguf"), kind)
            times[kind] = seconds_a_token(path, args.threads)
    print("| Type | Tokens a second | Time against Q4_0 |\n|---|---|---|")
    for kind, seconds in times.items():
        print(f"| {kind} | {1 / seconds:.1f} | {seconds / times['Q4_0']:.2f} |")


if __name__ == "__main__":
    main()
