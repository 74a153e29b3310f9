"""By default, no group straddles two ranks. tests/vllm shows what vLLM makes of one that does."""

import math

import pytest
from safetensors.torch import load_file

from hf_mixq.formats import check
from tests import tiny

SHAPE = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}


def shared_ranks(folder):
    """The most ranks that the groups of all layers with split inputs can be dealt out to."""
    tensors = load_file(folder / "model.safetensors")
    return math.gcd(
        *(len(one) for name, one in tensors.items() if name.endswith(("o_proj.scales", "down_proj.scales")))
    )


@pytest.mark.parametrize(("inner", "ranks"), [(512, 8), (384, 4), (192, 2), (96, 1)])
def test_the_default_serves_as_many_ranks_as_the_shapes_allow(quantize, tmp_path, inner, ranks):
    folder = tiny.build("llama", tmp_path / "llama", **SHAPE, intermediate_size=inner)
    quantize(folder, target_bpw=4.4, rounding="rtn").save_pretrained(out := tmp_path / "out")
    sizes = [size for size in (1, 2, 4, 8) if size <= ranks]
    assert shared_ranks(out) % ranks == 0
    assert [size for size in (1, 2, 4, 8) if not check(out, "vllm", size).faults] == sizes
    assert f"| {', '.join(map(str, sizes))}. **Other sizes may give wrong output" in (out / "README.md").read_text()


def test_fewer_ranks_give_a_lower_kl_and_check_names_the_price(quantize, cli, tmp_path):
    folder = tiny.build("llama", tmp_path / "llama", **SHAPE, intermediate_size=256)
    wide = quantize(folder, target_bpw=4.3, rounding="rtn")
    narrow = quantize(folder, target_bpw=4.3, rounding="rtn", tensor_parallel=1)
    costs = [model.hf_quantizer.outcome.summary["predicted_kl"] for model in (narrow, wide)]
    assert costs[0] < costs[1]
    narrow.save_pretrained(tmp_path / "out")
    assert shared_ranks(tmp_path / "out") == 2
    assert "With tensor parallelism 4 or 8, it gives wrong output" in cli("check", tmp_path / "out", "--no-run")[1]
