"""Float GGUF files of tiny models, and llama.cpp's programs."""

import itertools
import os
import re
import shutil
import subprocess
import tempfile

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import tiny

ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
MLP = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}


def write_gguf_model(folder, path, kind="F32", edit=None):
    """A tiny Llama or Mixtral, for llama.cpp. `edit` changes its tensors, as the converter does for other families."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if is_routed := config.model_type == "mixtral":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)

    symbols = tiny.tokenizer().convert_ids_to_tokens(range(len(tiny.tokenizer())))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(symbols + [f"<unused{index}>" for index in range(len(symbols), tiny.VOCABULARY - 1)] + ["@@"])
    writer.add_token_merges(["@ @"])  # llama.cpp wants at least one, and TEXT never needs this one
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(True)

    tensors = {"token_embd": model.model.embed_tokens.weight, "output_norm": model.model.norm.weight}
    if not config.tie_word_embeddings:
        tensors["output"] = model.lm_head.weight
    for index, block in enumerate(model.model.layers):
        own = {theirs: getattr(block.self_attn, name).weight for name, theirs in ATTENTION.items()}
        for name in ("attn_q", "attn_k"):  # llama.cpp rotates neighbouring channels, Transformers a head's two halves
            own[name] = own[name].unflatten(0, (-1, 2, block.self_attn.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        own |= {"attn_norm": block.input_layernorm.weight, "ffn_norm": block.post_attention_layernorm.weight}
        if is_routed:
            own["ffn_gate_exps"], own["ffn_up_exps"] = block.mlp.experts.gate_up_proj.chunk(2, 1)
            own |= {"ffn_down_exps": block.mlp.experts.down_proj, "ffn_gate_inp": block.mlp.gate.weight}
        else:
            own |= {theirs: getattr(block.mlp, name).weight for name, theirs in MLP.items()}
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in own.items()}
    if edit:
        edit(tensors)
    for name, tensor in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 and "gate_inp" not in name else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(tensor.contiguous().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run(program, *arguments):
    if not shutil.which(program):
        pytest.fail(f"{program} is not on the PATH. conda-forge's llama.cpp package has it.", pytrace=False)
    done = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, errors="replace", timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def tensors_of(*paths):
    """By name: the type and the values, as the gguf package reads them."""
    stored = [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]
    return {t.name: (t.tensor_type.name, torch.tensor(gguf.dequantize(t.data, t.tensor_type))) for t in stored}


def logged_memory(*arguments):
    """The bytes on a software GPU and in RAM, by the buffers that llama-server logs as it starts with these flags."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["llama-server", *map(str, arguments), "-v", "-t", "1", "--host", f"{folder}/llama.sock"]
        # A projector reserves its buffer only in the warm-up, which is slow on a software GPU.
        words += [] if "--mmproj" in words else ["--no-warmup"]
        environment = os.environ | {"GGML_VK_VISIBLE_DEVICES": "0"}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(words, env=environment, **options) as server:
            log = "".join(itertools.takewhile(lambda line: "server is listening" not in line, server.stdout))
            server.kill()
    buffers = re.findall(r"(\w+) +(model|KV|RS|output|compute) buffer size = +([\d.]+) MiB", log)
    assert buffers, log[-3000:]
    has_card = any(device == "Vulkan0" for device, *_ in buffers)
    assert has_card or "none" in words, "llama.cpp finds no software GPU. Debian's mesa-vulkan-drivers has one."
    sizes = {True: 0, False: 0}
    for device, _, size in buffers:
        sizes[device == "Vulkan0"] += float(size) * 2**20
    for size in re.findall(r"load_hparams: model size: +([\d.]+) MiB", log):  # a projector's weights
        sizes[has_card] += float(size) * 2**20
    return sizes[True], sizes[False]
