"""Run as a script: `hf-mixq` in a process that can kill itself as it starts on a given block."""

import os
import signal
import sys

from hf_mixq.compression.walk import Walk
from hf_mixq_cli import main

round_block = Walk._block


def fatal(self, index):
    if os.environ.get("DIE_AT_BLOCK") == str(index):
        os.kill(os.getpid(), signal.SIGKILL)
    return round_block(self, index)


Walk._block = fatal
sys.exit(main())
