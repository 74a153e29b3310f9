"""A small trained model, from the Hub to llama.cpp."""

import pytest
import torch
import transformers as tf

from hf_mixq import MixedQuantConfig
from hf_mixq.formats.gguf import programs
from hf_mixq.hf.data.tokenize import packaged_lines

pytestmark = [pytest.mark.llama_cpp, pytest.mark.quick]
MODEL = "EleutherAI/pythia-70m"
MOST_KL = 0.032  # a fifth above what it measures, since other CPUs write other calibration text


def test_its_kl_in_llama_cpp_stays_under_a_bound(rehearsing, tmp_path):
    config = MixedQuantConfig(
        preset="Q4_K_M", num_samples=16, seq_len=128, evaluate=False, cache_dir=tmp_path / "cache"
    )
    model = tf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, quantization_config=config)
    model.save_pretrained(tmp_path / "out")

    text = "\n\n".join(record["text"] for record in packaged_lines("held_out.jsonl") if "text" in record)
    ids, found = programs.log_probabilities(next(tmp_path.glob("out/*.gguf")), text, tmp_path, 1024)
    with torch.no_grad():
        exact = tf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(ids[None]).logits[0, 512:-1]
    exact = exact.log_softmax(-1)
    divergence = (exact.exp() * (exact - found)).sum(-1).mean()
    assert divergence < MOST_KL
