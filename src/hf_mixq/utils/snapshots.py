"""Saves the state of a long loop now and then, so that a killed run goes on from there."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_mixq.utils.cache import Entry, new_entry, open_entry
from hf_mixq.utils.distributed import ProcessGroup
from hf_mixq.utils.io import remove

# The work between two snapshots must take this many times as long as saving one, so snapshots take a twentieth of the
# time at most.
WORK_TO_SAVING = 20
# These two estimate how long the first snapshot will take. Each later one is expected to take as long as the last.
_BYTES_A_SECOND = 3e8
_LEAST_SECONDS = 0.05


class Snapshots:
    """Keeps one process's latest snapshot in `folder`. All processes take theirs after the same steps."""

    def __init__(self, folder: Path, group: ProcessGroup) -> None:
        self._folder = folder
        self._group = group
        self._cost = 0.0  # the seconds that the last snapshot took
        self.working_since = time.perf_counter()

    @property
    def paths(self) -> list[Path]:
        """The snapshots on disk, the latest first."""
        return sorted(self._folder.glob("snapshot-*"), reverse=True)

    def latest(self, is_usable: Callable[[Entry], bool] = bool) -> Entry | None:
        """Returns the latest snapshot, if every process has a usable one of the same step."""
        snapshot = next(filter(None, map(open_entry, self.paths)), None)
        steps = self._group.gather(snapshot.facts["steps"] if snapshot and is_usable(snapshot) else 0)
        return snapshot if min(steps) == max(steps) > 0 else None

    def is_due(self, nbytes: int = 0, is_possible: bool = True) -> bool:
        """Tells whether every process can take a snapshot of about `nbytes`, and has worked enough to need one."""
        cost = self._cost or _LEAST_SECONDS + nbytes / _BYTES_A_SECOND
        worked = time.perf_counter() - self.working_since
        return all(self._group.gather(is_possible and worked >= WORK_TO_SAVING * cost))

    @contextmanager
    def taking(self, steps: int) -> Iterator[Entry]:
        """Yields a draft for the state after this many steps. Once that is complete, the earlier snapshots go."""
        start = time.perf_counter()
        path = self._folder / f"snapshot-{steps:06}"
        with new_entry(path) as draft:
            yield draft
            draft.facts["steps"] = steps
        self.drop(but=path)
        self.working_since = time.perf_counter()
        self._cost = self.working_since - start

    def drop(self, but: Path | None = None) -> None:
        for path in self.paths:
            if path != but:
                remove(path)
