"""`hf-mixq export`. Each format's own tests put its exports through its real loader."""

import functools
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hf_mixq
from hf_mixq.api.export import export
from hf_mixq.formats import open_checkpoint
from hf_mixq.publish.provenance import read_summary
from hf_mixq.quant.scheme import FLOAT
from hf_mixq.quant.types.integer import Integer
from tests import tiny

TOKENS = torch.randint(3, tiny.VOCABULARY, (1, 24), generator=torch.Generator().manual_seed(0))
MIX = {"0.self_attn": "2:32", "0.mlp": "3:64", "1.self_attn": "8:64", "lm_head": "8:32"}
KINDS = {
    "dense": ("llama", {"overrides": MIX, "modules_to_not_convert": "1.mlp.down_proj"}),
    "moe": ("qwen3_moe", {"overrides": {"0.mlp.experts": "3:32", "1.mlp.experts": "8:64", "1.self_attn": "8:32"}}),
    "mixtral": ("mixtral", {"overrides": {"1.mlp.experts": "8:64"}}),
    "narrow_moe": ("qwen3_moe", {"overrides": {"1.mlp.experts": "8:64"}}),
    "five": ("llama", {"overrides": {"0.mlp.down_proj": "5:32"}}),
    "six": ("llama", {"overrides": {"0.mlp.down_proj": "6:32"}}),
    "asymmetric": ("llama", {"runtime": "transformers", "overrides": {"0.mlp.down_proj": "4:32:asym"}}),
    "unfusable": (
        "llama",
        {"runtime": "transformers", "overrides": {"q_proj": "8:64", "mlp": "4:32", "[kvo]_proj": "4:32"}},
    ),
    "native": ("llama", {"runtime": "hf-mixq"}),
}
EXPORTABLE = ("dense", "moe", "mixtral")
STOCK_LOADER = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoRoundConfig

results = {}
for folder in sys.argv[2:]:
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=AutoRoundConfig(), device_map="cpu", output_loading_info=True
    )
    with torch.no_grad():
        logits = model(torch.load(sys.argv[1])).logits.float()
    results[folder] = logits, {kind: sorted(map(str, keys)) for kind, keys in info.items() if keys}
