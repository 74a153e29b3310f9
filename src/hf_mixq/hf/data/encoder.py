"""Turns a document into token ids, and packs token ids into samples of equal length."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_mixq.hf.data.columns import Conversation, Document, to_document
from hf_mixq.hf.data.dates import with_fixed_date
from hf_mixq.hf.data.sample import Extras, with_extras
from hf_mixq.hf.model.tasks import Task
from hf_mixq.spec import MixqError, first_line, warn

_LEAST_TOKENS = 2  # one token to read, and one to predict
_SPARE_TOKENS = 1024  # a margin, since a text may be tokenized differently next to where it was cut
Message = dict[str, Any]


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
    _left_out: set[str] = field(default_factory=set)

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

    def encode(self, document: Document, where: str, as_prompt: bool = False, most: int | None = None) -> list[int]:
        """Returns the document's token ids. Those past the first `most` may be left out."""
        if isinstance(document, list):
            ids = document[:most]
        elif isinstance(document, Conversation) and self.tokenizer.chat_template:
            ids = self._text(self._render(document, where, as_prompt), where, most)
        elif isinstance(document, Conversation):
            ids = self._text("\n".join(message["content"] for message in document.messages) + "\n\n", where, most)
        else:
            ids = self._text(document if as_prompt else f"{document}\n\n", where, most)
        stray = [token for token in ids if not 0 <= token < self.vocabulary]
        if stray:
            raise MixqError(
                f"{where}: token {stray[0]} is outside the model's vocabulary of {self.vocabulary}. "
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
                chat = to_document(messages, "the card", None)
                if isinstance(chat, Conversation):
                    return self._render(chat, "the card", as_prompt=True)
        return None

    def _render(self, chat: Conversation, where: str, as_prompt: bool) -> str:
        """Applies the chat template to each form of the messages in turn, and returns the text that loses the least.

        Templates disagree on the form of a message, and some silently drop a form that they don't read.
        """
        render = partial(self.tokenizer.apply_chat_template, tools=chat.tools, tokenize=False)
        if chat.thinks:
            render = partial(render, enable_thinking=True, thinking=True)
        refusals = []
        texts: dict[tuple[int, int], str] = {}
        for messages in message_forms(chat.messages):
            try:
                template = with_fixed_date(self.tokenizer.get_chat_template(tools=chat.tools))
                text = str(render(messages, chat_template=template, add_generation_prompt=as_prompt))
            except (TemplateError, TypeError, ValueError, AttributeError, KeyError) as error:
                refusals.append(error)
                continue
            lost = (lost_texts(chat.messages, text), lost_arguments(messages, text))
            if not any(lost):
                return text
            texts.setdefault(lost, text)
        messages_with_text = lost_texts(chat.messages, "")
        if texts and (min(texts)[0] < messages_with_text or not messages_with_text):
            return texts[min(texts)]
        cause = first_line(refusals[0]) if refusals else "it leaves out all of the text. Check the roles."
        raise MixqError(f"{where}: the model's chat template refuses this conversation: {cause}")

    def _text(self, text: str, where: str, most: int | None) -> list[int]:
        self.require_unicode(text, where)
        if self.bos and text.lstrip().startswith(self.tokenizer.bos_token):  # a template may indent its BOS
            text = text.lstrip()
        ids: list[int] = self._tokens(text if most is None else self.opening(text, most))
        return self.with_bos(ids)

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def opening(self, text: str, tokens: int, from_end: bool = False) -> str:
        """Returns enough of the text's start, or of its end, to give `tokens` tokens.

        Tokenizing all of a long text would take about a hundred times its memory.
        """
        wanted = tokens + _SPARE_TOKENS
        length = 2 * wanted
        while length < len(text):
            part = text[-length:] if from_end else text[:length]
            if len(self._tokens(part)) >= wanted:
                return part
            length *= 2
        return text

    @staticmethod
    def require_unicode(text: str, where: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise MixqError(f"{where}: the text holds half of a Unicode character. Mend or remove it.") from None

    def leave_out(self, kinds: set[str], where: str) -> None:
        """Warns that these kinds of media are ignored, once for each kind."""
        for kind in sorted(kinds - self._left_out):
            reason = f"hf-mixq doesn't calibrate or evaluate on {kind}"
            if kind == "image":
                reason = "the model has no processor or no vision tower (AutoModelForCausalLM may leave that out)"
            warn(f"{where} has {kind} input, but {reason}. Only the text of such rows is used.")
        self._left_out.update(kinds)

    def attach(self, ids: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        digest = hashlib.sha256()
        for name, tensor in sorted(inputs.items()):
            digest.update(f"{name}{tensor.shape}".encode() + tensor.flatten().view(torch.uint8).numpy().tobytes())
        fetchers = {name: self.keep(tensor) for name, tensor in inputs.items()}
        return with_extras(ids, Extras(fetchers, digest.hexdigest()))

    def with_images(self, messages: list[dict[str, Any]], images: list[Any], where: str) -> Tensor:
        """Returns the whole conversation as one sample, not cut to `length`, since an image can't be split."""
        assert self.processor is not None
        processor = self.processor()
        try:
            if template := processor.chat_template:
                template = with_fixed_date(template if isinstance(template, str) else template["default"])
                text = processor.apply_chat_template(messages, chat_template=template, tokenize=False)
            else:
                mark = getattr(processor, "boi_token", None) or str(processor.image_token)
                text = "".join(part.get("text", mark) for message in messages for part in message["content"])
            if self.context and self.opening(text, self.context) != text:
                raise MixqError(f"{where} is longer than the model's {self.context} tokens. Shorten it.")
            has_bos = bool(self.bos) and text.lstrip().startswith(self.tokenizer.bos_token)
            encoded = processor(text=[text], images=[images], return_tensors="pt", add_special_tokens=not has_bos)
        except (AttributeError, IndexError, KeyError, TemplateError, TypeError, ValueError) as error:
            raise MixqError(f"{where}: the model's processor refuses it: {first_line(error):.300}") from error
        ids = torch.tensor(self.encode(encoded.pop("input_ids")[0].tolist(), where))
        if self.context and len(ids) > self.context:
            raise MixqError(
                f"{where} takes {len(ids)} tokens with its images, past the model's {self.context}. Shorten it."
            )
        return self.attach(ids, {k: v for k, v in encoded.items() if isinstance(v, Tensor) and k != "attention_mask"})

    def with_bos(self, ids: list[int]) -> list[int]:
        """Puts the BOS first unless it is there. Chat templates often write one, and two would change the output."""
        return ids if ids[:1] == self.bos else self.bos + ids

    def pack(self, documents: Iterable[list[int] | Tensor], length: int) -> Iterator[Tensor]:
        """Joins the documents in order into samples of `length` tokens, and yields the shorter remainder last.

        Each sample starts with the BOS, as real inputs do.
        """
        sample: list[int] = []
        for ids in documents:
            if isinstance(ids, Tensor):  # a sample with images, which is complete and is never joined or cut
                yield ids
                continue
            start = 0
            while start < len(ids):
                if not sample and ids[start : start + 1] != self.bos:
                    sample = list(self.bos)
                taken = ids[start : start + length - len(sample)]
                sample += taken
                start += len(taken)
                if len(sample) == length:
                    yield torch.tensor(sample)
                    sample = []
        if len(sample) >= _LEAST_TOKENS:
            yield torch.tensor(sample)


def message_forms(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Yields the messages as given, then as other templates expect them: with parsed tool arguments, or typed parts."""
    parsed = [_with_parsed_arguments(message) for message in messages]
    forms = [list(messages)]
    if parsed not in forms:
        forms.append(parsed)
    yield from forms
    for form in forms:
        yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in form]


def lost_texts(messages: Sequence[Message], rendered: str) -> int:
    """Counts the messages that are missing from `rendered`.

    Templates trim and escape text, so only one word of each is looked for: the longest in its last 200 characters.
    """
    words = (max(re.findall(r"\w+", message["content"][-200:]), key=len, default="") for message in messages)
    rendered = rendered.casefold()
    return sum(word.casefold() not in rendered for word in words)


def lost_arguments(messages: Sequence[Message], rendered: str) -> int:
    """Counts the tool calls whose arguments are a string that the template dropped, or quoted a second time."""
    calls = (call for message in messages for call in _calls(message) if isinstance(call, Mapping))
    functions = (call.get("function", call) for call in calls)
    given = (function.get("arguments") for function in functions if isinstance(function, Mapping))
    return sum(isinstance(arguments, str) and arguments not in rendered for arguments in given)


def _calls(message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []


def _with_parsed_arguments(message: Message) -> Message:
    calls = [_parsed(call) for call in _calls(message)]
    return message | {"tool_calls": calls} if calls else message


def _parsed(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _parsed(call["function"])}
    try:
        return {**call, "arguments": json.loads(call["arguments"] or "{}")}
    except (KeyError, TypeError, ValueError, RecursionError):  # the arguments are absent, parsed already, or not JSON
        return call
