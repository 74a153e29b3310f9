"""A saved checkpoint, in any format and from any tool. Each way of laying out the files has a subclass."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.variant import Variant
from hf_mixq.hf.trial import Loader
from hf_mixq.quant.model import QuantizedModel
from hf_mixq.spec import MixqError


class ForeignFormat(MixqError):
    """The checkpoint may be sound, but our modules can't hold it."""


class WeightFile(NamedTuple):
    """What the name of a file of weights says about it."""

    model: str  # all files of one model in a folder have the same value here
    needs: list[str]  # the files that a loader needs with this one, beginning with the one that it opens first
    # If hf-mixq names this format's files by their size, this is the size. Such sizes can share a repository.
    label: str | None = None


@dataclass
class Verdict:
    runtime: str
    tensor_parallel: int
    faults: list[str]  # each as "layer: why"
    notes: list[str]
    supported: bool = True
    known: bool = True  # whether Transformers can build the architecture without custom code
    ran: tuple[str, ...] = ()  # the loaders that opened it and gave logits
    # The tensor-parallel sizes that the number of attention heads allows, but that some packed layer doesn't.
    wrong_splits: tuple[int, ...] = ()
    server: str | None = None
    basis: str = "config.json, the tensors' names, shapes and scales"  # what the check read to reach this verdict


@dataclass(frozen=True)
class Checkpoint:
    """Nothing is read until it is asked for, so finding a checkpoint is quick."""

    path: Path  # the file that loaders open first

    runs_in_base: ClassVar[bool] = False  # Transformers can't build its model, so `eval` calls `in_base`

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def label(self) -> str | None:
        """Returns the size that its files are named for, as in `WeightFile`."""
        return None

    @property
    def files(self) -> list[Path]:
        """Returns the files that hold its weights."""
        raise NotImplementedError

    @property
    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def weight_bytes(self) -> int:
        """Returns its size as `Format.size` counts it."""
        raise NotImplementedError

    @property
    def source_repository(self) -> str | None:
        """Returns the Hub repository that it was made from, if its weight files say."""
        return None

    def read(self) -> QuantizedModel:
        raise NotImplementedError

    @cached_property
    def model(self) -> QuantizedModel:
        return self.read()

    def describe(self) -> dict[str, Any]:
        raise NotImplementedError

    def require_loadable(self) -> None:
        raise NotImplementedError

    def examine(self, runtime: str | None, ways: int | None, reason_not_to_run: str | None, ours: Loader) -> Verdict:
        """Checks the files for a runtime and a tensor-parallel size, and then tries the real loaders.

        `ours` is hf-mixq's own loader, whose output the others are compared with where it reads the format.
        """
        raise NotImplementedError

    def in_base(self, runner: Runner, base: str) -> Variant:
        """Returns the base model, which `runner` runs, with this checkpoint's weights in place of its own."""
        raise NotImplementedError
