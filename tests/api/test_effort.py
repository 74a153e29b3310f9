import json
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import hf_mixq
from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.api.compare import compare
from hf_mixq.hf.nn.grouped import GroupedLinear, Routes
from hf_mixq.spec.command import quantize_command
from hf_mixq.spec.resolving import resolve
from hf_mixq.spec.settings import EFFORTS
from hf_mixq.stages.rounding import linear, refine
from hf_mixq.utils import snapshots
from tests import tiny
from tests.quality import kl

IDS = torch.arange(5, 45)[None]
LOW = {"effort": "best", "target_bpw": 2.7, "evaluate": True, "eval_samples": 6}
NOISE = torch.randint(
    3, tiny.VOCABULARY, (24, 64), generator=torch.Generator().manual_seed(1)
)  # as a tiny model writes
HELD_OUT = {"eval_dataset": NOISE, "eval_samples": 24, "seq_len": 64}


@pytest.mark.parametrize(
    ("options", "rounding", "samples", "written"),
    [
        ({}, "gptq", 128, 0),
        ({"effort": "fast"}, "imatrix", 16, 0),
        ({"effort": "Best"}, "gptq", 768, 0),
        ({"effort": "best", "max_samples": 200}, "gptq", 200, 0),
        ({"effort": "best", "dataset": ["a"], "num_samples": 32}, "gptq", 32, 160),
        ({"effort": "best", "dataset": ["a"], "written_samples": 0}, "gptq", 128, 0),
        ({"effort": "fast", "rounding": "gptq", "num_samples": 128}, "gptq", 128, 0),
    ],
)
def test_effort_sets_what_the_user_left_alone(options, rounding, samples, written):
    config = MixedQuantConfig(**options)
    settings = resolve(config)
    found = settings.rounding.method, settings.calibration.num_samples, settings.calibration.written_samples
    assert found == (rounding, samples, written)
    assert settings.given.keys() == {"target_bpw", *options}
    assert MixedQuantConfig.from_dict(json.loads(config.to_json_string(use_diff=False))) == config


def test_effort_can_be_set_later_and_stands_in_the_command():
    config = MixedQuantConfig(effort="best")
    config.effort = "fast"
    assert (resolve(config).rounding.method, resolve(config).calibration.num_samples) == ("imatrix", 16)
    assert quantize_command("m", None, resolve(config).given).endswith("--effort fast")
    with pytest.raises(MixqError, match="'best'"):
        MixedQuantConfig(effort="bset")


@torch.no_grad()
def kl_of_saved(model, folder, source):
    """On the text that the run was evaluated on."""
    model.save_pretrained(folder)
    return compare([str(folder)], str(source), resolve(MixedQuantConfig(**HELD_OUT)))["checkpoints"][0]["quality"]


@pytest.mark.parametrize(
    ("family", "runtime"),
    [("llama", "vllm"), ("gpt2", "hf-mixq"), ("gemma4", "transformers"), ("qwen3_moe", "vllm"), ("llama_tied", "mlx")],
)
def test_refining_lowers_the_kl_and_the_saved_model_has_it(quantize, source, tmp_path, monkeypatch, family, runtime):
    options = LOW | HELD_OUT | {"runtime": runtime, "num_samples": 32, "written_samples": 0}
    monkeypatch.setitem(EFFORTS, "best", replace(EFFORTS["best"], samples_a_refining=1))
    refined = quantize(family, **options)
    assert kl_of_saved(refined, tmp_path, source(family))["mean_kl_divergence"] == pytest.approx(kl(refined), rel=0.01)
    monkeypatch.setattr(sys.modules["hf_mixq.stages.refine"], "refine", lambda *_: False)
    plain = quantize(family, **options)
    assert kl(refined) < kl(plain)
    for (name, one), (_, other) in zip(refined.named_buffers(), plain.named_buffers(), strict=True):
        assert one.equal(other) or not name.endswith(("qweight", "qzeros", "trits"))
        if ".experts.0." in name and name.endswith("scales"):
            assert not one.equal(other)


def test_factors_on_the_experts_outputs_act_as_factors_on_their_rows():
    torch.manual_seed(0)
    weight, bias, growth, rows = torch.randn(3, 8, 16), torch.randn(3, 8), torch.randn(3, 8) / 10, torch.randn(10, 16)
    routes = Routes.of(torch.randint(3, (5, 2)), 3)
    module = GroupedLinear(weight, bias)
    scaled = refine._with_scaled_rows(growth, module, (rows, routes), module(rows, routes))
    torch.testing.assert_close(scaled, GroupedLinear(weight * (1 + growth[..., None]), bias)(rows, routes))


@pytest.mark.parametrize(("bpw", "texts"), [(3.9, 1), (4.5, 0)])
def test_text_to_refine_on_is_written_only_under_four_bits(quantize, tmp_path, bpw, texts):
    quantize("llama", effort="best", target_bpw=bpw, written_samples=0, cache_dir=tmp_path)
    assert len(list(tmp_path.glob("texts/*"))) == texts


