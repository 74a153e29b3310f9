import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.runnable import in_fp32
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.model.variant import Variant

IDS = torch.arange(3, 35)[None]


@pytest.fixture
def narrow(source):
    """A runner that computes in bf16, as on a GPU."""
    model = AutoModelForCausalLM.from_pretrained(source("llama"), dtype=torch.bfloat16)
    runner = Runner(model, find_structure(model), ActivationCache())
    runner.dtype = torch.bfloat16
    with torch.no_grad():
        yield runner


def logits(runner):
    with runner.shell() as shell:
        return shell.logits(Variant(runner).last_states([IDS], "")[0].get()[0])


def test_comparisons_are_free_of_the_noise_of_bf16(narrow):
    noisy, precise = logits(narrow), logits(in_fp32(narrow))
    assert narrow.model.dtype == narrow.dtype == torch.bfloat16
    exact = narrow.model.float()(IDS).logits[0]
    assert (precise - exact).norm() < 0.01 * (noisy - exact).norm()


def test_a_model_that_refuses_fp32_is_compared_as_it_is_with_a_warning(narrow, monkeypatch):
    def forward(_, inputs):
        raise RuntimeError("only fp16 and bf16")

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    with pytest.warns(UserWarning, match="only fp16 and bf16.*noise"):
        assert in_fp32(narrow) is narrow
