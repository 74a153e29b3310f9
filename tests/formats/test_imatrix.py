"""Importance matrices to and from the files of llama.cpp and oMLX."""

import functools
import io
import json
import random
import zipfile
from collections import defaultdict

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_mixq import MixqError
from hf_mixq.cli import main
from hf_mixq.formats.gguf import imatrix as imatrix_io
from hf_mixq.formats.gguf.imatrix import import_imatrix, read_entries
from hf_mixq.hf.model.auto import empty_model
from hf_mixq.hf.model.structure import find_structure
from tests import tiny
from tests.llama_cpp import MLP, run, write_gguf_model

LENGTH, CHUNKS = 128, 3
TEXT = " ".join(tiny.texts())
BLOCK = "model.layers.0"
Q, UP, DOWN = f"{BLOCK}.self_attn.q_proj", f"{BLOCK}.mlp.up_proj", f"{BLOCK}.mlp.down_proj"
FIXED = {"bits": 4, "group_sizes": 32, "target_bpw": 5, "rounding": "imatrix"}


def rows():
    """The rows that llama-imatrix makes of TEXT: even chunks, each with the BOS in place of its first token."""
    chunks = tiny.tokenizer()(TEXT, return_tensors="pt")["input_ids"][0, : CHUNKS * LENGTH].view(CHUNKS, LENGTH)
    chunks[:, 0] = tiny.TOKENS["bos_token_id"]
    return chunks


def structure(family):
    return find_structure(empty_model(tiny.CONFIGS[family]()))


def imported(path, family):
    return import_imatrix(path, structure(family), tiny.CONFIGS[family]().model_type)


@pytest.fixture(scope="module")
def ours(source, tmp_path_factory):
    """ours(family): the file that `hf-mixq imatrix` writes."""
    root = tmp_path_factory.mktemp("imatrix")
    (root / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in rows().tolist()))

    @functools.cache
    def write(family):
        options = ["--dataset", root / "rows.jsonl", "--num-samples", CHUNKS, "--seq-len", LENGTH, "--dtype", "float32"]
        command = ["imatrix", source(family), "-o", root / f"{family}.gguf", "--cache-dir", root / "cache", *options]
        assert main(list(map(str, command))) == 0
        return root / f"{family}.gguf"

    return write


@torch.no_grad()
def plain_pass(folder):
    """Each layer's inputs in an ordinary forward pass."""
    model, inputs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}

    def dense(name, _, args):
        inputs[name] = args[0].flatten(0, -2)

    def experts(name, module, args):
        for index, weight in enumerate(module.gate_up_proj):
            chosen = args[0][(args[1] == index).any(-1)]
            gate, up = (chosen @ weight.T).chunk(2, -1)
            for projection, x in zip(MLP, (chosen, chosen, module.act_fn(gate) * up), strict=True):
                inputs[f"{name}.{index}.{projection}"] = x

    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
            module.register_forward_pre_hook(functools.partial(experts if name.endswith(".experts") else dense, name))
    model(rows())
    return inputs


def write_npz(path, entries):
    arrays = {}
    for name, (squares, counts) in entries.items():
        arrays |= {f"{name}.in_sum2": np.asarray(squares, np.float32), f"{name}.counts": np.asarray(counts)}
    np.savez_compressed(path, **arrays)
    return path


def even_entries(family):
    """An oMLX imatrix's entries, with every column equally important."""
    entries = {}
    for layer in structure(family).layers:
        if layer.expert_group:
            name = f"{layer.expert_group.replace('.experts', '.switch_mlp')}.{layer.name.rpartition('.')[2]}"
            entries[name] = (np.ones((4, layer.columns)), [100] * 4)
        elif layer.block is not None:
            entries[layer.name] = (np.ones(layer.columns), [100])
    return entries


