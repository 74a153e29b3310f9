import json

import pytest
from huggingface_hub import HfApi, ModelCard, constants

import hf_mixq
from hf_mixq import MixqError
from tests import loopback, tiny
from tests.versions import skip_before

REPO = "me/tiny"


@pytest.fixture(scope="module")
def model(quantize):
    return quantize("llama", rounding="rtn", bits=4, group_sizes=64)


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture(params=["model", "save", "function", "command"])
def push(request, model, folder, cli):
    def command(**options):
        flags = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items()]
        status, _, errors = cli("push", folder, REPO, *flags)
        assert status == 0, errors

    return {
        "model": lambda **options: model.push_to_hub(REPO, **options),
        "save": lambda **options: model.save_pretrained(folder, push_to_hub=True, repo_id=REPO, **options),
        "function": lambda **options: hf_mixq.push_to_hub(folder, REPO, **options),
        "command": command,
    }[request.param]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def published_card(hub, ref="main"):
    return hub.files(REPO, ref)["README.md"].decode()


def edit_published(hub, old, new):
    assert old in published_card(hub)
    hub.files(REPO)["README.md"] = published_card(hub).replace(old, new).encode()


def edit_local(folder, old, new):
    card = (folder / "README.md").read_text()
    assert old in card
    (folder / "README.md").write_text(card.replace(old, new))


def test_every_entry_point_uploads_the_saved_files_with_snippets_that_name_the_repository(hub, push, folder):
    saved = contents(folder)
    push()
    saved["README.md"] = (
        saved["README.md"]
        .replace(b'".", None  # run this in the checkpoint\'s folder', b'"me/tiny", None')
        .replace(b"vllm serve .", b"vllm serve me/tiny")
        .replace(b"--model-path .", b"--model-path me/tiny")
    )
    assert hub.files(REPO) == saved
    assert {"model.safetensors", "tokenizer.json", "bits.png", "allocation.json"} <= saved.keys()
    assert not hub.repos[REPO].private
    assert len(hub.repos[REPO].messages) == 1


def test_every_entry_point_takes_private_revision_token_and_message(hub, push):
    hub.token = "hf_anotherLoopbackOne"
    push(private=True, revision="q4", token=hub.token, commit_message="Four bits")
    assert (hub.repos[REPO].private, hub.repos[REPO].messages, hub.files(REPO)) == (True, ["Four bits"], {})
    assert '= "me/tiny", "q4"\n' in published_card(hub, "q4")
    assert "vllm serve me/tiny --revision q4 --max-model-len" in published_card(hub, "q4")
    assert not any(hub.token.encode() in data for data in hub.files(REPO, "q4").values())


def test_every_entry_point_opens_a_pull_request(hub, push, folder):
    push(create_pr=True)
    assert hub.files(REPO) == {}
    assert hub.files(REPO, "refs/pr/1").keys() == contents(folder).keys()


def test_a_pull_request_goes_to_a_repository_that_the_user_may_not_create(hub, folder, cli):
    hub.repos[REPO], hub.faults["/repos/create"] = loopback.Repository(), [403]
    status, output, _ = cli("push", folder, REPO, "--create-pr", "--json")
    assert (status, json.loads(output)) == (0, {"url": f"{hub.url}/{REPO}/discussions/1"})


def test_private_weights_never_go_to_a_public_repository(hub, folder):
    hub.repos[REPO] = loopback.Repository(private=False)
    with pytest.raises(MixqError, match="exists and is public"):
        hf_mixq.push_to_hub(folder, REPO, private=True)
    assert (hub.files(REPO), hub.blobs) == ({}, {})


def test_a_wrong_token_is_one_line_that_does_not_show_it(hub, folder, cli):
    for token, cause in (("hf_wrongOne", "HTTP 401"), ("hf_wrongOne\n", "line break")):
        status, output, errors = cli("push", folder, REPO, "--token", token)
        assert (status, output, errors.count("\n")) == (1, "", 1)
        assert cause in errors and "hf_wrongOne" not in errors
    assert hub.repos == {}


