import json

import pytest
import torch
from safetensors.torch import load_file

import hf_mixq
from hf_mixq.hf.nn import cpu_kernel
from tests import tiny

IDS = torch.arange(5, 45)[None]
FAMILIES = ["llama_tied", "gpt2", "qwen2", "gemma3", "mixtral", "gpt_oss", "llama4", "nemotron_h_moe", "gemma3_vision"]


@pytest.mark.parametrize("family", FAMILIES)
def test_it_holds_the_quantized_values_and_saves_as_an_ordinary_model(quantize, source, tmp_path, family):
    model = quantize(family, load={"dtype": torch.float32}, runtime="hf-mixq", rounding="imatrix")
    model.save_pretrained(tmp_path / "packed")
    reloaded = hf_mixq.load(tmp_path / "packed").dequantize()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_kernel, "MOST_KERNEL_TOKENS", 0)
        expected = model(input_ids=IDS).logits
    plain = model.dequantize()
    for name, one in (("float", plain), ("reloaded", reloaded)):
        assert not any(type(module).__module__.startswith("hf_mixq") for module in one.modules())
        torch.testing.assert_close(one(input_ids=IDS).logits, expected)
        one.save_pretrained(tmp_path / name)
        assert "quantization_config" not in json.loads((tmp_path / name / "config.json").read_text())

    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("float", "reloaded")))
    loaded, info = tiny.auto_class(family).from_pretrained(tmp_path / "float", output_loading_info=True)
    assert not any(info.values())
    assert loaded.num_parameters() == tiny.auto_class(family).from_pretrained(source(family)).num_parameters()
    torch.testing.assert_close(loaded(input_ids=IDS).logits, expected)
