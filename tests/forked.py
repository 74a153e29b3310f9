"""`hf-mixq` in a fork of the test's process, which saves a new interpreter's imports."""

import multiprocessing
import os
import signal
import sys
import tempfile

from accelerate import PartialState

from hf_mixq.cli import main
from hf_mixq.stages.rounding import driver


class Forked:
    def __init__(self, arguments, die_at_block=None, **environment):
        self._streams = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        job = ([*map(str, arguments)], die_at_block, {key: str(value) for key, value in environment.items()})
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=job)
        self._process.start()

    def _run(self, arguments, die_at_block, environment):
        def fatal(blocks, index, real=driver.round_block):
            if index == die_at_block:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(blocks, index)

        driver.round_block, (sys.stdout, sys.stderr) = fatal, self._streams
        os.environ.update(environment)
        PartialState._reset_state()  # an earlier test's Trainer may have set it up for one process
        sys.exit(main(arguments))

    def wait(self):
        """The exit status, stdout and stderr."""
        self._process.join(300)
        self._process.kill()
        for stream in self._streams:
            stream.seek(0)
        return self._process.exitcode, *(stream.read() for stream in self._streams)