def test_a_refinement_that_harms_is_dropped(quantize, monkeypatch, capsys):
    found = []
    for rate in (0.0, 10.0):
        monkeypatch.setattr(refine, "LEARNING_RATE", rate)
        found.append(quantize("llama", **LOW | {"written_samples": 0}).state_dict())
    assert all(tensor.equal(found[1][key]) for key, tensor in found[0].items())
    assert "Refining did not lower the KL" in capsys.readouterr().err


def test_a_gain_that_storing_the_scales_erases_is_not_kept(quantize, monkeypatch, capsys):
    monkeypatch.setattr(refine, "LEARNING_RATE", 1e-4)  # far below a step of MLX's scales
    monkeypatch.setattr(refine, "VECTOR_BOOST", 0)
    quantize("llama", **LOW | {"written_samples": 0, "runtime": "mlx", "evaluate": False, "target_bpw": 3.5})
    assert "Refining did not lower the KL" in capsys.readouterr().err


def test_a_killed_refinement_goes_on_to_the_same_weights(quantize, monkeypatch, tmp_path):
    def interrupted(*given, real=refine.resumable_steps):
        for number in real(*given):
            if steps == [1, 2]:
                steps.append("killed")
                raise KeyboardInterrupt
            yield number
            steps.append(number + 1)

    options, steps = LOW | {"written_samples": 0, "evaluate": False, "num_samples": 16, "seq_len": 32}, []
    monkeypatch.setattr(sys.modules["hf_mixq.stages.refine"], "refine", lambda *given: refine.refine(*given) or True)
    straight = quantize("llama", **options).state_dict()
    monkeypatch.setattr(snapshots, "WORK_TO_SAVING", 0)
    monkeypatch.setattr(refine, "resumable_steps", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize("llama", cache_dir=tmp_path, **options)
    resumed = quantize("llama", cache_dir=tmp_path, **options).state_dict()
    assert steps == [1, 2, "killed", 3, 4]
    assert all(tensor.equal(resumed[key]) for key, tensor in straight.items())


def test_an_offloaded_model_gets_the_same_norms_and_leaves_its_source_alone(quantize, source, tmp_path, monkeypatch):
    # An offloaded model writes shorter pieces, so both get the same text here.
    fresh = list(torch.randint(300, (24, 64), generator=torch.Generator().manual_seed(0)))
    monkeypatch.setattr(sys.modules["hf_mixq.api.pipeline"], "refining_samples", lambda *_: fresh)
    before = (source("llama") / "model.safetensors").read_bytes()
    disk = {"device_map": "auto", "max_memory": {"cpu": 1}, "offload_folder": tmp_path / "offload"}
    for name, load in (("memory", {}), ("disk", disk)):
        model = quantize("llama", load=load, **LOW | {"written_samples": 0, "evaluate": False})
        model.save_pretrained(tmp_path / name)
    held, offloaded = (load_file(tmp_path / name / "model.safetensors") for name in ("memory", "disk"))
    assert all(tensor.equal(offloaded[key]) for key, tensor in held.items())
    assert (source("llama") / "model.safetensors").read_bytes() == before
    assert not held["model.norm.weight"].equal(load_file(source("llama") / "model.safetensors")["model.norm.weight"])
    torch.testing.assert_close(model(IDS).logits, hf_mixq.load(tmp_path / "disk", dtype="auto")(IDS).logits)


def test_the_best_effort_alone_counts_a_datasets_sample_thrice(quantize, monkeypatch):
    def first_pairs(**options):
        """What the first layers are rounded on, from the lightest sample to the heaviest."""
        stages.clear()
        quantize("llama", dataset=NOISE, num_samples=2, seq_len=64, batch_size=1, scale_channels=False, **options)
        pairs = sorted(stages[0], key=lambda pair: pair.scales.max())
        return [pair.scales.max().item() ** 2 for pair in pairs], [pair.exact for pair in pairs]

    def moments(weight, pairs, group, real=linear._moments):
        stages.append(list(pairs))
        return real(weight, stages[-1], group)

    stages = []
    monkeypatch.setattr(linear, "_moments", moments)
    weights, inputs = first_pairs(effort="best", written_samples=2)
    assert weights == pytest.approx([0.5, 0.5, 1.5, 1.5])
    weights, given = first_pairs(effort="best", written_samples=0)
    assert weights == [1, 1]
    assert inputs[2].isclose(given[0]).all(-1).float().mean() > 0.5  # but for swapped tokens
    assert first_pairs(written_samples=2)[0] == [1, 1, 1, 1]


def test_the_best_effort_writes_five_times_the_text_again(quantize, tmp_path):
    quantize("llama", effort="best", num_samples=2, dataset=tiny.texts()).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "imatrix_report.json").read_text())["collection"]["processed_samples"] == 12
