"""What only a llama.cpp newer than conda-forge's converts or runs.

`make test-llama-cpp LLAMA_CPP=CHECKOUT` runs these, with that checkout's programs first on the PATH.
"""

import json
import os

import pytest
import torch

from hf_mixq.formats.gguf import programs
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.formats.gguf.tables import TABLE
from hf_mixq.formats.gguf.vocabulary import PROBE
from tests import gguf_families

CHECKOUT = os.environ.get("LLAMA_CPP")
pytestmark = [pytest.mark.llama_cpp, pytest.mark.skipif(not CHECKOUT, reason="LLAMA_CPP names no checkout")]
FP32 = {"dtype": torch.float32}


def misfit(model, out):
    (file,) = out.glob("*.gguf")
    ids, theirs = programs.log_probabilities(file, PROBE * 3, out.parent)
    ours = model(input_ids=ids[None]).logits[0, 32:-1]
    return ((ours - theirs).std(-1) / ours.std(-1)).median()


def test_q2_0_fits_experts_of_an_odd_width(quantize, cli, tmp_path):
    folder = gguf_families.build("qwen3_moe", tmp_path / "qwen3_moe")
    model = quantize(folder, FP32, format="gguf", target_bpw=9, bits="Q8_0", overrides={"experts": "Q2_0"})
    model.save_pretrained(out := tmp_path / "out")
    assert GgufModel.open(next(out.glob("*.gguf"))).tensors["blk.0.ffn_down_exps.weight"].type == "Q2_0"
    assert misfit(model, out) < 0.03
    assert cli("check", out)[0] == 0


@pytest.mark.parametrize("preset", ["Q8_0", "Q4_K_M"])
def test_qwen4_exp_runs_with_its_table_of_n_grams_packed(quantize, cli, tmp_path, preset):
    folder = gguf_families.build("qwen3_5_moe", tmp_path / "qwen4_exp", gguf_families.qwen4_exp)
    model = quantize(folder, FP32, preset=preset, base_gguf=CHECKOUT, evaluate=True)
    model.save_pretrained(out := tmp_path / "out")
    assert GgufModel.open(next(out.glob("*.gguf"))).tensors[TABLE].is_quantized
    assert misfit(model, out) < (0.03 if preset == "Q8_0" else 0.08)  # the model in memory has the float table
    reported = json.loads((out / "quantization_report.json").read_text())["summary"]["quality"]["mean_kl_divergence"]
    status, printed, errors = cli("eval", out, "--base", folder, "--dtype", "float32", "--json")
    assert status == 0, errors
    assert json.loads(printed)["mean_kl_divergence"] == pytest.approx(reported, rel=0.1)