def report_of(model, folder):
    model.save_pretrained(folder)
    return json.loads((folder / "imatrix_report.json").read_text())


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe", "mixtral", "granitemoe"])
def test_a_gguf_round_trip_gives_the_sums_of_a_plain_forward_pass(ours, source, family):
    found, inputs = imported(ours(family), family), plain_pass(source(family))
    assert found.mismatched == []
    assert len(inputs) >= 8
    for name, x in inputs.items():
        assert found.counts.get(name, 0) == len(x), name
        if len(x):
            torch.testing.assert_close(found.importance[name], x.square().sum(0), rtol=1e-3, atol=1e-4)


def test_the_file_has_llama_cpp_s_names_and_fields(ours):
    reader = gguf.GGUFReader(ours("qwen3_moe"))
    shapes = {tensor.name: tensor.data.shape for tensor in reader.tensors}
    assert shapes["blk.1.attn_output.weight.in_sum2"] == (1, 64)
    assert shapes["blk.1.ffn_down_exps.weight.in_sum2"] == (4, 64)
    assert shapes["blk.1.ffn_down_exps.weight.counts"] == (4, 1)
    keys = ("general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size")
    assert [reader.fields[key].contents() for key in keys] == ["imatrix", ["rows.jsonl"], CHUNKS, LENGTH]


@pytest.mark.parametrize("family", [family for family in tiny.CONFIGS if family != "llama_tied"])
def test_every_layer_of_a_block_has_a_gguf_name_of_its_own(family):
    found = structure(family)
    names = imatrix_io.gguf_names(found, tiny.CONFIGS[family]().model_type)
    wanted = {imatrix_io._shared_name(layer)[0] for layer in found.layers if layer.block is not None}
    assert wanted - names.keys() == set()
    assert len(set(names.values())) == len(names)


def test_the_command_does_not_replace_a_file(cli, source, tmp_path):
    (path := tmp_path / "imatrix.gguf").write_text("mine")
    status, _, err = cli("imatrix", source("llama"), "-o", path)
    assert (status, path.read_text()) == (1, "mine")
    assert "--overwrite" in err


def test_rounding_with_our_file_equals_rounding_with_our_measurement(ours, quantize, tmp_path):
    load = {"dtype": torch.float32}
    measured = quantize("llama", load, dataset=rows().tolist(), num_samples=CHUNKS, seq_len=LENGTH, **FIXED)
    from_file = quantize("llama", load, imatrix=ours("llama"), **FIXED)
    torch.testing.assert_close(from_file.state_dict(), measured.state_dict(), rtol=0, atol=0)
    report = report_of(from_file, tmp_path / "out")
    assert (report["imported_from"], len(report["applied"])) == ("llama.gguf", 14)
    assert report["missing"] == report["mismatched"] == []
    assert report["collection"]["coverage_sufficient"]


def test_an_npz_steers_the_rounding(quantize, source, tmp_path):
    weight = AutoModelForCausalLM.from_pretrained(source("llama"), dtype=torch.float32).get_submodule(DOWN).weight

    def error_of_favoured_columns(favour):
        entries = even_entries("llama")
        entries[DOWN][0][::32] = favour
        model = quantize(
            "llama", {"dtype": torch.float32}, imatrix=write_npz(tmp_path / f"{favour}.npz", entries), **FIXED
        )
        with torch.no_grad():
            return (model.get_submodule(DOWN)(torch.eye(128)).T - weight)[:, ::32].square().mean()

    assert error_of_favoured_columns(1000) < 0.3 * error_of_favoured_columns(1)


def test_omlx_s_names_for_experts_and_for_multimodal_models(tmp_path):
    squares = np.arange(4 * 64).reshape(4, 64)
    entries = {f"language_model.{BLOCK}.mlp.switch_mlp.up_proj": (squares, [5, 0, 7, 9])}
    found = imported(write_npz(tmp_path / "oq.npz", entries), "qwen3_5_moe_vision")
    expert_group = "model.language_model.layers.0.mlp.experts"
    assert found.counts == {
        f"{expert_group}.0.up_proj": 5,
        f"{expert_group}.2.up_proj": 7,
        f"{expert_group}.3.up_proj": 9,
    }
    assert found.importance[f"{expert_group}.2.up_proj"].tolist() == list(range(128, 192))


