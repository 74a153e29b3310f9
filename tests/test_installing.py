"""The main job from a fresh environment outside the checkout. These take minutes: `make test-install`."""

import json
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    return [*folder.glob("*.whl")]


def git_with_the_oldest_transformers(_):
    (oldest,) = re.findall(r'"transformers>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    return [f"git+{ROOT.as_uri()}", f"transformers=={oldest}"]


@pytest.mark.parametrize("requirements", [wheel, git_with_the_oldest_transformers])
def test_an_installed_package_runs_the_main_job(requirements, source, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    (torch,) = re.findall(r"torch==\S+", (ROOT / "constraints.txt").read_text())
    subprocess.run([programs / "pip", "install", "--quiet", "--no-compile", torch, *requirements(tmp_path)], check=True)
    command = [programs / "hf-mixq", "quantize", source("qwen3_moe"), "-o", "out", "--cache-dir", "cache", "--json"]
    done = subprocess.run(
        [*command, "--num-samples", "4", "--seq-len", "64"], cwd=tmp_path, check=True, stdout=subprocess.PIPE
    )
    summary = json.loads(done.stdout)
    assert summary["bpw"] <= 4.5 and 0 < summary["quality"]["mean_kl_divergence"] < 0.05
    assert "## Quality" in (tmp_path / "out" / "README.md").read_text()
    assert (tmp_path / "out" / "bits.png").read_bytes().startswith(b"\x89PNG")
    assert list((tmp_path / "env").glob("lib/*/site-packages/hf_mixq/py.typed"))
