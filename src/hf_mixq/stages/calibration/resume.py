"""Lets a killed measurement pick up where it stopped. A step is the forward or the backward pass of one block."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from hf_mixq.hf.data.sample import SampleBuffer, digest
from hf_mixq.hf.model.activation_cache import ActivationCache, CachedTensor
from hf_mixq.quant.ranges import Ranges
from hf_mixq.stages.calibration.statistics import Sums, flatten, nested
from hf_mixq.utils import Entry, ProcessGroup, file_digest, replacing
from hf_mixq.utils.cache import LockedFolder, clear_folders
from hf_mixq.utils.shards import save_tensors
from hf_mixq.utils.snapshots import Snapshots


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
        self._text = text
        self.step = 0
        self.snapshots = Snapshots(self.folder, group)
        self._resumed = self.snapshots.latest(self._has_sums)
        if self._resumed and is_of_text(self._resumed, text):
            self.progress = Progress(**self._resumed.facts)
        else:
            self.snapshots.drop()
            self.progress = Progress(batch_size)

    def _has_sums(self, snapshot: Entry) -> bool:
        """Tells whether the sums of the steps before the snapshot are still as they were written."""
        digests = snapshot.facts["file_digests"]
        return all(self.path(name).exists() and file_digest(self.path(name)) == digests[name] for name in digests)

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
        if self._resumed and self.step == self.progress.steps:
            batches = range(self.progress.batches)
            carried[:] = [store.put(self._resumed.read(str(batch))["rows"].clone()) for batch in batches]
            self.snapshots.working_since = time.perf_counter()
        elif not self.is_replaying and self.snapshots.is_due(sum(cached.nbytes for cached in carried), is_complete):
            rows = digest(self._text.first(self.progress.asked_rows))
            with self.snapshots.taking(self.step) as draft:
                draft.facts.update(vars(self.progress), batches=len(carried), rows=rows)
                for batch, cached in enumerate(carried):
                    draft.write(str(batch), {"rows": cached.get()})

    def close(self) -> None:
        """Leaves the folder only if it holds a snapshot to resume from."""
        self.release()
        if not self.snapshots.paths:
            clear_folders([self.folder])
