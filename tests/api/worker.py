"""Run as a script: `hf-mixq` in a process that can kill itself as it starts on a given block."""

import os
import signal
import sys

from hf_mixq.stages.rounding import driver
from hf_mixq_cli import main

round_block = driver.round_block


def fatal(rounder, index):
    if os.environ.get("DIE_AT_BLOCK") == str(index):
        os.kill(os.getpid(), signal.SIGKILL)
    return round_block(rounder, index)


driver.round_block = fatal
sys.exit(main())
