import json

import pytest
import torch

import hf_mixq
from hf_mixq.hf.nn import cpu_kernel
from tests import tiny

IDS = torch.arange(5, 45)[None]
FAMILIES = ["llama_tied", "gpt2", "qwen2", "gemma3", "mixtral", "gpt_oss", "llama4", "nemotron_h_moe", "gemma3_vision"]


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_holds_the_quantized_values_and_saves_as_an_ordinary_model(quantize, source, tmp_path, family, reloaded):
    model = quantize(family, load={"dtype": torch.float32}, runtime="hf-mixq", rounding="imatrix")
    if reloaded:
        model.save_pretrained(tmp_path / "packed")
        model = hf_mixq.load(tmp_path / "packed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_kernel, "MOST_KERNEL_TOKENS", 0)
        expected = model(input_ids=IDS).logits
    plain = model.dequantize()
    assert not any(type(module).__module__.startswith("hf_mixq") for module in plain.modules())
    torch.testing.assert_close(plain(input_ids=IDS).logits, expected)

    plain.save_pretrained(tmp_path / "float")
    assert "quantization_config" not in json.loads((tmp_path / "float/config.json").read_text())
    loaded, info = tiny.auto_class(family).from_pretrained(tmp_path / "float", output_loading_info=True)
    assert not any(info.values())
    assert loaded.num_parameters() == tiny.auto_class(family).from_pretrained(source(family)).num_parameters()
    torch.testing.assert_close(loaded(input_ids=IDS).logits, expected)
