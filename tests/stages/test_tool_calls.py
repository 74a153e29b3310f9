import json

import pytest
import torch
import transformers as tf

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.tokenize import packaged_lines
from hf_mixq.stages.evaluation.tool_calls import given_calls, own_calls, wilson_interval
from tests import tiny

TOOLS = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
CALLS = "{% for c in m.tool_calls or [] %}@{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TEMPLATE = TOOLS + tiny.TEMPLATE.replace("{{ eos_token }}", CALLS + "{{ eos_token }}\\n")
CHAT = [
    {"role": "user", "content": "Add them."},
    {"role": "assistant", "content": "Yes.", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]},
    {"role": "tool", "content": "1"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "end", "arguments": "{}"}}]},
]


def encoder(source, template=TEMPLATE, context=None):
    tokenizer = tf.AutoTokenizer.from_pretrained(source("llama"))
    tokenizer.chat_template = template
    return Encoder(tokenizer, tiny.VOCABULARY, context=context)


def texts(calls, encoder):
    return [encoder.tokenizer.decode(call.ids[-call.length :]) for call in calls.calls]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.build("llama", tmp_path_factory.mktemp("tools") / "llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def test_a_call_is_its_name_its_arguments_and_the_end_of_the_turn(source):
    reader = encoder(source)
    calls = given_calls([{"messages": CHAT}, {"text": "No call."}], None, reader, "mine")
    assert texts(calls, reader) == ['@add{"a": 1}</s>', "@end{}</s>"]
    assert len(given_calls([{"messages": CHAT}], None, encoder(source, context=60), "mine").calls) == 1


@pytest.mark.parametrize("template", [None, tiny.TEMPLATE, "{{ raise_exception('No tools.') if tools }}" + TEMPLATE])
def test_a_template_that_drops_or_refuses_tools_gets_no_figure(source, template):
    assert own_calls(encoder(source, template), is_brief=False) is None


@pytest.mark.parametrize(
    ("mark", "form"),
    [("", "{}"), ("<tool_call>", "<tool_call>\n{}\n</tool_call>"), ("<|tool_call|>", "<|tool_call|>[{}]")],
)
def test_a_template_that_writes_no_calls_gets_them_as_its_prompt_asks(source, mark, form):
    reader = encoder(source, TOOLS + mark + tiny.TEMPLATE)
    call = '{"name": "convert_currency", "arguments": {"amount": 250, "source": "EUR", "target": "JPY"}}'
    assert texts(own_calls(reader, is_brief=True), reader)[0] == f"{form.format(call)}</s>"


def test_a_calls_id_is_not_compared(source):
    reader = encoder(source, TEMPLATE.replace("| tojson }}", "| tojson }}#{{ c.id }}#"))
    call = own_calls(reader, is_brief=True).calls[0]
    assert reader.tokenizer.decode(call.ids[-call.length :][~call.is_compared]) == "call00001"


def test_a_call_that_the_template_refuses_is_left_out(source, capsys):
    reader = encoder(source, "{{ raise_exception('One call.') if messages | length > 2 }}" + TEMPLATE)
    assert len(given_calls([{"messages": CHAT}], None, reader, "mine").calls) == 1
    assert "leaves out calls in 1 chats" in capsys.readouterr().err


def test_the_packages_calls_fit_their_tools_and_calibration_knows_none_of_them():
    chats = packaged_lines("tool_calls.jsonl")
    calibration = json.dumps([packaged_lines(name) for name in ("prompts.jsonl", "reasoning_prompts.jsonl")])
    assert len({chat["messages"][0]["content"] for chat in chats}) == 40
    for chat in chats:
        (call,) = (call["function"] for call in chat["messages"][1]["tool_calls"])
        (tool,) = (tool["function"] for tool in chat["tools"] if tool["function"]["name"] == call["name"])
        assert list(json.loads(call["arguments"])) == tool["parameters"]["required"]
        assert call["name"] not in calibration


def test_the_interval_is_wilsons():
    assert wilson_interval(40, 40) == pytest.approx([0.9124, 1], abs=1e-4)
    assert wilson_interval(10, 40) == pytest.approx([0.1419, 0.4019], abs=1e-4)


def test_the_cards_figure_is_what_both_models_choose(quantize, folder, tmp_path, capsys):
    options = {"runtime": "hf-mixq", "bits": 8, "target_bpw": 9, "rounding": "rtn", "eval_samples": 2}
    model = quantize(folder, {"dtype": torch.float32}, evaluate=True, **options)
    found = model.hf_quantizer.outcome.summary["quality"]["tool_calls"]
    assert "Same tool call" in capsys.readouterr().err
    model.save_pretrained(tmp_path)
    assert f"| Same tool call, name and arguments | {found['same']} of 40 (" in (tmp_path / "README.md").read_text()

    models = model.dequantize(), tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    same = 0
    for call in own_calls(Encoder(tf.AutoTokenizer.from_pretrained(folder), tiny.VOCABULARY), False).calls:
        same += torch.equal(*(one(call.ids[None]).logits[0, -call.length - 1 : -1].argmax(-1) for one in models))
    assert 0 < found["same"] == same < 40


def test_a_users_chats_give_their_own_figure_even_from_a_generator(quantize, folder):
    rows = ({"messages": CHAT} for _ in range(3))
    model = quantize(folder, evaluate=True, rounding="rtn", eval_dataset=rows)
    quality = model.hf_quantizer.outcome.summary["quality"]
    assert (quality["tool_calls"]["calls"], quality["tool_calls"]["dataset"]) == (6, quality["dataset"])
