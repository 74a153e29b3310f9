"""What can be known of an accelerator without one. Each script changes torch for good, so it gets a process."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torchgen
import yaml

ROOT = Path(__file__).parents[2]
# A machine with a GPU may have little besides torch, Transformers and accelerate.
BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["auto_round", "datasets", "matplotlib", "pyarrow", "pytest"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
pytestmark = pytest.mark.pretend_gpu
counting = pytest.mark.xdist_group("counting")


def run(*arguments, **environment):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | environment
    command = [sys.executable, "-c", BARE, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def counts():
    return json.loads(run("tests/gpu/counting.py"))


@counting
@pytest.mark.parametrize("what", ["launches", "waits", "forward launches"])
def test_64_experts_take_at_most_twice_what_4_do(counts, what):
    assert 0 < counts["64"][what] <= 2 * counts["4"][what], counts["64"].get(f"most {what}")


@counting
def test_more_batches_bring_no_more_waits_for_the_device(counts):
    few, many = counts["2 batches"], counts["8 batches"]
    assert many["launches"] > few["launches"]
    assert many["inner waits"] == few["inner waits"], many["most waits"]


@counting
def test_the_planned_working_memory_covers_the_peak(counts):
    assert counts["wide"]["peak"] <= counts["wide"]["estimate"] <= 2 * counts["wide"]["peak"]


@counting
def test_every_operation_has_a_kernel_on_a_mac(counts):
    table = Path(torchgen.__path__[0], "packaged/ATen/native/native_functions.yaml").read_text()
    entries = {f"aten::{entry['func'].partition('(')[0]}": entry for entry in yaml.load(table, yaml.CSafeLoader)}

    def backends(name):
        delegate = entries.get(f"aten::{entries[name].get('structured_delegate')}", {})
        return ", ".join([*entries[name].get("dispatch", ()), *delegate.get("dispatch", ())]) or "Composite"

    used = {name: backends(name) for found in counts.values() for name in found["operations"]}
    assert used and not [name for name, known in used.items() if not re.search(r"\bMPS\b|Composite", known)]


def test_the_checks_for_a_gpu_run_at_toy_size():
    printed = run("tests/gpu/check.py", "--device", "pretend", "--toy")
    assert re.findall(r"^(.+) \(\d+ s\) ok: ", printed, re.MULTILINE) == [
        "kernels",
        "dense, against the CPU",
        "experts, against the CPU",
        "dense, offloaded",
        "experts, offloaded",
    ]


def test_the_benchmark_for_a_gpu_runs_at_toy_size():
    printed = run("benchmarks/gpu.py", "--device", "pretend", "--toy")
    assert printed.count("| rounding | ") == printed.count("| total | ") == 2


@pytest.fixture
def triton_path():
    apart = Path(sys.prefix, "triton")  # where `make test-pretend-gpu` puts it
    if sys.platform != "linux":
        pytest.skip("Triton is for Linux only")
    return os.pathsep.join([str(apart), *sys.path])


def test_the_triton_kernels_match_the_plain_code_in_its_interpreter(triton_path):
    assert "kernels match" in run("tests/gpu/kernels.py", TRITON_INTERPRET="1", PYTHONPATH=triton_path)


def test_the_triton_kernels_compile_for_real_gpus(triton_path, tmp_path):
    assert "72 kernels compiled" in run(
        "tests/gpu/compiling.py", TRITON_CACHE_DIR=str(tmp_path), PYTHONPATH=triton_path
    )
