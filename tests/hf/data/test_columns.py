import json

import pytest

from hf_mixq import MixqError
from hf_mixq.hf.data.columns import to_document

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
RENDERED = "<s><user>Hi</s><assistant>Yo</s>"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({" TEXT ": "Hi", "id": 1}, "<s>Hi\n\n"),
        ({"Content": "Hi", "title": "no"}, "<s>Hi\n\n"),
        ({"sentence": "Hi"}, "<s>Hi\n\n"),
        ({"text": 7}, "<s>7\n\n"),
        (CHAT, RENDERED),
        ({"Messages": CHAT, "text": None}, RENDERED),
        ({"messages": json.dumps(CHAT)}, RENDERED),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}, CHAT[1]]}, RENDERED),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, RENDERED),
        ({"Prompt": "Hi", "Completion": "Yo"}, RENDERED),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, RENDERED),
        ({"question": "Hi", "answer": 0}, "<s><user>Hi</s><assistant>0</s>"),
        ({"instruction": "Hi", "input": "", "output": "Yo"}, RENDERED),
        (
            {"instruction": "A", "input": "B", "output": "C", "system": "S"},
            "<s><system>S</s><user>A\n\nB</s><assistant>C</s>",
        ),
        ([{"role": "tool", "content": {"sum": 0}}], '<s><tool>{"sum": 0}</s>'),
        ({"input_ids": [1, 2, 2], "text": "no"}, "<s></s></s>"),
        ({"input_ids": [0, 0, 1, 2], "attention_mask": [0, 0, 1, 1]}, "<s></s>"),
    ],
)
def test_each_shape_of_record(seen, record, expected):
    assert seen([record]) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"title": "a", "body": "b"}, "it has 'title', 'body'. Pick one with text_column="),
        ({"text": "a", "content": "b"}, "both text and content"),
        ({"text": "a", "messages": CHAT}, "both messages and text"),
        ({"text": "a", "Text": "b"}, "have the same name"),
        (CHAT[0], "a single chat message"),
        ({"messages": [{"speaker": "a"}]}, 'a message needs "role"'),
        ({"question": "a", "answer": {"text": ["b"]}}, "is not text"),
        ({"input_ids": 5}, "5 is not text"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, "attention_mask must be as long"),
        ([5, 320], "token 320 is outside"),
        ([5, -100], "token -100 is outside"),
        (b"bytes", "is not text"),
    ],
)
def test_an_unclear_record_is_refused_by_row(rows, record, message):
    with pytest.raises(MixqError, match=f"dataset, row 2.*{message}"):
        rows(["fine", record])


def test_text_column_picks_one(seen):
    assert seen([{"text": "a", "Body Text": "b"}, {"text": "c", "Body Text": None}], "body_text") == "<s>b\n\n"
    assert seen([{"text": "a", "Text": "b"}], "text") == "<s>a\n\n"
    with pytest.raises(MixqError, match="has no column 'body'; it has 'text'"):
        seen([{"text": "a"}], "body")


def test_a_nested_conversation_keeps_its_tools():
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert to_document({"id": 1, "body": {"messages": CHAT, "tools": tools}}, "body").tools == tools
