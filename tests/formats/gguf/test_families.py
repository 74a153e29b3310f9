"""Tiny models of each family go through the default converter, and real llama.cpp is compared with Transformers."""

import re

import pytest
import torch
import transformers as tf

import hf_mixq
from hf_mixq import MixedQuantConfig
from hf_mixq.formats.gguf import programs
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.formats.gguf.presets import Shapes
from hf_mixq.formats.gguf.vocabulary import PROBE
from hf_mixq.spec.names import GGUF_PRESETS
from tests import gguf_families, releases, tiny
from tests import shapes as served
from tests.llama_cpp import run, tensors_of, write_gguf_model

pytestmark = pytest.mark.llama_cpp
IN_CI = ("llama3", "qwen3_moe", "qwen3_5", "gemma4")
OPTIONS = {"bits": "Q8_0", "rounding": "rtn"}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.quick] * (name in IN_CI)) for name in gguf_families.FAMILIES]
)
def test_llama_cpp_reads_and_predicts_as_transformers_does(quantize, tmp_path, family):
    folder = gguf_families.build(family, tmp_path / family)
    model, tokenizer = quantize(folder, {"dtype": torch.float32}, **OPTIONS), tf.AutoTokenizer.from_pretrained(folder)
    model.save_pretrained(out := tmp_path / "out")
    (file,) = out.glob("*-mixq-*.gguf")
    assert "was run in llama.cpp build" in (out / "README.md").read_text()
    assert bool([*out.glob("mmproj-*.gguf")]) == family.endswith("_vision")
    left = {name for name, (kind, values) in tensors_of(file).items() if kind == "BF16" and values.shape[-1] % 32 == 0}
    assert left <= {"per_layer_model_proj.weight"}

    assert programs.token_ids(file, PROBE, tmp_path) == tokenizer(PROBE, add_special_tokens=False).input_ids
    # llama.cpp rounds a packed layer's inputs to 8 bits, which Gemma 4's unscaled attention magnifies.
    run("llama-quantize", "--allow-requantize", file, unpacked := tmp_path / "unpacked.gguf", "F32", 1)
    for one, tolerance in ((unpacked, 0.02), (file, 0.1)):
        ids, theirs = programs.log_probabilities(one, PROBE * 3, tmp_path)
        assert ids.tolist() == tokenizer(PROBE * 3).input_ids[:64]
        ours = model(ids[None]).logits[0, 32:-1].log_softmax(-1)
        assert ((ours - theirs).std(-1) / ours.std(-1)).median() < tolerance


@pytest.mark.parametrize("family", ["mistral", "qwen3", "qwen3_moe", "qwen3_5"])
def test_a_float_gguf_is_a_source(quantize, cli, tmp_path, family):
    quantize(gguf_families.build(family, tmp_path / family), **OPTIONS, cache_dir=tmp_path / "cache")
    source = next((tmp_path / "cache/gguf").glob("*.gguf")).rename(tmp_path / f"{family}-bf16.gguf")
    words = ["--preset", "Q5_0", "--effort", "fast", "--num-samples", 2, "--seq-len", 32, "--no-eval"]
    status, printed, errors = cli("quantize", source, *words, "-o", tmp_path / "out")
    assert (status, "llama.cpp build" in printed) == (0, True), errors
    assert (tmp_path / f"out/{family}-mixq-Q5_0.gguf").exists()


