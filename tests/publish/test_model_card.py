import html
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, RepoCard

from hf_mixq import MixedQuantConfig, MixqError
from hf_mixq.api.problem import rules_for
from hf_mixq.cli.arguments import build_parser
from hf_mixq.publish.card_merge import BEGIN, END, for_repository, merge_cards
from hf_mixq.publish.quality import as_text
from hf_mixq.spec.command import quantize_command
from hf_mixq.spec.options import OPTIONS
from hf_mixq.spec.resolving import resolve
from tests import tiny

QUICK = {"rounding": "rtn", "bits": 4, "group_sizes": 64}
HOSTILE = "x`$(echo y)` <img src=z> [a](b) | __c__ \"d\" 'e' {{ 7*7 }}: #"
BASE_CARD = """---
license: other
license_name: "a: b\\n---\\ninjected: true"
language: [en, no]
tags: [theirs]
---
The base's own words.
"""


def saved_card(model, folder, **options):
    model.save_pretrained(folder, **options)
    return ModelCard.load(folder / "README.md")


def parsed(command):
    arguments = build_parser().parse_args(shlex.split(command.replace("\\\n", ""))[1:])
    return arguments, {name: value for name in OPTIONS if (value := getattr(arguments, name)) is not None}


@pytest.fixture(scope="module")
def from_hub(source, quantize, tmp_path_factory):
    """A model loaded from a snapshot in a Hub cache."""
    snapshot = tmp_path_factory.mktemp("hub") / "models--acme--tiny" / "snapshots" / ("a" * 40)
    shutil.copytree(source("llama"), snapshot / "llama")
    (snapshot / "llama" / "README.md").write_text(BASE_CARD)
    (snapshot / "llama" / "LICENSE.txt").write_text("Be kind.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        return quantize(snapshot / "llama", **QUICK)


@pytest.fixture(scope="module")
def native(quantize):
    return quantize("llama", **QUICK, runtime="hf-mixq")


def test_metadata_names_the_base_and_inherits_its_licence_and_languages(from_hub, tmp_path):
    card = saved_card(from_hub, tmp_path)
    assert card.data.to_dict() == {
        "base_model": "acme/tiny",
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "a: b\n---\ninjected: true",
        "language": ["en", "no"],
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["hf-mixq", "mixed-precision", "quantized", "auto-round", "vllm"],
    }
    assert (tmp_path / "LICENSE.txt").read_text() == "Be kind."
    assert "[LICENSE.txt](LICENSE.txt)" in card.text and "own words" not in card.text
    assert f"--revision {'a' * 40}" in card.text


def test_the_native_card_says_that_vllm_cannot_load_it_and_its_snippet_runs(native, tmp_path, monkeypatch, capsys):
    card = saved_card(native, tmp_path)
    assert "vLLM can't load it" in card.text and "vllm serve" not in card.text
    assert card.data.tags == ["hf-mixq", "mixed-precision", "quantized"]
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert "Why is the sky blue?" in capsys.readouterr().out


def test_saving_over_another_model_keeps_the_users_edits_and_none_of_the_old_facts(from_hub, native, tmp_path):
    from_hub.save_pretrained(tmp_path)
    edited = (tmp_path / "README.md").read_text().replace("- vllm\n", "- vllm\n- mine\ndatasets: [a/b]\n")
    (tmp_path / "README.md").write_text(edited.replace(BEGIN, f"Size\n\n{BEGIN}") + "\nThanks.\n", newline="\r\n")
    native.save_pretrained(tmp_path, overwrite=True)
    card = saved_card(native, tmp_path)
    assert card.data.to_dict() == {
        "library_name": "hf-mixq",
        "pipeline_tag": "text-generation",
        "tags": ["hf-mixq", "mixed-precision", "quantized", "mine"],
        "datasets": ["a/b"],
    }
    assert card.text.strip().startswith(f"Size\n\n{BEGIN}") and card.text.endswith(f"{END}\n\nThanks.\n")


@pytest.mark.parametrize(
    "text", ["---\nBetween two rules.\n---\nAfter.", "```\na\n\nb\n```\n\nAnd\n\n```\nc\n\nb\n```"]
)
def test_merging_keeps_the_users_text_as_it_is_and_once(text):
    ours = f"---\nlicense: mit\n---\n{BEGIN}\nOurs.\n{END}\n"
    merged = merge_cards(ours, text)
    assert merged.endswith(f"{END}\n\n{text}\n")
    assert merge_cards(merged, merged) == merge_cards(ours, merged) == merge_cards(merged, text) == merged


def test_merging_keeps_what_the_hubs_own_parser_would_lose():
    card = "---\nthumbnail: null\n---\n\nMine.\n"
    assert merge_cards("", card) == card
    assert RepoCard(card).data.to_dict() == {}
    with pytest.raises(ValueError, match="should be a dict"):
        RepoCard("---\nBetween two rules.\n---\n")


def test_only_the_usage_snippets_come_to_name_the_repository():
    usage = "## Running it\n\n```sh\nvllm serve .\n```\n\n"
    quoted = f"````text\n{usage}````\n\n"
    card = f"{usage}{BEGIN}\n{quoted}{usage}## Reproducing it\n\n{quoted}{END}\n"
    named = usage.replace("serve .", "serve me/tiny --revision 'a b'")
    assert for_repository(card, "me/tiny", "a b") == card.replace(quoted + usage, quoted + named)


@pytest.mark.parametrize(
    ("front", "cause"), [("a: [", "broken YAML"), ("a: 2024-13-45", "broken"), ("a: &a [*a]", "over")]
)
def test_broken_metadata_is_refused(front, cause):
    with pytest.raises(MixqError, match=cause):
        merge_cards("Ours.", f"---\n{front}\n---\n")


@pytest.mark.parametrize("given_as", ["paths", "objects"])
def test_no_saved_file_holds_a_token_a_folder_or_calibration_text(
    source, quantize, native, tmp_path, monkeypatch, given_as
):
    home = tmp_path / "home-of-jo"
    monkeypatch.setenv("HOME", str(home))
    shutil.copytree(source("llama"), home / "clients" / "llama")
    native.save_pretrained(home / "clients" / "earlier")
    texts = {"dataset": ["Confidential memo. " * 40], "eval_dataset": ["Confidential, held out. " * 9]}
    if given_as == "paths":
        for name, [text] in texts.items():
            (home / "clients" / f"{name}.txt").write_text(text)
        options = {"dataset": "~/clients/dataset.txt", "eval_dataset": home / "clients" / "eval_dataset.txt"}
        options |= {"tokenizer": "~/clients/llama", "plan": home / "clients" / "earlier"}
    else:
        options = texts | {"tokenizer": type(tiny.tokenizer()).from_pretrained(home / "clients" / "llama")}
    options |= {"cache_dir": home / "clients" / "cache", "evaluate": True, "eval_samples": 2, "rounding": "imatrix"}
    model = quantize(home / "clients" / "llama", load={"token": "hf_notASecret"}, num_samples=2, **options)
    card = saved_card(model, tmp_path / "out")
    private = ("hf_notASecret", "Confidential", "home-of-jo", "clients", str(tmp_path.parent))
    files = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert [(name, word) for name, data in files.items() for word in private if word.encode() in data] == []
    assert f"--dataset {'dataset.txt' if given_as == 'paths' else 'your-dataset.jsonl'}" in card.text
    assert "Mean KL divergence" in card.text and "Calibration never saw it." in card.text


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
def test_hostile_names_stay_text(source, quantize, tmp_path):
    name = f"{HOSTILE} ``` {END}"
    folder = Path(shutil.copytree(source("llama"), tmp_path / name))
    (dataset := tmp_path / f"-{name}.txt").write_text("\n\n".join(tiny.texts()))
    card = saved_card(quantize(folder, dataset=dataset, rounding="imatrix", num_samples=2), tmp_path / "out")
    prose, command = re.fullmatch(r"(.*)````sh\n(.*)\n````\s*" + END + r"\s*", card.text, re.DOTALL).groups()
    assert card.text.count(END) == 1
    assert html.unescape(prose).count(name) == 3
    assert not any(markup in prose for markup in ("<img", "[a](b)", "__c__", "`$("))
    shown = subprocess.run(["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True, check=True)
    arguments = build_parser().parse_args(shown.stdout.splitlines()[1:])
    assert (arguments.model, arguments.dataset) == (name, dataset.name)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("acme/Tiny-1.5B_v2", "acme/Tiny-1.5B_v2"),
        ("__a__", "&#95;&#95;a&#95;&#95;"),
        ("- a\n# b", "&#45; a &#35; b"),
        ("1. a", "1&#46; a"),
        ("http://www.example.org", "http&#58;//www&#46;example.org"),
    ],
)
def test_only_markup_is_escaped(name, shown):
    assert as_text(name) == shown


@pytest.mark.parametrize(
    "options",
    [
        {"target_bpw": 4.3125, "bits": ["ternary", 4], "group_sizes": [32, 64], "runtime": "hf-mixq", "seed": 3},
        {"target_size": 3_758_096_385, "floors": {"attention": 4, "mlp": 3}, "evaluate": False, "tensor_parallel": 2},
        {"max_kl": 1e-05, "floors": "dynquant", "sensitivity": "kl", "trust_remote_code": True, "rounding": "rtn"},
        {"overrides": {r"a=b\.(q|k)": (4, 64), "c": {"bits": 3, "sym": False}, "d": "float"}, "floors": {}},
        {"modules_to_not_convert": ["-a", "*.b c"], "dataset": "a/b:en:train", "text_column": "--text"},
        {"eval_dataset": "c4", "eval_samples": 3, "num_samples": 4, "max_samples": 9, "seq_len": 32, "batch_size": 2},
    ],
)
def test_the_command_parses_back_to_the_same_options(options):
    arguments, found = parsed(quantize_command("acme/tiny", "v2", options))
    assert (arguments.model, arguments.revision) == ("acme/tiny", "v2")
    found |= {name: found[name][0] for name in ("target_bpw", "target_size") if name in found}
    first, second = MixedQuantConfig(**options), MixedQuantConfig(**found)
    spelt_otherwise = dict.fromkeys(("bits", "group_sizes", "overrides", "floors"))
    assert first.to_dict() | spelt_otherwise == second.to_dict() | spelt_otherwise
    assert rules_for(resolve(first)) == rules_for(resolve(second))
