"""Several sizes in one command, compared and pushed together."""

import json
import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard

from hf_mixq import MixqError
from hf_mixq.api import pipeline
from hf_mixq.cli import commands, main
from hf_mixq.publish.card_merge import split_card
from hf_mixq.stages.calibration import collect
from hf_mixq.stages.evaluation.reference import Reference
from tests import loopback, tiny
from tests.llama_cpp import write_gguf_model

pytestmark = pytest.mark.xdist_group("family")
SMALL = ["--num-samples", "4", "--seq-len", "32", "--eval-samples", "5"]
QUICK = [*SMALL, "--rounding", "rtn"]
NOT_ITS_OWN = {"include_defaults": False}  # listing them takes long
LABELS = ["3.5bpw", "4.5bpw", "5.5bpw"]


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: calls.append(given) or real(*given, **more))
    return calls


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    home = tmp_path_factory.mktemp("family")
    shutil.copytree(source("llama"), home / "llama")
    with pytest.MonkeyPatch.context() as patch:
        measured = counting(patch, collect, "_measure_into")
        words = ["quantize", home / "llama", "--bpw", "5.5,3.5, 4.5", "-o", home / "out", "--cache-dir", home / "cache"]
        assert main([*map(str, words), *SMALL]) == 0
    assert len(measured) == 1
    return home


@pytest.fixture
def family(built, tmp_path):
    for name in ("llama", "out"):
        shutil.copytree(built / name, tmp_path / name)
    return tmp_path / "out"


@pytest.fixture
def hub(tmp_path):
    with loopback.running(tmp_path) as running:
        yield running


def summary_of(folder):
    return json.loads((folder / "quantization_report.json").read_text())["summary"]


def test_each_size_has_the_weights_of_a_run_of_its_own(built, cli, tmp_path):
    assert sorted(path.name for path in (built / "out").glob("[!.]*")) == [*LABELS, "README.md"]
    assert cli("quantize", built / "llama", "--bpw", 4.5, "-o", tmp_path / "one", *SMALL)[0] == 0
    alone, member = (folder / "model.safetensors" for folder in (tmp_path / "one", built / "out/4.5bpw"))
    assert alone.read_bytes() == member.read_bytes()


def test_a_card_starts_with_what_a_reader_chooses_by(built):
    card, summary = (built / "out/4.5bpw/README.md").read_text(), summary_of(built / "out/4.5bpw")
    headings = re.findall("^## (.*)", card, re.MULTILINE)
    assert headings[:5] == ["Size", "Quality", "Other sizes", "Prompt format", "Running it"]
    assert "one sequence of 256 tokens" in card and "<user>{prompt}" in card and "--dtype bfloat16" in card
    assert "Predicted" not in card and "identical" not in card.lower()
    assert summary["uniform"]["scheme"] == "4-bit g32"
    for quality in (summary["quality"], summary["uniform"]["quality"]):
        assert all(f"{own['mean_kl_divergence']:.4f}" in card for own in quality["by_domain"].values())
    links = re.findall(r"\]\((\.\./.*?)\)", card)
    assert links == ["../3.5bpw/README.md", "../5.5bpw/README.md"]
    assert f"{summary_of(built / 'out/3.5bpw')['quality']['mean_kl_divergence']:.4f}" in card


def test_the_uniform_figure_is_that_of_a_uniform_run(built, cli, tmp_path):
    uniform = ["--bpw", 5, "--bits", 4, "--group-sizes", 32, "--rounding", "rtn", "--json"]
    own = json.loads(cli("quantize", built / "llama", "-o", tmp_path / "a", *QUICK, "--json")[1])
    real = json.loads(cli("quantize", built / "llama", "-o", tmp_path / "b", *SMALL, *uniform)[1])
    assert own["result_bytes"] + own["uniform"]["added_bytes"] == real["result_bytes"]
    assert own["uniform"]["bpw"] == real["bpw"]
    assert f"({real['bpw']:.2f} bits per weight)" in (tmp_path / "a" / "README.md").read_text("utf-8")
    assert real["uniform"]["quality"]["mean_kl_divergence"] == pytest.approx(
        real["quality"]["mean_kl_divergence"], 1e-3
    )


