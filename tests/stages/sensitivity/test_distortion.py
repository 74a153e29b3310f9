import pytest
import torch
import transformers

from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.types.integer import Integer
from hf_mixq.stages.sensitivity.fisher import weighted_errors
from tests import tiny


@pytest.mark.parametrize("huge_rows", [0, 3])
@pytest.mark.parametrize("bits", [3, 4, 5])
def test_a_sample_of_rows_gives_the_whole_layers_error(huge_rows, bits):
    """The layer feeds an attention sink: one channel outweighs the rest, and a few rows have huge weights on it."""
    torch.manual_seed(0)
    weight, rows, columns = torch.randn(1024, 512), torch.rand(1024), torch.ones(512)
    columns[7], weight[:, 7] = 1e6, 0.02 * weight[:, 7]
    weight[:huge_rows, 7] = 60
    scheme = Integer(bits, 64)
    exact = rows @ (round_to_nearest(weight, scheme, columns).dequantize() - weight).square() @ columns
    assert weighted_errors(weight, [scheme], rows, columns, columns).item() == pytest.approx(float(exact), rel=0.35)


def test_an_expert_that_dominates_its_block_gets_a_whole_sample():
    torch.manual_seed(0)
    weight, rows, columns = torch.randn(8, 128, 512), torch.rand(8, 128), torch.ones(8, 512)
    columns[3, 7] = 1e6
    scheme = Integer(4, 128)
    exact = rows[3] @ (round_to_nearest(weight[3], scheme).dequantize() - weight[3]).square() @ columns[3]
    found = weighted_errors(weight, [scheme], rows, columns, None, siblings=96)
    assert found[3].item() == pytest.approx(float(exact), rel=1e-3)


def test_a_padding_row_of_zeros_leaves_the_predicted_kl_true(quantize, tmp_path):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(tiny.CONFIGS["qwen3_5"]()).save_pretrained(tmp_path)
    rows = torch.randint(5, 259, (12, 64)).index_fill(1, torch.tensor([0, 30]), 0).tolist()
    (words := tiny.tokenizer()).bos_token = None
    options = {"runtime": "hf-mixq", "overrides": {"embed_tokens": 4}, "tokenizer": words, "evaluate": True}
    summary = quantize(tmp_path, dataset=rows[:8], eval_dataset=rows[8:], **options).hf_quantizer.outcome.summary
    assert 0.5 < summary["predicted_kl"] / summary["quality"]["mean_kl_divergence"] < 2
