"""The package's error type, and helpers for messages that name the way out."""

import difflib
import sys
import warnings
from collections.abc import Iterable


class MixqError(Exception):
    """Something the user can put right. The message names the cause and the way out."""


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def note(message: str) -> None:
    """Prints advice on a run that is sound. It avoids `warnings`, since a program may turn those into errors."""
    print(f"hf-mixq: note: {message}", file=sys.stderr)


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence with the known words nearest to `word`, or "" if none is near."""
    near = difflib.get_close_matches(word, sorted(set(known)), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def listing(names: Iterable[object], most: int = 5) -> str:
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