SHAPES = {
    "dense": ("llama", {"num_hidden_layers": 17, "num_key_value_heads": 4}),
    "tied": ("llama_tied", {"num_hidden_layers": 9}),
    "experts": ("mixtral", {"num_hidden_layers": 9, "num_key_value_heads": 2}),
    "eight experts": ("mixtral", {"num_hidden_layers": 3, "num_local_experts": 8}),
    "odd width": ("llama_tied", {"num_hidden_layers": 9, "hidden_size": 288}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_presets_have_the_sizes_of_llama_quantize(tmp_path, shape):
    family, changes = SHAPES[shape]
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
    file = write_gguf_model(tiny.build(family, tmp_path / family, **wide | changes), tmp_path / "float.gguf", "BF16")
    shapes = Shapes.of_file(GgufModel.open(file))
    for preset in GGUF_PRESETS:
        printed = run("llama-quantize", "--dry-run", file, preset)
        theirs = dict(re.findall(r"\] (\S+) .*-> .*\((\w+)\)", printed))
        ours = zip(shapes.matrices, shapes.types(preset, has_imatrix=False), strict=True)
        assert {one.name: kind.lower() for one, kind in ours} == {k: v.lower() for k, v in theirs.items()}, preset


@pytest.mark.parametrize("preset", ["Q3_K_M", "Q4_0", "Q4_K_M", "Q8_0"])
def test_a_presets_file_is_just_under_llama_quantizes(quantize, tmp_path, preset):
    wide = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4}
    folder = tiny.build("llama", tmp_path / "llama", **wide, num_hidden_layers=4)
    base = write_gguf_model(folder, tmp_path / "float.gguf", "BF16")
    run("llama-quantize", base, theirs := tmp_path / "theirs.gguf", preset, 1)
    quantize(folder, preset=preset, effort="fast", base_gguf=base).save_pretrained(tmp_path / "out")
    assert (
        0.99
        <= (tmp_path / f"out/llama-mixq-{preset}.gguf").stat().st_size / theirs.stat().st_size
        <= (1.001 if preset == "Q8_0" else 1)
    )


@pytest.mark.parametrize("family", served.SHAPES)
def test_the_memory_to_serve_is_that_of_llama_cpps_buffers(quantize, tmp_path, monkeypatch, family):
    monkeypatch.setattr(programs, "_PROGRAMS", ("no such program",))  # random weights this wide predict chaotically
    folder = gguf_families.build(family, tmp_path / family, served.SHAPES[family])
    quantize(folder, bits="Q4_0", rounding="rtn").save_pretrained(tmp_path / "out")
    for context, cache in ((4096, None), (32768, None), (32768, "q8_0")):
        words = ["-c", context, "-n", 1, "-p", "a", "-no-cnv", "--no-warmup", "--no-repack", "-fit", "off", "-v"]
        words += ["-ctk", cache, "-ctv", cache] if cache else []
        printed = run("llama-completion", "-m", next((tmp_path / "out").glob("*.gguf")), *words)
        buffers = [
            (kind, float(size) * 2**20) for kind, size in re.findall(r"(\w+) buffer size = +([\d.]+) MiB", printed)
        ]
        config = MixedQuantConfig(bits="Q4_0", context=context, kv_cache=cache)
        ours = hf_mixq.plan(folder, config=config, dry_run=True)
        cached = sum(size for kind, size in buffers if kind in ("KV", "RS"))
        assert ours["kv_cache_bytes"]["16"] == pytest.approx(cached, rel=0.002), buffers
        assert ours["serving_bytes"]["16"] == pytest.approx(sum(size for _, size in buffers), rel=0.05), buffers


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, "modelopt") for family in ("llama3", "mistral", "mixtral", "qwen3", "qwen3_moe", "gemma4", "qwen2")),
        *((family, "nvfp4") for family in ("qwen3_5", "qwen3_5_moe", "glm4_moe")),
        ("gpt_oss", "mxfp4"),
        ("deepseek_v3", "int4"),
        ("qwen3_5", "awq"),
    ],
)
def test_llama_cpp_runs_a_released_model_as_we_do(quantize, tmp_path, family, kind):
    """It ignores NVFP4's scales for Qwen2 and GLM, which must therefore get other types."""
    coded, _ = releases.release(gguf_families.build(family, tmp_path / family), tmp_path, kind, shares_scales=False)
    model = quantize(coded, {"dtype": torch.float32}, target_bpw=9, format="gguf", effort="fast")
    model.save_pretrained(tmp_path / "out")
    (file,) = (tmp_path / "out").glob("*.gguf")
    types = {tensor.type for tensor in GgufModel.open(file).tensors.values()}
    assert bool(types & {"NVFP4", "MXFP4"}) == (kind not in ("int4", "awq") and family not in ("qwen2", "glm4_moe"))
    ids, theirs = programs.log_probabilities(file, PROBE * 3, tmp_path)
    ours = model(input_ids=ids[None]).logits[0, 32:-1]
    assert ((ours - theirs).std(-1) / ours.std(-1)).median() < 0.03
