"""Lets a killed measurement pick up where it stopped. A step is the forward or the backward pass of one block."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from hf_mixq.hf.model.activation_cache import ActivationCache, CachedTensor
from hf_mixq.stages.calibration.imatrix import Sums
from hf_mixq.stages.calibration.statistics import flatten, nested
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


class MeasuringState(LockedFolder):
    """Stores each step's sums, and now and then a snapshot of the tensors that the next step starts from."""

    def __init__(self, folder: Path, group: ProcessGroup, text_digest: Callable[[int], str], batch_size: int) -> None:
        """`text_digest(n)` hashes the first n samples.

        A snapshot is checked against that hash, since the name of `folder` depends only on the first round's samples.
        """
        super().__init__(folder)
        self._group = group
        self._text_digest = text_digest
        self.samples = 0  # how many samples the steps so far have read
        self._step = 0
        self._since = time.perf_counter()
        self._cost = 0.0  # the seconds that the last snapshot took
        self._snapshot = self._last_snapshot()
        self._digests: dict[str, str | None] = dict(self._snapshot.facts["results"]) if self._snapshot else {}
        self._finished: int = self._snapshot.facts["steps"] if self._snapshot else 0
        # A resumed run keeps its batch size, since the planned one depends on free memory, which varies.
        self.batch_size: int = self._snapshot.facts["batch_size"] if self._snapshot else batch_size

    def _last_snapshot(self) -> Entry | None:
        snapshot = latest_snapshot(self.folder)
        is_whole = snapshot and all(
            self.path(name).exists() and file_digest(self.path(name)) == digest
            for name, digest in snapshot.facts["results"].items()
        )
        steps = self._group.gather(snapshot.facts["steps"] if snapshot and is_whole else 0)
        if snapshot and min(steps) == max(steps) > 0:
            if snapshot.facts["text"] == self._text_digest(snapshot.facts["samples"]):
                return snapshot
        drop_snapshots(self.folder)
        return None

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def write(self, name: str, sums: Sums) -> None:
        with replacing(self.path(name)) as scratch:
            save_tensors(scratch, flatten(sums))
        self._digests[name] = None

    def read(self, name: str) -> Sums:
        return nested(Entry(self.folder).read(name))

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier run finished the step at hand."""
        return self._step < self._finished

    def end_step(self, carried: list[CachedTensor], store: ActivationCache, is_complete: bool) -> None:
        """Saves `carried` if a snapshot is due, or restores it if the snapshot being resumed was taken at this step.

        `is_complete` says that the next step needs nothing but `carried`. Otherwise no snapshot is taken.
        """
        self._step += 1
        if self._snapshot and self._step == self._finished:
            batches = range(self._snapshot.facts["batches"])
            carried[:] = [store.put(self._snapshot.read(str(batch))["rows"].clone()) for batch in batches]
            self._since = time.perf_counter()
        elif self._step > self._finished:
            cost = self._cost or LEAST_SECONDS + sum(cached.nbytes for cached in carried) / _BYTES_A_SECOND
            if all(self._group.gather(is_complete and time.perf_counter() - self._since >= WORK_TO_SAVING * cost)):
                self._save(carried)

    def _save(self, carried: Sequence[CachedTensor]) -> None:
        start = time.perf_counter()
        folder = self.folder / f"snapshot-{self._step:06}"
        self._digests = {name: digest or file_digest(self.path(name)) for name, digest in self._digests.items()}
        with new_entry(folder) as draft:
            draft.facts.update(steps=self._step, batches=len(carried), results=self._digests)
            draft.facts.update(samples=self.samples, text=self._text_digest(self.samples), batch_size=self.batch_size)
            for batch, cached in enumerate(carried):
                draft.write(str(batch), {"rows": cached.get()})
        drop_snapshots(self.folder, but=folder)
        self._since = time.perf_counter()
        self._cost = self._since - start

    def close(self, keep: bool) -> None:
        self.release()
        if not (keep and any(self.folder.glob("snapshot-*"))):
            clear_folders([self.folder])
