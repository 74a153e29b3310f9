"""How often an offloaded model is read, and where its calibration text comes from."""

import itertools
import json
from collections import Counter

import pytest
from accelerate.utils import OffloadedWeightsLoader

from hf_mixq.hf.data import public
from hf_mixq.hf.model import prefetch
from hf_mixq.hf.model.runner import ModelShell
from hf_mixq.utils import shards
from tests import gguf_families, tiny

OFFLOADED = ["--max-memory", "cpu=1", "--seq-len", 96, "--eval-samples", 2, "--json"]


@pytest.fixture
def reads(monkeypatch):
    """Counts the reads of each tensor, by accelerate and by ourselves."""
    counts, theirs, ours = Counter(), OffloadedWeightsLoader.__getitem__, shards._read
    monkeypatch.setattr(
        OffloadedWeightsLoader, "__getitem__", lambda own, key: counts.update([key]) or theirs(own, key)
    )
    monkeypatch.setattr(shards, "_read", lambda path, key: counts.update([key]) or ours(path, key))
    return counts


@pytest.fixture
def hub_text(monkeypatch):
    """Stands in for the Hub's data sets, with their columns. Lists the requests."""
    requests = []

    def load_dataset(repo, config, *, split, revision, streaming):
        requests.append((repo, revision))
        for text in itertools.cycle(tiny.texts(500, seed=len(requests))):
            chat = [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}]
            by_owner = {"allenai": {"text": text}, "ise-uiuc": {"problem": text, "solution": text}}
            yield by_owner.get(repo.partition("/")[0], {"prompt": text, "messages": chat})

    monkeypatch.setattr(public, "is_reachable", lambda: True)
    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    return requests


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama3", ["--bpw", "4.5"]),
        ("qwen3_moe", ["--bpw", "3.5,4.5,6"]),
        ("qwen3_moe", ["--preset", "Q4_0,Q5_K_M,Q6_K,Q8_0"]),
    ],
)
def test_a_whole_run_reads_a_block_at_most_six_times(
    cli, tmp_path, reads, hub_text, whole_text, monkeypatch, family, sizes
):
    config = gguf_families.FAMILIES[family][1]()
    config.num_hidden_layers = 3
    folder = gguf_families.build(family, tmp_path / family, lambda: config)
    monkeypatch.setattr(ModelShell, "generate", None)
    monkeypatch.setattr("hf_mixq.stages.calibration.coverage.ENOUGH_TOKENS", 10**6)  # so that experts ask for more text
    status, _, errors = cli("quantize", folder, *sizes, "-o", tmp_path / "out", "--max-samples", 256, *OFFLOADED)
    assert status == 0, errors
    # The first block, and the first expert of each, are also what a few checks are made on.
    matrices = [key for key in reads if "layers.2." in key and "proj" in key and "experts.0" not in key]
    assert len(matrices) >= 7 and max(reads[key] for key in matrices) <= 6


def test_an_offloaded_model_takes_public_text_and_its_card_names_it(cli, source, tmp_path, hub_text):
    assert cli("quantize", source("llama"), "-o", tmp_path / "out", "--num-samples", 12, *OFFLOADED)[0] == 0
    card = (tmp_path / "out/README.md").read_text()
    assert len({*hub_text}) == 3 and "by the model itself" not in card
    assert all(len(revision) == 40 and revision[:7] in card for _, revision in hub_text)
    assert "that loop" not in card


def test_a_short_dataset_is_filled_from_public_text_unless_written_samples_are_asked_for(
    cli, source, tmp_path, hub_text
):
    (tmp_path / "text.json").write_text(json.dumps(tiny.texts(6)))
    words = ["quantize", source("llama"), "--dataset", tmp_path / "text.json", "--num-samples", 8, *OFFLOADED]
    assert "allenai/c4" in json.loads(cli(*words, "-o", tmp_path / "a")[1])["calibration"]
    assert "itself" in json.loads(cli(*words, "--written-samples", 1, "-o", tmp_path / "b")[1])["calibration"]


def test_a_resident_model_and_a_long_dataset_need_no_hub(quantize, cli, source, tmp_path, monkeypatch):
    monkeypatch.setattr(public, "is_reachable", None)
    quantize("llama", dataset=None, num_samples=2)
    (tmp_path / "text.json").write_text(json.dumps(tiny.texts()))
    words = ["--dataset", tmp_path / "text.json", "--num-samples", 2, *OFFLOADED]
    assert cli("quantize", source("llama"), "-o", tmp_path / "out", *words)[0] == 0


def test_offline_it_writes_after_saying_how_long_that_takes(cli, source, tmp_path, reads):
    status, printed, errors = cli("quantize", source("llama"), "-o", tmp_path / "out", "--num-samples", 4, *OFFLOADED)
    assert status == 0 and "itself" in json.loads(printed)["calibration"]
    assert "reads its offloaded weights 32 times" in errors and "will take about 0:00:" in errors
    assert reads["model.layers.1.mlp.up_proj.weight"] <= 6 + 32
    assert "can't be reached" in errors
    card = next(tmp_path.rglob("README.md")).read_text()
    assert "in pieces of 32 tokens" in card and "The model was offloaded" in card


def test_a_hub_without_the_data_sets_counts_as_offline(hub, public_text):
    assert public_text() is False


def test_the_next_block_is_prefetched_in_either_direction(cli, source, tmp_path, monkeypatch):
    blocks = []

    class Thread(prefetch.threading.Thread):
        def start(self):
            self.run()

    def read(tensors, real=prefetch._read):
        blocks.append({int(tensor.key.split(".")[2]) for tensor in tensors})
        real(tensors)

    monkeypatch.setattr(prefetch, "threading", type("threading", (), {"Thread": Thread}))
    monkeypatch.setattr(prefetch, "_read", read)
    folder = tiny.build("llama", tmp_path / "llama", num_hidden_layers=4)
    (tmp_path / "text.json").write_text(json.dumps(tiny.texts()))
    words = ["--dataset", tmp_path / "text.json", "--num-samples", 2, *OFFLOADED]
    assert cli("quantize", folder, "-o", tmp_path / "out", *words)[0] == 0
    order = "".join(str(*block) for block in blocks)
    assert "123" in order and "10" in order
    path = folder / "model.safetensors"
    start = prefetch._starts(path)["model.norm.weight"]
    assert (
        path.read_bytes()[start : start + 128]
        == shards._read(path, "model.norm.weight").view(shards.torch.uint8).numpy().tobytes()
    )
