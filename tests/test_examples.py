import json
import runpy
from pathlib import Path

import pytest

from hf_mixq.formats import check
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:seq_len", "ignore:The dataset gives")


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    (tmp_path / "text.txt").write_text("\n\n".join(tiny.texts()), encoding="utf-8")

    def script(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))
        return capsys.readouterr().out

    return script


def test_quantize_and_chat(run, whole_text, source, tmp_path):
    assert "Saved 0.1 MB" in run("quantize.py", source("llama"), tmp_path / "out", 2)
    assert run("chat.py", tmp_path / "out").partition("\nA: ")[2].strip()


def test_plan_then_quantize(run, source, tmp_path):
    assert run("plan_then_quantize.py", source("llama"), tmp_path / "text.txt", tmp_path / "out").count("KL") == 3
    assert len(list(tmp_path.rglob("measurements/*"))) == 1


def test_finetune_merge_quantize(run, source, tmp_path):
    run("finetune_merge_quantize.py", source("llama"), tmp_path / "text.txt", tmp_path)
    assert json.loads((tmp_path / "quantized" / "allocation.json").read_text())["allocator"] == "training_moments"
    assert check(tmp_path / "quantized").faults == []
