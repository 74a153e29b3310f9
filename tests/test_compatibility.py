"""What releases promise: their names, flags and files keep working. Add to these lists; never take away."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hf_mixq
from hf_mixq.calibration.cache import open_entry
from hf_mixq.calibration.statistics import Measurement
from hf_mixq.checking import check
from hf_mixq.inspecting import summarize
from hf_mixq_cli.arguments import build_parser

FIXTURES = Path(__file__).with_name("fixtures") / "0.1.0"
ARGUMENTS = {
    "MixedQuantConfig": "target_bpw target_size max_kl plan runtime tensor_parallel bits group_sizes overrides "
    "modules_to_not_convert floors dataset text_column num_samples written_samples max_samples gradient_samples "
    "seq_len batch_size seed evaluate "
    "eval_dataset eval_text_column eval_samples tokenizer trust_remote_code sensitivity rounding imatrix cache_dir",
    "SensitivityCallback": "path every",
    "load": "checkpoint",
    "plan": "model bpw output sizes config dry_run overwrite",
    "push_to_hub": "folder repo_id private revision token create_pr commit_message",
}
OUTPUT = "output overwrite"
CANDIDATES = "runtime tensor-parallel bits group-sizes override skip floors sensitivity rounding"
SAMPLES = "num-samples written-samples max-samples gradient-samples"
CALIBRATION = f"dataset text-column {SAMPLES} seq-len batch-size seed cache-dir revision"
HELD_OUT = "eval-dataset eval-text-column eval-samples"
LOADING = "tokenizer dtype device-map max-memory offload-folder trust-remote-code"
FLAGS = {
    "quantize": f"{OUTPUT} bpw size max-kl plan imatrix no-eval {CANDIDATES} {CALIBRATION} {HELD_OUT} {LOADING}",
    "plan": f"{OUTPUT} bpw size dry-run {CANDIDATES} {CALIBRATION} {LOADING}",
    "imatrix": f"{OUTPUT} {CALIBRATION} {LOADING}",
    "eval": f"base seq-len dataset text-column num-samples {HELD_OUT} {LOADING}",
    "check": "runtime tensor-parallel",
    "export": f"{OUTPUT} format",
    "inspect": "",
    "push": "private revision token create-pr commit-message",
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


@pytest.mark.parametrize("name", ["auto-round", "gptq", "native"])
@torch.no_grad()
def test_released_checkpoints_give_the_same_logits(name):
    assert check(FIXTURES / name).faults == []
    logits = hf_mixq.load(FIXTURES / name)(torch.arange(5, 25)[None]).logits[0, -1]
    torch.testing.assert_close(logits, load_file(FIXTURES / "logits.safetensors")[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("auto-round/allocation.json", "kind", "hf-mixq bit map"),
        ("auto-round/imatrix_report.json", "applied", 14),
        ("auto-round/quantization_report.json", "tensors_quantized", 14),
        ("imatrix.gguf", "matrices", 14),
        ("statistics.safetensors", "with_moments", 15),
    ],
)
def test_released_reports_and_statistics_open(name, key, value):
    assert summarize(FIXTURES / name)[key] == value


def test_a_released_plan_applies_unchanged(quantize, tmp_path):
    quantize("llama_tied", plan=f"{FIXTURES}/plan.json:5", rounding="rtn").save_pretrained(tmp_path)
    asked, applied = (
        json.loads(path.read_text())["maps"]["5"] for path in (FIXTURES / "plan.json", tmp_path / "allocation.json")
    )
    assert applied["per_layer"] == asked["per_layer"]


def test_a_released_cache_entry_opens(tmp_path):
    (folder,) = shutil.copytree(FIXTURES / "measurements", tmp_path / "measurements").iterdir()
    measurement = Measurement(open_entry(folder), reused=True)
    assert measurement.as_measured(1)["model.layers.1.mlp.down_proj"].tokens == 4 * 64
