"""Of a model's folder, only what its loaders need and its licence reach the checkpoint."""

import json

import pytest
from transformers import AutoTokenizer

from hf_mixq import MixqError
from hf_mixq.hf.sources.folders import MemoryFolder
from hf_mixq.hf.sources.side_files import SideFiles
from tests import tiny

PLAIN = {"bits": 4, "group_sizes": 32, "rounding": "rtn", "target_bpw": 5}
PRIVATE = [
    "train.py",
    "modeling_notes.py",
    "preprocessing_data.py",
    "tokenizer_training_corpus.txt",
    "vocab_from_emails.txt",
    "license_keys.txt",
    "prompt.jinja",
    "01_data/patients.csv",
    ".env",
]


def test_files_that_merely_lie_beside_the_model_are_not_taken(own_source, quantize, tmp_path):
    folder = tiny.add_files(own_source("llama"), dict.fromkeys(PRIVATE, "secret") | {"LICENSE.md": "Be kind."})
    tiny.edit_json(folder / "tokenizer_config.json", name_or_path=str(tmp_path), token="secret")
    quantize(folder, **PLAIN).save_pretrained(tmp_path / "out")
    saved = tiny.contents(tmp_path / "out")
    assert saved["LICENSE.md"] == b"Be kind."
    assert [name for name, data in saved.items() if b"secret" in data or bytes(tmp_path) in data] == []
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.TEMPLATE


def test_remote_code_comes_with_what_it_imports_and_the_vocabulary_that_it_names():
    files = {
        "modeling_x.py": "from .layers.attention import Attention\nfrom . import rope",
        "layers/attention.py": "from ..norms import Norm",
        "norms.py": "",
        "rope.py": "",
        "words.py": 'VOCAB_FILES_NAMES = {"vocab_file": "x.tiktoken"}',
        "x.tiktoken": "",
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["words.Words", None]}}),
        "modules.json": json.dumps([{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]),
        "2_Dense/config.json": "{}",
    }
    others = dict.fromkeys([*PRIVATE, "layers/experiment.py", "2_Dense/log.txt"], "")
    folder = MemoryFolder({name: text.encode() for name, text in (files | others).items()})
    config = {"auto_map": {"AutoModelForCausalLM": "modeling_x.Model", "AutoConfig": "../train.Config"}}
    assert SideFiles(folder, "model", config).for_loaders().keys() == files.keys()


def test_a_template_that_only_the_processor_has_reaches_the_tokenizer(own_source, quantize, tmp_path):
    (folder := own_source("gemma3_vision")).joinpath("chat_template.jinja").unlink()
    tiny.edit_json(folder / "chat_template.json", chat_template=tiny.TEMPLATE)
    quantize(folder, **PLAIN).save_pretrained(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("generation_config.json", '{"top_k": 5,}', "generation_config.json"),
        ("tokenizer_config.json", "[1", "tokenizer_config.json"),
        ("preprocessor_config.json", "", "preprocessor_config.json"),
        ("modules.json", "{}", "modules.json"),
        ("tokenizer.json", "{}", "tokenizer"),
        ("chat_template.jinja", "{% for %}", "template"),
        ("README.md", "---\nlicense: [\n---\n", "README.md"),
    ],
)
def test_a_broken_one_is_named_before_measuring(own_source, quantize, monkeypatch, name, text, cause):
    monkeypatch.setattr("hf_mixq.api.pipeline.calibrate", lambda *_: pytest.fail("calibration started"))
    with pytest.raises(MixqError, match=cause):
        quantize(tiny.add_files(own_source("llama"), {name: text}))
