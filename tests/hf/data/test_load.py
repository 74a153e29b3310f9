import itertools
import json
import random

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

from hf_mixq import MixqError
from hf_mixq.spec.datasets import describe

TEXTS = ["ab", None, "c"]
EXPECTED = "<s>ab\n\n<s>c\n\n"


def table(texts=TEXTS):
    return datasets.Dataset.from_dict({"id": range(len(texts)), "text": texts})


OBJECTS = {
    "tuple": lambda: tuple(TEXTS),
    "generator": lambda: (text for text in TEXTS),
    "columns": lambda: {"text": TEXTS},
    "dataset": table,
    "column": lambda: table()["text"],
    "stream": lambda: table().to_iterable_dataset(),
    "splits": lambda: datasets.DatasetDict(test=table(["no"]), train=table()),
    "frame": lambda: pd.DataFrame({"text": TEXTS, "id": [1, 2, 3]}).convert_dtypes(),
    "series": lambda: pd.Series(TEXTS),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_python_objects(seen, kind):
    assert seen(OBJECTS[kind]()) == EXPECTED


def test_token_ids(rows):
    ids = [[1, 5, 6], [1, 7, 8]]
    as_for_gptq = [{"input_ids": torch.tensor([row]), "attention_mask": torch.ones(1, 3)} for row in ids]
    in_torch = datasets.Dataset.from_dict({"input_ids": ids}).with_format("torch")
    for dataset in (ids, np.array(ids), torch.tensor(ids), list(torch.tensor(ids)), as_for_gptq, in_torch):
        assert rows(dataset, length=3) == ids


def test_a_tokenizers_output_is_read_without_its_padding(seen, encoder):
    assert seen(encoder.tokenizer(["abc", "d"], padding=True, return_tensors="pt")) == "<s>abc<s>d"
    with pytest.raises(MixqError, match="list of token ids"):
        seen(encoder.tokenizer("not a batch"))


def test_an_endless_generator_is_read_only_as_far_as_needed(seen):
    counter = itertools.count()
    assert seen(map(str, counter), length=8, most=2) == "<s>0\n\n<s>1\n\n¶<s>2\n\n<s>3\n\n"
    assert next(counter) == 4


def test_a_saved_dataset_and_its_held_out_split(seen, tmp_path):
    datasets.DatasetDict(train=table(), validation=table(["held"])).save_to_disk(tmp_path)
    assert (seen(tmp_path), seen(tmp_path, held_out=True)) == (EXPECTED, "<s>held\n\n")
    with pytest.raises(MixqError, match=r"no 'train' split. Pass one of its splits: en, de"):
        seen(datasets.DatasetDict(en=table(), de=table()))


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_folder_is_read_in_order_without_its_clutter(seen, tmp_path):
    clutter = dict.fromkeys(("README.md", "._a.txt", ".git/a.txt", "a.png"), "no")
    assert seen(fill(tmp_path, {"train_robbery.txt": "c", "more/a.csv": "text\nab", **clutter})) == EXPECTED


def test_a_folder_with_splits_keeps_them_apart(seen, tmp_path):
    fill(tmp_path, {"train-00000-of-00002.txt": "ab", "train/b.txt": "c", "wiki.valid.raw": "held"})
    assert (seen(tmp_path), seen(tmp_path, held_out=True)) == ("<s>c\n\n<s>ab\n\n", "<s>held\n\n")
    with pytest.warns(UserWarning, match=r"Only the train files .* not extra.txt"):
        seen(fill(tmp_path, {"extra.txt": "no"}))


@pytest.mark.parametrize("name", ["test.txt", "Validation-00001.txt", "wiki.valid.raw", "dev/a.txt"])
def test_held_out_files_beside_unmarked_ones_never_enter_calibration(seen, tmp_path, name):
    assert seen(fill(tmp_path, {name: "held"})) == "<s>held\n\n"  # with nothing else, they are what was asked for
    with pytest.warns(UserWarning, match=f"Only the calibration files .* not {name.split('/')[-1]}"):
        assert seen(fill(tmp_path, {"corpus.txt": "ab\n\nc"})) == EXPECTED
    with pytest.warns(UserWarning, match="not corpus.txt"):
        assert seen(tmp_path, held_out=True) == "<s>held\n\n"


@pytest.mark.parametrize(
    ("spec", "held_out", "asked", "expected"),
    [
        ("acme/text", False, (None, None), "train"),
        ("acme/text:en", True, ("en", None), "validation"),
        ("acme/text:en:extra", False, ("en", "extra"), "extra"),
        ("acme/text::train", True, (None, "train"), "train"),
    ],
)
def test_a_hub_id_is_streamed_with_its_config_and_split(seen, monkeypatch, spec, held_out, asked, expected):
    def load_dataset(path, name, split, streaming):
        assert (path, (name, split), streaming) == ("acme/text", asked, True)
        splits = {key: table([key]).to_iterable_dataset() for key in ("extra", "train", "validation")}
        return splits[split] if split else datasets.IterableDatasetDict(splits)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert seen(spec, held_out=held_out) == f"<s>{expected}\n\n"


@pytest.mark.parametrize("name", ["acme/text", "c4"])
def test_a_dataset_that_cannot_be_fetched_is_one_error(rows, monkeypatch, name):
    def load_dataset(*arguments, **options):
        raise ConnectionError("No route.\nMore.")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(MixqError, match=rf"{name}.* \(No route.\)"):
        rows(name)


@pytest.mark.parametrize("name", ["wikitext2", "c4", "c4-new"])
def test_presets_give_windows_and_leave_the_random_state_alone(seen, monkeypatch, name):
    def load_dataset(*arguments, split, **options):
        return table([("t" if split == "train" else "h") * 200])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    state = random.getstate(), torch.get_rng_state().tolist()
    assert seen(name, length=4, most=2) == "<s>ttt¶<s>ttt"
    assert seen(name, length=4, most=1, held_out=True) == "<s>hhh"
    assert state == (random.getstate(), torch.get_rng_state().tolist())
    with pytest.raises(MixqError, match="no text of 300 tokens"):
        seen(name, length=300, most=1)


def test_the_published_name_has_no_folder_and_no_text(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(fill(tmp_path, {"clients/a": json.dumps("")}))
    given = ["~/clients/a", "clients/a", "gone/b.txt", tmp_path / "c", "~", "acme/text:en", "c4", ["secret"]]
    assert list(map(describe, given)) == ["a", "a", "b.txt", "c", "home", "acme/text:en", "c4", "in-memory list"]
