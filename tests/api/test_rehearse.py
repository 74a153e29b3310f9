"""The rehearsal finds faults of saving and loading before anything is measured, and leaves no trace."""

import errno
import json
import os
import random
import signal

import pytest
import torch
import transformers as tf
from transformers import conversion_mapping

from hf_mixq import MixqError
from hf_mixq.api import pipeline
from hf_mixq.api import rehearsal as rehearse
from hf_mixq.formats import FORMATS
from hf_mixq.formats.auto_round import AutoRoundFormat
from hf_mixq.hf import isolation
from hf_mixq.hf.model.miniature import Cutting, NoMiniature, miniature
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.spec.names import RUNTIMES
from tests.llama_cpp import write_gguf_model
from tests.versions import needs

pytestmark = pytest.mark.usefixtures("rehearsing")


def test_a_wrong_file_is_refused_before_measuring(quantize, monkeypatch):
    monkeypatch.setattr(AutoRoundFormat, "has_gptq_zeros", False)  # the zero points are then all one too high
    monkeypatch.setattr(pipeline, "calibrate", None)
    with pytest.raises(MixqError, match=r"would not work.*stock Transformers: its logits are off"):
        quantize("llama", runtime="transformers", overrides={"layers": "4:32"}, target_bpw=9)


def test_without_a_small_copy_a_run_goes_on_only_if_no_other_loader_would_have_judged_it(quantize, monkeypatch):
    def fail(*_):
        raise NoMiniature("No small copy can be built")

    monkeypatch.setattr(rehearse, "miniature", fail)
    monkeypatch.setattr(FORMATS["mlx"], "loader", AutoRoundFormat.loader)  # stands for an installed mlx-lm
    with pytest.raises(MixqError, match="No small copy"):
        quantize("llama", runtime="mlx")
    assert quantize("llama", runtime="hf-mixq").is_quantized


def test_a_kind_of_layer_that_fails_stops_the_run_and_the_way_out_works(quantize, monkeypatch):
    def install(model, structure, packed, real=rehearse.install):
        for name in packed:
            if name.endswith("o_proj"):
                packed[name].parts["scales"].neg_()
        real(model, structure, packed)

    monkeypatch.setattr(rehearse, "install", install)
    with pytest.raises(MixqError, match=r"pass --skip self_attn\.o_proj \("):
        quantize("llama", runtime="hf-mixq")
    attention = (
        quantize("llama", runtime="hf-mixq", modules_to_not_convert="self_attn.o_proj").model.layers[0].self_attn
    )
    assert (hasattr(attention.q_proj, "qweight"), hasattr(attention.o_proj, "qweight")) == (True, False)


def test_a_gguf_run_rehearses_its_own_types(quantize, source, tmp_path, monkeypatch):
    def install(model, structure, packed, real=rehearse.install):
        for name, layer in packed.items():
            if name.endswith("down_proj"):
                layer.parts["blocks"].zero_()
        real(model, structure, packed)

    monkeypatch.setattr(rehearse, "install", install)
    with pytest.raises(MixqError, match=r"Packing: its logits are off.*--skip mlp\.down_proj \("):
        quantize("llama", format="gguf", base_gguf=write_gguf_model(source("llama"), tmp_path / "float.gguf"))


@pytest.mark.parametrize("family", ["gpt_oss", "llama4", "granitemoe", "gpt2"])
def test_the_reference_gets_the_rounded_weights_however_the_model_lays_them_out(quantize, family):
    """At 2 bits, a reference that kept its float weights would be far off."""
    model = quantize(family, runtime="hf-mixq", rounding="rtn", bits=2, target_bpw=9)
    assert model.hf_quantizer.outcome.summary["requirements"]["rehearsed_in"] == ["hf_mixq.load"]


