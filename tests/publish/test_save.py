import errno

import pytest

from hf_mixq import MixqError
from hf_mixq.utils import shards


@pytest.fixture(scope="module")
def models(quantize):
    return quantize("llama", target_bpw=4), quantize("llama", target_bpw=6)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_another_model_is_overwritten_only_when_asked(models, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    models[0].save_pretrained(tmp_path, max_shard_size="20kB")
    models[0].save_pretrained(tmp_path, max_shard_size="20kB")  # the same run again loses nothing
    before = contents(tmp_path)
    with pytest.raises(MixqError, match="already holds a model"):
        models[1].save_pretrained(tmp_path)
    assert contents(tmp_path) == before
    models[1].save_pretrained(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_source_is_never_overwritten(models, source):
    with pytest.raises(MixqError, match="source model"):
        models[0].save_pretrained(source("llama"), overwrite=True)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), MixqError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_nothing_new_and_the_old_whole(models, tmp_path, monkeypatch, failure, raised):
    models[0].save_pretrained(tmp_path / "old")
    before = contents(tmp_path / "old")

    def fail(_, path, __):
        path.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(shards, "save_file", fail)
    for name in ("old", "new"):
        with pytest.raises(raised):
            models[1].save_pretrained(tmp_path / name, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert contents(tmp_path / "old") == before