def test_a_failed_size_keeps_the_others_and_the_same_command_makes_it(built, cli, tmp_path, monkeypatch):
    real, made = pipeline.describe, []

    def failing(job, *others):
        made.append(job.settings.target.size)
        if len(made) == 1:
            raise MixqError("The disk is full.")
        return real(job, *others)

    monkeypatch.setattr(pipeline, "describe", failing)
    words = ["quantize", built / "llama", "--size", "125kB,0.14MB", "-o", out := tmp_path / "out", *QUICK]
    status, printed, _ = cli(*words)
    assert (status, [path.name for path in out.glob("[!.]*/")]) == (1, ["140kB"])
    assert "125kB failed: The disk is full." in printed
    assert cli(*words)[0] == cli(*words)[0] == 0
    assert made == [125_000, 140_000, 125_000]
    assert "../125kB/README.md" in (out / "140kB/README.md").read_text()
    assert "already holds a model" in cli(*words, "--seed", 1)[2]
    assert "holds several sizes" in cli("quantize", built / "llama", "--bpw", 6, "-o", out, *QUICK)[2]
    (out / "140kB/model.safetensors").unlink()
    assert (cli(*words)[0], made[3:]) == (0, [140_000])


@pytest.mark.parametrize(
    ("budget", "cause"),
    [
        ("--bpw 4.5,1", "smallest possible"),
        ("--size 140kB,9kB", "smallest possible"),
        ("--bpw 3,4 --size 1MB", "only one"),
        ("--bpw 9,10", "largest possible"),
        ("--size 140000,140001", "share a folder"),
    ],
)
def test_a_wrong_size_is_refused_before_any_is_made(built, cli, tmp_path, budget, cause):
    status, _, errors = cli("quantize", built / "llama", *budget.split(), "-o", tmp_path / "out", *QUICK)
    assert (status, cause in errors, (tmp_path / "out").exists()) == (1, True, False)


