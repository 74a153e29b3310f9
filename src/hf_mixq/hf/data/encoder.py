"""Turns a document into token ids, and packs token ids into samples of equal length."""

import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_mixq.hf.data.chat import render
from hf_mixq.hf.data.columns import Conversation, Document
from hf_mixq.hf.data.sample import Extras, with_extras
from hf_mixq.hf.model.tasks import Task
from hf_mixq.spec import MixqError

_LEAST_TOKENS = 2  # one token to read, and one to predict
_SPARE_TOKENS = 1024  # a margin, since a text may be tokenized differently next to where it was cut
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell a lone surrogate, which tokenizers fail on


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    vocabulary: int  # rows of the model's embedding
    task: Task = Task.TEXT
    reads_pairs: bool = False
    processor: Callable[[], Any] | None = None  # loads a vision-language model's processor, at the first image
    # Stores a tensor and returns a function that fetches it, since a dataset's images may not fit in memory.
    keep: Callable[[Tensor], Callable[[], Tensor]] = lambda tensor: lambda: tensor
    context: int | None = None
    length: int = 512  # the number of tokens in a sample

    @cached_property
    def bos(self) -> list[int]:
        """The token that this tokenizer starts every text with, if it does."""
        return [token for token in self.tokenizer("a")["input_ids"][:1] if token == self.tokenizer.bos_token_id]

    @cached_property
    def ordinary(self) -> Tensor:
        """The ids of all tokens that are text, and not markers such as a chat's roles or an image's place."""
        markers = {*self.tokenizer.all_special_ids, *getattr(self.tokenizer, "added_tokens_decoder", ())}
        known = range(min(len(self.tokenizer), self.vocabulary))
        return torch.tensor([token for token in known if token not in markers], dtype=torch.long)

    def encode(self, document: Document, *, as_prompt: bool = False, most: int = sys.maxsize) -> list[int]:
        """Returns the document's token ids, or the first `most` of them."""
        if isinstance(document, list):
            ids = document[:most]
        elif isinstance(document, str):
            ids = self._encode_text(document if as_prompt else f"{document}\n\n", most)
        elif self.tokenizer.chat_template:
            ids = self._encode_text(render(self.tokenizer, document, as_prompt), most)
        else:
            ids = self._encode_text(f"{document.text}\n\n", most)
        for token in ids:
            if not 0 <= token < self.vocabulary:
                raise MixqError(
                    f"token {token} is outside the model's vocabulary of {self.vocabulary}. "
                    "Use the tokenizer that belongs to the model."
                )
        return ids

    def prompt_format(self) -> str | None:
        """Shows the prompt format: the chat template applied to "{prompt}", and to "{system}" if it takes that role."""
        if not self.tokenizer.chat_template:
            return None
        turns = [{"role": "system", "content": "{system}"}, {"role": "user", "content": "{prompt}"}]
        for messages in (turns, turns[1:]):
            with suppress(MixqError):
                return render(self.tokenizer, Conversation(messages), as_prompt=True)
        return None

    def _encode_text(self, text: str, most: int) -> list[int]:
        if self.starts_with_bos(text):
            text = text.lstrip()
        return self.with_bos(self.tokens(self.opening(text, most)))[:most]

    def starts_with_bos(self, text: str) -> bool:
        return bool(self.bos) and text.lstrip().startswith(self.tokenizer.bos_token)  # a template may indent its BOS

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def opening(self, text: str, tokens: int, from_end: bool = False) -> str:
        """Returns enough of the text's start, or of its end, to give `tokens` tokens.

        Tokenizing all of a long text would take about a hundred times its memory.
        """
        if _HALF_CHARACTER.search(text):
            raise MixqError("the text holds half of a Unicode character. Mend or remove it.")
        wanted = tokens + _SPARE_TOKENS
        length = 2 * wanted
        while length < len(text):
            part = text[-length:] if from_end else text[:length]
            if len(self.tokens(part)) >= wanted:
                return part
            length *= 2
        return text

    def attach(self, ids: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        digest = hashlib.sha256()
        for name, tensor in sorted(inputs.items()):
            digest.update(f"{name}{tensor.shape}".encode() + tensor.flatten().view(torch.uint8).numpy().tobytes())
        fetchers = {name: self.keep(tensor) for name, tensor in inputs.items()}
        return with_extras(ids, Extras(fetchers, digest.hexdigest()))

    def with_bos(self, ids: list[int]) -> list[int]:
        """Puts the BOS first unless it is there. Chat templates often write one, and two would change the output."""
        return ids if ids[:1] == self.bos else self.bos + ids

    def pack(self, documents: Iterable[list[int] | Tensor], length: int) -> Iterator[Tensor]:
        """Joins the documents in order into samples of `length` tokens, and yields the shorter remainder last.

        Each sample starts with the BOS, as real inputs do.
        """
        sample: list[int] = []
        for ids in documents:
            if isinstance(ids, Tensor):  # a complete sample, such as one with images, is never joined or cut
                yield ids
                continue
            for token in ids:
                if not sample and token not in self.bos:
                    sample += self.bos
                sample.append(token)
                if len(sample) == length:
                    yield torch.tensor(sample)
                    sample = []
        if len(sample) >= _LEAST_TOKENS:
            yield torch.tensor(sample)
