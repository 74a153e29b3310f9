"""What is printed about a checkpoint is true of its files."""

import json

import pytest
import transformers as tf

from hf_mixq.publish.quality import format_kl
from hf_mixq.spec.sizes import format_size
from tests import tiny
from tests.llama_cpp import tensors_of, write_gguf_model


def test_a_dry_run_counts_all_that_stays_float(cli, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    tf.Qwen3Config(**sizes, vocab_size=151936, dtype="bfloat16").save_pretrained(tmp_path)  # Qwen3-8B's shape
    said = "".join(cli("plan", tmp_path, "--dry-run", "--bpw", 4.5)[1:])
    assert f"{format_size(2 * 151936 * 4096 * 2)} of this" in said


def test_a_ggufs_figures_leave_out_the_tower_that_it_lacks_and_claim_no_run(source, cli, tmp_path):
    vision = tf.CLIPVisionConfig(**tiny.SIGLIP | {"intermediate_size": 2048}, image_size=28, patch_size=14)
    whole = tf.LlavaForConditionalGeneration(tf.LlavaConfig(vision_config=vision, text_config=tiny.CONFIGS["llama"]()))
    text = tf.AutoModelForCausalLM.from_pretrained(source("llama"))
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.bfloat16().save_pretrained(tmp_path / "llava")
    tiny.tokenizer().save_pretrained(tmp_path / "llava")
    base = write_gguf_model(source("llama"), tmp_path / "float.gguf", "BF16")
    flags = ["--runtime", "llama.cpp", "--base-gguf", base, "--bits", "Q8_0", "--bpw", 9, "--rounding", "rtn"]
    words = ["quantize", tmp_path / "llava", "-o", out := tmp_path / "out", *flags, "--no-eval"]
    status, _, errors = cli(*words)
    assert (status, "--no-projector" in errors) == (1, True)  # the converter knows no such tower
    status, printed, errors = cli(*words, "--no-projector")
    assert status == 0, errors
    summary, (file,) = json.loads((out / "quantization_report.json").read_text())["summary"], out.glob("*.gguf")
    weights = sum(values.numel() for _, values in tensors_of(file).values())
    assert summary["whole_file_bpw"] == pytest.approx(8 * file.stat().st_size / weights, rel=0.02)  # headers
    assert summary["ratio"] == pytest.approx(16 / summary["whole_file_bpw"], rel=0.03)
    assert ("Made for" in printed, "Run in" in printed, "Loads in" in printed) == (True, False, False)
    assert "These commands were not run" in (out / "README.md").read_text()


def test_a_small_kl_does_not_read_as_zero():
    assert [format_kl(kl) for kl in (0, 2.8e-5, 0.00052, 0.0297)] == ["0.0000", "0.000028", "0.000520", "0.0297"]
