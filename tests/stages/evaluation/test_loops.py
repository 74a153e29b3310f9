import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.model import runner
from hf_mixq.spec.settings import EvaluationSettings
from hf_mixq.stages.evaluation.data import held_out
from hf_mixq.stages.evaluation.loops import LoopFinder
from tests import tiny

pytestmark = pytest.mark.usefixtures("whole_text")
LONG = {"evaluate": True, "eval_samples": 1, "seq_len": 72, "rounding": "rtn", "bits": 2, "group_sizes": 64}


def loops(answer, length=256):
    finder = LoopFinder(1, length)
    return any(finder.add(torch.tensor([token])) for token in answer)


@pytest.mark.parametrize(
    ("answer", "is_loop"),
    [
        ([1, 2, *[7] * 32], True),
        ([1, 2, *[7] * 31, 3], False),
        ([*range(40)] * 3, True),
        ([*range(40)] * 2 + [*range(39)], False),
        ([token for line in range(30) for token in (100 + line, 1, 2, 3)], False),
    ],
)
def test_a_loop_is_three_turns_and_32_tokens_at_least(answer, is_loop):
    assert loops(answer) == is_loop


@torch.no_grad()
def test_the_counts_are_those_of_each_models_own_answers(quantize, source, tmp_path):
    model = quantize("llama", load={"dtype": torch.float32}, **LONG)
    encoder = Encoder(tiny.tokenizer(), tiny.VOCABULARY, context=256, length=72)
    questions = held_out(encoder, EvaluationSettings(None, None, 1, None, False)).questions
    batch = encoder.tokenizer.pad({"input_ids": questions}, padding_side="left", return_tensors="pt")

    def count(one):
        answers = one.generate(**batch, max_new_tokens=72, do_sample=False)[:, -72:].tolist()
        return sum(loops(answer[: [*answer, 2].index(2)], 72) for answer in answers)

    model.save_pretrained(tmp_path)
    found = model.hf_quantizer.outcome.summary["quality"]["loops"]
    counts = count(AutoModelForCausalLM.from_pretrained(source("llama"), dtype="float32")), count(model.dequantize())
    assert found == {"answers": 16, "tokens": 72, "reference": counts[0], "candidate": counts[1]}
    assert counts[0] != counts[1]
    assert f"| {counts[1]} of 16; {counts[0]} for the float model |" in (tmp_path / "README.md").read_text()


def test_they_are_left_out_where_the_blocks_do_not_fit(quantize, monkeypatch):
    monkeypatch.setattr(runner, "free_bytes", lambda _: 0)
    assert "loops" not in quantize("llama", **LONG).hf_quantizer.outcome.summary["quality"]
