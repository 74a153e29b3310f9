import json
import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError, SensitivityCallback
from hf_mixq.hf.model.materialize import set_parameter
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.types.integer import Integer
from hf_mixq.stages.sensitivity.training import read_training_statistics
from tests import tiny
from tests.first_stages import Stages


@pytest.fixture
def config(tmp_path):
    return lambda **more: MixedQuantConfig(
        dataset=tiny.texts(), num_samples=8, seq_len=64, cache_dir=tmp_path / "c", **more
    )


def map_of(model):
    document = model.hf_quantizer.outcome.state.reports.allocation
    return document["allocator"], next(iter(document["maps"].values()))


def test_one_measurement_gives_each_target_the_map_that_quantizing_would(source, config, quantize, tmp_path):
    document = hf_mixq.plan(source("llama"), [3, 4.625, 5], tmp_path / "plan.json", config=config())
    assert json.loads((tmp_path / "plan.json").read_text()) == document
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert len(list((tmp_path / "c" / "measurements").iterdir())) == 1
    small, middle, large = (found["predicted_kl"] for found in document["maps"].values())
    (uniform,) = (found for found in document["uniform"] if found["achieved_bpw"] == 4.625)
    assert small > middle > large and middle <= uniform["predicted_kl"]
    for options in ({"target_bpw": 5}, {"plan": f"{tmp_path}/plan.json:5"}):
        assert map_of(quantize("llama", **options))[1]["per_layer"] == document["maps"]["5"]["per_layer"]
    with pytest.raises(MixqError, match="exists"):
        hf_mixq.plan(source("llama"), 3, tmp_path / "plan.json", config=config())


def test_a_config_option_given_to_plan_is_sent_to_the_config_unless_loading_takes_it_too(source, tmp_path):
    with pytest.raises(MixqError, match=r"config=MixedQuantConfig\(effort="):
        hf_mixq.plan(source("llama"), 4, effort="fast")
    assert hf_mixq.plan(source("llama"), 4, dry_run=True, cache_dir=tmp_path)["file_bytes"]


def test_one_gradient_sample_is_said_to_spoil_the_prediction(source, config):
    with pytest.warns(UserWarning, match="none is left to validate on"):
        alone = hf_mixq.plan(source("llama"), 4, config=config(gradient_samples=1))
    validated = hf_mixq.plan(source("llama"), 4, config=config(gradient_samples=2))
    assert alone["maps"]["4"]["predicted_kl"] != pytest.approx(validated["maps"]["4"]["predicted_kl"], rel=0.05)


def test_a_dry_run_needs_only_the_config(source, quantize, cli, tmp_path):
    shutil.copy(source("qwen3_moe") / "config.json", tmp_path)
    document = json.loads(cli("plan", tmp_path, "--dry-run", "--bpw", "4.5", "--json")[1])
    assert document["bpw_range"] == [2.525, 8.75]
    assert document["file_bytes"]["4.5"] == pytest.approx(map_of(quantize("qwen3_moe"))[1]["file_bytes"], rel=0.01)


@torch.no_grad()
def test_measured_sensitivity_is_the_kl_of_one_unit_alone(source, config):
    options = config(sensitivity="kl", rounding="imatrix", bits=[4], group_sizes=[64])
    job = Stages(source("llama"), options)
    measurement, name = job.measure(), "model.layers.0.mlp.down_proj"
    sensitivity = job.estimate(measurement).deciding.costs[name][Integer(4, 64)]
    ids, layer = torch.stack(measurement.given[::2]), job.model.get_submodule(name)
    exact = job.model(ids).logits.log_softmax(-1)
    importance = measurement.as_measured(0)[name].input_squares
    set_parameter(layer, "weight", round_to_nearest(layer.weight, Integer(4, 64), importance).dequantize())
    divergence = (exact.exp() * (exact - job.model(ids).logits.log_softmax(-1))).sum(-1).mean()
    assert sensitivity == pytest.approx(float(divergence), rel=0.01)


def test_units_that_no_token_reached_are_proxied_and_counted(quantize, tmp_path):
    folder = tiny.build("qwen3_moe", tmp_path / "qwen3_moe", num_experts=16)
    with pytest.warns(UserWarning, match="too few tokens"):
        model = quantize(folder, dataset=[[7] * 8], num_samples=2, seq_len=4, max_samples=2, sensitivity="kl")
    allocator, found = map_of(model)
    assert allocator == "kl"
    assert 0 < found["pricing"]["proxied_share"] < 1 and found["pricing"]["scale"] != 1


