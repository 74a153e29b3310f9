"""Loads tokenizers from side files, and tells which tokens end a text."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_mixq.hf.data.chat import TEMPLATE_ERRORS
from hf_mixq.hf.errors import refusing
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.hf.sources.side_files import PROCESSOR_TEMPLATE, TEMPLATE, TOKENIZER_CONFIG, SideFiles, is_template
from hf_mixq.spec import MixqError
from hf_mixq.utils import write_files

_EXCHANGE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]


@contextmanager
def folder_with(files: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        yield Path(folder)


def load_tokenizer(place: str | os.PathLike[str], trust_remote_code: bool, name: object) -> PreTrainedTokenizerBase:
    way_out = "Check its files, such as tokenizer.json, or give another as tokenizer= (--tokenizer)."
    with refusing(f"Could not load the tokenizer {name}", way_out):
        return AutoTokenizer.from_pretrained(place, trust_remote_code=trust_remote_code)


def saved_files(tokenizer_or_processor: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer_or_processor.save_pretrained(folder)
        return SideFiles(LocalFolder(Path(folder)), "The tokenizer", {}).for_loaders()


def are_same_tokenizer(first: Mapping[str, bytes], second: Mapping[str, bytes]) -> bool:
    def behaviour(files: Mapping[str, bytes]) -> object:
        with folder_with(files) as folder:
            tokenizer = load_tokenizer(folder, False, "")
            rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        settings = (tokenizer.special_tokens_map, tokenizer.padding_side, tokenizer.model_max_length)
        return rules, tokenizer.chat_template, settings

    try:
        return behaviour(first) == behaviour(second)
    except MixqError:
        return False


def _template_in(files: Mapping[str, bytes], name: str) -> Any:
    return json.loads(files.get(name, b"{}")).get("chat_template")


def has_template(files: Mapping[str, bytes]) -> bool:
    return any(map(is_template, files)) or bool(_template_in(files, TOKENIZER_CONFIG))


def with_tokenizer_template(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Copies a chat template that only the processor has to the tokenizer's file, where text-only runtimes look."""
    if TEMPLATE not in files and not _template_in(files, TOKENIZER_CONFIG):
        for name in (PROCESSOR_TEMPLATE, "processor_config.json"):
            template = _template_in(files, name)
            if template and isinstance(template, str):
                return {**files, TEMPLATE: template.encode()}
    return dict(files)


def _exchange(tokenizer: PreTrainedTokenizerBase) -> str:
    return str(tokenizer.apply_chat_template(_EXCHANGE, tokenize=False)) if tokenizer.chat_template else ""


def require_sound_template(tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    try:
        _exchange(tokenizer)
    except TemplateSyntaxError as error:
        raise MixqError(
            f"The chat template of {name} is broken in line {error.lineno}: {error.message}. Mend {TEMPLATE}, or "
            f"chat_template in {TOKENIZER_CONFIG}."
        ) from error
    except TEMPLATE_ERRORS:  # the template is valid, but expects messages in another form than our test conversation's
        pass


def stop_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the EOS token, and the special token with which the chat template ends an answer."""
    stops = [tokenizer.eos_token_id]
    with suppress(*TEMPLATE_ERRORS):
        _, answer, ending = _exchange(tokenizer).rpartition(_EXCHANGE[-1]["content"])
        ids = tokenizer(ending.strip(), add_special_tokens=False)["input_ids"][:1] if answer else []
        stops += [token for token in ids if token in tokenizer.added_tokens_decoder]
    return [token for token in dict.fromkeys(stops) if token is not None]
