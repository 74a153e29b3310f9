"""Lets a killed measurement pick up where it stopped. A step is the forward or the backward pass of one block."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hf_mixq.hf.data.sample import SampleBuffer, digest
from hf_mixq.hf.model.activation_cache import ActivationCache, CachedTensor
from hf_mixq.quant.ranges import Ranges
from hf_mixq.stages.calibration.statistics import Sums, flatten, nested
from hf_mixq.utils import Entry, ProcessGroup, file_digest, new_entry, open_entry, replacing
from hf_mixq.utils.cache import LockedFolder, clear_folders
from hf_mixq.utils.io import remove
from hf_mixq.utils.shards import save_tensors

# The work between two snapshots must take this many times as long as saving one, so snapshots take a twentieth of the
# time at most.
WORK_TO_SAVING = 20
# These two estimate how long the first snapshot will take. Each later one is expected to take as long as the last.
_BYTES_A_SECOND = 3e8
LEAST_SECONDS = 0.05


def latest_snapshot(folder: Path) -> Entry | None:
    return next(filter(None, map(open_entry, sorted(folder.glob("snapshot-*"), reverse=True))), None)


def drop_snapshots(folder: Path, but: Path | None = None) -> None:
    for snapshot in set(folder.glob("snapshot-*")) - {but}:
        remove(snapshot)


def is_of_text(entry: Entry, text: SampleBuffer) -> bool:
    """Whether a measurement or a snapshot was made on `text`. Their folders are named after the first round only."""
    return entry.facts["rows"] == digest(text.first(entry.facts["asked_rows"]))


@dataclass
class Progress:
    """Holds a snapshot's facts."""

    batch_size: int  # a resumed run keeps it, since the planned size depends on free memory, which varies
    steps: int = 0  # how many steps the snapshot that is resumed had finished
    batches: int = 0  # how many tensors that snapshot holds
    asked_rows: int = 0  # how many samples the steps so far have asked for
    rows: str = ""  # their digest
    file_digests: dict[str, str] = field(default_factory=dict)  # of the steps' sums, by the name they were written as
    ranges: Ranges = field(default_factory=dict)  # the largest activations so far


class MeasuringState(LockedFolder):
    """Stores each step's sums, and now and then a snapshot of the tensors that the next step starts from."""

    def __init__(self, folder: Path, group: ProcessGroup, text: SampleBuffer, batch_size: int) -> None:
        super().__init__(folder)
        self._group = group
        self._text = text
        self.step = 0
        self._since = time.perf_counter()
        self._cost = 0.0  # the seconds that the last snapshot took
        self._snapshot = self._last_snapshot()
        self.progress = Progress(**self._snapshot.facts) if self._snapshot else Progress(batch_size)

    def _last_snapshot(self) -> Entry | None:
        snapshot = latest_snapshot(self.folder)
        is_whole = snapshot and all(
            self.path(name).exists() and file_digest(self.path(name)) == stored
            for name, stored in snapshot.facts["file_digests"].items()
        )
        steps = self._group.gather(snapshot.facts["steps"] if snapshot and is_whole else 0)
        if snapshot and min(steps) == max(steps) > 0 and is_of_text(snapshot, self._text):
            return snapshot
        drop_snapshots(self.folder)
        return None

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def write(self, name: str, sums: Sums) -> None:
        with replacing(self.path(name)) as scratch:
            save_tensors(scratch, flatten(sums))
        self.progress.file_digests[name] = file_digest(self.path(name))

    def read(self, name: str) -> Sums:
        return nested(Entry(self.folder).read(name))

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier run finished the step at hand."""
        return self.step < self.progress.steps

    def end_step(self, carried: list[CachedTensor], store: ActivationCache, is_complete: bool) -> None:
        """Saves `carried` if a snapshot is due, or restores it if the snapshot being resumed was taken at this step.

        `is_complete` says that the next step needs nothing but `carried`. Otherwise no snapshot is taken.
        """
        self.step += 1
        if self._snapshot and self.step == self.progress.steps:
            batches = range(self.progress.batches)
            carried[:] = [store.put(self._snapshot.read(str(batch))["rows"].clone()) for batch in batches]
            self._since = time.perf_counter()
        elif not self.is_replaying:
            cost = self._cost or LEAST_SECONDS + sum(cached.nbytes for cached in carried) / _BYTES_A_SECOND
            if all(self._group.gather(is_complete and time.perf_counter() - self._since >= WORK_TO_SAVING * cost)):
                self._save(carried)

    def _save(self, carried: Sequence[CachedTensor]) -> None:
        start = time.perf_counter()
        folder = self.folder / f"snapshot-{self.step:06}"
        rows = digest(self._text.first(self.progress.asked_rows))
        with new_entry(folder) as draft:
            draft.facts.update(vars(self.progress), steps=self.step, batches=len(carried), rows=rows)
            for batch, cached in enumerate(carried):
                draft.write(str(batch), {"rows": cached.get()})
        drop_snapshots(self.folder, but=folder)
        self._since = time.perf_counter()
        self._cost = self._since - start

    def close(self) -> None:
        """Leaves the folder only if it holds a snapshot to resume from."""
        self.release()
        if not any(self.folder.glob("snapshot-*")):
            clear_folders([self.folder])
