"""From one command to a repository: presets, names, a float GGUF as the source, and the front page."""

import json
import re
import shutil

import gguf
import pytest
import torch
from huggingface_hub import ModelCard

from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.api.problem import rules_for
from hf_mixq.cli import main
from hf_mixq.formats import open_checkpoint
from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.formats.gguf.presets import Shapes
from hf_mixq.publish.card import _quality
from hf_mixq.publish.provenance import read_summary
from hf_mixq.publish.quality import loses_to_uniform
from hf_mixq.spec import resolve
from tests import tiny
from tests.llama_cpp import tensors_of, write_gguf_model
from tests.versions import needs

pytestmark = pytest.mark.xdist_group("gguf repository")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
QUICK = ["--effort", "fast", "--num-samples", "2", "--seq-len", "32"]
PRESETS = ("Q3_K_M", "Q6_K")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    home = tmp_path_factory.mktemp("repository")
    base = write_gguf_model(tiny.build("llama", home / "llama", **WIDE), home / "llama-BF16.gguf", "BF16")
    words = [home / "llama", "--preset", "q3_k_m,Q6_K", "--base-gguf", base, "-o", home / "out", *QUICK]
    assert main(["quantize", *map(str, words), "--eval-samples", "2", "--cache-dir", str(home / "cache")]) == 0
    return home


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_gives_the_name_the_label_and_the_size(built, preset):
    file = GgufModel.open(built / f"out/{preset}/llama-mixq-{preset}.gguf")
    assert gguf.LlamaFileType(file.get("general.file_type")).name == f"MOSTLY_{preset}"
    assert 0.99 <= file.file_bytes / Shapes.of_file(GgufModel.open(built / "llama-BF16.gguf")).file_bytes(preset) <= 1


def test_reading_a_file_gives_the_values_that_the_gguf_package_decodes(built):
    model = open_checkpoint(built / "out/Q3_K_M").read()
    found = {f"{name}.weight": layer.matrix().dequantize() for name, layer in model.layers.items()}
    found |= {name: tensor.read().float() for name, tensor in model.floats.items()}
    stored = gguf.GGUFReader(built / "out/Q3_K_M/llama-mixq-Q3_K_M.gguf").tensors
    assert len(model.layers) == 16 and len(found) == len(stored)
    for tensor in stored:
        torch.testing.assert_close(found[tensor.name], torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))


def test_types_whose_kernels_overflow_are_candidates_only_if_named():
    rules = rules_for(resolve(MixedQuantConfig(preset="Q5_1")))
    assert {"Q4_1", "Q5_0", "Q5_1"} & set(map(str, rules.bits or rules.runtime.widths)) == {"Q5_0"}
    assert [*map(str, rules_for(resolve(MixedQuantConfig(bits="Q5_1"))).bits)] == ["Q5_1"]


def test_a_preset_a_type_or_the_format_chooses_the_runtime():
    for options in ({"preset": "q4_k"}, {"bits": "Q8_0"}, {"format": "gguf"}):
        assert resolve(MixedQuantConfig(**options)).candidates.runtime == "llama.cpp"
    assert MixedQuantConfig(preset=" q4_k").preset == "Q4_K_M"
    for options, message in [
        ({"preset": "Q4_K_X"}, "Did you mean"),
        ({"preset": "Q4_0,Q8_0"}, "names several"),
        ({"preset": "Q4_0", "runtime": "vllm"}, "Leave runtime and format out"),
        ({"preset": "Q4_0", "target_bpw": 4}, "only one"),
    ]:
        with pytest.raises(MixqError, match=message):
            MixedQuantConfig(**options)


def test_a_dry_run_estimates_a_presets_size_and_writes_nothing(built, cli, tmp_path):
    printed = cli(
        "quantize", built / "llama", "--preset", ",".join(PRESETS), "-o", tmp_path / "o", "--dry-run", "--json"
    )[1]
    sizes = {preset: next((built / "out" / preset).glob("*.gguf")).stat().st_size for preset in PRESETS}
    assert json.loads(printed)["file_bytes"] == pytest.approx(sizes, rel=0.03)
    assert not (tmp_path / "o").exists()


