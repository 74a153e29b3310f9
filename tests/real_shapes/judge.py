"""Quantizes a few blocks of real shape through the shipped path, and judges the files by their real loader."""

import json
import re
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers as tf

import hf_mixq
from hf_mixq.formats.gguf import programs
from hf_mixq.formats.gguf.files import GgufModel, write_model
from hf_mixq.formats.gguf.thin import Thinned
from hf_mixq.formats.gguf.vocabulary import PROBE
from hf_mixq.hf.isolation import isolated
from hf_mixq.hf.model.miniature import _filled
from hf_mixq.hf.nn.qlinear import PackedMatrix
from hf_mixq.utils.shards import read_headers
from tests import gguf_families, real_loaders, tiny
from tests.llama_cpp import run
from tests.real_shapes.models import MODELS
from tests.vllm import ranks

SECONDS = 3600
MOST_WEIGHTS_FOR_GPTQ = 50e6  # larger ones take effort="fast" and no evaluation, or the suite would run for hours
TEXT = {"dataset": PROBE.splitlines() * 4, "num_samples": 2, "seq_len": 64}
IN_FULL = {"eval_dataset": tiny.texts(), "eval_samples": 1}
IN_SHORT = {"effort": "fast", "evaluate": False}


@dataclass(frozen=True)
class Target:
    options: dict
    loader: str
    bpw: float | None = None  # at most, over the packed layers; llama-quantize decides a GGUF's size
    rounds_inputs: bool = False


TARGETS = {
    "Default": Target({}, "transformers", 4.5),
    "Q4_K_M": Target({"preset": "Q4_K_M"}, "llama.cpp"),
    "IQ3_XXS": Target({"preset": "IQ3_XXS"}, "llama.cpp"),
    "FP8": Target({"preset": "FP8"}, "transformers", 8.05, rounds_inputs=True),
    "NVFP4": Target({"preset": "NVFP4"}, "transformers", 4.7, rounds_inputs=True),  # MLA has layers of 8 bits
    "MLX": Target({"runtime": "mlx"}, "mlx", 4.5),
}
REFUSALS = {("Phi-4-mini", "MLX"): "mlx-lm ignores LongRoPE", ("GPT-OSS-20B", "MLX"): "gpt_oss"}
REFUSALS |= {("GPT-OSS-20B", label): "experts with biases" for label in ("FP8", "NVFP4")}
ROOT = Path(__file__).parents[2]
# What the runtimes themselves keep float: routers, convolutions, and for a budget in bits the tables and the towers.
MAY_STAY_FLOAT = {
    "llama.cpp": r"ffn_gate_inp|ssm_conv1d|per_layer_model_proj|\.bias$",
    "transformers": r"\.gate\.|router|shared_expert_gate|conv1d|bias$|embed_tokens|lm_head|visual|per_layer_model_proj",
}
MAY_STAY_FLOAT["mlx"] = MAY_STAY_FLOAT["transformers"] + "|kv_b_proj"


def build(name, folder):
    family, config = MODELS[name]
    return gguf_families.build(family, folder, config, fill=_filled)


def open_model(folder, **options):
    has_tower = hasattr(tf.AutoConfig.from_pretrained(folder), "vision_config")
    opener = tf.AutoModelForImageTextToText if has_tower else tf.AutoModelForCausalLM
    return opener.from_pretrained(folder, **options)


def weights_of(source):
    return sum(file.stat().st_size for file in source.glob("*.safetensors")) // 2


@torch.no_grad()
def _quantize(source, target, out, ids):
    """Returns a refusal, or the packed model's logits: as they are, and with the inputs that the runtime rounds."""
    effort = IN_FULL if weights_of(source) < MOST_WEIGHTS_FOR_GPTQ else IN_SHORT
    config = hf_mixq.MixedQuantConfig(**target.options, **effort, **TEXT, cache_dir=source.parent / "cache")
    warnings.simplefilter("ignore")
    try:
        model = open_model(source, quantization_config=config)
    except hf_mixq.MixqError as error:
        return str(error)
    model.save_pretrained(out)
    meant = torch.nn.Module.float(model)(input_ids=ids).logits[0]
    if target.loader != "llama.cpp":
        return meant, meant
    for module in model.modules():
        if isinstance(module, PackedMatrix):
            module.scheme = module.scheme.as_served()
    return meant, model(input_ids=ids).logits[0]


@torch.no_grad()
def _float_logits(source, ids):
    return open_model(source, dtype=torch.float32)(input_ids=ids).logits[0]


def _blank_float_gguf(folder):
    """The cached file is thin, and llama-quantize sizes only what is stored. So this has every tensor, as zeros."""
    thin = max((folder / "cache/gguf").glob("*.gguf"), key=lambda path: path.stat().st_size)
    whole, _ = Thinned.of(GgufModel.open(thin))
    blanks = [replace(tensor, read=partial(np.zeros, tensor.nbytes, np.uint8)) for tensor in whole.tensors.values()]
    write_model(folder / "blank.gguf", whole.metadata, blanks)
    return folder / "blank.gguf"


