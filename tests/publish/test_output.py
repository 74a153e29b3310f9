"""Whenever a run stops, its folder holds one whole model."""

import itertools
import os
import sys

import pytest

from hf_mixq import MixqError
from hf_mixq.publish.output import new_checkpoint
from hf_mixq.publish.record import RECORD, Record

OLD = {"config.json": "old", "model.safetensors": "old", "chat_template.jinja": "old"}
NEW = {"config.json": "new", "model-00001-of-00002.safetensors": "new", "model-00002-of-00002.safetensors": "new"}
MINE = {"notes.txt": "mine"}


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def save(folder, files, overwrite=True):
    with new_checkpoint(folder, overwrite, Record()) as draft:
        fill(draft, files)


def visible(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*") if path.name != RECORD}


def killed_at(step, work):
    """Whether the process died, with no chance to clear up, before `work` had made that many changes to files."""
    if (child := os.fork()) == 0:
        changes, kinds = itertools.count(), ("os.rename", "os.remove", "os.rmdir", "os.link", "os.mkdir")
        sys.addaudithook(lambda event, _: os._exit(9) if event in kinds and next(changes) == step else None)
        try:
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def test_a_kill_at_any_step_of_an_overwrite_loses_no_model(tmp_path):
    for step in itertools.count():
        (root := tmp_path / str(step)).mkdir()
        save(folder := root / "out", OLD)
        fill(folder, MINE)
        was_killed = killed_at(step, lambda: save(folder, NEW))
        assert "config.json" not in visible(folder) or visible(folder) in (OLD | MINE, NEW | MINE)
        with pytest.raises(MixqError):  # the next run puts the old model back, and so finds the folder taken
            save(folder, NEW, overwrite=False)
        assert visible(folder) in (OLD | MINE, NEW | MINE)
        save(folder, NEW)
        assert visible(folder) == NEW | MINE
        assert [path for path in root.rglob(".*") if path.suffix != ".lock"] == []
        if not was_killed:
            break
    assert step > 5


@pytest.mark.parametrize("exists", [True, False])
def test_the_later_of_two_runs_into_one_folder_is_told(tmp_path, exists):
    folder = tmp_path / "out"
    if exists:
        folder.mkdir()
    with pytest.raises(MixqError, match="Another run"), new_checkpoint(folder, False, Record()) as draft:
        fill(draft, NEW)
        save(folder, OLD, overwrite=False)
        assert visible(draft) == NEW  # a live run's draft is no leftover
    assert visible(folder) == OLD