@needs("transformers", "5.27")
def test_a_float_gguf_is_a_source_and_other_budgets_name_no_false_type(built, cli, tmp_path):
    for budget, name in ((["--bits", "Q8_0"], r"8\.50bpw-Q8_0"), (["--bpw", "4.9"], r"4\.\d\dbpw")):
        status, _, errors = cli(
            "quantize", built / "llama-BF16.gguf", *budget, "-o", out := tmp_path / budget[1], *QUICK, "--no-eval"
        )
        assert status == 0, errors
        assert re.fullmatch(rf"llama-mixq-{name}\.gguf", (file := next(out.glob("*.gguf"))).name)
        floats = tensors_of(built / "llama-BF16.gguf")
        assert all((one - floats[key][1]).norm() < 0.2 * one.norm() for key, (_, one) in tensors_of(file).items())
    assert gguf.LlamaFileType(GgufModel.open(file).get("general.file_type")).name.startswith("MOSTLY_Q4")
    assert "hf-mixq quantize llama-BF16.gguf" in (card := (out / "README.md").read_text())
    assert "Quality was not measured" in card
    assert cli("eval", out, "--base", built / "llama-BF16.gguf", "--eval-samples", 2, "--seq-len", 32)[0] == 0
    assert "Quality was not measured" not in (card := (out / "README.md").read_text())
    assert "| Mean KL divergence |" in card


def test_the_front_page_lists_every_file_and_other_peoples(built, cli, hub, tmp_path):
    out, repository = shutil.copytree(built / "out", tmp_path / "out"), "me/llama-GGUF"
    theirs = write_gguf_model(built / "llama", tmp_path / "theirs_*Q4_0*.gguf", "Q4_0")
    assert cli("eval", out, theirs, "--base", built / "llama", "--eval-samples", 2, "--seq-len", 32)[0] == 0
    assert cli("push", out, repository)[0] == 0
    files, names = hub.files(repository), [f"llama-mixq-{preset}.gguf" for preset in PRESETS]
    assert {name for name in files if not name.startswith("reports/")} == {"README.md", "hf-mixq-files.json", *names}
    card = ModelCard(files["README.md"].decode())
    rows = card.text.partition("## Files")[2].partition("## Size")[0].strip().splitlines()[2:5]
    assert [
        f"({hub.url}/{repository}/resolve/main/{name})" in row for name, row in zip(names, rows[::2], strict=True)
    ] == [True] * 2
    assert "theirs&#95;&#42;Q4_0&#42;.gguf" in rows[1] and "other text" not in card.text
    assert ["too little text to judge" in row for row in rows].count(True) == 2
    assert all(link in files for link in re.findall(r"\]\((?:\S+/main/|(?!http))(\S+)\)", card.text))
    for command in (f"llama-server --hf-repo {repository} --hf-file llama-mixq-Q", f"hf.co/{repository}:Q", "lms get "):
        assert command in card.text


def test_a_size_that_is_pushed_later_joins_the_table(built, cli, hub):
    for preset in PRESETS:
        assert cli("push", built / "out" / preset, "me/llama-GGUF")[0] == 0
    card = hub.files("me/llama-GGUF")["README.md"].decode()
    assert [card.count(f"/resolve/main/llama-mixq-{preset}.gguf") for preset in PRESETS] == [1, 1]


@pytest.mark.parametrize(("added", "kl", "loses"), [(0, 0.09, True), (0, 0.1, False), (50, 0.05, False)])
def test_a_result_loses_to_a_uniform_one_that_is_better_and_no_larger(added, kl, loses):
    uniform = {"added_bytes": added, "quality": {"mean_kl_divergence": kl}}
    assert loses_to_uniform({"result_bytes": 1000, "quality": {"mean_kl_divergence": 0.1}, "uniform": uniform}) == loses


@pytest.mark.parametrize(("interval", "is_advised"), [([0.095, 0.105], True), ([0.07, 0.13], False)])
def test_a_card_advises_uniform_quantization_only_beyond_noise(built, interval, is_advised):
    summary = read_summary(built / "out" / PRESETS[0])
    summary["quality"] |= {"mean_kl_divergence": 0.1, "mean_kl_ci95": interval}
    uniform = {"scheme": "Q3_K", "method": "imatrix", "bpw": 3.4, "added_bytes": 0}
    summary["uniform"] = uniform | {"quality": summary["quality"] | {"mean_kl_divergence": 0.08}}
    text = _quality(summary)
    assert "Uniform quantization has a lower KL" in text
    assert ("take that" in text) == is_advised