def test_without_a_login_the_error_says_how_to_log_in(hub, folder, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(MixqError, match="hf auth login"):
        hf_mixq.push_to_hub(folder, REPO)


def test_offline_mode_is_named(hub, folder, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MixqError, match="offline mode"):
        hf_mixq.push_to_hub(folder, REPO)


@pytest.mark.parametrize("fault", [429, loopback.DROP])
@pytest.mark.parametrize("step", ["/repos/create", "/tree/", "/resolve/", "/blobs/", "/commit/"])
def test_a_passing_fault_is_retried(hub, folder, step, fault):
    hub.repos[REPO] = loopback.Repository(refs={"main": {"README.md": b"Mine."}})
    hub.faults[step] = [fault, fault]
    hf_mixq.push_to_hub(folder, REPO)
    assert (hub.faults[step], hub.files(REPO)) == ([], contents(folder))


def test_a_lost_answer_never_opens_a_second_pull_request(hub, folder):
    hub.faults = {"/repos/create": [loopback.LOSE], "/commit/": [429, loopback.LOSE]}
    with pytest.raises(MixqError, match=f"may be open all the same: look at {hub.url}/{REPO}/discussions"):
        hf_mixq.push_to_hub(folder, REPO, create_pr=True)
    assert list(hub.repos[REPO].refs) == ["main", "refs/pr/1"]


def test_a_commit_whose_answer_is_lost_is_made_again(hub, folder):
    hub.faults["/commit/"] = [loopback.LOSE]
    hf_mixq.push_to_hub(folder, REPO)
    assert hub.files(REPO) == contents(folder)


def test_a_pull_request_goes_to_a_branch_which_upload_folder_refuses(hub, folder):
    hub.repos[REPO] = loopback.Repository(refs={"main": {}, "q4": {"notes.txt": b"Mine."}})
    hf_mixq.push_to_hub(folder, REPO, revision="q4", create_pr=True)
    assert hub.files(REPO, "refs/pr/1") == contents(folder) | {"notes.txt": b"Mine."}
    skip_before("huggingface-hub", "2.4")
    with pytest.raises(ValueError, match="default branch"):
        HfApi().upload_folder(repo_id=REPO, folder_path=folder, revision="q4", create_pr=True)


@pytest.mark.parametrize(("fault", "cause"), [(401, "HTTP 401"), (429, "limiting"), (loopback.DROP, "connection")])
def test_a_failed_upload_leaves_the_folder_as_it_was_and_can_be_run_again(hub, model, folder, fault, cause):
    saved = contents(folder)
    hub.faults["/commit/"] = [fault] * 99
    with pytest.raises(MixqError, match=cause):
        model.save_pretrained(folder, push_to_hub=True, repo_id=REPO)
    assert (contents(folder), hub.files(REPO)) == (saved, {})
    hub.faults.clear()
    model.save_pretrained(folder, push_to_hub=True, repo_id=REPO)
    assert hub.files(REPO) == contents(folder)


def test_a_published_card_that_cannot_be_fetched_is_not_overwritten(hub, folder):
    hub.repos[REPO] = loopback.Repository(refs={"main": {"README.md": b"Mine."}})
    hub.faults["/resolve/"] = [503] * 99
    with pytest.raises(MixqError, match="Could not upload"):
        hf_mixq.push_to_hub(folder, REPO)
    assert hub.files(REPO) == {"README.md": b"Mine."}


def test_text_added_on_the_hub_is_kept_once(hub, push):
    hub.repos[REPO] = loopback.Repository(refs={"main": {"README.md": b"---\ntags: [mine]\n---\nFirst note.\n"}})
    push()
    edit_published(hub, "<!-- hf-mixq: begin", "Second note.\n\n<!-- hf-mixq: begin")
    push()
    push()
    card = ModelCard(published_card(hub))
    assert [card.text.count(part) for part in ("First note.", "Second note.", "## Size")] == [1, 1, 1]
    assert card.data.tags.count("mine") == card.data.tags.count("hf-mixq") == 1


def test_a_licence_that_was_out_of_reach_is_added_by_the_push(hub, folder):
    base = {"LICENSE": b"Be kind.", "README.md": b"---\nlicense: mit\n---\n"}
    hub.repos["me/base"] = loopback.Repository(refs={"main": base})
    tiny.edit_json(folder / "hf-mixq-files.json", unfetched=[["me/base", "main"]])
    hf_mixq.push_to_hub(folder, REPO)
    record = json.loads(hub.files(REPO)["hf-mixq-files.json"])
    assert (hub.files(REPO)["LICENSE"], ModelCard(published_card(hub)).data.license) == (b"Be kind.", "mit")
    assert record["unfetched"] == [] and "LICENSE" in record["files"]


def test_an_empty_card_does_not_replace_the_published_one(hub, folder):
    hub.repos[REPO] = loopback.Repository(refs={"main": {"README.md": b"Mine."}})
    (folder / "README.md").write_text("")
    hf_mixq.push_to_hub(folder, REPO)
    assert "Mine." in published_card(hub)


def test_edits_on_both_sides_are_kept_once(hub, folder):
    edit_local(folder, "end -->\n", "end -->\n\nShared.\n")
    hf_mixq.push_to_hub(folder, REPO)
    edit_local(folder, "Shared.", "Shared.\n\nLocal.")
    edit_local(folder, "library_name: transformers", "library_name: mine")
    edit_published(hub, "Shared.", "Shared.\n\nRemote.")
    edit_published(hub, "pipeline_tag: text-generation", "pipeline_tag: translation")
    hf_mixq.push_to_hub(folder, REPO)
    card = ModelCard(published_card(hub))
    assert card.text.endswith("end -->\n\nShared.\n\nLocal.\n\nRemote.\n")
    assert (card.data.library_name, card.data.pipeline_tag) == ("mine", "translation")
    assert hub.files(REPO) == contents(folder)


def test_stale_weights_go_and_hidden_files_stay_at_home(hub, model, folder):
    model.push_to_hub(REPO, max_shard_size="50kB")
    assert "model.safetensors.index.json" in hub.files(REPO)
    hub.files(REPO)["notes.txt"] = b"Mine."
    saved = contents(folder).keys()
    (folder / ".env").write_text("private")
    hf_mixq.push_to_hub(folder, REPO)
    assert hub.files(REPO).keys() == {*saved, "notes.txt"}


def test_local_faults_are_found_before_a_repository_is_made(hub, folder):
    with pytest.raises(MixqError, match="not a repository name"):
        hf_mixq.push_to_hub(folder, "me/too/deep")
    edit_local(folder, "library_name: transformers", "library_name: [")
    with pytest.raises(MixqError, match="broken YAML"):
        hf_mixq.push_to_hub(folder, REPO)
    (folder / "model.safetensors").unlink()
    with pytest.raises(MixqError, match="no safetensors"):
        hf_mixq.push_to_hub(folder, REPO)
    assert hub.repos == {}


def test_check_takes_a_hub_id(hub, folder, cli):
    hf_mixq.push_to_hub(folder, REPO, revision="side")
    status, out, err = cli("check", REPO, "--revision", "side", "--no-run")
    assert status == 0 and out.startswith("It will load"), err
    status, _, err = cli("check", "me/absent")
    assert status == 1 and "me/absent, which is no folder here" in err
