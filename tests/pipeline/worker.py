"""Run as a script: `hf-mixq` in a process that can kill itself as it starts on a given block."""

import os
import signal
import sys

from hf_mixq.sequential.driver import SequentialQuantizer
from hf_mixq_cli import main

round_block = SequentialQuantizer._block


def fatal(self, index):
    if os.environ.get("DIE_AT_BLOCK") == str(index):
        os.kill(os.getpid(), signal.SIGKILL)
    return round_block(self, index)


SequentialQuantizer._block = fatal
sys.exit(main())