def test_the_report_lists_missing_and_mismatched_layers(quantize, tmp_path):
    entries = even_entries("llama")
    del entries[Q]
    entries[UP] = (np.ones(64), [0])
    entries[DOWN] = (np.ones(96), [100])
    report = report_of(quantize("llama", imatrix=write_npz(tmp_path / "oq.npz", entries), **FIXED), tmp_path / "out")
    assert (report["missing"], report["mismatched"], len(report["applied"])) == ([Q, UP], [DOWN], 11)
    assert not report["collection"]["coverage_sufficient"]


def test_the_report_lists_an_expert_that_the_file_never_saw(quantize, tmp_path):
    entries = even_entries("qwen3_moe")
    for projection in MLP:
        entries[f"{BLOCK}.mlp.switch_mlp.{projection}"][1][2] = 0
    model = quantize("qwen3_moe", imatrix=write_npz(tmp_path / "oq.npz", entries), **FIXED)
    report = report_of(model, tmp_path / "out")
    assert report["missing"] == [f"{BLOCK}.mlp.experts.2.{projection}" for projection in MLP]
    assert report["zero_count_experts"] == 1
    assert not report["collection"]["coverage_sufficient"]


@pytest.mark.parametrize("count", [2, 8])
def test_an_entry_for_another_number_of_experts_is_mismatched(tmp_path, count):
    entries = even_entries("qwen3_moe") | {f"{BLOCK}.mlp.switch_mlp.up_proj": (np.ones((count, 64)), [9] * count)}
    found = imported(write_npz(tmp_path / "oq.npz", entries), "qwen3_moe")
    assert found.mismatched == [f"{BLOCK}.mlp.experts.{index}.up_proj" for index in range(4)]


