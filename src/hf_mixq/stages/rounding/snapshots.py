"""An optimizer's parameters and state on disk, so that a killed refinement picks up where it stopped."""

import time
from pathlib import Path

import torch

from hf_mixq.stages.calibration import resume
from hf_mixq.stages.calibration.statistics import flatten, nested
from hf_mixq.utils import ProcessGroup, new_entry


class Snapshots:
    def __init__(self, folder: Path, optimizer: torch.optim.Optimizer, group: ProcessGroup) -> None:
        self._folder, self._optimizer, self._group = folder, optimizer, group
        self._parameters = [one for own in optimizer.param_groups for one in own["params"]]
        self._since, self._cost = time.perf_counter(), resume.LEAST_SECONDS

    def restore(self) -> int:
        """Gives the number of finished steps."""
        found = resume.latest_snapshot(self._folder)
        steps = self._group.gather(found.facts["steps"] if found else 0)
        if not found or min(steps) != max(steps):
            return 0
        for number, state in nested(found.read("state")).items():
            (parameter := self._parameters[int(number)]).data.copy_(state.pop("values"))
            self._optimizer.state[parameter] = {key: tensor.clone() for key, tensor in state.items()}
        return steps[0]

    def save(self, steps: int) -> None:
        """If that is due."""
        start = time.perf_counter()
        if not all(self._group.gather(start - self._since >= resume.WORK_TO_SAVING * self._cost)):
            return
        states = {str(n): {"values": one, **self._optimizer.state[one]} for n, one in enumerate(self._parameters)}
        with new_entry(folder := self._folder / f"snapshot-{steps:06}") as draft:
            draft.facts["steps"] = steps
            draft.write("state", flatten(states))
        resume.drop_snapshots(self._folder, but=folder)
        self._since = time.perf_counter()
        self._cost = self._since - start