def test_eval_finds_the_base_and_runs_it_once(family, cli, tmp_path, monkeypatch):
    references = counting(monkeypatch, Reference, "__init__")
    gguf = write_gguf_model(tmp_path / "llama", tmp_path / "float.gguf", "F16")
    status, printed, _ = cli("eval", family, gguf, "--eval-samples", 5, "-o", tmp_path / "kl.json")
    entries = json.loads((tmp_path / "kl.json").read_text())["checkpoints"]
    assert (status, len(references), len(entries)) == (0, 1, 4)
    for label, entry in zip(LABELS, entries, strict=False):
        own = summary_of(family / label)["quality"]["mean_kl_divergence"]
        assert entry["quality"]["mean_kl_divergence"] == pytest.approx(own, rel=0.02)
        assert entry["file_bytes"] == (family / label / "model.safetensors").stat().st_size
    assert "KL against size" in printed and (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")
    shutil.rmtree(tmp_path / "llama")
    assert "Give --base" in cli("eval", family)[2]


def test_one_broken_checkpoint_leaves_the_rest_of_the_table(family, cli):
    (family / "3.5bpw/model.safetensors").write_bytes(b"")
    status, printed, _ = cli("eval", family, "--eval-samples", 2)
    assert status == 1 and "3.5bpw failed" in printed and "B  " in printed


def test_the_current_folder_as_the_base_lacks_no_adapter(family, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "llama")
    status, _, errors = cli("eval", family / "4.5bpw", "--base", ".", "--eval-samples", 2)
    assert status == 0 and "adapter" not in errors


def test_push_makes_a_repository_for_each_size_and_links_them(family, cli, hub):
    status, printed, _ = cli("push", family, "me/tiny")
    assert (status, len(printed.split())) == (0, 3)
    for label in LABELS:
        files = hub.files(f"me/tiny-{label}")
        assert files["model.safetensors"] == (family / label / "model.safetensors").read_bytes()
        links = re.findall(rf"\]\({hub.url}/me/tiny-(.*?)\)", card := files["README.md"].decode())
        assert links == [other for other in LABELS if other != label] and f"vllm serve me/tiny-{label}" in card


def test_a_size_that_is_pushed_alone_links_to_no_local_folder(family, cli, hub):
    assert cli("push", family / "4.5bpw", "me/one")[0] == 0
    assert b"../" not in hub.files("me/one")["README.md"]


def test_inspect_tells_a_person_what_a_folder_holds(built, cli):
    assert all(label in cli("inspect", built / "out")[1] for label in LABELS)
    printed = cli("inspect", built / "out/4.5bpw")[1]
    assert all(word in printed for word in ("Base", "Layers by width", "KL, code", "Made for", "Memory to serve"))
    assert json.loads(cli("inspect", built / "out/4.5bpw", "--json")[1])["kind"] == "hf-mixq bit map"


@pytest.fixture
def task(tmp_path):
    rows = [{"question": text[:40], "choices": [text[:6], text[-6:]], "label": 0} for text in tiny.texts()[:12]]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "datasets")}
    settings = {"task": "pick|next", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    settings |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
    settings |= {"doc_to_target": "label", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "task.yaml").write_text(json.dumps(settings))
    return tmp_path / "task.yaml"


def test_task_scores_go_into_the_report_the_card_and_its_model_index(family, cli, task, tmp_path, quantize):
    folder = family / "3.5bpw"
    gguf = write_gguf_model(tmp_path / "llama", tmp_path / "float.gguf")
    for limit in (8, 12):
        status, printed, errors = cli(
            "eval", folder, gguf, "--tasks", task, "--limit", limit, "--eval-samples", 2, "--json"
        )
        assert status == 0, errors
    (score,), (same,) = (entry["tasks"] for entry in json.loads(printed)["checkpoints"])
    assert summary_of(folder)["tasks"] == [score] and (score["metric"], score["examples"]) == ("acc", 12)
    assert same["value"] == same["float_value"] == score["float_value"]
    assert score["stderr"] == pytest.approx((score["value"] * (1 - score["value"]) / 11) ** 0.5)
    card = ModelCard.load(folder / "README.md")
    assert [one.metric_value for one in card.data.eval_results] == [score["value"], score["stderr"]]
    assert card.text.count("| pick&#124;next | acc | 0 | 12 |") == 1 and str(tmp_path) not in card.content

    quantize("llama", rounding="rtn").save_pretrained(folder, overwrite=True)
    assert "pick" not in (folder / "README.md").read_text()


def test_a_group_is_scored_while_offloaded_and_a_users_own_results_stay(family, cli, task, quantize, monkeypatch):
    from lm_eval import tasks

    monkeypatch.setattr(tasks, "TaskManager", lambda real=tasks.TaskManager, **given: real(**given | NOT_ITS_OWN))
    group = {"group": "both", "task": ["pick|next"], "aggregate_metric_list": [{"metric": "acc"}]}
    task.with_name("group.yaml").write_text(json.dumps(group))
    card, mine = family / "3.5bpw/README.md", [{"name": "mine", "results": [{"task": {"type": "x"}}]}]
    card.write_text(card.read_text().replace("tags:", f"model-index: {json.dumps(mine)}\ntags:", 1))
    words = ["--tasks", task.with_name("group.yaml"), "--eval-samples", 2, "--max-memory", "cpu=100kB"]
    status, _, errors = cli("eval", card.parent, *words)
    assert status == 0, errors
    (entry,) = split_card(card.read_text())[0]["model-index"]
    assert (entry["name"], entry["results"][1]["dataset"]["name"]) == ("mine", "both")
    quantize("llama", rounding="rtn").save_pretrained(card.parent, overwrite=True)
    assert split_card(card.read_text())[0]["model-index"] == mine


def test_a_wrong_task_file_is_refused_before_the_model_loads(family, cli, task, monkeypatch):
    monkeypatch.setattr(commands, "compare", None)
    assert "is not there" in cli("eval", family, "--tasks", task.with_name("other.yaml"))[2]
    task.with_name("rows.jsonl").unlink()
    assert "could not load" in cli("eval", family, "--tasks", task)[2]


@pytest.mark.parametrize("change", ["nothing", "template", "weights", "dataset"])
def test_a_size_is_stale_whenever_a_single_run_would_differ(own_source, cli, tmp_path, change):
    folder, data = own_source("llama"), tiny.add_files(tmp_path / "data", {"part/a.txt": "\n\n".join(tiny.texts())})
    words = ["quantize", folder, "-o", tmp_path / "out", "--bpw", "4,5", "--dataset", data, "--no-eval", *QUICK[:4]]
    assert cli(*words, "--rounding", "rtn")[0] == 0
    before = tiny.contents(tmp_path / "out")
    if change == "template":
        (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + " ")
    elif change == "weights":
        tiny.build("llama", folder, torch.float16)
    elif change == "dataset":
        (data / "part/a.txt").write_text("\n\n".join(tiny.texts(seed=3)))
    status, _, errors = cli(*words, "--rounding", "rtn")
    assert (status != 0, "--overwrite" in errors) == (change != "nothing",) * 2, errors
    assert tiny.contents(tmp_path / "out") == before


def test_a_size_that_another_run_saves_meanwhile_is_kept(source, quantize, cli, tmp_path, monkeypatch):
    rival, out, measure = quantize("llama", target_bpw=5, seed=1), tmp_path / "out", collect._measure_into

    def race(*given, **more):
        rival.save_pretrained(out / "5bpw")
        return measure(*given, **more)

    monkeypatch.setattr(collect, "_measure_into", race)
    status, printed, _ = cli("quantize", source("llama"), "-o", out, "--bpw", "4,5", "--no-eval", *QUICK)
    rival.save_pretrained(tmp_path / "rival")
    assert status == 1 and "already holds a model" in printed
    assert (out / "5bpw/model.safetensors").read_bytes() == (tmp_path / "rival/model.safetensors").read_bytes()
