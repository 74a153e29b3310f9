"""Prepares records that hold images for a vision-language model's processor."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers.image_utils import load_image

from hf_mixq.hf.data.columns import Conversation, Document, Message, is_empty, json_list, normal
from hf_mixq.spec import MixqError, first_line

Parts = list[dict[str, Any]]  # a message's content, in the form that processors take
_COLUMNS = {f"{kind}{ending}": kind for kind in ("image", "audio", "video") for ending in ("", "s")}
_MARK = re.compile(r"(<image>)")


def split_media(record: Any, column: str | None) -> tuple[Any, dict[str, list[Any]]]:
    """Returns the record without its image, audio and video columns, and those columns' values by kind."""
    if not isinstance(record, Mapping):
        return record, {}
    kinds = {key: _COLUMNS[normal(key)] for key in record if normal(key) in _COLUMNS and normal(key) != normal(column)}
    media: dict[str, list[Any]] = {}
    for key, kind in kinds.items():
        value = record[key]
        if not is_empty(value):
            media.setdefault(kind, []).extend(value if isinstance(value, list | tuple) else [value])
    return {key: value for key, value in record.items() if key not in kinds}, media


def _kind(part: Any) -> str:
    named = str(part.get("type") or next(iter(part), "")) if isinstance(part, Mapping) else ""
    return next((kind for kind in ("image", "audio", "video") if kind in named.lower()), "text")


def _given_parts(message: Mapping[str, Any]) -> list[Any]:
    return message.parts if isinstance(message, Message) else [message["content"]]


def media_kinds(document: Document | None) -> set[str]:
    messages = document.messages if isinstance(document, Conversation) else []
    return {_kind(part) for message in messages for part in _given_parts(message)} - {"text"}


def _source(part: Mapping[str, Any]) -> Any:
    keys = ("image", "image_url", "url", "path", "base64")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def illustrated(
    document: Document | None, listed: list[Any], folder: Path, where: str
) -> tuple[list[dict[str, Any]], list[Image.Image]]:
    """Returns the document as messages with typed parts, and their images in order.

    `listed` holds the images of the record's image column. They fill the <image> marks, and the image parts that name
    no source. If the messages have no mark or image part, they go at the start of the first user turn.
    """
    if len(listed) == 1 and isinstance(listed[0], str) and listed[0].startswith("["):  # a JSON list, as in a CSV cell
        listed = json_list(listed[0], "images", where)
    if isinstance(document, list):
        raise MixqError(f"{where} has images beside token ids. Give its text, so that the processor can place them.")
    if isinstance(document, Conversation):
        turns = document.messages
    elif _MARK.search(document or ""):
        turns = [{"role": "user", "content": document}]
    else:
        turns = [{"role": "user", "content": ""}]
        if document:  # text without an <image> mark is a caption, so it becomes the model's answer
            turns.append({"role": "assistant", "content": document})
    messages = []
    sources = []
    for turn in turns:
        content: Parts = []
        for part in _given_parts(turn):
            text = str(part.get("text") or "") if isinstance(part, Mapping) else str(part)
            pieces = [part] if _kind(part) == "image" else filter(None, _MARK.split(text) if listed else [text])
            for piece in pieces:
                if isinstance(piece, str) and not (listed and piece == "<image>"):
                    content.append({"type": "text", "text": piece})
                else:
                    content.append({"type": "image"})
                    sources.append(None if isinstance(piece, str) else _source(piece))
        messages.append({**turn, "content": content})
    if not sources:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"][:0] = [{"type": "image"}] * len(listed)
        sources = [None] * len(listed)
    places = sum(source is None for source in sources)
    if places and places != len(listed):
        raise MixqError(f"{where} has {places} places for images, but its image column holds {len(listed)}.")
    remaining = iter(listed)
    return messages, [_opened(next(remaining) if source is None else source, folder, where) for source in sources]


def _opened(source: Any, folder: Path, where: str) -> Image.Image:
    """Loads an image. A relative path is looked up in the dataset's folder, and then in the working directory."""
    if isinstance(source, Mapping):  # as `datasets` stores an image
        source = source.get("bytes") or source.get("path")
    try:
        if isinstance(source, bytes | np.ndarray):
            return load_image(Image.open(io.BytesIO(source)) if isinstance(source, bytes) else Image.fromarray(source))
        if isinstance(source, str | Path) and not re.match("https?://|data:", str(source)):
            path = Path(str(source).strip().removeprefix("file://")).expanduser()
            source = str(folder / path if os.path.isfile(folder / path) else path)
        return load_image(source)
    except Exception as error:  # PIL and the HTTP client raise errors with no common base
        shown = f"{source!s:.100}" if isinstance(source, str) else f"a {type(source).__name__}"
        cause = "it is no file" if "Incorrect image source" in str(error) else first_line(error)
        raise MixqError(f"{where}: can't read the image {shown} ({cause:.200}). Mend or remove that row.") from error
