"""Turns failures into errors that tell the user where the fault is, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from hf_mixq.spec import MixqError, first_line


@contextmanager
def located(where: object) -> Iterator[None]:
    """Starts the message of any `MixqError` with `where`, such as a file and a line."""
    try:
        yield
    except MixqError as error:
        raise MixqError(f"{where}: {error}") from error


@contextmanager
def refusing(problem: str, way_out: str) -> Iterator[None]:
    """Turns another library's error into a `MixqError` that quotes it between the `problem` and the `way_out`."""
    try:
        yield
    except (MixqError, MemoryError):
        raise
    except Exception as error:  # the libraries that read users' files raise errors with no common base
        raise MixqError(f"{problem} ({first_line(error):.300}). {way_out}") from error
