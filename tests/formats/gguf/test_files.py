"""GGUF files from end to end. Tests marked llama_cpp run them in llama.cpp itself."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.formats.gguf import programs
from hf_mixq.formats.gguf.placement import SPLIT_BYTES
from hf_mixq.formats.gguf.programs import log_probabilities
from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.stages import refine as refining
from hf_mixq.stages.rounding import driver
from hf_mixq.utils.shards import read_headers, weight_files
from tests import tiny
from tests.llama_cpp import tensors_of, write_gguf_model

pytestmark = pytest.mark.xdist_group("gguf")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
IN_EVERY_BUILD = [name for name in GGML_TYPES if name != "Q2_0"]
FAMILIES = ("llama", "llama_tied", "mixtral")
QUICK = {"runtime": "llama.cpp", "rounding": "rtn", "bits": "Q5_0", "target_bpw": 8}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """base(family, wide): a float model's folder and its GGUF. A wide one takes all types."""

    @functools.cache
    def build(family, wide=False):
        folder = tiny.build(family, tmp_path_factory.mktemp("gguf") / family, **WIDE if wide else {})
        return folder, write_gguf_model(folder, folder.parent / "float.gguf", "BF16")

    return build


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return sorted(folder.glob("*.gguf"))


def assert_holds(files, model, folder, edit=None):
    """The files have the values that the test's own converter gives for the quantized model."""
    model.dequantize()
    model.save_pretrained(folder)
    meant, found = tensors_of(write_gguf_model(folder, folder / "meant.gguf", edit=edit)), tensors_of(*files)
    assert found.keys() == meant.keys()
    assert [name for name in meant if not found[name][1].equal(meant[name][1])] == []
    return {name.removesuffix(".weight"): kind for name, (kind, _) in found.items()}


def test_the_best_effort_refines_super_blocks_and_keeps_the_float_ggufs_norms(base, quantize, tmp_path, monkeypatch):
    real, kept = refining.refine, []
    monkeypatch.setattr(refining, "refine", lambda *given: kept.append(real(*given)) or True)
    folder, template = base("llama", True)
    options = QUICK | {"bits": "Q2_K", "rounding": "gptq", "effort": "best", "written_samples": 0, "seq_len": 16}
    model = quantize(folder, {"dtype": torch.float32}, **options, base_gguf=template)
    assert "Q2_K" in assert_holds(saved(model, tmp_path / "out"), model, tmp_path / "float").values()
    assert len(kept) == 1


def test_a_checkpoint_with_changed_norms_is_not_exported_over_a_float_gguf(base, quantize, cli, tmp_path):
    folder, template = base("llama")
    quantize(folder, effort="best", written_samples=0, seq_len=16, bits=4).save_pretrained(tmp_path / "best")
    errors = cli("export", tmp_path / "best", "--format", "gguf", "--base-gguf", template, "-o", tmp_path / "out")[2]
    assert "changes norms" in errors


@pytest.mark.parametrize("family", FAMILIES)
def test_the_file_holds_the_rounded_model_and_fills_its_size(base, quantize, cli, tmp_path, family):
    folder, template = base(family, True)
    size = template.stat().st_size * 3 // 10
    options = {"runtime": "llama.cpp", "base_gguf": template, "target_size": size, "evaluate": True, "eval_samples": 2}
    model = quantize(folder, {"dtype": torch.float32}, **options, eval_dataset=tiny.texts(seed=1))
    (file,) = saved(model, out := tmp_path / "out")
    reports = {"allocation.json", "imatrix_report.json", "quantization_report.json"}
    assert {path.name for path in out.iterdir()} == {file.name, "README.md", "bits.png", "hf-mixq-files.json", *reports}
    assert 0.99 * size < file.stat().st_size <= size
    planned = json.loads((out / "allocation.json").read_text())["maps"].popitem()[1]["file_bytes"]
    assert 0 <= planned - file.stat().st_size < 400 + SPLIT_BYTES * len(tensors_of(file))
    kinds = assert_holds([file], model, tmp_path / "meant")
    assert {kind for name, kind in kinds.items() if "norm" not in name and "gate_inp" not in name} <= set(GGML_TYPES)
    assert len(set(kinds.values())) > 3

    (text := tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in tiny.texts(seed=1)))
    status, printed, errors = cli(
        "eval", out, "--base", folder, "--dataset", text, "--num-samples", 2, "--seq-len", 64, "--json"
    )
    assert status == 0, errors
    reported = json.loads((out / "quantization_report.json").read_text())["summary"]["quality"]
    assert json.loads(printed)["mean_kl_divergence"] == pytest.approx(reported["mean_kl_divergence"], rel=1e-3)


