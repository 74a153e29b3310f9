"""An optimizer's parameters and state on disk, so that a killed refinement picks up where it stopped."""

from collections.abc import Iterator
from pathlib import Path

import torch

from hf_mixq.stages.calibration.statistics import flatten, nested
from hf_mixq.utils import ProcessGroup, track
from hf_mixq.utils.snapshots import Snapshots


def resumable_steps(count: int, optimizer: torch.optim.Optimizer, group: ProcessGroup, folder: Path) -> Iterator[int]:
    """Yields the number of each step that is still to take, and now and then writes a snapshot to `folder` after one.

    It first loads the latest snapshot into `optimizer`, if every process has one of the same step.
    """
    parameters = [parameter for settings in optimizer.param_groups for parameter in settings["params"]]
    snapshots = Snapshots(folder, group)
    snapshot = snapshots.latest()
    finished = 0
    if snapshot:
        finished = snapshot.facts["steps"]
        for place, state in nested(snapshot.read("state")).items():
            parameter = parameters[int(place)]
            parameter.data.copy_(state.pop("values"))
            optimizer.state[parameter] = {key: tensor.clone() for key, tensor in state.items()}
    for number in track(range(finished, count), "Refining"):
        yield number
        if snapshots.is_due():
            states = {
                str(place): {"values": parameter, **optimizer.state[parameter]}
                for place, parameter in enumerate(parameters)
            }
            with snapshots.taking(number + 1) as draft:
                draft.write("state", flatten(states))
