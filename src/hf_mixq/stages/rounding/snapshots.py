"""An optimizer's parameters and state on disk, so that a killed refinement picks up where it stopped."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from hf_mixq.stages.calibration import resume
from hf_mixq.stages.calibration.statistics import flatten, nested
from hf_mixq.utils import ProcessGroup, new_entry, track


def resumable_steps(count: int, optimizer: torch.optim.Optimizer, group: ProcessGroup, folder: Path) -> Iterator[int]:
    """Yields the number of each step that is still to take, and now and then writes a snapshot to `folder` after one.

    It first loads the latest snapshot into `optimizer`, if every process has one of the same step.
    """
    parameters = [parameter for settings in optimizer.param_groups for parameter in settings["params"]]
    snapshot = resume.latest_snapshot(folder)
    steps = group.gather(snapshot.facts["steps"] if snapshot else 0)
    finished = 0
    if snapshot and min(steps) == max(steps):
        finished = steps[0]
        for place, state in nested(snapshot.read("state")).items():
            parameter = parameters[int(place)]
            parameter.data.copy_(state.pop("values"))
            optimizer.state[parameter] = {key: tensor.clone() for key, tensor in state.items()}
    since = time.perf_counter()
    cost = resume.LEAST_SECONDS
    for number in track(range(finished, count), "Refining"):
        yield number
        start = time.perf_counter()
        # A snapshot is left out if the work since the last one is too short to be worth the time that it takes.
        if all(group.gather(start - since >= resume.WORK_TO_SAVING * cost)):
            states = {
                str(place): {"values": parameter, **optimizer.state[parameter]}
                for place, parameter in enumerate(parameters)
            }
            latest = folder / f"snapshot-{number + 1:06}"
            with new_entry(latest) as draft:
                draft.facts["steps"] = number + 1
                draft.write("state", flatten(states))
            resume.drop_snapshots(folder, but=latest)
            since = time.perf_counter()
            cost = since - start
