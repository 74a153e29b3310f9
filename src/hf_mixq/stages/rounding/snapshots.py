"""An optimizer's parameters and state on disk, so that a killed refinement picks up where it stopped."""

import time
from pathlib import Path

import torch

from hf_mixq.stages.calibration import resume
from hf_mixq.stages.calibration.statistics import flatten, nested
from hf_mixq.utils import ProcessGroup, new_entry


class Snapshots:
    def __init__(self, folder: Path, optimizer: torch.optim.Optimizer, group: ProcessGroup) -> None:
        self._folder = folder
        self._optimizer = optimizer
        self._group = group
        self._parameters = [parameter for settings in optimizer.param_groups for parameter in settings["params"]]
        self._since = time.perf_counter()
        self._cost = resume.LEAST_SECONDS

    def restore(self) -> int:
        """Loads the latest snapshot, if every process has that step. Returns the number of finished steps."""
        snapshot = resume.latest_snapshot(self._folder)
        steps = self._group.gather(snapshot.facts["steps"] if snapshot else 0)
        if not snapshot or min(steps) != max(steps):
            return 0
        for number, state in nested(snapshot.read("state")).items():
            parameter = self._parameters[int(number)]
            parameter.data.copy_(state.pop("values"))
            self._optimizer.state[parameter] = {key: tensor.clone() for key, tensor in state.items()}
        return steps[0]

    def save(self, steps: int) -> None:
        """Writes a snapshot, unless the work since the last one is too short to be worth the time that it takes."""
        start = time.perf_counter()
        if not all(self._group.gather(start - self._since >= resume.WORK_TO_SAVING * self._cost)):
            return
        states = {
            str(number): {"values": parameter, **self._optimizer.state[parameter]}
            for number, parameter in enumerate(self._parameters)
        }
        folder = self._folder / f"snapshot-{steps:06}"
        with new_entry(folder) as draft:
            draft.facts["steps"] = steps
            draft.write("state", flatten(states))
        resume.drop_snapshots(self._folder, but=folder)
        self._since = time.perf_counter()
        self._cost = self._since - start
