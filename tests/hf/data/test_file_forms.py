import contextlib
import csv
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_mixq import MixqError
from hf_mixq.hf.data import load
from hf_mixq.hf.data.columns import to_document
from hf_mixq.hf.data.load import read_records

TEXTS = ['Río, "水"; x', "two\nlines", "007", "NA"]
EXPECTED = '<s>Río, "水"; x\n\n<s>two\nlines\n\n<s>007\n\n<s>NA\n\n'
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
CSV = 'id,text\n1,"Río, ""水""; x"\n2,"two\nlines"\n3,007\n4,NA\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {
    "a.txt": "\n\n".join(TEXTS),
    "a.csv": CSV,
    "a.tsv": 'id\ttext\n1\tRío, "水"; x\n2\t"two\nlines"\n3\t007\n4\tNA\n',
    "a.jsonl": JSONL,
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
}


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def documents(path):
    return [found for record, _ in read_records(path, None, "train") if (found := to_document(record))]


@pytest.mark.parametrize("name", CLEAN)
def test_encodings_and_line_ends_change_nothing(seen, tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"):
        for end in ("\n", "\r\n", "\r"):
            content = f"\n{CLEAN[name]}\n \n".replace("\n", end).encode(encoding)
            assert seen(write(tmp_path, name, content)) == EXPECTED


SAVED_OTHERWISE = {
    "semicolons.csv": 'sep=;\nID;Text\n1;"Río, ""水""; x"\n2;"two\nlines"\n3;007\n4;NA',
    "title.CSV": "Calibration text, March\n\n" + CSV,
    "two-row-header.csv": "Details,,Values\n" + CSV.replace("id,text", "id,text,score"),
    "blank-rows.csv": "\n" * 30 + CSV.replace("3,007", ",\n9,\n\n3,007,,"),
    "spaced.csv": 'id, text\n1, "Río, ""水""; x"\n2, "two\nlines"\n3, 007\n4, NA\n',
    "joined.csv": CSV.replace("3,007", "\ufeffid,text\n3,007"),
    "joined.txt": CLEAN["a.txt"].replace("007", "\ufeff007"),
    "joined.jsonl": JSONL.replace("\n", '\n\ufeff{"id": 9, "text": null}\nnull\n'),
    "array.jsonl": CLEAN["a.json"],
    "lines.json": JSONL,
    "indented.jsonl": "".join(json.dumps(row, indent=1) for row in ROWS),
    "joined.json": json.dumps(ROWS[:2]) + "\n" + json.dumps(ROWS[2:]),
    "numbers.json": json.dumps([row | {"score": float("nan"), "hash": 2**70} for row in ROWS]),
    "strings.json": json.dumps(TEXTS),
    "columns.json": json.dumps({"Text": [None, *TEXTS], "id": [0, 1, 2, 3, 4]}),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "splits.json": json.dumps({"test": ["no"], "train": ROWS}),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "pandas.csv": pd.DataFrame(ROWS).to_csv(),
    "[1].parquet": pd.DataFrame([*ROWS, {"id": 9, "text": None}]).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED_OTHERWISE)
def test_files_as_people_save_them_give_the_same_tokens(seen, tmp_path, name):
    assert seen(write(tmp_path, name, SAVED_OTHERWISE[name])) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a\n\ncafé".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.txt", b"PK\x03\x04\0\0", "line 1: this is not UTF-8"),
        ("a.txt", "ab".encode("utf-16")[:-1], "cut off"),
        ("a.txt", JSONL, "Give it a .jsonl name"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: 3 cells under 2 columns"),
        ("a.csv", "text,,\nHello, world,\n", "line 2: 3 cells under 1 columns"),
        ("a.csv", "\nid,text\n1,broken\nline\n", "line 4: 1 cells under 2 columns"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: .* Check the quotes"),
        ("a.csv", "text,Text\na,b\n", "line 1: two columns have the same name"),
        ("a.csv", "type,body\ntext,a\nimage,b\n", "it has 'type', 'body'. Pick one with text_column="),
        ("a.csv", "messages\n[{'role': 'user'}]\n", "line 2: messages must be a JSON list"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "text": "c"}', "line 2: 'text' stands twice"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* half of a Unicode character"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: not valid JSON"),
        ("a.json", '{"body": "a", "tags": ["b"]}', "it has 'body', 'tags'"),
        ("a.parquet", "version 1", "whole Parquet file"),
        ("a.xlsx", "", "can't tell the format"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_fault_is_named_with_its_line(rows, tmp_path, name, content, message):
    with pytest.raises(MixqError, match=message):
        rows(write(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "start", "record"),
    [("a.txt", "", "word "), ("a.csv", "text\n", "word\n"), ("a.jsonl", "", '"word"\n')],
)
def test_a_long_file_is_read_only_as_far_as_needed(seen, tmp_path, name, start, record):
    path = write(tmp_path, name, (start + record * 50_000).encode() + b"\xff")
    assert seen(path, length=5, most=1) == "<s>word"


def test_a_bad_byte_just_past_what_is_needed_does_no_harm(seen, tmp_path):
    assert seen(write(tmp_path, "a.txt", b"word\n\n\xff"), length=5, most=1) == "<s>word"


def test_the_header_gives_the_delimiter_where_the_sniffer_cannot(tmp_path):
    content = "Title\n\nid;text\n1;a\n"
    assert documents(write(tmp_path, "a.csv", content)) == ["a"]
    with pytest.raises(csv.Error, match="Could not determine"):
        csv.Sniffer().sniff(content, ",;")


def test_a_json_document_has_a_limit(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_MOST_DOCUMENT_BYTES", 100_000)
    with pytest.raises(MixqError, match=r"over the limit of 100\.00 kB\. Save it as JSON Lines"):
        rows(write(tmp_path, "a.json", json.dumps({"data": ["word"] * 99_000})))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


@given(
    st.lists(st.text('a水 ,;|\t\n"\\{[', min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_table_and_json(scratch, texts, delimiter):
    with (scratch / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    assert documents(scratch / "a.csv") == texts
    records = [{"text": text, "kept": True, "score": -1.5e-3} for text in texts]
    assert documents(write(scratch, "a.json", json.dumps(records, indent=1))) == texts


@given(st.sampled_from(sorted(CLEAN)), st.integers(0, 120), st.integers(0, 5), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused(rows, scratch, name, start, count, noise):
    content = CLEAN[name].encode()
    with contextlib.suppress(MixqError):
        rows(write(scratch, name, content[:start] + noise + content[start + count :]))


KEYS = "text Text messages role content from value input_ids attention_mask prompt completion tools train 0 x"
VALUES = st.recursive(
    st.sampled_from([None, True, 5, -1, 1.5, "", "user", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=8,
)


@given(VALUES, st.sampled_from([None, "text", "x"]))
def test_any_json_value_is_read_or_refused(rows, scratch, value, column):
    for dataset in (write(scratch, "a.json", json.dumps(value)), write(scratch, "a.jsonl", json.dumps(value)), [value]):
        with contextlib.suppress(MixqError):
            rows(dataset, column)
