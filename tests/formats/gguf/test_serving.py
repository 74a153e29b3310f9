"""What llama-server makes of our files: decoded text, chat prompts, infill, and the card's own command."""

import re
import shlex

import httpx2
import pytest
import transformers as tf
from tokenizers import AddedToken

from hf_mixq.formats.gguf.vocabulary import PROBE
from tests import gguf_families, tiny
from tests.llama_server import serving

pytestmark = [pytest.mark.llama_cpp, pytest.mark.quick]
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Who keeps the lamp?"}]


@pytest.fixture
def served(quantize, tmp_path):
    """served(family, change): its tokenizer after `change`, and a server that runs the card's command."""

    def start(family, change, **options):
        folder = gguf_families.build(family, tmp_path / family)
        tokenizer = tf.AutoTokenizer.from_pretrained(folder)
        change(tokenizer, folder)
        tokenizer.save_pretrained(folder)
        quantize(folder, bits="Q8_0", rounding="rtn", **options).save_pretrained(tmp_path / "out")
        command = re.search(r"^llama-server -m (.*)", (tmp_path / "out/README.md").read_text(), re.MULTILINE)
        file, *flags = shlex.split(command[1])
        return tf.AutoTokenizer.from_pretrained(folder), serving(tmp_path / "out" / file, *flags)

    return start


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3"])
def test_tokens_are_decoded_as_in_transformers(served, family):
    indent = ("▁" if "gemma" in family else " ") * 4
    tokenizer, server = served(family, lambda tokenizer, _: tokenizer.add_tokens(AddedToken(indent, normalized=False)))
    ids = [*tokenizer(PROBE, add_special_tokens=False).input_ids, tokenizer.convert_tokens_to_ids(indent)]
    with server as ask:
        assert ask("/detokenize", tokens=ids)["content"] == tokenizer.decode(ids) == PROBE + " " * 4


@pytest.mark.parametrize("family", ["gemma3", "qwen3"])
def test_a_chats_prompt_is_that_of_transformers_even_if_the_tokenizer_appends_an_end(served, family):
    tokenizer, server = served(family, lambda tokenizer, _: setattr(tokenizer, "add_eos_token", True))
    assert tokenizer("a").input_ids[-1] == tokenizer.eos_token_id
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    with server as ask:
        assert ask("/v1/chat/completions", messages=CHAT, max_tokens=1)["usage"]["prompt_tokens"] == len(expected)


def test_stop_tokens_stay_out_of_a_prompt_for_infill(served):
    def with_infill(tokenizer, folder):
        stops = ["<|stop 1|>", "<|stop 2|>", "<|stop 3|>"]
        tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", *stops], special_tokens=True)
        tiny.edit_json(folder / "generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids(stops))

    _, server = served("qwen3", with_infill)
    with server as ask:
        reply = ask("/infill", input_prefix="the", input_suffix="lamp", n_predict=1)
    assert set(reply["content"]) == {"a"}
    assert reply["prompt"] == "<|fim_prefix|>the<|fim_suffix|>lamp<|fim_middle|>"


def test_the_cards_command_keeps_the_context_that_its_memory_is_for(served):
    _, server = served("qwen3", lambda *_: None, context=256, kv_cache="q8_0", target_vram="1GB")
    with server as ask:
        assert ask("/completion", prompt=[5] * 200, n_predict=1)["tokens_evaluated"] == 200
        with pytest.raises(httpx2.HTTPStatusError, match="400"):
            ask("/completion", prompt=[5] * 300, n_predict=1)