def train(folder, path, lora=False, **arguments):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(3, 259).view(8, 32)]
    fixed = {"max_steps": 1, "per_device_train_batch_size": 8, "save_strategy": "no", "report_to": [], "use_cpu": True}
    arguments = TrainingArguments(str(path.parent / "trainer"), disable_tqdm=True, **fixed | arguments)
    Trainer(model, arguments, train_dataset=rows, callbacks=[SensitivityCallback(path)]).train()
    return read_training_statistics(path)


@pytest.mark.parametrize(
    "arguments",
    [
        {"lora": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {
            "lora": True,
            "gradient_checkpointing": True,
            "gradient_accumulation_steps": 4,
            "per_device_train_batch_size": 2,
        },
    ],
)
def test_training_statistics_do_not_depend_on_how_the_step_is_run(source, tmp_path, arguments):
    plain, other = train(source("llama"), tmp_path / "plain"), train(source("llama"), tmp_path / "other", **arguments)
    assert (
        {"layers.0.self_attn.q_proj", "layers.0.mlp.up_proj", "layers.1.self_attn.k_proj"}
        <= other.keys()
        <= plain.keys()
    )
    for name, layer in other.items():
        torch.testing.assert_close(layer.input_moments, plain[name].input_moments)
        torch.testing.assert_close(layer.output_moments, plain[name].output_moments, rtol=1e-3, atol=1e-12)


def test_allocation_from_our_statistics_and_from_dynquants(source, quantize, tmp_path):
    trained = train(source("llama"), tmp_path / "stats.safetensors")
    allocator, found = map_of(quantize("llama", sensitivity=tmp_path / "stats.safetensors"))
    assert (allocator, found["pricing"]["proxied_share"]) == ("training_moments", 0)

    def summary(name):
        return {"activation_rms_ema": 1 + ("layers.1" in name), "grad_norm_var": 1 + ("layers.1" in name)}

    theirs = {"schema": "dynquant_stats_v2", "layers": {f"model.{name}": summary(name) for name in trained}}
    (tmp_path / "theirs.json").write_text(json.dumps(theirs))
    allocator, found = map_of(quantize("llama", sensitivity=tmp_path / "theirs.json", target_bpw=4.8125))
    assert (allocator, found["pricing"]["proxied_share"]) == ("rank_product", 1)
    early, late = (found["per_layer"][f"model.layers.{block}.mlp.down_proj"]["bits"] for block in (0, 1))
    assert late > early
    with pytest.raises(MixqError, match="another model"):
        quantize("gpt2", sensitivity=tmp_path / "stats.safetensors")


def test_a_dry_run_counts_tensors_that_the_model_doesnt_load(quantize, cli, tmp_path):
    folder = tiny.build("gpt_neox", tmp_path / "neox", torch.float16)
    masks = {"gpt_neox.layers.0.attention.bias": torch.ones(1, 1, 256, 256, dtype=torch.bool)}
    save_file(load_file(folder / "model.safetensors") | masks, folder / "model.safetensors", {"format": "pt"})
    document = json.loads(cli("plan", folder, "--dry-run", "--json")[1])
    quantize(folder, rounding="rtn").save_pretrained(tmp_path / "out")
    assert document["file_bytes"]["4.5"] == pytest.approx((tmp_path / "out/model.safetensors").stat().st_size, rel=0.03)
    more = json.loads(cli("plan", folder, "--dry-run", "--json", "--effort", "best", "--num-samples", 10**5)[1])
    assert more["seconds"]["total"] > document["seconds"]["total"] and document["peak_bytes"]["cpu"] > 0


def test_the_advice_to_pack_the_head_gives_a_smaller_file_with_more_bits_in_the_blocks(source, cli, tmp_path):
    quick = ["--rounding", "rtn", "--num-samples", 4, "--seq-len", 32, "--no-eval", "--json"]
    _, printed, errors = cli("quantize", source("llama"), "-o", tmp_path / "a", *quick)
    flags = re.search("note: .* the head. With `(.*?)`", errors)[1].split()
    advised = cli("quantize", source("llama"), "-o", tmp_path / "b", *quick, *flags)
    first, second = json.loads(printed), json.loads(advised[1])
    assert second["result_bytes"] < first["result_bytes"] and second["predicted_kl"] < first["predicted_kl"]
    assert "--runtime hf-mixq --size" in cli("plan", source("llama_tied"), "--dry-run")[1]
    assert "will be float" not in cli("plan", source("llama_tied"), "--dry-run", "--runtime", "hf-mixq")[1]


def test_a_plan_stands_beside_the_uniform_one_of_its_size(source, cli):
    printed = cli("plan", source("llama"), "--bpw", "3.3,4.6", "--num-samples", 4, "--seq-len", 32)[1]
    pairs = re.findall(r"mixed (\S+) .*\n +nearest uniform: (\d-bit g\d+)", printed)
    assert pairs == [("3.3", "3-bit g64"), ("4.6", "4-bit g32")]
