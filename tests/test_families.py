"""Every family and every scheme, from `from_pretrained` to stock Transformers."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import hf_mixq
from hf_mixq.formats import check
from hf_mixq.hf.nn import cpu_kernel
from tests import tiny

pytestmark = pytest.mark.xdist_group("families")

IDS = torch.arange(5, 45)[None]
EVERY_WIDTH = {"0.self_attn": 2, "0.mlp.down_proj": 3, "0.mlp.*up_proj": 5, "0.mlp.gate_proj": 5, "1.self_attn": 6}
EVERY_WIDTH |= {"1.mlp.gate_proj": 7, "1.mlp.up_proj": 7, "1.mlp.down_proj": 8, "lm_head": 4}
ASYMMETRIC = {"q_proj": "2:32:asym", "k_proj": "3:64:asym", "v_proj": "4:32:asym", "o_proj": "5:32:asym", "up_proj": 8}
CASES = {family: (family, {"target_bpw": 4.5}) for family in tiny.CONFIGS} | {
    "every_width": ("llama", {"target_bpw": 8, "overrides": EVERY_WIDTH}),
    "asymmetric": ("llama", {"target_bpw": 5.5, "runtime": "transformers", "overrides": ASYMMETRIC}),
    "a_scheme_an_expert": ("qwen3_moe", {"target_bpw": 4, "runtime": "transformers"}),
    "float_experts": ("granitemoe", {"target_bpw": 4.5, "modules_to_not_convert": ["layers.0.*.experts"]}),
    "float_layers": ("gpt2", {"target_bpw": 4.5, "modules_to_not_convert": ["h.1.mlp"], "rounding": "imatrix"}),
}


@torch.no_grad()
def exact_logits(model):
    """An expert with few tokens would take the bf16 kernel, whose noise can tip a near-tie in the next router."""
    with patch.object(cpu_kernel, "MOST_KERNEL_TOKENS", 0):
        return model(input_ids=IDS).logits


@pytest.fixture(scope="module")
def saved(quantize, tmp_path_factory):
    """For each case: its folder, its logits in memory, and what stock Transformers makes of the folder."""
    root, logits = tmp_path_factory.mktemp("families"), {}
    for case, (family, options) in CASES.items():
        model = quantize(family, load={"dtype": torch.float32}, **options)
        model.save_pretrained(root / case)
        logits[case] = exact_logits(model)
    jobs = [(str(root / case), tiny.auto_class(family).__name__) for case, (family, _) in CASES.items()]
    subprocess.run([sys.executable, Path(__file__).with_name("stock.py"), json.dumps(jobs)], check=True)
    return {case: (root / case, logits[case], torch.load(root / f"{case}.pt")) for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_stock_transformers_gives_the_same_logits(saved, case):
    _, ours, stock = saved[case]
    assert stock["problems"] == []
    assert (stock["logits"] - ours).abs().max() <= 0.01 * ours.abs().max()


@pytest.mark.parametrize("case", CASES)
def test_our_loader_gives_the_same_logits(saved, case):
    folder, ours, _ = saved[case]
    torch.testing.assert_close(exact_logits(hf_mixq.load(folder)), ours)
    assert check(folder).faults == []


@pytest.mark.parametrize("case", CASES)
def test_budget_is_met_and_every_packed_layer_was_measured(saved, case):
    folder = saved[case][0]
    tensors = load_file(folder / "model.safetensors")
    report = json.loads((folder / "imatrix_report.json").read_text())
    summary = json.loads((folder / "quantization_report.json").read_text())["summary"]
    stored = sum(tensor.nbytes for key, tensor in tensors.items() if key.endswith(("qweight", "qzeros", "scales")))
    assert 8 * stored / summary["quantized_weights"] == pytest.approx(summary["bpw"])
    assert summary["bpw"] <= CASES[case][1]["target_bpw"]
    assert summary["result_bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    assert (report["missing"], report["collection"]["coverage_sufficient"]) == ([], True)
    assert len(report["applied"]) == sum(key.endswith("qweight") for key in tensors)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_source_tensors_and_files_survive(saved, source, family):
    folder = saved[family][0]
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in load_file(source(family) / "model.safetensors").items():
        if key in tensors:
            assert tensors[key].dtype == tensor.dtype and tensors[key].equal(tensor), key
        elif "experts" in key or "put_linear" in key:
            assert any(".experts.3.down_proj.qweight" in other for other in tensors)
        else:
            assert key.replace(".weight", ".qweight") in tensors
            assert "vis" not in key
    for path in source(family).iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            assert (folder / path.name).read_bytes() == path.read_bytes()


def test_experts_share_a_scheme_only_under_vllm(saved):
    def schemes(case):
        (plan,) = json.loads((saved[case][0] / "allocation.json").read_text())["maps"].values()
        return {str(scheme) for name, scheme in plan["per_layer"].items() if "layers.0.mlp.experts" in name}

    assert len(schemes("qwen3_moe")) == 1
    assert len(schemes("a_scheme_an_expert")) > 1