assert "hf_mixq" not in sys.modules
torch.save(results, sys.argv[1])
"""


@pytest.fixture(scope="module")
def packed(quantize, tmp_path_factory):
    @functools.cache
    def build(kind):
        family, options = KINDS[kind]
        root = tmp_path_factory.mktemp(kind)
        shape = {"hidden_size": 128, "num_attention_heads": 4} if kind in ("moe", "mixtral") else {}
        source = tiny.build(family, root / family, torch.float16, **shape)
        model = quantize(source, target_bpw=9, bits=4, group_sizes=32, rounding="rtn", **options)
        model.save_pretrained(root / "packed")
        return root / "packed"

    return build


@pytest.fixture(scope="module")
def exported(packed):
    @functools.cache
    def build(kind):
        export(packed(kind), folder := packed(kind).with_name("gptq"), "gptq")
        return folder

    return build


@torch.no_grad()
def logits(folder):
    return hf_mixq.load(folder)(TOKENS).logits


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def weights(matrix):
    scales, zeros = matrix.params
    return (matrix.codes.float().unflatten(1, (scales.shape[1], -1)) - zeros[..., None]) * scales[..., None]


@pytest.mark.parametrize("kind", EXPORTABLE)
def test_the_weights_are_exactly_the_same(packed, exported, kind):
    before, after = open_checkpoint(packed(kind)), open_checkpoint(exported(kind))
    assert after.tensors.keys() == before.tensors.keys()
    assert {scheme.bits for scheme in after.model.schemes.values()} == {4, 8}
    for name, layer in before.model.layers.items():
        assert weights(after.model.layers[name].matrix()).equal(weights(layer.matrix())), name
    for key, tensor in before.tensors.items():
        if not key.endswith((".qweight", ".qzeros")):
            assert after.tensors[key].read().equal(tensor.read()), key
    torch.testing.assert_close(logits(exported(kind)), logits(packed(kind)), atol=0.02, rtol=0)


def test_the_rules_name_single_and_fused_layers(exported):
    stored = open_checkpoint(exported("dense")).format
    assert [stored.fields[key] for key in ("quant_method", "sym", "desc_act", "lm_head")] == ["gptq", True, False, True]
    for name, scheme in {
        "0.self_attn.k_proj": Integer(4, 32),
        "0.mlp.up_proj": Integer(4, 64),
        "0.mlp.gate_up_proj": Integer(4, 64),
        "1.self_attn.qkv_proj": Integer(8, 64),
        "1.mlp.down_proj": FLOAT,
    }.items():
        assert stored.scheme(f"model.layers.{name}") == scheme


def test_stock_transformers_gives_the_same_logits(packed, exported, tmp_path):
    # In another process, because auto-round changes how Transformers loads every later model with experts.
    torch.save(TOKENS, file := tmp_path / "tokens.pt")
    command = [sys.executable, "-c", f"import gc; gc.disable()\n{STOCK_LOADER}", file, *map(exported, EXPORTABLE)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    results = torch.load(file)
    for kind in EXPORTABLE:
        theirs, complaints = results[str(exported(kind))]
        ours = logits(packed(kind))
        assert complaints == {}, kind
        assert (theirs - ours).abs().max() < 0.01 * ours.abs().max(), kind


def test_the_command_leaves_its_source_alone_and_carries_the_other_files(cli, packed, tmp_path):
    before = contents(packed("dense"))
    status, out, _ = cli("export", packed("dense"), "--format", "gptq", "-o", tmp_path / "out", "--json")
    after = contents(tmp_path / "out")
    assert status == 0
    assert json.loads(out)["widened_layers"] == 7
    assert json.loads(out)["file_bytes"] == len(after["model.safetensors"])
    assert contents(packed("dense")) == before
    assert after.keys() == before.keys()
    assert {name for name in after if after[name] != before[name]} == {
        "config.json",
        "model.safetensors",
        "README.md",
        "quantization_report.json",
        "hf-mixq-files.json",
    }
    assert b"AutoRoundConfig()" in after["README.md"]


def test_float_layers_that_another_tool_names_by_pattern(packed, tmp_path):
    foreign = shutil.copytree(packed("dense"), tmp_path / "foreign")
    config = json.loads((foreign / "config.json").read_text())
    extra = config["quantization_config"]["extra_config"]
    extra[r".*1\.mlp\.down_proj"] = extra.pop("model.layers.1.mlp.down_proj")
    (foreign / "config.json").write_text(json.dumps(config))
    export(foreign, tmp_path / "out", "gptq")
    assert open_checkpoint(tmp_path / "out").format.scheme("model.layers.1.mlp.down_proj") == FLOAT


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("five", "can't hold the values of model.layers.0.mlp.down_proj (5-bit g32). Export it with --format compr"),
        ("six", "can't hold the values of model.layers.0.mlp.down_proj (6-bit g32)"),
        ("asymmetric", "can't hold the values of model.layers.0.mlp.down_proj (4-bit g32 asym)"),
        ("unfusable", "needs it to have the scheme of model.layers.0.self_attn.q_proj"),
        ("native", "can't hold the values of lm_head (4-bit g32 asym)"),
        ("narrow_moe", "vLLM ignores `dynamic`"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_and_nothing_is_left(cli, packed, tmp_path, kind, why):
    status, out, err = cli("export", packed(kind), "-o", tmp_path / "out")
    assert (status, out) == (1, "")
    assert why in err
    assert (tiny.contents(tmp_path), (tmp_path / "out").exists()) == ({}, False)


def test_an_export_is_not_exported_again(cli, exported, tmp_path):
    assert "in the gptq format already" in cli("export", exported("dense"), "-o", tmp_path / "out")[2]


def test_a_model_is_replaced_only_on_request_and_the_source_never(cli, packed, exported, tmp_path):
    other = shutil.copytree(packed("five"), tmp_path / "other")
    (other / "notes.txt").write_text("mine")
    before = contents(other)
    assert "already holds a model" in cli("export", packed("dense"), "-o", other)[2]
    (link := tmp_path / "link").symlink_to(other)
    assert "never overwritten" in cli("export", other, "-o", link, "--overwrite")[2]
    assert cli("export", packed("narrow_moe"), "-o", other, "--overwrite")[0] == 1
    assert contents(other) == before

    assert cli("export", packed("dense"), "-o", other, "--overwrite")[0] == 0
    assert contents(other) == contents(exported("dense")) | {"notes.txt": b"mine"}


def test_every_format_exports_to_every_other_that_holds_its_values(quantize, tmp_path):
    options = {"overrides": {"layers": "4:32"}, "modules_to_not_convert": ["embed_tokens", "lm_head"], "target_bpw": 9}
    folders = {"hf-mixq": tmp_path / "native"}
    quantize("llama", runtime="hf-mixq", rounding="rtn", **options).save_pretrained(folders["hf-mixq"])
    wanted = {name: one.matrix().dequantize() for name, one in open_checkpoint(folders["hf-mixq"]).model.layers.items()}
    for before, after in itertools.pairwise(["hf-mixq", "compressed-tensors", "gptq", "mlx"]):
        export(folders[before], folders.setdefault(after, tmp_path / after), after)
        found = open_checkpoint(folders[after]).model.layers
        assert found.keys() == wanted.keys()
        assert all(found[name].matrix().dequantize().equal(wanted[name]) for name in wanted)
    command = read_summary(folders["mlx"])["command"]
    assert command.startswith("hf-mixq quantize llama") and command.count("hf-mixq export") == 3


def test_a_released_checkpoint_exports(tmp_path):
    released = Path(__file__).parents[1] / "fixtures/0.2.0/dense"
    export(released, tmp_path / "out", "compressed-tensors")
    torch.testing.assert_close(logits(tmp_path / "out"), logits(released))


def test_an_architecture_that_transformers_lacks_exports_to_gptq(packed, exported, tmp_path):
    unknown = shutil.copytree(packed("dense"), tmp_path / "unknown")
    tiny.edit_json(unknown / "config.json", model_type="not_invented_yet")
    export(unknown, tmp_path / "out", "gptq")
    tiny.edit_json(tmp_path / "out/config.json", model_type="llama")
    assert logits(tmp_path / "out").equal(logits(exported("dense")))