def test_types_are_named_in_any_case_and_q_k_and_v_are_free(base, quantize, tmp_path):
    folder, template = base("mixtral", True)
    pins = {"q_proj": "q2_k", "k_proj": "IQ4_XS", "v_proj": 8, "layers.0.*.gate_proj": "Q3_K", "lm_head": "float"}
    model = quantize(folder, {"dtype": torch.float32}, **QUICK, base_gguf=template, overrides=pins)
    kinds = assert_holds(saved(model, tmp_path / "out"), model, tmp_path / "meant")
    names = ("attn_q", "attn_k", "attn_v", "ffn_gate_exps", "ffn_up_exps", "ffn_gate_inp")
    assert [kinds[f"blk.0.{name}"] for name in names] == ["Q2_K", "IQ4_XS", "Q8_0", "Q3_K", "Q5_0", "F32"]
    assert kinds["output"] == "BF16"
    assert "q_proj=Q2_K" in (tmp_path / "out/README.md").read_text()
    again = quantize(folder, runtime="llama.cpp", rounding="rtn", base_gguf=template, plan=tmp_path / "out")
    assert saved(again, tmp_path / "again")[0].read_bytes() == next((tmp_path / "out").glob("*.gguf")).read_bytes()


def test_a_run_that_is_offloaded_and_resumed_gives_the_same_file(base, quantize, tmp_path, monkeypatch):
    folder, template = base("mixtral")
    options = {"runtime": "llama.cpp", "base_gguf": template, "target_bpw": 5.2}
    (straight,) = saved(quantize(folder, **options), tmp_path / "straight")
    load = {"device_map": "auto", "max_memory": {"cpu": 1}, "offload_folder": tmp_path / "offload"}
    rounded, round_block = [], driver.round_block

    def failing_once(rounder, index):
        rounded.append(index)
        if rounded == [0, 1]:
            raise KeyboardInterrupt
        return round_block(rounder, index)

    monkeypatch.setattr(driver, "round_block", failing_once)
    with pytest.raises(KeyboardInterrupt):
        quantize(folder, load, **options, cache_dir=tmp_path / "cache")
    (resumed,) = saved(quantize(folder, load, **options, cache_dir=tmp_path / "cache"), tmp_path / "resumed")
    assert (rounded, resumed.read_bytes()) == ([0, 1, 1], straight.read_bytes())


def fuse_and_split(tensors):
    tensors["blk.0.attn_qkv"] = torch.cat([tensors.pop(f"blk.0.attn_{name}") for name in "vqk"])
    tensors["blk.1.ffn_gate_shexp"], tensors["blk.1.ffn_up_shexp"] = (
        tensors.pop("blk.1.ffn_up").unflatten(0, (-1, 2)).unbind(1)
    )
    tensors["output"] = torch.cat([tensors["output"], torch.zeros(3, 256)])


def move_columns(tensors):
    tensors["blk.0.attn_output"] = tensors["blk.0.attn_output"].unflatten(1, (4, 64))[:, [0, 2, 1, 3]].flatten(1)


@pytest.mark.parametrize("edit", [fuse_and_split, move_columns])
def test_it_follows_the_converters_rearrangements(base, quantize, tmp_path, edit):
    folder = base("llama", True)[0]
    template = write_gguf_model(folder, tmp_path / "float.gguf", "F16", edit)
    options = {"runtime": "llama.cpp", "base_gguf": template, "rounding": "imatrix", "target_size": 400_000}
    model = quantize(folder, {"dtype": torch.float32}, **options)
    (file,) = saved(model, tmp_path / "out")
    kinds = assert_holds([file], model, tmp_path / "meant", edit)
    assert file.stat().st_size <= 400_000
    assert "F16" not in kinds.values()
    assert (GGML_TYPES[kinds["blk.0.attn_output"]].block == 32) == (edit is move_columns)