@pytest.mark.parametrize(
    ("entries", "why"),
    [
        ({"encoder.fc": (np.ones(64), [1])}, "is for another model"),
        ({Q: (np.ones(96), [1])}, "is for another model"),
        ({}, "is no imatrix"),
        ({Q: (-np.ones(64), [1])}, "negative or non-finite"),
        ({Q: (np.full(64, np.nan), [1])}, "negative or non-finite"),
        ({Q: (np.ones(64), [-1])}, "negative or non-finite"),
        ({Q: (np.ones(64), [np.inf])}, "negative or non-finite"),
        ({Q: (np.ones(64), [1, 2, 3])}, "damaged"),
        ({Q: (np.ones(64), np.array([{}], object))}, "damaged"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, entries, why):
    with pytest.raises(MixqError, match=why):
        imported(write_npz(tmp_path / "oq.npz", entries), "llama")


def test_a_file_of_another_kind_is_refused(tmp_path):
    with pytest.raises(MixqError, match="not there"):
        read_entries(path := tmp_path / "imatrix.dat")
    path.write_bytes(b"\x0e\0\0\0\x13\0\0\0blk.0.attn_q.weight")
    with pytest.raises(MixqError, match="Convert an older"):
        read_entries(path)


def test_size_limits(ours, tmp_path, monkeypatch):
    path = write_npz(tmp_path / "oq.npz", {Q: (np.zeros(100_000), [1])})
    assert path.stat().st_size < 2000 < ours("llama").stat().st_size
    with monkeypatch.context() as patch:
        patch.setattr(imatrix_io, "MAX_TENSOR_FILE_BYTES", 2000)
        with pytest.raises(MixqError, match="over the limit"):
            read_entries(ours("llama"))
        with pytest.raises(MixqError, match="unpacks to over"):
            read_entries(path)
    monkeypatch.setattr(imatrix_io, "MOST_ENTRIES", 1)
    with pytest.raises(MixqError, match="1 entries"):
        read_entries(path)


def test_an_array_that_claims_more_than_it_holds(tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (2**45,)}
    )
    with zipfile.ZipFile(path := tmp_path / "oq.npz", "w") as archive:
        archive.writestr(f"{Q}.in_sum2.npy", header.getvalue())
    with pytest.raises(MixqError, match="damaged"):
        read_entries(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # damaged sizes overflow inside the gguf package
@pytest.mark.parametrize("kind", ["gguf", "npz"])
def test_damaged_files_give_our_error_or_usable_values(ours, tmp_path, kind):
    sound = ours("llama") if kind == "gguf" else write_npz(tmp_path / "oq.npz", even_entries("llama"))
    chance, layers, path = random.Random(0), structure("llama"), tmp_path / "damaged"
    columns, outcomes = {layer.name: layer.columns for layer in layers.layers}, defaultdict(int)
    for _ in range(120):
        data = bytearray(sound.read_bytes())
        at = chance.randrange(4, chance.choice([200, 2000, len(data)]))
        match chance.randrange(3):
            case 0:
                del data[at:]
            case 1:
                data[at] ^= 1 << chance.randrange(8)
            case _:
                data[at : at + 4] = b"\xff\xff\xff\x7f"
        path.write_bytes(data)
        try:
            found = import_imatrix(path, layers, "llama")
        except MixqError as error:
            assert str(path) in str(error)
            outcomes["refused"] += 1
            continue
        outcomes["read"] += 1
        for name, importance in found.importance.items():
            assert importance.shape == (columns[name],)
            assert importance.isfinite().all()
            assert importance.min() >= 0
    assert outcomes["refused"] > 40
    assert outcomes["read"] > 0


@pytest.fixture(scope="module", params=["llama", "mixtral"])
def their_imatrix(request, source, tmp_path_factory):
    """A family, its model as GGUF, and the imatrix that llama-imatrix measures on `rows()`."""
    root = tmp_path_factory.mktemp("llama-cpp")
    model = write_gguf_model(source(request.param), root / "model.gguf")
    (root / "text.txt").write_text(TEXT, "utf-8")
    sizes = ["-c", LENGTH, "-b", LENGTH, "--chunks", CHUNKS, "-t", 1]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    run("llama-imatrix", "-m", model, "-f", root / "text.txt", "-o", root / "theirs.gguf", *sizes, *exact)
    return request.param, model, root / "theirs.gguf"


@pytest.mark.llama_cpp
def test_llama_imatrix_measures_what_we_do(their_imatrix, ours):
    family, _, path = their_imatrix
    theirs, mine = read_entries(path), read_entries(ours(family))
    assert {name for name in theirs if "ffn_gate_inp" not in name} <= mine.keys()  # our routers stay float
    worst = 0.0
    for name in theirs.keys() & mine.keys():
        np.testing.assert_array_equal(mine[name][1], theirs[name][1], name)
        worst = max(worst, np.abs(mine[name][0] / theirs[name][0] - 1).max())
    print(f"{family}: largest relative difference {worst:.1e}")
    assert worst < 1e-3


@pytest.mark.llama_cpp
def test_we_round_with_llama_imatrix_s_file(their_imatrix, quantize, tmp_path):
    family, _, path = their_imatrix
    report = report_of(quantize(family, imatrix=path, **FIXED), tmp_path / "out")
    assert len(report["applied"]) == {"llama": 14, "mixtral": 32}[family]
    assert report["missing"] == report["mismatched"] == []


@pytest.mark.llama_cpp
def test_llama_quantize_rounds_with_our_file_as_with_its_own(their_imatrix, ours, tmp_path):
    family, model, path = their_imatrix

    def quantized(name, *options):
        run("llama-quantize", *options, "--pure", model, tmp_path / name, "Q4_0", 1)
        tensors = gguf.GGUFReader(tmp_path / name).tensors
        return np.concatenate(
            [
                tensor.data.ravel()
                for tensor in tensors
                if tensor.name.startswith("blk.") and tensor.tensor_type.name == "Q4_0"
            ]
        )

    with_theirs = quantized("theirs.gguf", "--imatrix", path)
    same = (quantized("ours.gguf", "--imatrix", ours(family)) == with_theirs).mean()
    without = (quantized("plain.gguf") == with_theirs).mean()
    print(f"{family}: {same:.2%} of the bytes are the same with our imatrix, {without:.2%} with none")
    assert same > 0.999
    assert without < 0.9
