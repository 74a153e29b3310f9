"""Models that come in 4 bits: they decode to the right values, keep them where a type can, and never grow wider."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.formats import open_checkpoint
from hf_mixq.hf.sources.loading import open_source
from tests import gguf_families, large_configs, releases
from tests.llama_cpp import tensors_of

IDS = torch.arange(5, 45)[None]
COMPRESSED = {"format": "compressed-tensors"}
FP32 = {"dtype": torch.float32}


def packed_values(folder):
    return {name: layer.matrix().dequantize() for name, layer in open_checkpoint(folder).model.layers.items()}


def released_values(plain):
    return {
        key.removesuffix(".weight"): value for key, value in releases.load_file(plain / "model.safetensors").items()
    }


@pytest.mark.parametrize("kind", sorted(releases.SETTINGS.keys() - {"mxfp4"}))
def test_a_release_computes_what_its_values_do(source, tmp_path, kind):
    coded, plain = releases.release(source("qwen3_moe"), tmp_path, kind, layers=f"{releases.LAYERS}|lm_head")
    model, _ = open_source(str(coded), **FP32)
    assert model(IDS).logits.allclose(AutoModelForCausalLM.from_pretrained(plain)(IDS).logits, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("int4", {}),
        ("gptq", {"runtime": "hf-mixq", "effort": "best", "written_samples": 0}),
        ("int4", {"runtime": "mlx"}),
        ("awq", COMPRESSED),
        ("int4-asym", COMPRESSED | {"effort": "fast"}),
        ("nvfp4", COMPRESSED),
        ("modelopt", {"preset": "NVFP4", "target_bpw": None}),
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_released_values_are_kept_where_a_type_holds_them(source, quantize, tmp_path, family, kind, options):
    coded, plain = releases.release(source(family), tmp_path, kind)
    quantize(coded, **{"target_bpw": 8} | options).save_pretrained(tmp_path / "out")
    wanted = released_values(plain)
    found = {name: values for name, values in packed_values(tmp_path / "out").items() if ".layers." in name}
    kept = [name for name in found if name in wanted]
    assert len(kept) >= 8
    for name in kept:
        assert found[name].allclose(wanted[name], rtol=1e-6, atol=0), name


@pytest.mark.parametrize("kind", ["nvfp4", "gptq-reordered"])
def test_without_such_a_type_a_layer_stays_within_four_bits_and_the_run_says_so(
    source, quantize, tmp_path, capsys, kind
):
    coded, _ = releases.release(source("llama"), tmp_path, kind)
    quantize(coded, target_bpw=8).save_pretrained(tmp_path / "out")
    assert {scheme.bits for scheme in open_checkpoint(tmp_path / "out").model.schemes.values()} == {4}
    assert "so they are rounded again" in capsys.readouterr().err
    quantize(coded, target_bpw=9, bits=8).save_pretrained(tmp_path / "wide")
    assert {scheme.bits for scheme in open_checkpoint(tmp_path / "wide").model.schemes.values()} == {8}


def test_layers_that_a_server_fuses_are_not_copied_with_different_scales(source, quantize, tmp_path):
    coded, _ = releases.release(source("llama"), tmp_path, "nvfp4", shares_scales=False)
    quantize(coded, target_bpw=8, **COMPRESSED).save_pretrained(tmp_path / "out")
    schemes = open_checkpoint(tmp_path / "out").model.schemes
    assert {name.rpartition(".")[2] for name in schemes if schemes[name].width == "NVFP4A16"} == {"o_proj", "down_proj"}


@pytest.mark.parametrize(
    ("family", "kind", "held_in"),
    [
        ("qwen3_moe", "int4", "Q4_0"),
        ("llama3", "gptq", "Q4_0"),
        ("llama3", "awq", "Q4_1"),
        ("qwen3_moe", "modelopt", "NVFP4"),
        ("llama3", "nvfp4", "NVFP4"),
        ("gpt_oss", "mxfp4", "MXFP4"),
    ],
)
def test_a_gguf_keeps_them_too_and_its_dry_run_knows(quantize, cli, tmp_path, family, kind, held_in):
    coded, plain = releases.release(gguf_families.build(family, tmp_path / family), tmp_path, kind)
    quantize(coded, FP32, preset="Q8_0", evaluate=True).save_pretrained(out := tmp_path / "out")
    (file,) = out.glob("*.gguf")
    found = tensors_of(file)
    name = "blk.1.ffn_down.weight" if family == "llama3" else "blk.1.ffn_down_exps.weight"
    stored, values = found[name]
    if held_in == "NVFP4":
        values = values * found[name.replace("weight", "scale")][1].view(-1, 1, 1)
    mlp = AutoModelForCausalLM.from_pretrained(plain).model.layers[1].mlp
    wanted = mlp.down_proj.weight if family == "llama3" else mlp.experts.down_proj
    wanted = wanted.mT if family == "gpt_oss" else wanted
    assert stored == held_in
    assert (values - wanted).abs().max() <= (1e-3 if held_in == "Q4_1" else 1e-6) * wanted.abs().max()

    errors = json.loads((out / "quantization_report.json").read_text())["tensors"]
    assert max(tensor["relative_error"] for tensor in errors) < 0.02
    planned = hf_mixq.plan(coded, config=MixedQuantConfig(preset="Q8_0"), dry_run=True)
    assert planned["file_bytes"]["Q8_0"] == pytest.approx(file.stat().st_size, rel=0.05)
    reported = json.loads((out / "quantization_report.json").read_text())["summary"]["quality"]["mean_kl_divergence"]
    status, printed, errors = cli("eval", file, "--base", coded, "--dtype", "float32", "--json")
    assert status == 0, errors
    assert json.loads(printed)["mean_kl_divergence"] == pytest.approx(reported, rel=0.3)
    assert cli("check", file)[0] == 0


def test_a_small_budget_rounds_them_to_fewer_bits_and_a_plan_repeats_the_result(quantize, tmp_path):
    config = lambda: gguf_families.tf.LlamaConfig(**gguf_families.TEXT | {"hidden_size": 256, "intermediate_size": 256})  # noqa: E731
    coded, _ = releases.release(gguf_families.build("llama3", tmp_path / "llama", config), tmp_path, "nvfp4")
    options = {"format": "gguf", "effort": "fast"}
    quantize(coded, target_bpw=4.3, **options).save_pretrained(tmp_path / "out")
    quantize(coded, plan=tmp_path / "out", **options).save_pretrained(tmp_path / "again")
    first, again = (next((tmp_path / name).glob("*.gguf")) for name in ("out", "again"))
    types = {tensor.type for tensor in open_checkpoint(first).gguf.tensors.values() if tensor.block is not None}
    assert {"NVFP4"} < types - {"F32"} and not types & {"Q5_0", "Q5_K", "Q6_K", "Q8_0"}
    assert first.read_bytes() == again.read_bytes()


@pytest.mark.filterwarnings("ignore:The weight files' headers")
def test_gpt_oss_is_no_larger_than_its_source(tmp_path):
    folder = large_configs.write("GPT-OSS-120B", tmp_path)
    found = hf_mixq.plan(folder, config=MixedQuantConfig(preset="Q4_K_M"), dry_run=True)
    experts = 36 * 128 * 3 * 2880**2 * 17 / 32
    assert found["stored_bytes"] == pytest.approx(65.2e9, rel=0.005)
    assert experts < found["file_bytes"]["Q4_K_M"] < found["stored_bytes"]


@pytest.mark.parametrize("kind", ["int4", "awq", "modelopt"])
def test_a_missing_scale_is_named(source, quantize, tmp_path, kind):
    coded, _ = releases.release(source("llama"), tmp_path, kind)
    tensors = {key: value.clone() for key, value in releases.load_file(coded / "model.safetensors").items()}
    key = max(key for key in tensors if key.endswith(("down_proj.scales", "down_proj.weight_scale")))
    del tensors[key]
    releases.save_file(tensors, coded / "model.safetensors")
    with pytest.raises(MixqError, match=key):
        quantize(coded)


def test_the_test_releases_in_awqs_layout_read_alike_in_auto_round(source, tmp_path):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    coded, plain = releases.release(source("llama"), tmp_path, "awq")
    stored = releases.load_file(coded / "model.safetensors")
    name = "model.layers.0.mlp.down_proj"
    values = dequantize_gemm(*(stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")), 4, releases.GROUP)
    assert values.T.float().allclose(released_values(plain)[name], atol=1e-3)
