import json
import shutil

import pytest

from hf_mixq import MixqError
from hf_mixq.api.result import Result
from hf_mixq.cli import main
from hf_mixq.publish.front_page import write_pages
from hf_mixq.publish.provenance import read_summary
from tests import gguf_families

pytestmark = pytest.mark.xdist_group("front page")
QUICK = ["--num-samples", "2", "--seq-len", "32", "--eval-samples", "2", "--rounding", "rtn"]


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    home = tmp_path_factory.mktemp("front")
    words = [source("llama"), "--bpw", "4,5", "-o", home / "out", "--cache-dir", home / "cache", *QUICK]
    assert main(["quantize", *map(str, words)]) == 0
    return home / "out"


@pytest.mark.parametrize(
    ("tokens", "interval", "verdict"),
    [
        (264, [0.051, 0.053], "Measured on too little text to judge. "),
        (8000, [0.04, 0.06], ""),
        (8000, [0.051, 0.053], "Clear loss. "),
        (8000, [0.02, 0.03], "**Recommended**. Small loss. "),
    ],
)
def test_a_verdict_holds_for_the_whole_interval(built, tmp_path, tokens, interval, verdict):
    family = shutil.copytree(built, tmp_path / "out")
    report = json.loads((path := family / "4bpw/quantization_report.json").read_text())
    figures = {"tokens_compared": tokens, "mean_kl_ci95": interval, "mean_kl_divergence": sum(interval) / 2}
    report["summary"]["quality"] |= figures
    report["summary"]["uniform"] = None
    path.write_text(json.dumps(report))
    write_pages(family)
    assert f"| {verdict}[Report](4bpw/README.md) |" in (family / "README.md").read_text()


def test_the_page_names_an_unfinished_size_and_keeps_the_users_text(source, cli, tmp_path, monkeypatch):
    save = Result.save

    def failing(result, folder, overwrite):
        if folder.name == "5bpw":
            raise MixqError("No room.")
        save(result, folder, overwrite)

    words = ["quantize", source("llama"), "--bpw", "4,5", "-o", out := tmp_path / "out", *QUICK]
    with monkeypatch.context() as patch:
        patch.setattr(Result, "save", failing)
        assert cli(*words)[0] == 1
    text = (page := out / "README.md").read_text()
    assert "**Not finished: 5bpw.**" in text and "[4bpw](4bpw/)" in text
    page.write_text(f"Mine.\n\n{text}")
    assert cli(*words)[0] == 0
    text = page.read_text()
    assert text.startswith("Mine.") and "Not finished" not in text and "[5bpw](5bpw/)" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bpw", "4"], "needs --preset"),
        (["--preset", "Q4_K_M", "--no-eval"], "the evaluation"),
        (["--preset", "Q4_K_M"], "on the PATH"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused_before_the_work(source, cli, tmp_path, monkeypatch, flags, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, errors = cli("quantize", source("llama"), *flags, "--compare-llama-quantize", "-o", tmp_path / "out")
    assert (status, cause in errors, (tmp_path / "out").exists()) == (1, True, False)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("presets", [["Q4_K_M"], ["IQ3_XXS", "Q6_K"]])
def test_llama_quantizes_file_of_the_same_name_joins_the_table(cli, tmp_path, presets):
    model = gguf_families.build("qwen3", tmp_path / "qwen3")
    words = ["quantize", model, "--preset", ",".join(presets), "-o", out := tmp_path / "out", *QUICK[:-2]]
    status, printed, errors = cli(*words, "--compare-llama-quantize")
    assert status == 0, errors
    for preset in presets:
        summary = read_summary(out / preset if len(presets) > 1 else out)
        (other,) = summary["others"]
        assert other["file_bytes"] == pytest.approx(summary["result_bytes"], abs=4000)
        assert other["quality"]["tokens_compared"] == summary["quality"]["tokens_compared"]
        assert 0.3 < other["quality"]["mean_kl_divergence"] / summary["quality"]["mean_kl_divergence"] < 10
        assert f"llama-quantize {preset}" in printed and f"| llama-quantize {preset}" in (out / "README.md").read_text()
