"""Saving and pushing replace, delete and upload only the files that a save wrote."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import hf_mixq
from hf_mixq import MixqError
from hf_mixq.publish.record import RECORD
from tests import loopback, tiny

pytestmark = pytest.mark.xdist_group("record")
PLAIN = {"bits": 4, "group_sizes": 32, "rounding": "rtn", "target_bpw": 5}
NAMES = ("preprocessing_data.py", "tokenizer_notes.txt", "calibration.jsonl", "runs/config.json", "LICENSE")
MINE = dict.fromkeys(NAMES, "mine")
RELEASED = sorted(Path(__file__).parents[1].glob("fixtures/0.3.0/*/config.json"))


@pytest.fixture(scope="module")
def model(quantize):
    return quantize("llama", **PLAIN)


@pytest.fixture(scope="module")
def other(quantize):
    return quantize("qwen2", **PLAIN)


def test_the_record_lists_exactly_what_was_saved(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="30kB")
    assert {RECORD, *json.loads((tmp_path / RECORD).read_text())["files"]} == tiny.contents(tmp_path).keys()


@pytest.mark.parametrize("earlier", [None, *(path.parent for path in RELEASED)], ids=lambda one: one and one.name)
def test_overwriting_removes_the_old_checkpoint_and_nothing_else(model, other, tmp_path, earlier):
    out = tmp_path / "out"
    shutil.copytree(earlier, out) if earlier else other.save_pretrained(out, max_shard_size="30kB")
    mine = {name: text for name, text in MINE.items() if name != "LICENSE" or not earlier}
    model.save_pretrained(tiny.add_files(out, mine), overwrite=True)
    model.save_pretrained(tmp_path / "fresh")
    found, fresh = tiny.contents(out), tiny.contents(tiny.add_files(tmp_path / "fresh", mine))
    assert found.keys() == fresh.keys()
    assert {name for name in found if found[name] != fresh[name]} <= {"README.md"}


@pytest.mark.parametrize("name", ["config.json", "bits.png", "special_tokens_map.json", "pytorch_model.bin"])
def test_another_file_in_the_way_is_named_and_kept(model, tmp_path, name):
    with pytest.raises(MixqError, match=name):
        model.save_pretrained(tiny.add_files(tmp_path, {name: "mine"}), overwrite=True)
    assert tiny.contents(tmp_path) == {name: b"mine"}


def test_the_command_names_it_before_the_work(source, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_mixq.api.pipeline.gather_samples", lambda *_: pytest.fail("calibration started"))
    out = tiny.add_files(tmp_path / "out", {"allocation.json": "mine"})
    assert "allocation.json" in cli("quantize", source("llama"), "-o", out, "--overwrite")[2]


def test_a_saved_file_that_the_user_edited_is_kept_as_a_copy(model, other, tmp_path):
    other.save_pretrained(tmp_path)
    model.save_pretrained(tiny.add_files(tmp_path, {"chat_template.jinja": "mine"}), overwrite=True)
    assert (tmp_path / "chat_template.jinja.bak").read_text() == "mine"


def test_a_model_with_the_same_reports_but_other_weights_needs_overwrite(model, tmp_path):
    for folder in ("first", "first", "second"):
        model.save_pretrained(tmp_path / folder)
    tuned = hf_mixq.load(tmp_path / "second")
    with torch.no_grad():
        tuned.model.norm.weight.mul_(2)
    with pytest.raises(MixqError, match="already holds a model"):
        tuned.save_pretrained(tmp_path / "first")
    assert tiny.contents(tmp_path / "first") == tiny.contents(tmp_path / "second")


def test_a_push_uploads_the_record_and_its_dry_run_says_so(model, hub, cli, tmp_path):
    model.save_pretrained(out := tmp_path / "out", max_shard_size="30kB")
    assert cli("push", out, "me/tiny", "--dry-run")[0] == 0 and not hub.repos
    hf_mixq.push_to_hub(out, "me/tiny")
    hub.files("me/tiny")["eval.py"] = b"theirs"
    before = dict(hub.files("me/tiny"))
    model.save_pretrained(out)
    saved = tiny.contents(out).keys()
    (plan,) = json.loads(cli("push", tiny.add_files(out, MINE), "me/tiny", "--dry-run", "--json")[1])["dry_run"]
    assert hub.files("me/tiny") == before
    hf_mixq.push_to_hub(out, "me/tiny")
    assert hub.files("me/tiny").keys() - {"eval.py"} == plan["upload"].keys() == saved
    assert before.keys() - hub.files("me/tiny").keys() == set(plan["delete"]) != set()


def test_a_repository_with_float_weights_is_never_replaced(model, source, hub):
    hub.repos["me/base"] = loopback.Repository(refs={"main": tiny.contents(source("llama"))})
    with pytest.raises(MixqError, match=r"already holds a model: .*model\.safetensors"):
        model.push_to_hub("me/base", overwrite=True)
    assert hub.files("me/base") == tiny.contents(source("llama"))


def test_a_model_from_the_hub_takes_its_licence_and_never_goes_back_there(source, hub, cli, tmp_path):
    files = tiny.contents(source("llama")) | {"LICENSE": b"Be kind.", "train.py": b"secret"}
    hub.repos["me/base"] = loopback.Repository(refs={"main": files})
    flags = ["--bits", 4, "--group-sizes", 32, "--bpw", 5, "--rounding", "rtn", "--no-eval"]
    status, _, errors = cli("quantize", "me/base", "-o", out := tmp_path / "out", *flags)
    assert status == 0, errors
    assert ((out / "LICENSE").exists(), (out / "train.py").exists()) == (True, False)
    assert "never overwritten" in cli("push", out, "me/base", "--overwrite")[2]


def test_a_checkpoint_of_another_base_is_replaced_only_on_request(model, other, hub):
    other.push_to_hub("me/tiny")
    with pytest.raises(MixqError, match="made from qwen2, and this one is made from llama"):
        model.push_to_hub("me/tiny")
    model.push_to_hub("me/tiny", overwrite=True)
    assert json.loads(hub.files("me/tiny")["config.json"])["model_type"] == "llama"


def test_equal_runs_in_other_places_give_equal_files(source, quantize, tmp_path):
    for place in (tmp_path / "a", tmp_path / "b"):
        shutil.copytree(source("llama"), place / "llama")
        text = tiny.add_files(place, {"text.txt": "\n\n".join(tiny.texts())}) / "text.txt"
        for run in ("cold", "warm"):
            quantize(place / "llama", dataset=text, cache_dir=place / "cache").save_pretrained(place / run)
    assert tiny.contents(tmp_path / "a/cold") == tiny.contents(tmp_path / "b/warm")


def test_a_folder_that_only_looks_like_our_scratch_stays(model, tmp_path):
    model.save_pretrained(tiny.add_files(tmp_path, {".partial-results/run.csv": "mine"}))
    assert (tmp_path / ".partial-results/run.csv").read_text() == "mine"


def test_saving_the_same_model_again_keeps_a_changed_tokenizer(model, hub, tmp_path):
    model.save_pretrained(out := tmp_path / "out")
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<s>", {"default": tiny.TEMPLATE, "tools": "{{ messages }}"}
    tokenizer.save_pretrained(out)
    before = tiny.contents(out)
    for _ in range(2):
        model.save_pretrained(out)
        assert tiny.contents(out) == before


def test_stored_attention_masks_are_neither_saved_nor_counted(source, own_source, quantize, tmp_path):
    file = own_source("gpt2") / "model.safetensors"
    save_file(load_file(file) | {"transformer.h.0.attn.bias": torch.ones(1, 1, 256, 256)}, file, {"format": "pt"})
    for name, folder in (("with", file.parent), ("without", source("gpt2"))):
        quantize(folder, **PLAIN).save_pretrained(tmp_path / name)
    assert tiny.contents(tmp_path / "with") == tiny.contents(tmp_path / "without")


def test_a_stop_token_that_is_no_number_is_refused(own_source, quantize):
    tiny.edit_json((folder := own_source("llama")) / "generation_config.json", eos_token_id="x")
    with pytest.raises(MixqError, match="eos_token_id is 'x'"):
        quantize(folder, **PLAIN)


def test_a_base_is_known_by_its_weights_and_not_by_its_folder(quantize, source, hub, tmp_path):
    def push(family, place):
        quantize(shutil.copytree(source(family), tmp_path / place), bits=4, rounding="rtn").push_to_hub("me/tiny")

    push("llama", "first/merged")
    push("llama", "renamed")
    with pytest.raises(MixqError, match="already holds a model"):
        push("qwen2", "second/renamed")
