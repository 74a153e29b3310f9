"""The converter stores one matrix of each kind, and the file that we make is the same as if it had stored all."""

import pytest
import torch

from hf_mixq.formats.gguf import bundled, converter, template, thinning
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.hf import isolation
from tests import gguf_families, tiny

OPTIONS = {"bits": "Q8_0"}
IN_EVERY_RUN = ("llama3", "mixtral", "qwen3_5_moe", "granitemoe", "deepseek_v3")


@pytest.fixture
def thin_run(quantize, tmp_path, monkeypatch):
    """Checks that a thin GGUF gives the file that a whole one does. Returns the thin one's names and shapes."""

    def saved(folder, name, **options):
        quantize(folder, cache_dir=tmp_path / f"{name}-cache", **OPTIONS | options).save_pretrained(tmp_path / name)
        return next((tmp_path / name).glob("*-mixq-*.gguf")).read_bytes()

    def run(folder, **options):
        with monkeypatch.context() as patch:
            patch.setattr(converter, "_kept", lambda *_: ".")
            whole = saved(folder, "whole", **options)
        monkeypatch.setattr(thinning, "LEAST_WEIGHTS", 0)
        assert saved(folder, "thin", **options) == whole
        files = map(GgufModel.open, (tmp_path / "thin-cache/gguf").glob("*.gguf"))
        return {name: tensor.shape for file in files for name, tensor in file.tensors.items()}

    return run


def deeper(family, folder, fill=tiny.randomized):
    config = gguf_families.FAMILIES[family][1]()
    if family in ("llama3", "mixtral", "granitemoe", "deepseek_v3"):
        config.num_hidden_layers = 3
    return gguf_families.build(family, folder, lambda: config, fill)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.llama_cpp] * (name not in IN_EVERY_RUN)) for name in gguf_families.FAMILIES],
)
def test_a_thin_file_gives_the_same_result(thin_run, tmp_path, family):
    stored = thin_run(deeper(family, tmp_path / family))
    if family in IN_EVERY_RUN:
        assert not [name for name in stored if name.startswith("blk.2.") and ("attn_output" in name or "exps" in name)]
        assert all(shape[0] == 1 for name, shape in stored.items() if "exps" in name)


def test_layers_that_stay_float_come_from_the_model(thin_run, tmp_path):
    stored = thin_run(
        deeper("mixtral", tmp_path / "mixtral"), modules_to_not_convert=["layers.1.*.q_proj", "layers.2.*.experts"]
    )
    assert "blk.1.attn_q.weight" not in stored


@pytest.mark.parametrize("fault", ["dead rows", "equal layers", "zero layer"])
def test_a_first_block_that_fits_several_placements_is_no_guide(thin_run, tmp_path, fault):
    @torch.no_grad()
    def fill(model):
        attention = tiny.randomized(model).model.layers[0].self_attn
        if fault == "dead rows":
            attention.q_proj.weight[:8] = 0
        else:
            mlp = model.model.layers[0].mlp
            mlp.up_proj.weight.copy_(mlp.gate_proj.weight * (fault == "equal layers"))
        return model

    stored = thin_run(deeper("llama3", tmp_path / "llama3", fill))
    assert ("blk.2.attn_q.weight" if fault == "dead rows" else "blk.2.ffn_up.weight") in stored
    assert "blk.2.attn_v.weight" not in stored


def test_a_block_that_the_converter_treats_otherwise_is_stored(thin_run, tmp_path, monkeypatch):
    def main(*arguments, real=bundled.main):
        import gguf

        add = gguf.GGUFWriter.add_tensor
        reverse = lambda name, data: data[::-1] if name == "blk.1.ffn_up.weight" else data  # noqa: E731
        gguf.GGUFWriter.add_tensor = lambda own, name, data, **more: add(own, name, reverse(name, data), **more)
        real(*arguments)

    monkeypatch.setattr(bundled, "main", main)
    stored = thin_run(deeper("llama3", tmp_path / "llama3"))
    assert "blk.1.ffn_up.weight" in stored and "blk.2.ffn_up.weight" not in stored


def test_a_converter_in_a_process_of_its_own_is_thinned_too(quantize, tmp_path, monkeypatch):
    config = gguf_families.FAMILIES["llama3"][1]()
    config.intermediate_size = thinning.LEAST_WEIGHTS // config.hidden_size
    monkeypatch.setattr(isolation, "CAN_FORK", False)
    quantize(gguf_families.build("llama3", tmp_path / "wide", lambda: config), cache_dir=tmp_path, **OPTIONS)
    stored = GgufModel.open(next(tmp_path.glob("gguf/*.gguf"))).tensors
    assert "blk.0.ffn_up.weight" in stored and "blk.1.ffn_up.weight" not in stored


def test_a_family_matches_once(cli, tmp_path, monkeypatch):
    calls, real = [], template.match_gguf
    monkeypatch.setattr(template, "match_gguf", lambda *given: calls.append(given) or real(*given))
    words = ["--preset", "Q4_0,Q5_0,Q8_0", "--num-samples", 2, "--seq-len", 32, "--no-eval", "-o", tmp_path / "out"]
    assert (cli("quantize", deeper("llama3", tmp_path / "llama3"), *words)[0], len(calls)) == (0, 1)
