"""Every family and option on the machine's GPU, at tiny size. Without one, `pytest -m gpu` takes the CPU."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import hf_mixq
from tests import tiny
from tests.formats.gguf.test_files import WIDE, assert_holds, saved
from tests.llama_cpp import write_gguf_model
from tests.quality import gap, kl
from tests.real_loaders import IDS, open_all
from tests.test_families import CASES

pytestmark = pytest.mark.gpu

JUDGED = {"evaluate": True, "eval_dataset": tiny.texts(seed=1), "eval_samples": 8}
OPTIONS = {
    "fast": {"effort": "fast"},
    "best": {"effort": "best", "written_samples": 8, "target_bpw": 3},
    "no dataset": {"dataset": None},
    "rtn": {"rounding": "rtn"},
    "autoround": {"rounding": "autoround"},
    "measured sensitivity": {"sensitivity": "kl", "bits": [3, 4, 8]},
    "a ceiling on the KL": {"max_kl": 0.01},
    "ternary and embeddings": {"runtime": "hf-mixq", "target_bpw": 2.5},
    "gptq format": {"format": "gptq", "runtime": "vllm-marlin", "target_bpw": 6},
    "compressed-tensors": {"format": "compressed-tensors"},
    "mlx": {"runtime": "mlx", "target_bpw": 5},
}
STOCK_LOADER = {case: CASES[case] for case in ("llama", "gpt2", "qwen3_moe", "every_width", "asymmetric")} | {
    "4 and 8 bits": ("llama", {"runtime": "vllm-marlin", "target_bpw": 6}),
    "compressed-tensors": ("llama", OPTIONS["compressed-tensors"]),
}


@pytest.fixture
def device():
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@pytest.fixture
def on_device(quantize, device, tmp_path):
    """With a cache of its own, which no run on the CPU has filled."""

    def run(model, load=None, **options):
        return quantize(model, {"device_map": str(device)} | (load or {}), cache_dir=tmp_path / "cache", **options)

    return run


@torch.no_grad()
def assert_runs_as_on_the_cpu(model, folder, device):
    model.save_pretrained(folder)
    meant = hf_mixq.load(folder, dtype=torch.float32)(input_ids=IDS).logits
    for one in (model, hf_mixq.load(folder, device_map=str(device))):
        assert gap(one(input_ids=IDS.to(device)).logits, meant) < 0.05
        assert one.generate(input_ids=IDS.to(device), min_new_tokens=3, max_new_tokens=3).shape == (1, IDS.numel() + 3)


@pytest.mark.usefixtures("rehearsing")
@pytest.mark.filterwarnings("error:.*(Triton is unusable|Could not rehearse|run in fp32)")
@pytest.mark.parametrize("family", tiny.CONFIGS | tiny.NATIVE_ONLY)
def test_a_family_loses_what_it_does_on_the_cpu(quantize, on_device, device, tmp_path, family):
    options = JUDGED | {"written_samples": 2} | ({"runtime": "hf-mixq"} if family in tiny.NATIVE_ONLY else {})
    model = on_device(family, **options)
    assert 0.6 < kl(model) / kl(quantize(family, **options)) < 1.6
    assert_runs_as_on_the_cpu(model, tmp_path / "out", device)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("case", OPTIONS)
def test_an_option_loses_what_it_does_on_the_cpu(quantize, on_device, device, tmp_path, case, family):
    if (case, family) == ("autoround", "qwen3_moe"):
        pytest.skip("that rounder takes no experts")
    model = on_device(family, **JUDGED | OPTIONS[case])
    assert 0.6 < kl(model) / kl(quantize(family, **JUDGED | OPTIONS[case])) < 1.6
    assert_runs_as_on_the_cpu(model, tmp_path / "out", device)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_precisions(quantize, on_device, device, tmp_path, dtype, family):
    model = on_device(family, {"dtype": dtype}, **JUDGED)
    assert 0.6 < kl(model) / kl(quantize(family, **JUDGED)) < 1.6
    assert_runs_as_on_the_cpu(model, tmp_path / "out", device)


@pytest.mark.parametrize("family", ["llama_tied", "qwen3_moe"])
@pytest.mark.parametrize("rest", ["cpu", "disk"])
def test_a_model_that_is_partly_offloaded(quantize, on_device, device, tmp_path, rest, family):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], str(device))
    places |= {"model.layers.0": str(device), "model.layers.1": rest}
    options = JUDGED | OPTIONS["best"]
    model = on_device(family, {"device_map": places, "offload_folder": tmp_path / "offload"}, **options)
    assert 0.6 < kl(model) / kl(quantize(family, **options)) < 1.6
    assert_runs_as_on_the_cpu(model, tmp_path / "out", device)


@pytest.mark.filterwarnings("ignore:vllm loads no")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("rest", ["cpu", "disk"])
def test_streamed_experts(quantize, on_device, device, tmp_path, monkeypatch, rest, family):
    expected = kl(quantize(family, **JUDGED))
    monkeypatch.setattr("hf_mixq.hf.model.experts._DEVICE_SHARE", 1 << 60)
    monkeypatch.setattr("hf_mixq.utils.devices._LEAST_PINNED_BYTES", 1)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], str(device))
    model = on_device(family, {"device_map": places | {"model.layers": rest}, "offload_folder": tmp_path}, **JUDGED)
    assert 0.6 < kl(model) / expected < 1.6


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_gguf_file_holds_the_rounded_model(on_device, tmp_path, family):
    folder = tiny.build(family, tmp_path / family, **WIDE)
    template = write_gguf_model(folder, tmp_path / "float.gguf", "BF16")
    options = {"runtime": "llama.cpp", "base_gguf": template, "target_bpw": 4.5}
    model = on_device(folder, {"dtype": torch.float32}, **options, **JUDGED)
    assert len(set(assert_holds(saved(model, tmp_path / "out"), model, tmp_path / "meant").values())) > 3


@pytest.mark.parametrize("case", STOCK_LOADER)
def test_stock_transformers_runs_the_checkpoint_there(quantize, tmp_path, case):
    family, options = STOCK_LOADER[case]
    (model := quantize(family, {"dtype": torch.float32}, **options)).save_pretrained(tmp_path / "out")
    found = open_all("transformers", {case: (tmp_path / "out", "auto")}, device_map="auto", use_kernels=False)[case]
    assert found["problems"] == []
    assert gap(found["logits"], model(input_ids=IDS).logits.detach()) < 0.05


def train(model, folder, **more):
    arguments = TrainingArguments(folder, max_steps=8, learning_rate=0.01, report_to=[], disable_tqdm=True)
    Trainer(model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}], **more).train()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_adapter_learns_on_packed_layers(on_device, device, tmp_path, family):
    on_device(family).save_pretrained(tmp_path / "out")
    model, ids = hf_mixq.load(tmp_path / "out", device_map=str(device)), IDS.to(device)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    before = model(ids, labels=ids).loss.item()
    train(model, tmp_path / "run")
    assert model.eval()(ids, labels=ids).loss < before - 0.05


def test_the_callbacks_statistics_give_a_plan(source, on_device, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source("llama"), dtype=torch.float32, use_kernels=False)
    train(model, tmp_path / "run", callbacks=[hf_mixq.SensitivityCallback(tmp_path / "statistics.safetensors")])
    packed = on_device("llama", sensitivity=tmp_path / "statistics.safetensors")
    assert len(packed.hf_quantizer.outcome.summary["histogram"]) > 1
