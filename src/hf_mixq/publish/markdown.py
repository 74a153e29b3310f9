"""Pieces of a card's Markdown."""

import re
from collections.abc import Sequence


def as_text(name: object) -> str:
    """Markdown that shows `name` as it is."""
    markup = r"[^\w .,:/-]|(?<![^\W_])_|_(?![^\W_])|^-|:(?=//)|(?<=www)\.|(?<=\d)\.(?= )"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", " ".join(str(name).split()))


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
