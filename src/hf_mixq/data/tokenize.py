"""Documents to samples of token ids."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.resources import files
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_mixq.data.columns import Conversation, Document, to_document
from hf_mixq.data.load import PRESETS, read_records
from hf_mixq.data.messages import lost_arguments, lost_texts, message_forms
from hf_mixq.errors import MixqError, first_line
from hf_mixq.utils.process_state import preserved_randomness

_LEAST_TOKENS = 2  # one token to read, and one to predict


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    vocabulary: int  # rows of the model's embedding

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

    def encode(self, document: Document, where: str, as_prompt: bool = False) -> list[int]:
        if isinstance(document, list):
            ids = document
        elif isinstance(document, Conversation) and self.tokenizer.chat_template:
            ids = self._text(self._render(document, where, as_prompt), where)
        elif isinstance(document, Conversation):
            ids = self._text("\n".join(message["content"] for message in document.messages) + "\n\n", where)
        else:
            ids = self._text(document if as_prompt else f"{document}\n\n", where)
        if stray := [token for token in ids if not 0 <= token < self.vocabulary]:
            raise MixqError(
                f"{where}: token {stray[0]} is outside the model's vocabulary of {self.vocabulary}. "
                "Use the tokenizer that belongs to the model."
            )
        return ids

    def _render(self, chat: Conversation, where: str, as_prompt: bool) -> str:
        """Templates disagree on the form of a message, and some drop the form that they don't read without a word."""
        render = partial(self.tokenizer.apply_chat_template, tools=chat.tools, tokenize=False)
        refusals = []
        texts: dict[tuple[int, int], str] = {}
        for messages in message_forms(chat.messages):
            try:
                text = str(render(messages, add_generation_prompt=as_prompt))
            except (TemplateError, TypeError, ValueError, AttributeError, KeyError) as error:
                refusals.append(error)
                continue
            if not any(lost := (lost_texts(chat.messages, text), lost_arguments(messages, text))):
                return text
            texts.setdefault(lost, text)
        spoken = lost_texts(chat.messages, "")
        if texts and (min(texts)[0] < spoken or not spoken):
            return texts[min(texts)]
        cause = first_line(refusals[0]) if refusals else "it leaves out all of the text. Check the roles."
        raise MixqError(f"{where}: the model's chat template refuses this conversation: {cause}")

    def _text(self, text: str, where: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise MixqError(f"{where}: the text holds half of a Unicode character. Mend or remove it.") from None
        if self.bos and text.lstrip().startswith(self.tokenizer.bos_token):  # a template may indent its BOS
            text = text.lstrip()
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return self.with_bos(ids)

    def with_bos(self, ids: list[int]) -> list[int]:
        """Chat templates often write the BOS themselves, and a second one would change what the model does."""
        return ids if ids[:1] == self.bos else self.bos + ids

    def pack(self, documents: Iterable[list[int]], length: int) -> Iterator[Tensor]:
        """Samples of `length`, filled in order, and then what is left. Each starts with the BOS, as real inputs do."""
        sample: list[int] = []
        for ids in documents:
            start = 0
            while start < len(ids):
                sample = sample or ([] if ids[start : start + 1] == self.bos else list(self.bos))
                taken = ids[start : start + length - len(sample)]
                sample, start = sample + taken, start + len(taken)
                if len(sample) == length:
                    yield torch.tensor(sample)
                    sample = []
        if len(sample) >= _LEAST_TOKENS:
            yield torch.tensor(sample)


def dataset_samples(
    dataset: Any, encoder: Encoder, *, column: str | None, length: int, most: int, seed: int = 0, held_out: bool = False
) -> Iterator[Tensor]:
    """Samples from the top of a dataset, reading no further than they are asked for."""
    if isinstance(dataset, str) and dataset in PRESETS:
        return iter(_preset_samples(dataset, encoder, length, most, seed, "validation" if held_out else "train"))
    records = read_records(dataset, column, "test" if held_out else "train")
    documents = ((to_document(record, where, column), where) for record, where in records)
    encoded = (encoder.encode(document, where) for document, where in documents if document)
    return itertools.islice(encoder.pack(encoded, length), most)


@preserved_randomness()
def _preset_samples(name: str, encoder: Encoder, length: int, count: int, seed: int, split: str) -> list[Tensor]:
    try:
        from optimum.gptq.data import get_dataset

        samples = get_dataset(name, encoder.tokenizer, nsamples=count, seqlen=length, seed=seed, split=split)
    except Exception as error:  # datasets and the Hub client raise errors with no common base
        raise MixqError(
            f"Could not fetch the {name} dataset ({first_line(error):.200}). Give a local file instead."
        ) from error
    samples = (encoder.with_bos(sample["input_ids"].flatten().tolist())[:length] for sample in samples)
    return [torch.tensor(encoder.encode(sample, name)) for sample in samples]


def packaged(name: str, encoder: Encoder, as_prompt: bool = False) -> list[list[int]]:
    """The tokens of each record in one of the package's own texts."""
    lines = (files("hf_mixq.data") / name).read_text("utf-8").splitlines()
    documents = (to_document(json.loads(line), name, None) for line in lines)
    return [encoder.encode(document, name, as_prompt) for document in documents if document]


def batch_indices(samples: Sequence[Tensor], indices: Iterable[int], size: int) -> list[list[int]]:
    """Runs of at most `size` samples of one length, so that nothing needs padding."""
    runs = (list(run) for _, run in itertools.groupby(indices, key=lambda index: len(samples[index])))
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def stacked(samples: Sequence[Tensor], batches: Iterable[Sequence[int]]) -> list[Tensor]:
    return [torch.stack([samples[index] for index in batch]) for batch in batches]
