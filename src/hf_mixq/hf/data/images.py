"""Records that hold images, on their way through a vision-language model's processor."""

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

Parts = list[dict[str, Any]]  # as processors take a message's content
_COLUMNS = {f"{kind}{ending}": kind for kind in ("image", "audio", "video") for ending in ("", "s")}
_MARK = re.compile(r"(<image>)")


def split_media(record: Any, column: str | None) -> tuple[Any, dict[str, list[Any]]]:
    """The record without its columns of images, audio and video, and what they held by kind."""
    if not isinstance(record, Mapping):
        return record, {}
    kinds = {key: _COLUMNS[normal(key)] for key in record if normal(key) in _COLUMNS and normal(key) != normal(column)}
    media: dict[str, list[Any]] = {}
    for key, kind in kinds.items():
        if not is_empty(value := record[key]):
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
    found = next((part[key] for key in keys if part.get(key) is not None), None)
    return found["url"] if isinstance(found, Mapping) and "url" in found else found


def illustrated(
    document: Document | None, listed: list[Any], folder: Path, where: str
) -> tuple[list[dict[str, Any]], list[Image.Image]]:
    """Messages with typed parts, and their images in order.

    The `listed` images fill the parts that name none, and <image> marks. Without either, they open the first turn.
    """
    if len(listed) == 1 and isinstance(listed[0], str) and listed[0].startswith("["):  # a table's cell
        listed = json_list(listed[0], "images", where)
    if isinstance(document, list):
        raise MixqError(f"{where} has images beside token ids. Give its text, so that the processor can place them.")
    if isinstance(document, Conversation):
        turns = document.messages
    else:  # a caption is what the model would answer
        role = "user" if _MARK.search(document or "") else "assistant"
        turns = [{"role": "user", "content": ""}] * (role != "user") + [{"role": role, "content": document}] * bool(
            document
        )
    messages, sources = [], []
    for turn in turns:
        content: Parts = []
        for part in _given_parts(turn):
            text = str(part.get("text") or "") if isinstance(part, Mapping) else str(part)
            for piece in [part] if _kind(part) == "image" else filter(None, _MARK.split(text) if listed else [text]):
                if isinstance(piece, str) and not (listed and piece == "<image>"):
                    content.append({"type": "text", "text": piece})
                else:
                    content.append({"type": "image"})
                    sources.append(None if isinstance(piece, str) else _source(piece))
        messages.append({**turn, "content": content})
    if not sources:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"][:0], sources = [{"type": "image"}] * len(listed), [None] * len(listed)
    if (places := sum(source is None for source in sources)) and places != len(listed):
        raise MixqError(f"{where} has {places} places for images, but its image column holds {len(listed)}.")
    remaining = iter(listed)
    return messages, [_opened(next(remaining) if source is None else source, folder, where) for source in sources]


def _opened(source: Any, folder: Path, where: str) -> Image.Image:
    """A relative path starts at the dataset's folder, or else at the working directory."""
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
