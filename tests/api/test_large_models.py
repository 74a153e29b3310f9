"""Offloading, resuming and several processes."""

import json
import os
import shutil
import signal
import socket

import pytest
from safetensors.torch import load_file

from hf_mixq.hf.model import activation_cache
from hf_mixq.quant import Stack
from hf_mixq.stages.rounding import driver
from hf_mixq.stages.rounding.results import RoundedModel
from hf_mixq.utils.cache import clear_folders
from tests import tiny
from tests.forked import Forked


def weights_of(folder):
    (path,) = folder.glob("*.safetensors")
    return path.read_bytes()


def offloaded(tmp_path):
    return {"device_map": "auto", "max_memory": {"cpu": 1}, "offload_folder": tmp_path / "offload"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_size": 115_000}),
        ("qwen3_moe", {}),
        ("granitemoe", {}),
        ("gemma3_vision", {"runtime": "hf-mixq", "evaluate": True}),
    ],
)
def test_a_run_from_disk_gives_the_same_checkpoint(quantize, tmp_path, monkeypatch, family, options):
    quantize(family, **options).save_pretrained(tmp_path / "memory")
    monkeypatch.setattr(activation_cache, "SPARING_BYTES", 0)
    model = quantize(family, load=offloaded(tmp_path), cache_dir=tmp_path / "cache", **options)
    assert set(model.hf_device_map.values()) == {"disk"}
    model.generate(**tiny.tokenizer()("the cat", return_tensors="pt"), max_new_tokens=2)
    model.save_pretrained(tmp_path / "disk")
    assert weights_of(tmp_path / "disk") == weights_of(tmp_path / "memory")


def test_working_memory_is_reserved(quantize, tmp_path):
    enough_for_the_weights = offloaded(tmp_path) | {"max_memory": {"cpu": 400_000}}
    assert "disk" in quantize("llama", load=enough_for_the_weights).hf_device_map.values()


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "text.json").write_text(json.dumps(tiny.texts(80)))
    small = ["--dataset", tmp_path / "text.json", "--num-samples", 12, "--seq-len", 64, "--json"]
    return lambda model, name: [
        "quantize",
        model,
        "-o",
        tmp_path / name,
        "--cache-dir",
        tmp_path / f"{name}-cache",
        *small,
    ]


def test_a_killed_run_resumes_to_the_same_bytes(source, arguments, cli, tmp_path, monkeypatch):
    killed = Forked(arguments(source("gemma4"), "resumed"), die_at_block=3)
    assert cli(*arguments(source("gemma4"), "straight"))[0] == 0
    assert killed.wait()[0] == -signal.SIGKILL
    assert not (tmp_path / "resumed").exists()
    (damaged,) = (tmp_path / "resumed-cache").glob("resume/*/block-0001/packed.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")

    rounded, round_block = [], driver.round_block
    monkeypatch.setattr(driver, "round_block", lambda self, index: (rounded.append(index), round_block(self, index))[1])
    assert cli(*arguments(source("gemma4"), "resumed"))[0] == 0
    assert rounded == [1, 3]
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "straight")
    assert list((tmp_path / "resumed-cache" / "resume").iterdir()) == []


def test_two_equal_runs_keep_separate_journals(tmp_path):
    first, second = (RoundedModel(tmp_path / "run", {}) for _ in range(2))
    clear_folders([first.folder])
    assert first.folder.exists()
    first.release()
    clear_folders([first.folder])
    assert second.folder.exists() and not first.folder.exists()


def pair(arguments, **second):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    meeting |= {"WORLD_SIZE": 2, "CUDA_VISIBLE_DEVICES": ""}
    return [Forked(arguments, RANK=rank, LOCAL_RANK=rank, **meeting, **more) for rank, more in enumerate(({}, second))]