@pytest.mark.parametrize("can_fork", [True, False])
def test_the_process_is_left_as_it_was(quantize, source, monkeypatch, can_fork):
    def state():
        table = conversion_mapping._checkpoint_conversion_mapping_cache
        switches = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
        return dict(table), torch.get_rng_state().tolist(), random.getstate(), switches

    def watched(*arguments, real=rehearse.rehearse):
        before, outcome = state(), real(*arguments)
        assert state() == before
        return outcome

    monkeypatch.setattr(isolation, "CAN_FORK", can_fork)
    monkeypatch.setattr(rehearse, "rehearse", watched)
    quantize("qwen3_moe")
    _, info = tf.AutoModelForCausalLM.from_pretrained(source("qwen3_moe"), output_loading_info=True)
    assert not any(info.values())


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3", "qwen3_5_moe", "gemma4_text", "jamba", "gpt2"])
def test_a_model_of_real_size_is_cut_down_to_one_with_every_kind_of_layer(model_type):
    config = tf.CONFIG_MAPPING[model_type]()
    opener = tf.AutoModelForImageTextToText if hasattr(config, "vision_config") else tf.AutoModelForCausalLM
    with torch.device("meta"):
        large = opener.from_config(config)
    small = miniature(large, structure := find_structure(large), Cutting())
    cut = find_structure(small)
    assert small.num_parameters() < 60e6 < large.num_parameters()
    assert set(map(cut.kind, cut.layers)) == set(map(structure.kind, structure.layers))


@needs("transformers", "5.27")
def test_gemma_3n_is_refused_where_the_stock_loader_would_break_its_mlps(quantize, rehearsing):
    plain = {"bits": 4, "group_sizes": 32, "target_bpw": 5, "rounding": "rtn"}
    with pytest.raises(MixqError, match=r'std_multiplier unset\. runtime="hf-mixq" works'):
        quantize("gemma3n", **plain)
    assert hasattr(quantize("gemma3n", runtime="hf-mixq", **plain).model.layers[0].mlp.up_proj, "qweight")


@pytest.mark.parametrize("fate", ["killed", "full disk"])
def test_a_rehearsal_that_dies_stops_the_run_with_its_true_cause(quantize, monkeypatch, fate):
    def die(*_):
        if fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("hf_mixq.api.rehearsal.write_checkpoint", die)
    with pytest.raises(MixqError, match=r"rehearsal.* stopped: .*(?i:kill|no space)"):
        quantize("llama")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_shipped_path_of_every_format(source, cli, tmp_path, format, family):
    """The command with nothing left out: rehearsal, calibration, evaluation, saving, and then `check`."""
    runtime = next(name for name, formats in RUNTIMES.items() if format in formats)
    words = [
        "--runtime",
        runtime,
        "--format",
        format,
        "--bpw",
        6,
        "--num-samples",
        4,
        "--seq-len",
        32,
        "--eval-samples",
        2,
    ]
    words += ["--base-gguf", write_gguf_model(source(family), tmp_path / "float.gguf")] if format == "gguf" else []
    status, printed, errors = cli("quantize", source(family), "-o", tmp_path / "out", "--json", *words)
    assert status == 0, errors
    summary, stock = json.loads(printed), {"vllm": ["stock Transformers"], "mlx": ["mlx-lm"]}.get(runtime, [])
    if (format, family) == ("compressed-tensors", "mixtral"):  # this plan's experts load only in vLLM
        assert "transformers" not in summary["requirements"]["runtimes"]
        stock = []
    assert summary["requirements"]["rehearsed_in"] == ([] if format == "gguf" else ["hf_mixq.load", *stock])
    assert summary["quality"]["mean_kl_divergence"] < 0.02
    assert cli("check", tmp_path / "out", "--no-run")[0] == 0


def test_a_card_names_no_rehearsal_in_a_loader_that_refuses_the_checkpoint(quantize, rehearsing):
    model = quantize("llama_tied", format="compressed-tensors", target_size="75kB", effort="fast")
    needs = model.hf_quantizer.outcome.summary["requirements"]
    assert "transformers" not in needs["runtimes"]
    assert needs["rehearsed_in"] == ["hf_mixq.load"]
