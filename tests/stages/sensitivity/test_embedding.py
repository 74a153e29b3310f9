"""An embedding's predicted KL is near its true one, also where frequent tokens have short rows."""

import pytest
import torch
import transformers as tf

from hf_mixq.stages.sensitivity import fisher
from tests import tiny
from tests.quality import kl


@pytest.mark.parametrize("is_measured", [True, False])
def test_short_rows_of_frequent_tokens_dont_inflate_the_prediction(quantize, tmp_path, monkeypatch, is_measured):
    model = tf.AutoModelForCausalLM.from_pretrained(tiny.build("llama", tmp_path / "llama"))
    frequent = torch.tensor(tiny.tokenizer()(" ".join(tiny.WORDS)).input_ids).unique()
    is_rare = ~torch.isin(torch.arange(tiny.VOCABULARY), frequent)
    model.model.embed_tokens.weight.data[is_rare] *= 8
    model.save_pretrained(tmp_path / "llama")
    if not is_measured:
        monkeypatch.setattr(fisher, "_MEASURED_SHARE", 1)

    options = {"runtime": "hf-mixq", "modules_to_not_convert": ["layers", "lm_head"], "target_bpw": 4.5}
    packed = quantize(tmp_path / "llama", **options, evaluate=True, eval_dataset=tiny.texts(seed=1), cache_dir=tmp_path)
    # The prediction counts rare tokens, which the held-out text lacks.
    assert 0.5 < packed.hf_quantizer.outcome.summary["predicted_kl"] / kl(packed) < 3