def test_a_tensor_that_cant_be_mapped_is_refused_unless_it_is_skipped(base, quantize, tmp_path):
    def transpose(tensors):
        tensors["blk.1.ffn_down"] = tensors["blk.1.ffn_down"].T

    template = write_gguf_model(folder := base("llama")[0], tmp_path / "float.gguf", "BF16", transpose)
    with pytest.raises(MixqError, match=r"can't follow.*--skip down_proj"):
        quantize(folder, **QUICK, base_gguf=template)
    model = quantize(folder, {"dtype": torch.float32}, **QUICK, base_gguf=template, modules_to_not_convert="down_proj")
    assert (
        assert_holds(saved(model, tmp_path / "out"), model, tmp_path / "meant", transpose)["blk.1.ffn_down"] == "BF16"
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("blk.1.attn_v", lambda tensor: tensor * 1.01, "another version.*layers.1.self_attn.v_proj"),
        ("blk.1.attn_v", torch.randn_like, "another version.*layers.1.self_attn.v_proj"),
        ("token_embd", lambda tensor: tensor.index_fill(0, torch.tensor(77), 0.1), "another version.*embed_tokens"),
        ("blk.0.ffn_norm", lambda tensor: tensor * 1.02, "another version.*blk.0.ffn_norm"),
        ("blk.1", torch.randn_like, "not a GGUF of llama.*block 1"),
    ],
)
def test_another_models_gguf_is_refused(base, quantize, tmp_path, name, change, message):
    def edit(tensors):
        tensors.update({key: change(tensor) for key, tensor in tensors.items() if key.startswith(name)})

    template = write_gguf_model(folder := base("llama")[0], tmp_path / "other.gguf", "F32", edit)
    with pytest.raises(MixqError, match=message):
        quantize(folder, **QUICK, base_gguf=template)


def test_unusable_options_and_files_are_refused(base, quantize, tmp_path):
    folder, template = base("llama")
    (cut := tmp_path / "cut.gguf").write_bytes(template.read_bytes()[:-1000])
    for options, message in [
        ({"bits": "Q4_K"}, "64 inputs are not a multiple of Q4_K's 256. Add one of IQ4_NL"),
        ({"overrides": {"up_proj": "Q6_K"}}, "can't be Q6_K: its 64 inputs"),
        ({"bits": "Q4_K_M"}, "is a preset"),
        ({"bits": "Q7_K"}, "no type that hf-mixq writes"),
        ({"bits": 7}, "llama.cpp runs IQ1_M"),
        ({"group_sizes": 64}, "its own groups"),
        ({"overrides": {"v_proj": "4:64"}}, "its own groups"),
        ({"rounding": "autoround"}, "not the types of llama.cpp"),
        ({"runtime": "vllm", "bits": 4}, "only used by"),
        ({"base_gguf": tmp_path / "nothing"}, "is not there"),
        ({"base_gguf": tmp_path}, "has no convert_hf_to_gguf.py"),
        ({"base_gguf": cut}, "damaged"),
        ({"base_gguf": folder / "config.json"}, "no GGUF file"),
        ({"base_gguf": write_gguf_model(folder, tmp_path / "q.gguf", "Q8_0")}, "quantized already"),
    ]:
        with pytest.raises(MixqError, match=message):
            quantize(folder, **QUICK | {"base_gguf": template} | options)


def checkout(folder, script):
    folder.mkdir()
    (folder / "convert_hf_to_gguf.py").write_text(script)
    return folder


def test_a_checkouts_converter_runs_once_and_is_given_an_edited_model_as_it_is(base, quantize, tmp_path):
    (folder, template), log = base("llama"), tmp_path / "log"
    weights = (folder := shutil.copytree(folder, tmp_path / "llama")) / "model.safetensors"
    save_file(load_file(weights) | {"mtp.norm.weight": torch.ones(64)}, weights, {"format": "pt"})
    script = f"""
import shutil, sys
shutil.copy({str(template)!r}, sys.argv[sys.argv.index("--outfile") + 1])
shutil.copytree(sys.argv[1], {str(log)!r})
"""
    given = {**QUICK, "base_gguf": checkout(tmp_path / "llama.cpp", script), "cache_dir": tmp_path / "cache"}
    for _ in range(2):  # a second copy would fail
        assert saved(quantize(folder, **given), tmp_path / "out", overwrite=True)
    shutil.rmtree(log)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data += 1
    hf_mixq.quantize(model, MixedQuantConfig(**given, evaluate=False))
    assert AutoModelForCausalLM.from_pretrained(log).model.norm.weight.equal(model.model.norm.weight)
    assert (log / "tokenizer.json").exists()
    assert "mtp.norm.weight" in read_headers(weight_files(log))


