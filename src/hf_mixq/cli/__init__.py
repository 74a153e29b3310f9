"""The `hf-mixq` command.

Importing torch takes seconds, so the commands are not imported until the arguments have been checked.
"""

import contextlib
import errno
import gc
import json
import os
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Sequence

from hf_mixq.cli.arguments import configs_of, parse_arguments
from hf_mixq.spec import MixqError

# These OS errors come from a path or a disk, which the user can fix, so they are reported without a traceback.
_USERS_TO_MEND = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENAMETOOLONG,
    errno.ELOOP,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
)
# The garbage collector runs after this many new objects, which is less often than by default. Imports and the modules
# of experts make millions of long-lived objects, which it would otherwise keep scanning.
_OBJECTS_A_COLLECTION = 20_000


def _say(kind: str, message: object) -> None:
    print(f"hf-mixq: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    if argv is None:
        gc.set_threshold(_OBJECTS_A_COLLECTION)
        if sys.platform == "linux":
            # With huge pages, a large tensor is allocated ten times as fast. torch reads this at its first allocation.
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        return _run(args)
    except KeyboardInterrupt:
        _say("interrupted", "run the same command again to resume.")
        return 130
    # This happens under `| head`. Python flushes stdout again at exit, so stdout is pointed at the null device.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if isinstance(error, MixqError) or (isinstance(error, OSError) and error.errno in _USERS_TO_MEND):
            _say("error", error)
            return 1
        traceback.print_exc()
        _say("internal error", "this is a fault in hf-mixq, not in your input. Please report it, with the lines above.")
        return 70


def _run(args: Namespace) -> int:
    args.configs = configs_of(args)
    from hf_mixq.cli.commands import COMMANDS

    # Libraries print too, and stdout is for the result alone.
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        result = COMMANDS[args.command](args)
    if os.environ.get("RANK", "0") == "0":
        data = json.loads(json.dumps(result.data), parse_constant=lambda _: None)  # JSON has no NaN or infinity
        text = json.dumps(data, indent=2) if args.json else result.text
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    return result.status
