"""Turns a record that holds images into a sample, with a vision-language model's processor."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.image_utils import load_image

from hf_mixq.hf.data.chat import with_fixed_date
from hf_mixq.hf.data.columns import Conversation, Document, Message, as_list, from_cell, is_empty, normal, text_of
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.errors import refusing
from hf_mixq.spec import MixqError, first_line

_MEDIA = ("image", "audio", "video")
_MARK = "<image>"


def split_media(record: Any, column: str | None) -> tuple[Any, dict[str, list[Any]]]:
    """Returns the record without its image, audio and video columns, and those columns' values by kind."""
    if not isinstance(record, Mapping):
        return record, {}
    rest = {}
    media: dict[str, list[Any]] = {}
    for key, value in record.items():
        kind = normal(key).removesuffix("s")
        if kind not in _MEDIA or normal(key) == normal(column):
            rest[key] = value
        elif not is_empty(value):
            media.setdefault(kind, []).extend(as_list(value))
    return rest, media


def media_kinds(document: Document | None) -> set[str]:
    messages = document.messages if isinstance(document, Conversation) else []
    return {_kind(part) for message in messages for part in as_list(message["content"])} - {"text"}


def _kind(part: Any) -> str:
    named = str(part.get("type") or next(iter(part), "")) if isinstance(part, Mapping) else ""
    return next((kind for kind in _MEDIA if kind in named.lower()), "text")


def image_sample(document: Document | None, listed: list[Any], folder: Path, encoder: Encoder) -> Tensor:
    """Returns the whole document as one sample, not cut to the usual length, since an image can't be split.

    `listed` holds the images of the record's image column. They fill the <image> marks, and the image parts that name
    no source. If the messages have no mark or image part, they go at the start of the first user turn.
    """
    match listed:
        case [str(cell)] if cell.startswith("["):
            listed = from_cell(cell, "images")
    messages = [turn | {"content": list(_parts(turn, bool(listed)))} for turn in _turns(document)]
    # The sources are taken out of the parts, since the processor gets the opened images separately.
    sources = [part.pop("source") for message in messages for part in message["content"] if "source" in part]
    if not sources:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"][:0] = [{"type": "image"}] * len(listed)
        sources = listed
    places = sum(source is None for source in sources)
    if places and places != len(listed):
        raise MixqError(f"it has {places} places for images, but its image column holds {len(listed)}.")
    remaining = iter(listed)
    images = [_opened(next(remaining) if source is None else source, folder) for source in sources]
    return _processed(messages, images, encoder)


def _turns(document: Document | None) -> list[Message]:
    if isinstance(document, list):
        raise MixqError("it has images beside token ids. Give its text, so that the processor can place them.")
    if isinstance(document, Conversation):
        return document.messages
    if document and _MARK not in document:  # such a text is a caption, so it becomes the model's answer
        return [{"role": "user", "content": ""}, {"role": "assistant", "content": document}]
    return [{"role": "user", "content": document or ""}]


def _parts(message: Message, reads_marks: bool) -> Iterator[dict[str, Any]]:
    """Yields the message's content as the typed parts that processors take. An image's source is None if not named."""
    for part in as_list(message["content"]):
        if _kind(part) == "image":
            yield {"type": "image", "source": _source(part)}
            continue
        text = text_of(part)
        for number, piece in enumerate(text.split(_MARK) if reads_marks else [text]):
            if number:
                yield {"type": "image", "source": None}
            if piece:
                yield {"type": "text", "text": piece}


def _source(part: Mapping[str, Any]) -> Any:
    keys = ("image", "image_url", "url", "path", "base64")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    return source.get("url", source) if isinstance(source, Mapping) else source


def _opened(source: Any, folder: Path) -> Image.Image:
    """Loads an image. A relative path is looked up in the dataset's folder, and then in the working directory."""
    if isinstance(source, Mapping):  # as `datasets` stores an image
        source = source.get("bytes") or source.get("path")
    try:
        if isinstance(source, bytes):
            source = Image.open(io.BytesIO(source))
        elif isinstance(source, np.ndarray):
            source = Image.fromarray(source)
        elif isinstance(source, str | Path) and not re.match("https?://|data:", str(source)):
            path = Path(str(source).strip().removeprefix("file://")).expanduser()
            source = str(folder / path if os.path.isfile(folder / path) else path)
        return load_image(source)
    except Exception as error:  # PIL and the HTTP client raise errors with no common base
        shown = source[:100] if isinstance(source, str) else f"a {type(source).__name__}"
        cause = "it is no file" if "Incorrect image source" in str(error) else first_line(error)
        raise MixqError(f"can't read the image {shown} ({cause:.200}). Mend or remove that row.") from error


def _processed(messages: list[Message], images: list[Image.Image], encoder: Encoder) -> Tensor:
    assert encoder.processor is not None
    processor = encoder.processor()
    context = encoder.context
    with refusing("the model's processor refuses it", "Mend or remove that row."):
        if template := processor.chat_template:
            template = with_fixed_date(template if isinstance(template, str) else template["default"])
            text = processor.apply_chat_template(messages, chat_template=template, tokenize=False)
        else:
            mark = getattr(processor, "boi_token", None) or str(processor.image_token)
            text = "".join(part.get("text", mark) for message in messages for part in message["content"])
        if context and encoder.opening(text, context) != text:
            raise MixqError(f"it is longer than the model's {context} tokens. Shorten it.")
        lacks_bos = not encoder.starts_with_bos(text)
        inputs = processor(text=[text], images=[images], return_tensors="pt", add_special_tokens=lacks_bos)
    ids = encoder.encode(inputs.pop("input_ids")[0].tolist())
    if context and len(ids) > context:
        raise MixqError(f"it takes {len(ids)} tokens with its images, past the model's {context}. Shorten it.")
    inputs.pop("attention_mask", None)
    return encoder.attach(torch.tensor(ids), {key: value for key, value in inputs.items() if isinstance(value, Tensor)})
