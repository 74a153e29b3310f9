import pytest

from hf_mixq import MixqError
from hf_mixq.hf.data.columns import Conversation
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.tokenize import dataset_samples, packaged
from tests import tiny

CHAT = Conversation([{"role": "user", "content": "Hi"}])
QUICK = {"rounding": "imatrix", "bits": 4, "group_sizes": 64}


def encoder_with(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return Encoder(tokenizer, tiny.VOCABULARY)


def test_rows_are_filled_in_order_and_each_starts_with_the_bos(seen):
    assert seen(["abcdefg", "h", "i"], length=5) == "<s>abcd¶<s>efg\n¶<s>\n<s>h\n¶<s>\n<s>i\n¶<s>\n"


@pytest.mark.parametrize("start", ["{{ bos_token }}", "", "  {{ bos_token }}"])
def test_a_chat_has_exactly_one_bos(start):
    encoder = encoder_with(start + "{{ messages[0].content }}")
    assert encoder.tokenizer.decode(encoder.encode(CHAT)) == "<s>Hi"


@pytest.mark.parametrize(
    ("clock", "date"),
    [
        ("{{ 'On ' + strftime_now('%B %d, %Y') }}", "On January 15, 2025"),
        ('{% if strftime_now is defined %}{{ strftime_now( "%d %b" ) }}{% endif %}', "15 Jan"),
        ("{% set form = '%%' %}{{ strftime_now(form) }}", "%"),
    ],
)
def test_a_template_that_tells_the_date_always_tells_the_same(clock, date):
    encoder = encoder_with(clock + "{{ messages[0].content }}")
    assert encoder.tokenizer.decode(encoder.encode(CHAT)) == f"<s>{date}Hi"


def test_a_chat_without_a_template_is_plain_text():
    encoder = encoder_with(None)
    assert encoder.tokenizer.decode(encoder.encode(CHAT)) == "<s>Hi\n\n"


def test_a_template_that_refuses_a_chat_is_quoted():
    encoder = encoder_with("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(MixqError, match=r"row 2: .* Roles must alternate"):
        list(dataset_samples(["fine", CHAT.messages], encoder, column=None, most=1))


def test_ordinary_tokens_are_those_of_the_model_that_are_not_markers():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"])
    markers = {*tokenizer.all_special_ids, len(tokenizer) - 1}
    assert set(Encoder(tokenizer, 10_000).ordinary.tolist()) == set(range(len(tokenizer))) - markers
    assert Encoder(tokenizer, 50).ordinary.max() == 49


def test_the_package_has_96_different_prompts(encoder):
    assert len(set(map(tuple, packaged("prompts.jsonl", encoder, as_prompt=True)))) == 96


def test_little_text_and_a_length_past_the_context_are_warned_of(quantize):
    with pytest.warns(UserWarning) as caught:
        quantize("llama", dataset=["a" * 97], seq_len=999, **QUICK)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "seq_len=999 is past the model's context; using 256" in messages
    assert "100 tokens, where 8 × 256 = 2048 were asked for" in messages


@pytest.mark.parametrize("option", ["dataset", "eval_dataset"])
def test_no_text_is_an_error(quantize, option):
    with pytest.raises(MixqError, match=f"^{option} .* holds no text"):
        quantize("llama", evaluate=True, **{option: ["", None, " "]}, **QUICK)


def test_generators_survive_from_pretrained(quantize):
    texts = {"dataset": iter(tiny.texts()), "eval_dataset": ({"a": "no", "b": text} for text in tiny.texts(seed=1))}
    model = quantize("llama", evaluate=True, eval_text_column="b", eval_samples=2, **texts, **QUICK)
    quality = model.hf_quantizer.outcome.summary["quality"]
    assert (quality["dataset"], quality["tokens_compared"]) == ("in-memory generator", 2 * 64)


def test_a_template_that_reads_only_typed_parts_still_gets_the_words():
    encoder = encoder_with("{% for part in messages[0].content %}{{ part['text'] }}{% endfor %}")
    assert encoder.tokenizer.decode(encoder.encode(CHAT)) == "<s>Hi"


def test_a_tool_calls_arguments_reach_a_template_that_needs_a_mapping():
    template = (
        "{% for key, value in messages[0].tool_calls[0].function.arguments|items %}{{ key }}={{ value }}{% endfor %}"
    )
    call = {"type": "function", "function": {"name": "rain", "arguments": '{"town": "Cork"}'}}
    chat, encoder = Conversation([{"role": "assistant", "content": "", "tool_calls": [call]}]), encoder_with(template)
    assert encoder.tokenizer.decode(encoder.encode(chat)) == "<s>town=Cork"
