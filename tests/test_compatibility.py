"""What releases promise: their names, flags and files keep working. Add to these lists; never take away."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import hf_mixq
from hf_mixq.api.inspect import summarize
from hf_mixq.cli.arguments import build_parser
from hf_mixq.formats import check
from hf_mixq.formats.gguf.checkpoint import faults_of
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.publish.family_state import read_state
from hf_mixq.publish.record import read_record
from hf_mixq.utils.cache import open_entry

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = ("0.1.0", "0.2.0", "0.3.0", "0.4.0", "0.5.0")
CHECKPOINTS = sorted(path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("*/*/config.json"))
ARGUMENTS = {
    "MixedQuantConfig": "target_bpw target_size target_vram target_ram preset max_kl plan context effort runtime "
    "format base_gguf projector weigh_speed tensor_parallel bits kv_cache "
    "group_sizes overrides modules_to_not_convert floors dataset text_column num_samples written_samples max_samples "
    "gradient_samples seq_len batch_size seed evaluate "
    "eval_dataset eval_text_column eval_samples tokenizer trust_remote_code sensitivity rounding "
    "scale_channels imatrix cache_dir",
    "SensitivityCallback": "path every",
    "load": "checkpoint",
    "plan": "model bpw output sizes vram ram config dry_run machine overwrite",
    "quantize": "model config source",
    "push_to_hub": "folder repo_id private revision token create_pr commit_message overwrite dry_run",
}
OUTPUT = "output overwrite"
CANDIDATES = (
    "effort runtime format base-gguf tensor-parallel bits group-sizes override skip floors sensitivity rounding "
    "no-projector no-scale-channels no-weigh-speed vram ram context kv-cache"
)
SAMPLES = "num-samples written-samples max-samples gradient-samples"
CALIBRATION = f"dataset text-column {SAMPLES} seq-len batch-size seed cache-dir revision"
HELD_OUT = "eval-dataset eval-text-column eval-samples"
LOADING = "tokenizer dtype device-map max-memory offload-folder trust-remote-code"
FLAGS = {
    "quantize": f"{OUTPUT} bpw size preset dry-run machine max-kl plan imatrix no-eval compare-llama-quantize "
    f"{CANDIDATES} {CALIBRATION} {HELD_OUT} {LOADING}",
    "plan": f"{OUTPUT} bpw size dry-run machine {CANDIDATES} {CALIBRATION} {LOADING}",
    "imatrix": f"{OUTPUT} {CALIBRATION} {LOADING}",
    "eval": f"{OUTPUT} tasks limit base seq-len dataset text-column num-samples {HELD_OUT} {LOADING}",
    "check": "runtime tensor-parallel revision run no-run",
    "export": f"{OUTPUT} format base-gguf",
    "inspect": "",
    "cache": "clear cache-dir",
    "push": "private revision token create-pr commit-message overwrite dry-run",
}


def test_public_names_and_arguments():
    assert set(hf_mixq.__all__) == {*ARGUMENTS, "MixqError", "__version__"}
    for name, expected in ARGUMENTS.items():
        parameters = inspect.signature(getattr(hf_mixq, name)).parameters.values()
        assert [one.name for one in parameters if one.kind != one.VAR_KEYWORD] == expected.split()


def test_commands_and_flags():
    commands = build_parser()._subparsers._group_actions[0].choices
    found = {name: {f[2:] for f in parser._option_string_actions if f[1] == "-"} for name, parser in commands.items()}
    assert found == {name: {"help", "json", *flags.split()} for name, flags in FLAGS.items()}


@pytest.mark.parametrize("name", CHECKPOINTS)
@torch.no_grad()
def test_released_checkpoints_give_the_same_logits(name):
    folder = FIXTURES / name
    assert check(folder).faults == []
    logits = hf_mixq.load(folder)(torch.arange(5, 25)[None]).logits[0, -1]
    expected = load_file(folder.with_name("logits.safetensors"))[folder.name]
    # Where activations are rounded, another CPU's sums may tip one of them.
    tolerance = 0.05 * float(expected.std()) if folder.name in ("floats", "mxfp4", "int8") else 1e-4
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("0.1.0/auto-round/allocation.json", "kind", "hf-mixq bit map"),
        ("0.1.0/auto-round/imatrix_report.json", "applied", 14),
        ("0.1.0/auto-round/quantization_report.json", "tensors_quantized", 14),
        ("0.1.0/imatrix.gguf", "matrices", 14),
        ("0.1.0/statistics.safetensors", "with_moments", 15),
        ("0.2.0/moe/allocation.json", "kind", "hf-mixq bit map"),
        ("0.2.0/moe/imatrix_report.json", "applied", 32),
        ("0.2.0/moe/quantization_report.json", "tensors_quantized", 32),
        ("0.2.0/moe/quantization_report.json", "method", "feedback"),
        ("0.2.0/imatrix.gguf", "most_tokens", 256),
        ("0.2.0/statistics.safetensors", "with_moments", 15),
        ("0.3.0/moe/allocation.json", "kind", "hf-mixq bit map"),
        ("0.3.0/moe/imatrix_report.json", "applied", 32),
        ("0.3.0/moe/quantization_report.json", "tensors_quantized", 32),
        ("0.3.0/imatrix.gguf", "most_tokens", 256),
        ("0.3.0/statistics.safetensors", "with_moments", 15),
        ("0.3.0/model.gguf", "made_by_hf_mixq", True),
        ("0.3.0/comparison.json", "kind", "comparison"),
        ("0.3.0/dry-run.json", "kind", "dry run"),
        ("0.4.0/moe/allocation.json", "kind", "hf-mixq bit map"),
        ("0.4.0/moe/imatrix_report.json", "applied", 32),
        ("0.4.0/moe/quantization_report.json", "tensors_quantized", 32),
        ("0.4.0/imatrix.gguf", "most_tokens", 256),
        ("0.4.0/statistics.safetensors", "with_moments", 15),
        ("0.4.0/model.gguf", "made_by_hf_mixq", True),
        ("0.4.0/comparison.json", "kind", "comparison"),
        ("0.4.0/dry-run.json", "kind", "dry run"),
    ],
)
def test_released_reports_and_statistics_open(name, key, value):
    assert summarize(FIXTURES / name)[key] == value


def test_a_released_gguf_of_every_codebook_type_opens():
    types = summarize(FIXTURES / "0.4.0/codebooks.gguf")["tensors_by_type"]
    assert {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"} <= types.keys()
    assert list(faults_of(GgufModel.open(FIXTURES / "0.4.0/codebooks.gguf"))) == []


def test_a_released_list_of_files_opens():
    record = read_record(LocalFolder(FIXTURES / "0.4.0/moe"), "moe")
    assert {"model.safetensors", "README.md", "tokenizer.json"} <= record.files.keys()


@pytest.mark.parametrize("release", RELEASES[2:])
def test_a_released_familys_progress_opens(tmp_path, release):
    shutil.copy(FIXTURES / release / "family.json", tmp_path / ".hf-mixq-family.json")
    assert list(read_state(tmp_path / "4bpw")) == ["4bpw", "5bpw"]


def saved_report(model, folder, name):
    model.save_pretrained(folder)
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_plan_applies_unchanged(quantize, tmp_path, release):
    plan = FIXTURES / release / "plan.json"
    applied = saved_report(quantize("llama_tied", plan=f"{plan}:5", rounding="rtn"), tmp_path, "allocation.json")
    assert applied["maps"]["5"]["per_layer"] == json.loads(plan.read_text())["maps"]["5"]["per_layer"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_imatrix_and_training_statistics_steer_a_run(quantize, tmp_path, release):
    files = {
        "imatrix": FIXTURES / release / "imatrix.gguf",
        "sensitivity": FIXTURES / release / "statistics.safetensors",
    }
    report = saved_report(quantize("llama_tied", rounding="imatrix", **files), tmp_path, "imatrix_report.json")
    assert (report["imported_from"], len(report["applied"])) == ("imatrix.gguf", 14)
    assert json.loads((tmp_path / "allocation.json").read_text())["allocator"] == "training_moments"


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_cache_entry_is_intact(tmp_path, release):
    (folder,) = shutil.copytree(FIXTURES / release / "measurements", tmp_path / "measurements").iterdir()
    assert open_entry(folder).read("block-0001")["model.layers.1.mlp.down_proj:tokens"] == 4 * 64


def test_saving_over_a_released_card_keeps_the_users_text_and_none_of_the_old_facts(quantize, tmp_path):
    card = (FIXTURES / "0.2.0/moe/README.md").read_text("utf-8").replace("- quantized\n", "- quantized\n- mine\n")
    (tmp_path / "README.md").write_text(f"{card}\nThanks.\n", "utf-8")
    quantize("llama", rounding="rtn", runtime="hf-mixq").save_pretrained(tmp_path)
    saved = ModelCard.load(tmp_path / "README.md")
    assert saved.data.tags == ["hf-mixq", "mixed-precision", "quantized", "mine"]
    assert saved.text.endswith("Thanks.\n") and "mixtral" not in saved.text