def test_a_failing_converter_is_reported_with_the_command_that_makes_a_float_gguf(base, quantize, tmp_path):
    failing = checkout(tmp_path / "llama.cpp", "raise NotImplementedError('no such architecture')")
    with pytest.raises(MixqError, match=r"no such architecture.*convert_hf_to_gguf.py .*llama --outtype bf16"):
        quantize(base("llama")[0], **QUICK, base_gguf=failing)


def test_auto_rounds_converter_is_the_default(base, quantize, tmp_path):
    import sentencepiece

    folder = shutil.copytree(base("llama")[0], tmp_path / "llama")
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 300, "byte_fallback": True, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a b c d"] * 9), model_writer=file, **options)
    model = quantize(folder, {"dtype": torch.float32}, **QUICK)
    found = tensors_of(*saved(model, tmp_path / "out"))
    model.dequantize().save_pretrained(tmp_path / "meant")
    meant = tensors_of(write_gguf_model(tmp_path / "meant", tmp_path / "meant.gguf"))
    assert found.keys() == meant.keys()
    assert all(found[name][1].equal(meant[name][1]) for name in meant)


def test_a_large_model_is_split_and_the_commands_open_it(base, quantize, cli, tmp_path):
    (folder, template), out = base("llama"), tmp_path / "out"
    model = quantize(folder, {"dtype": torch.float32}, **QUICK, base_gguf=template)
    saved(model, out)
    (out / "mmproj.gguf").write_text("the user's")
    projector, *parts = sorted(saved(model, out, max_shard_size=40_000), key=lambda path: path.name != "mmproj.gguf")
    assert [part.name for part in parts] == [f"llama-mixq-5.50bpw-Q5_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert projector.read_text() == "the user's"
    assert f"llama-cli -m {parts[0].name}" in (out / "README.md").read_text()
    assert_holds(parts, model, tmp_path / "meant")
    for name in (out, parts[1]):
        assert cli("check", name, "--no-run")[0] == 0
        assert json.loads(cli("inspect", name, "--json")[1])["tensors_by_type"] == {"Q5_0": 16, "F32": 5}
    assert "already holds a model" in cli("quantize", folder, "-o", out)[2]
    assert cli("check", out, "--runtime", "vllm")[0] == 1
    parts[2].unlink()
    status, _, errors = cli("check", out)
    assert (status, parts[2].name in errors) == (1, True)


def test_other_peoples_files_are_judged_too(base, cli, whole_text, tmp_path):
    """On little text, the few tokens that go to another expert would decide the KL."""
    folder = base("mixtral")[0]
    files = [write_gguf_model(folder, tmp_path / f"{kind}.gguf", kind) for kind in ("F32", "Q8_0", "Q4_0")]
    results = [cli("eval", file, "--base", folder, "--num-samples", 2, "--seq-len", 32, "--json") for file in files]
    exact, fine, coarse = (json.loads(printed)["mean_kl_divergence"] for _, printed, _ in results)
    assert abs(exact) < 1e-6 < fine < coarse / 20
    assert "not a GGUF of" in cli("eval", base("llama")[1], "--base", folder)[2]
    assert "several GGUF models" in cli("check", tmp_path)[2]

    def poison(tensors):
        tensors["blk.1.attn_v"][3, 3] = torch.inf

    with np.errstate(all="ignore"):
        status, printed, _ = cli("check", write_gguf_model(folder, tmp_path / "bad.gguf", "Q8_0", poison))
    assert (status, "blk.1.attn_v.weight: its values are not finite" in printed) == (1, True)


def test_a_file_is_judged_in_fp32_where_the_base_computes_in_bf16(base, cli, monkeypatch, tmp_path):
    def as_on_a_gpu(runner, *given, real=Runner.__init__):
        real(runner, *given)
        runner.dtype = runner.model.dtype

    folder = base("llama")[0]
    file = write_gguf_model(folder, tmp_path / "theirs.gguf", "Q8_0")
    words = ("eval", file, "--base", folder, "--dtype", "bfloat16", "--num-samples", 2, "--seq-len", 32, "--json")
    on_a_cpu = json.loads(cli(*words)[1])["mean_kl_divergence"]
    monkeypatch.setattr(Runner, "__init__", as_on_a_gpu)
    status, printed, errors = cli(*words)
    assert status == 0, errors
    assert json.loads(printed)["mean_kl_divergence"] == pytest.approx(on_a_cpu, rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_has_the_checkpoints_values(base, quantize, cli, tmp_path, family):
    folder, template = base(family)
    pins = {"q_proj": "2:64", "k_proj": "4:32:asym", "v_proj": "6:64", "layers.0.*.0.down_proj": 5}
    pins = {key: value for key, value in pins.items() if family == "mixtral" or "down" not in key}
    model = quantize(folder, {"dtype": torch.float32}, runtime="hf-mixq", bits=3, overrides=pins, target_bpw=8)
    model.save_pretrained(tmp_path / "ours")
    status, _, errors = cli(
        "export", tmp_path / "ours", "--format", "gguf", "--base-gguf", template, "-o", tmp_path / "out"
    )
    assert status == 0, errors
    kinds = assert_holds((tmp_path / "out").glob("*.gguf"), model, tmp_path / "meant")
    assert [kinds[f"blk.0.attn_{name}"] for name in "qkv"] == ["Q4_0", "Q5_0", "Q8_0"]
    card = ModelCard.load(tmp_path / "out/README.md")
    assert ("gguf" in card.data.tags, "llama-cli -m" in card.text, "from_pretrained" in card.text) == (
        True,
        True,
        False,
    )


def test_an_inexact_export_names_the_layers(quantize, cli, tmp_path):
    model = quantize("llama", runtime="hf-mixq", rounding="rtn", bits=4, overrides={"layers.1.*.up_proj": "ternary"})
    model.save_pretrained(tmp_path / "ours")
    status, _, errors = cli("export", tmp_path / "ours", "--format", "gguf", "-o", tmp_path / "out")
    assert (status, "layers.1.mlp.up_proj (ternary" in errors, (tmp_path / "out").exists()) == (1, True, False)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("turn", range(4))
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_computes_what_the_quantized_model_does(base, quantize, cli, tmp_path, family, turn):
    """Every type has its turn in the MLPs, which for Mixtral are experts."""
    folder, template = base(family, True)
    names, kinds = ("gate_proj", "up_proj", "down_proj"), (IN_EVERY_BUILD[turn::4] * 2)[:6]
    pins = dict(zip((f"layers.{block}.*.{name}" for name in names for block in (0, 1)), kinds, strict=True))
    model = quantize(
        folder, {"dtype": torch.float32}, runtime="llama.cpp", base_gguf=template, overrides=pins, target_bpw=7
    )
    first, *others = saved(model, tmp_path / "out", max_shard_size=300_000)
    assert others
    assert {kind for kind, _ in tensors_of(first, *others).values()} >= set(kinds)
    ids, theirs = log_probabilities(first, " ".join(tiny.texts()), tmp_path)

    def divergence(model):
        ours = model(ids[None]).logits[0, 32:-1].log_softmax(-1)
        return (theirs.exp() * (theirs - ours)).sum(-1).median()

    # llama.cpp rounds each layer's inputs to 8 bits, so it can't agree exactly.
    assert divergence(model) < 0.05 * divergence(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    assert "run on the CPU: llama-bench" in cli("check", tmp_path / "out")[1]


@pytest.mark.llama_cpp
def test_a_folder_may_have_commas_in_its_name(base, cli, tmp_path):
    folder, template = base("llama")
    out = tmp_path / "Q4_0,Q8_0"
    status, _, errors = cli("quantize", folder, "--preset", "Q8_0", "--base-gguf", template, "--no-eval", "-o", out)
    assert not status, errors
    assert not cli("check", out, "--run")[0]


@pytest.mark.llama_cpp
def test_check_passes_on_what_llama_cpp_misses_in_a_file(base, cli, tmp_path):
    file = write_gguf_model(base("llama")[0], tmp_path / "short.gguf", edit=lambda tensors: tensors.pop("blk.1.ffn_up"))
    status, printed, _ = cli("check", file)
    assert (status, "blk.1.ffn_up.weight" in printed) == (1, True)


@pytest.mark.llama_cpp
def test_a_type_that_the_installed_build_lacks_is_refused_before_the_work(base, quantize, monkeypatch):
    if not programs.lacks_type("Q2_0"):
        pytest.skip("needs a llama.cpp without Q2_0")
    folder, template = base("llama", True)
    monkeypatch.setattr("hf_mixq.api.pipeline.gather_samples", lambda *_: pytest.fail("calibration started"))
    with pytest.raises(MixqError, match="can't load Q2_0"):
        quantize(folder, runtime="llama.cpp", base_gguf=template, overrides={"down_proj": "Q2_0"}, target_bpw=7)
