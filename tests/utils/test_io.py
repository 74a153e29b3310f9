import itertools
import json
from pathlib import Path

import pytest

from hf_mixq import MixqError
from hf_mixq.utils import io

RELEASED = Path(__file__).parents[1] / "fixtures" / "0.2.0"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_json_is_read_in_any_marked_encoding(tmp_path, encoding):
    (tmp_path / "a").write_text('{\n"río": [1]}\n', encoding, newline="\r\n")
    assert io.read_json(tmp_path / "a") == {"río": [1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1: not valid JSON"),
        (b'{\n"a": 1,\n"b" 2}', "line 3: not valid JSON"),
        (b'{\n"\xe9": 1}', "line 2: this is not UTF-8"),
        (b'{"a": 1, "a": 2}', "'a' stands twice"),
        (b"[1]", "holds a JSON list"),
        (b'{"a": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"a":' * 33 + b"1" + b"}" * 33, "over the limit of 32 levels"),
        (b"[" * 100_000, "over the limit of 32 levels"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_fault_in_json_is_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(MixqError, match=message):
        io.read_json(tmp_path / "a")


def test_nesting_up_to_the_limit_is_read():
    text = '{"a":' * 32 + "1" + "}" * 32
    assert io.parse_json(text, "here") == json.loads(text)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a").open("wb") as file:
        file.truncate(120_000_000)
    with pytest.raises(MixqError, match=r"120\.00 MB, over the limit of 100\.00 MB"):
        io.read_json(tmp_path / "a")


def test_a_small_file_of_too_many_values_is_refused_unparsed(tmp_path):
    (tmp_path / "a").write_text('{"a": [' + "[]," * 2_000_000)
    with pytest.raises(MixqError, match="over the limit of 4,000,000 values"):
        io.read_json(tmp_path / "a")


def test_the_plan_and_the_report_of_a_model_with_92_160_layers_are_read(tmp_path, monkeypatch):
    for limit in ("MAX_JSON_BYTES", "MAX_JSON_VALUES"):  # an eighth of the layers, within an eighth of the limits
        monkeypatch.setattr(io, limit, getattr(io, limit) // 8)
    parts = itertools.product(range(60), range(512 // 8), ("gate", "up", "down"))
    names = ["model.language_model.layers.{}.mlp.experts.{}.{}_proj".format(*part) for part in parts]
    plan, report = (io.read_json(RELEASED / name) for name in ("plan.json", "moe/quantization_report.json"))
    layers = {name: {"bits": 4, "group_size": 128, "sym": False} for name in names}
    plan["maps"] = {str(bits): plan["maps"]["5"] | {"per_layer": layers} for bits in range(2, 8)}
    longest = max(report["tensors"], key=lambda tensor: len(str(tensor)))
    report["tensors"] = [longest | {"name": f"{name}.weight"} for name in names]
    for document in (plan, report):
        io.write_text(tmp_path / "a", io.to_json(document))
        assert io.read_json(tmp_path / "a") == document


def test_a_wrong_path_is_named(tmp_path):
    for path, cause in ((tmp_path, "a folder"), (tmp_path / "a", "not there"), (tmp_path / ("a" * 999), "not there")):
        with pytest.raises(MixqError, match=cause):
            io.read_json(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    io.write_text(tmp_path / "a", "old")
    with pytest.raises(MixqError, match="No space left"), io.replacing(tmp_path / "a") as scratch:
        scratch.write_text("ne")
        raise OSError(28, "No space left on device")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_an_output_is_checked_before_the_work(tmp_path):
    (tmp_path / "a").touch()
    for path, cause in ((tmp_path, "is a folder"), (tmp_path / "a", "exists"), (tmp_path / "a" / "b", "not write")):
        with pytest.raises(MixqError, match=cause):
            io.require_new_file(path, overwrite=False)
    io.require_new_file(tmp_path / "a", overwrite=True)
    io.require_new_file(tmp_path / "new" / "b", overwrite=False)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
