import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_mixq
from hf_mixq import MixqError
from hf_mixq.formats import check
from hf_mixq.hf.model.materialize import Materializer
from hf_mixq.hf.model.replace import unfuse_experts
from hf_mixq.quant.gptq import Rows
from hf_mixq.quant.types.integer import Integer
from hf_mixq.stages.rounding import linear
from tests import tiny
from tests.quality import kl

IDS = torch.arange(5, 45)[None]
UNUSUAL = ["gpt_oss", "llama4", "nemotron_h_moe"]


@pytest.mark.parametrize("family", UNUSUAL)
def test_split_experts_compute_what_the_models_own_do(source, family):
    model = AutoModelForCausalLM.from_pretrained(source(family), dtype=torch.float32)
    expected = model(IDS).logits
    torch.testing.assert_close(Materializer(torch.device("cpu"), torch.float32)(model)(IDS).logits, expected)
    unfuse_experts(model)
    torch.testing.assert_close(model(IDS).logits, expected)


@pytest.mark.parametrize("family", [*UNUSUAL, "gemma3n"])
def test_gptq_is_well_ahead_of_plain_rounding(quantize, family):
    uniform = {
        "bits": 3,
        "group_sizes": 32,
        "runtime": "hf-mixq",
        "modules_to_not_convert": ["embed*", "lm_head"],
    }
    text = {
        "dataset": tiny.texts(200),
        "num_samples": 32,
        "gradient_samples": 8,
        "eval_samples": 4,
        "eval_dataset": tiny.texts(seed=1),
        "evaluate": True,
    }
    ours, plain = (quantize(family, rounding=rounding, **uniform, **text) for rounding in ("gptq", "rtn"))
    assert kl(ours) < 0.7 * kl(plain)


@pytest.mark.parametrize(("family", "able"), [("gpt_oss", "transformers"), ("llama4", "hf-mixq")])
def test_a_chosen_runtime_is_refused_and_the_default_gives_way(quantize, rehearsing, tmp_path, family, able):
    with pytest.raises(MixqError, match=f'vllm loads no packed experts.*runtime="{able}" does'):
        quantize(family, runtime="vllm")
    with pytest.warns(UserWarning, match=f'made for runtime="{able}"'):
        model = quantize(family, load={"dtype": torch.float32}, target_size=400_000)
    model.save_pretrained(tmp_path / "out")
    assert sum(path.stat().st_size for path in tmp_path.glob("out/*.safetensors")) <= 400_000
    assert "vllm serve" not in (tmp_path / "out/README.md").read_text()
    assert check(tmp_path / "out", "vllm").faults and not check(tmp_path / "out").faults
    torch.testing.assert_close(hf_mixq.load(tmp_path / "out")(IDS).logits, model(IDS).logits)


def test_experts_down_projections_compensate_across_rows(quantize, monkeypatch, tmp_path):
    options = {"bits": 3, "group_sizes": 32, "modules_to_not_convert": ["self_attn", "gate_proj", "up_proj"]}
    options |= {"dataset": tiny.texts(200), "num_samples": 32, "gradient_samples": 32}
    options |= {"evaluate": True, "eval_samples": 16, "eval_dataset": tiny.texts(200, seed=1), "runtime": "hf-mixq"}
    options["modules_to_not_convert"] += ["embed*", "lm_head"]
    # In four tiny experts, the luck of searched scales is as large as what is tested here.
    monkeypatch.setattr(Integer, "is_searched", False)
    coupled = quantize("qwen3_moe", cache_dir=tmp_path / "coupled", **options)
    monkeypatch.setattr(linear, "split_rows", lambda weight, _, outer, count: [Rows(weight, None, outer)])
    assert kl(coupled) < 0.9 * kl(quantize("qwen3_moe", cache_dir=tmp_path / "alone", **options))