def test_two_processes_give_the_statistics_and_quality_of_one(source, arguments, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # as for the pair
    processes = pair(
        [
            *arguments(source("deepseek_v3"), "two"),
            *(best := ("--effort", "best", "--written-samples", 0, "--bpw", 3.8)),
        ]
    )
    alone = json.loads(cli(*arguments(source("deepseek_v3"), "one"), *best)[1])
    (status, first, errors), (its_status, second, its_errors) = (process.wait() for process in processes)
    assert (status, its_status) == (0, 0), errors + its_errors
    assert second == ""
    one, two = (load_file(*(tmp_path / f"{name}-cache").glob("measurements/*/block-0001.*")) for name in ("one", "two"))
    assert one.keys() == two.keys()
    assert all((one[key] - two[key]).double().norm() <= 1e-3 * one[key].double().norm() for key in one)
    shared = json.loads(first)
    assert shared["predicted_kl"] == pytest.approx(alone["predicted_kl"], rel=1e-3)
    # Another order of summing flips a code, and GPTQ spreads that. On so small a model, it acts like another seed.
    assert shared["quality"]["mean_kl_divergence"] == pytest.approx(alone["quality"]["mean_kl_divergence"], rel=0.3)


def test_when_one_process_dies_the_other_exits_with_an_error(source, arguments, tmp_path):
    survivor, victim = pair([*arguments(source("llama"), "out"), "--no-eval"], die_at_block=1)
    status, _, errors = survivor.wait()
    assert (status, victim.wait()[0]) == (1, -signal.SIGKILL)
    assert "Lost contact with another process" in errors and "Traceback" not in errors
    assert not (tmp_path / "out").exists()


def test_a_killed_family_resumes_to_the_same_bytes(source, arguments, cli, tmp_path, monkeypatch):
    sizes = ["--bpw", "3.5,4.5,6"]
    killed = Forked([*arguments(source("deepseek_v3"), "resumed"), *sizes], die_at_block=1)
    assert cli(*arguments(source("deepseek_v3"), "straight"), *sizes)[0] == 0
    assert killed.wait()[0] == -signal.SIGKILL
    # As if it had been killed between two sizes' writes of the first block.
    shutil.rmtree(min((tmp_path / "resumed-cache").glob("resume/*/block-0000")))

    rounded, real = [], driver.round_block
    monkeypatch.setattr(driver, "round_block", lambda blocks, index: (rounded.append(len(blocks)), real(blocks, index)))
    assert cli(*arguments(source("deepseek_v3"), "resumed"), *sizes)[0] == 0
    assert rounded[:2] == [1, 3]
    for size in ("3.5bpw", "4.5bpw", "6bpw"):
        assert weights_of(tmp_path / "resumed" / size) == weights_of(tmp_path / "straight" / size)
    assert list((tmp_path / "resumed-cache" / "resume").iterdir()) == []
    assert cli(*arguments(source("deepseek_v3"), "alone"), "--bpw", 4.5)[0] == 0
    assert weights_of(tmp_path / "alone") == weights_of(tmp_path / "straight" / "4.5bpw")


@pytest.mark.parametrize("rounding", ["gptq", "imatrix"])
def test_each_process_stores_its_own_experts_and_other_machines_get_them(
    source, arguments, tmp_path, monkeypatch, rounding
):
    monkeypatch.setattr("hf_mixq.stages.rounding.results.clear_folders", lambda _: None)
    monkeypatch.setattr(
        "hf_mixq.stages.rounding.rounders.rtn.stacks", lambda layers, *_: [Stack((one,)) for one in layers]
    )
    options = ["--no-eval", "--rounding", rounding]
    together = pair([*arguments(source("qwen3_moe"), "together"), *options])
    assert [process.wait()[0] for process in together] == [0, 0]
    manifests = (tmp_path / "together-cache").glob("resume/*/block-0001/manifest.json")
    first, second = ({*json.loads(path.read_text())["facts"]["errors"]} for path in manifests)
    assert not first & second and all(any(".experts." in name for name in share) for share in (first, second))

    monkeypatch.setattr("socket.gethostname", lambda: os.environ["RANK"])
    apart = pair([*arguments(source("qwen3_moe"), "apart"), *options])
    assert [process.wait()[0] for process in apart] == [0, 0]
    assert len(list((tmp_path / "apart-cache").glob("resume/*/rank-*/block-0001"))) == 2
    assert weights_of(tmp_path / "apart") == weights_of(tmp_path / "together")
