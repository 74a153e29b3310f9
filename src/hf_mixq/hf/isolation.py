"""Runs a function in a copy of this process, so that nothing that it changes stays changed."""

import errno
import gc
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import TypeVar

import torch

from hf_mixq.hf.internals import hide_cuda
from hf_mixq.spec import MixqError, first_line
from hf_mixq.utils import preserved_randomness

T = TypeVar("T")
CAN_FORK = sys.platform == "linux"  # on macOS, system libraries crash in a forked child
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO)


class Unfinished(Exception):
    """The function raised an error, ran out of time, or was killed."""


def isolated(work: Callable[[], T], seconds: float) -> T:
    """Returns the result of `work`, run in a forked process. Raises `Unfinished` if it fails or takes too long.

    A fork, unlike a new interpreter, takes no time to start, and knows the classes that the user has registered. Where
    forking is impossible, `work` runs in this process, and must itself undo what matters.
    """
    reader, writer = os.pipe()
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns about forking with threads; the child uses none
            child = os.fork() if CAN_FORK else None
    except OSError:  # without memory overcommit, the system refuses to fork a large process
        child = None
    if child == 0:
        _serve(work, writer)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        if child is None:
            with preserved_randomness(), warnings.catch_warnings(action="ignore"):
                result = _attempt(work)
        else:
            try:
                answer = pipe.read() if wait([reader], seconds) else None
            finally:
                os.kill(child, signal.SIGKILL)  # a child that has already died keeps its own exit status
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if not answer:
                raise Unfinished(f"it took over {seconds:g} seconds" if answer is None else _cause_of_death(status))
            result = pickle.loads(answer)
    if isinstance(result, Unfinished):
        raise result
    return result


def is_shortage(error: BaseException | None) -> bool:
    """Tells whether the machine caused the error: too little memory, disk space or file handles, or a bad disk."""
    while error is not None:
        # safetensors and torch pass such errors on as text alone.
        if isinstance(error, MemoryError) or any(
            os.strerror(code).lower() in str(error).lower() for code in _SHORTAGES
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    hint = ", as the system does when memory runs out" if -status == signal.SIGKILL else ""
    return f"it was killed by {signal.Signals(-status).name}{hint}"


def _attempt(work: Callable[[], T]) -> T | Unfinished:
    try:
        return work()
    except (Exception, SystemExit) as error:  # other libraries' loaders raise anything
        kind = "" if isinstance(error, MixqError | Unfinished) else f"{type(error).__name__}: "
        return Unfinished(f"{kind}{first_line(error):.400}".rstrip("."))


def _serve(work: Callable[[], object], writer: int) -> None:
    try:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (a notebook's streams are no descriptors)
        warnings.simplefilter("ignore")
        # Neither the parent's thread pool nor its CUDA context survives a fork.
        torch.set_num_threads(1)
        hide_cuda()
        # A garbage collection would write to every object's memory page, and the system would then copy each page.
        gc.freeze()
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(pickle.dumps(_attempt(work)))
    finally:
        os._exit(0)
