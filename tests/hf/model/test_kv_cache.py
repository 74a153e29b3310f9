from dataclasses import replace

import pytest
import torch

from hf_mixq.formats.common.serving import plain_cache_bytes
from hf_mixq.hf.model.served_shape import served_shape
from hf_mixq.hf.model.structure import find_structure
from tests import tiny

TOKENS = 100


@pytest.mark.parametrize(
    "family", ["llama", "phi3", "gpt2", "gpt_neox", "qwen3_5", "gemma3", "gemma4", "nemotron_h_moe"]
)
@torch.no_grad()
def test_it_is_what_transformers_own_cache_holds(family):
    model = tiny.auto_class(family).from_config(tiny.CONFIGS[family](), dtype=torch.float32).eval()
    layers = model(torch.arange(TOKENS)[None], use_cache=True).past_key_values.layers
    held = [layer for layer in layers if getattr(layer, "keys", None) is not None]
    values = sum(layer.keys.numel() + layer.values.numel() for layer in held)
    # Transformers keeps one token less than a sliding window.
    spare = sum(2 * layer.keys[:, :, 0].numel() for layer in held if layer.keys.shape[2] < TOKENS)
    shape = replace(served_shape(model, find_structure(model), model.config), states=())
    assert plain_cache_bytes(shape, TOKENS) == 2 * (values + spare) > 0
