"""Packed layers with their errors, and the journal that lets a killed run pick up where it stopped."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from torch import Tensor, nn

from hf_mixq.calibration.statistics import part_name
from hf_mixq.core.qtensor import QTensor
from hf_mixq.core.scheme import Scheme
from hf_mixq.errors import MixqError
from hf_mixq.formats.packing import Packed, plain_packing
from hf_mixq.model.materialize import set_weight
from hf_mixq.model.structure import ModelStructure
from hf_mixq.utils.cache import new_entry, open_entry
from hf_mixq.utils.io import remove

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rounded:
    """The packed layers of one block, or of the embedding and the head."""

    layers: dict[str, Packed] = field(default_factory=dict)
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)  # relative error, share of zeros

    def add(self, name: str, matrix: QTensor, original: Tensor) -> None:
        error = size = zeros = 0.0
        for start in range(0, len(original), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values = matrix[rows].dequantize()
            exact = original[rows].to(values)
            zeros += int((values == 0).sum())
            error, size = error + float(values.sub_(exact).square_().sum()), size + float(exact.square().sum())
        self.layers[name] = Packed.of(matrix).map(Tensor.cpu)
        self.errors[name] = ((error / size) ** 0.5 if size else 0.0, zeros / original.numel())

    def apply(self, block: nn.Module, structure: ModelStructure) -> nn.Module:
        """Give a working copy of the block these weights."""
        for name, layer in self.layers.items():
            module = block.get_submodule(structure.local_name(name))
            device = module.get_parameter("weight").device
            set_weight(module, layer.map(partial(Tensor.to, device=device)).matrix().dequantize())
        return block


class Journal:
    """Finished blocks of one run of one plan."""

    def __init__(self, folder: Path, schemes: Mapping[str, Scheme]) -> None:
        self.schemes = schemes
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "lock")
        try:
            self._lock.acquire(timeout=0)
        except Timeout:  # the same run is under way in another process, which may clear its journal at any time
            folder = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
        self.folder = folder

    def has(self, block: int | None) -> bool:
        return open_entry(self.folder / part_name(block)) is not None

    def write(self, block: int | None, rounded: Rounded) -> None:
        with new_entry(self.folder / part_name(block)) as draft:
            draft.facts["errors"] = rounded.errors
            parts = {
                f"{name}:{key}": part for name, layer in rounded.layers.items() for key, part in layer.parts.items()
            }
            draft.write("packed", parts)

    def read(self, block: int | None) -> Rounded:
        """Its tensors are mapped from the file, so they take no memory that the system can't reclaim."""
        if (entry := open_entry(self.folder / part_name(block))) is None:
            raise MixqError(f"The resume state in {self.folder} was removed while in use. Run again.")
        parts: dict[str, dict[str, Tensor]] = {name: {} for name in entry.facts["errors"]}
        for key, tensor in entry.read("packed").items():
            name, _, part = key.rpartition(":")
            parts[name][part] = tensor
        layers = {
            name: Packed(found, self.schemes[name], plain_packing(self.schemes[name])) for name, found in parts.items()
        }
        return Rounded(layers, {name: tuple(pair) for name, pair in entry.facts["errors"].items()})

    def errors(self, parts: Iterable[int | None]) -> dict[str, tuple[float, float]]:
        return {name: pair for part in parts for name, pair in self.read(part).errors.items()}

    def release(self) -> None:
        self._lock.release(force=True)


class ResumeState:
    """A run's journals. They stay on disk if the run or its saving fails, and otherwise go once they are of no use."""

    def __init__(self) -> None:
        self._journals: dict[Path, Journal] = {}
        self._clear_when_dropped: weakref.finalize | None = None

    def open(self, folder: Path, schemes: Mapping[str, Scheme]) -> Journal:
        if folder not in self._journals:
            self._journals[folder] = Journal(folder, schemes)
        return self._journals[folder]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for journal in self._journals.values():
            journal.release()
        if not error:
            self._clear_when_dropped = weakref.finalize(self, clear_journals, self._folders())

    def _folders(self) -> list[Path]:
        return [journal.folder for journal in self._journals.values()]

    @contextmanager
    def saving(self) -> Iterator[None]:
        if self._clear_when_dropped:
            self._clear_when_dropped.detach()
        yield
        clear_journals(self._folders())


def clear_journals(folders: Iterable[Path]) -> None:
    """Removes released journals, unless another run has taken them up since."""
    for folder in filter(Path.exists, folders):
        with suppress(Timeout), FileLock(folder / "lock", timeout=0):
            remove(folder)
