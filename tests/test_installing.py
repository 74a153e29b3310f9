"""The main job from a fresh environment outside the checkout. These take minutes: `make test-install`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]
# Compiled packages that SGLang pins, and that not every index has.
EXTENSIONS = "sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe sgl-fa3 sgl-flash-mla sglang-kernel tml-renderers"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def uv(*words, stdin=None):
    done = subprocess.run([sys.executable, "-m", "uv", *words], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def environment(folder, requirement):
    """Returns the programs' folder of a new environment, with the newest of everything."""
    uv("venv", "--python", sys.executable, folder / "env")
    uv("pip", "install", "--python", folder / "env", requirement)
    return folder / "env" / "bin"


@pytest.mark.parametrize("tool", ["vllm", "sglang", "llmcompressor", "unsloth", "trl"])
def test_the_wheel_resolves_beside_the_newest_release_of(tool, wheel, tmp_path):
    compiling = ["pip", "compile", "--python", sys.executable, "--no-header", "--no-annotate", "-"]
    newest = uv(*compiling, "--no-deps", stdin=tool).strip()
    overrides = tmp_path / "overrides.txt"
    overrides.write_text("".join(f"{name}; sys_platform == 'none'\n" for name in EXTENSIONS.split()))
    resolved = uv(*compiling, "--overrides", overrides, stdin=f"{newest}\nhf-mixq @ {wheel.as_uri()}")
    assert newest in resolved.splitlines() and "hf-mixq" in resolved


def test_a_git_install_runs_the_readmes_call(source, tmp_path):
    programs = environment(tmp_path, f"git+{ROOT.as_uri()}")
    call = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    call = call.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(source("llama")))
    subprocess.run([programs / "python", "-c", call], cwd=tmp_path, check=True, env=os.environ | {"HF_HOME": "home"})
    assert "| Mean KL divergence |" in (tmp_path / "out" / "README.md").read_text()


def test_an_installed_wheel_runs_the_command(wheel, source, tmp_path):
    programs = environment(tmp_path, wheel)
    command = [programs / "hf-mixq", "quantize", source("qwen3_moe"), "-o", "out", "--cache-dir", "cache", "--json"]
    done = subprocess.run(
        [*command, "--num-samples", "4", "--seq-len", "64"], cwd=tmp_path, check=True, stdout=subprocess.PIPE
    )
    summary = json.loads(done.stdout)
    assert summary["bpw"] <= 4.5 and 0 < summary["quality"]["mean_kl_divergence"] < 0.05
    assert "## Quality" in (tmp_path / "out" / "README.md").read_text()
    assert (tmp_path / "out" / "bits.png").read_bytes().startswith(b"\x89PNG")
    assert list((tmp_path / "env").glob("lib/*/site-packages/hf_mixq/py.typed"))
