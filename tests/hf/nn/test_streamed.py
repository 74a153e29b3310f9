"""Experts that are too many to copy whole come to the device a few at a time, and the result stays the same."""

import pytest
import torch

from hf_mixq.hf.model import experts
from hf_mixq.hf.nn.moe import GroupedExperts
from hf_mixq.hf.nn.streamed import StreamedLinear
from hf_mixq.hf.sources import streaming
from hf_mixq.stages.rounding import moe, results
from tests import tiny
from tests.api.test_large_models import offloaded, weights_of
from tests.hf.sources.test_files import fp8_pair
from tests.quality import kl

JUDGED = {"evaluate": True, "eval_samples": 2}


@pytest.fixture
def stream(monkeypatch):
    """Calling it has all experts streamed from then on. It returns a list of how many each read took."""

    def start():
        taken, real = [], StreamedLinear.take
        monkeypatch.setattr(experts, "_MOST_HOST_BYTES", 0)
        monkeypatch.setattr("hf_mixq.hf.model.offload._MOST_WHOLE_BYTES", 0)
        monkeypatch.setattr(results, "_FILE_BYTES", 1)
        monkeypatch.setattr(StreamedLinear, "take", lambda own, some: taken.append(len(some)) or real(own, some))
        return taken

    return start


@pytest.mark.filterwarnings("ignore:vllm loads no")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", JUDGED),
        ("mixtral", {"modules_to_not_convert": ["layers.0.*.experts"]}),
        ("deepseek_v3", {"effort": "best", "written_samples": 0, "target_bpw": 3.5, "dataset": tiny.texts(80)}),
        ("granitemoe", {"rounding": "imatrix"}),
        ("qwen3_moe", {"preset": "NVFP4"}),
        ("gpt_oss", {"runtime": "hf-mixq"}),
        ("llama4", {"runtime": "hf-mixq"}),
    ],
)
def test_streaming_changes_no_byte(quantize, stream, tmp_path, family, options):
    # Llama 4's own code fails if its embedding is offloaded.
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    load = {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path / "offload"}
    whole = quantize(family, load, cache_dir=tmp_path / "a", **options)
    taken = stream()
    streamed = quantize(family, load, cache_dir=tmp_path / "b", **options)
    for name, model in (("whole", whole), ("streamed", streamed)):
        model.save_pretrained(tmp_path / name)
    assert taken and weights_of(tmp_path / "streamed") == weights_of(tmp_path / "whole")
    summaries = [model.hf_quantizer.outcome.summary for model in (whole, streamed)]
    assert summaries[0]["uniform"] == summaries[1]["uniform"] and summaries[0]["quality"] == summaries[1]["quality"]


@pytest.mark.parametrize("is_fp8", [False, True])
def test_offloaded_experts_are_never_joined_nor_copied_to_the_disk(
    quantize, source, stream, tmp_path, monkeypatch, is_fp8
):
    folder = fp8_pair(source("mixtral"), tmp_path, "block")[0] if is_fp8 else source("mixtral")
    resident = quantize(folder, cache_dir=tmp_path / "a")
    stream()
    monkeypatch.setattr(
        streaming,
        "_decoded",
        lambda load, key, dtype, real=streaming._decoded: 1 / 0 if "experts" in key else real(load, key, dtype),
    )
    model = quantize(folder, offloaded(tmp_path), cache_dir=tmp_path / "b")
    assert not list(tmp_path.glob("offload/*experts*"))
    for name, one in (("resident", resident), ("streamed", model)):
        one.save_pretrained(tmp_path / name)
    assert weights_of(tmp_path / "streamed") == weights_of(tmp_path / "resident")
    assert model.hf_quantizer.outcome.summary["base_weights"] == resident.hf_quantizer.outcome.summary["base_weights"]


def test_running_out_of_memory_late_shrinks_the_chunk(quantize, tmp_path, monkeypatch):
    expected = kl(quantize("qwen3_moe", **JUDGED))
    chunks, real = [], moe.calibrate_asymmetrically

    def within_memory(weight, *others):
        chunks.append(len(weight))
        if len(chunks) > 2 and len(weight) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(weight, *others)

    monkeypatch.setattr(moe, "calibrate_asymmetrically", within_memory)
    assert kl(quantize("qwen3_moe", **JUDGED, cache_dir=tmp_path)) == pytest.approx(expected, rel=0.2)
    assert chunks[:6] == [4, 4, 4, 2, 1, 1]


def test_a_shared_expert_is_reached_without_running_the_routed_ones(quantize, tmp_path, monkeypatch):
    calls, real = [], GroupedExperts.outputs
    monkeypatch.setattr(GroupedExperts, "outputs", lambda *given: calls.append(name) or real(*given))
    for name in ("bypassed", "run"):
        quantize("deepseek_v3", cache_dir=tmp_path / f"{name}-cache", batch_size=1).save_pretrained(tmp_path / name)
        monkeypatch.setattr("hf_mixq.hf.model.tracing._with_bypass", lambda stages, *_: stages)
    assert weights_of(tmp_path / "bypassed") == weights_of(tmp_path / "run")
    assert calls.count("bypassed") < 0.6 * calls.count("run")