def _judge_gguf(source, target, out):
    (file,) = out.glob("*-mixq-*.gguf")
    tensors = gguf.GGUFReader(file).tensors
    floats = [
        t.name for t in tensors if t.tensor_type.name in ("F32", "F16", "BF16") and min(t.shape) > 1 < len(t.shape)
    ]
    assert not [name for name in floats if not re.search(MAY_STAY_FLOAT[target.loader], name)], floats
    printed = run("llama-quantize", "--dry-run", _blank_float_gguf(source.parent), target.options["preset"])
    share = sum(tensor.n_bytes for tensor in tensors) / (
        2**20 * float(re.search(r"quant size += +([\d.]+)", printed)[1])
    )
    assert 0.95 < share < 1.002, f"it has {share:.3f} times the bytes of llama-quantize's"
    _, logits = programs.log_probabilities(file, PROBE * 3, source.parent)
    return logits


def _judge_folder(source, target, out):
    stored = read_headers(sorted(out.glob("*.safetensors"))).values()
    floats = [
        t for t in stored if t.dtype.is_floating_point and t.dtype.itemsize > 1 and not re.search("scale|biases", t.key)
    ]
    matrices = [tensor.key for tensor in floats if len(tensor.shape) > 1 and tensor.shape[0] >= 32]
    assert not [key for key in matrices if not re.search(MAY_STAY_FLOAT[target.loader], key)], matrices
    packed_bytes = sum(tensor.nbytes for tensor in stored) - sum(tensor.nbytes for tensor in floats)
    bpw = 8 * packed_bytes / (weights_of(source) - sum(tensor.nbytes // tensor.dtype.itemsize for tensor in floats))
    assert 0.93 * target.bpw < bpw < 1.001 * target.bpw, f"it has {bpw:.3f} bits per weight"
    keeps_transformers_out = "transformers_weights" in json.loads((out / "config.json").read_text())
    if target.loader == "transformers" and keeps_transformers_out:
        return None
    dtype = "float32" if target.loader == "mlx" else "bfloat16" if target.rounds_inputs else "float16"
    options = {"in_fp32": True} if dtype == "float16" else {}
    found = real_loaders.open_all(target.loader, {out: (out, dtype)}, **options)[out]
    assert not found["problems"], found["problems"][0][-1000:]
    return found["logits"][0]


def _judge_in_vllm(out):
    """Its kernels for these types need a GPU, so it is the weights that they would get which must be ours."""
    with ranks.serving(ROOT / ".venv-vllm/bin/python", ROOT / ".venv-vllm-newest", out.parent) as load:
        (found,) = load(out, 1)
        (wanted,) = load(ranks.float_twin(out, out / "twin"), 1)
    assert found.kernels and not found.differences(wanted), found.differences(wanted)


def _distance(first, second):
    """The median token's, since a near-tie in a router can send a token to another expert."""
    return float((first - second).std(-1).median())


def judge(name, source, label):
    """Returns the table's cell: the real loader's distance from the float logits, as a multiple of ours."""
    target, out = TARGETS[label], source.parent / label
    ids, compared = real_loaders.IDS, slice(None)
    if target.loader == "llama.cpp":
        ids, compared = (
            tf.AutoTokenizer.from_pretrained(source)(PROBE * 3, return_tensors="pt").input_ids[:, :64],
            slice(32, -1),
        )
    meant = isolated(partial(_quantize, source, target, out, ids), SECONDS)
    refusal = REFUSALS.get((name, label))
    if isinstance(meant, str) or refusal:
        assert isinstance(meant, str) and refusal and refusal in meant, meant
        return "refused"
    found = (_judge_gguf if target.loader == "llama.cpp" else _judge_folder)(source, target, out)
    if found is None:
        _judge_in_vllm(out)
        return "vLLM"
    exact = isolated(partial(_float_logits, source, ids), SECONDS)[compared]
    meant, served = (logits[compared] for logits in meant)
    # Rounding the inputs turns the slightest difference into other noise of the same size.
    if target.rounds_inputs:
        growth = _distance(found, exact) / _distance(meant, exact)
        assert 0.8 < growth < 1.2, f"its error is {growth:.2f} times ours"
    else:
        # llama.cpp rounds inputs to 8 bits. On its calibration text, GPTQ can leave less error than that rounding adds.
        gap = _distance(found, meant) / _distance(meant, exact)
        of_inputs = _distance(served, meant) / _distance(meant, exact)
        assert gap < max(0.4 if target.loader == "llama.cpp" else 0.1, 1.2 * of_inputs), (
            f"its logits are off by {gap:.0%} of the rounding error, where rounded inputs explain {of_inputs:.0%}"
        )
    return f"{_distance(found, exact) / _distance(meant, exact):.2f}"
