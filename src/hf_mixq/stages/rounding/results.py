"""Packed layers with their errors, kept on disk so that a killed run picks up where it stopped."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.materialize import set_parameter, set_stack
from hf_mixq.hf.model.offload import home_device
from hf_mixq.hf.model.replace import packed_modules
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.nn.kv_cache import round_cache
from hf_mixq.quant import Layer, Packed, QTensor, Scheme, Stack
from hf_mixq.spec import MixqError
from hf_mixq.stages.calibration.statistics import part_name
from hf_mixq.utils import Entry, new_entry, open_entry
from hf_mixq.utils.cache import LockedFolder, clear_folders

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rounded:
    """The packed layers of one block, or of the embedding and the head."""

    stacks: list[tuple[Stack, Packed]] = field(default_factory=list)
    # For each layer, the relative error of its rounded weights, and the share of them that are zero.
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)  # norms and biases that differ from the model's
    caches: dict[str, Tensor] = field(default_factory=dict)  # the keys' and values' scales, by attention module

    @property
    def layers(self) -> dict[str, Packed]:
        return {
            name: packed.map(itemgetter(place)) if stack.is_batched else packed
            for stack, packed in self.stacks
            for place, name in enumerate(stack.names)
        }

    def add(self, stack: Stack, matrix: QTensor, original: Tensor) -> None:
        sums = []
        for start in range(0, stack.first.rows, _ROWS_AT_ONCE):
            rows = (..., slice(start, start + _ROWS_AT_ONCE), slice(None))
            values = matrix[rows].dequantize()
            exact = original[rows].to(values)
            zeros = (values == 0).sum((-2, -1))
            sums.append(torch.stack([values.sub_(exact).square_().sum((-2, -1)), exact.square().sum((-2, -1)), zeros]))
        self.stacks.append((stack, Packed.of(matrix).map(Tensor.cpu)))
        totals = torch.stack(sums).sum(0).view(3, -1).T.tolist()
        for layer, (error, size, zeros) in zip(stack.layers, totals, strict=True):
            self.errors[layer.name] = ((error / size) ** 0.5 if size else 0.0, zeros / layer.weights)

    def apply(self, block: nn.Module, runner: Runner) -> nn.Module:
        """Gives a working copy of the block these weights."""
        local_name = runner.structure.local_name
        to_device = partial(Tensor.to, device=home_device(block))
        for stack, packed in self.stacks:
            set_stack(runner.module_of(block, stack.first), stack, packed.map(to_device).matrix())
        for key, vector in self.vectors.items():
            set_parameter(block, local_name(key), vector)
        for name, scales in self.caches.items():
            round_cache(block.get_submodule(local_name(name)), *to_device(scales).split(1))
        return block

    def around_blocks(self, runner: Runner) -> dict[str, nn.Module]:
        """Returns the rounded modules outside the blocks, such as the embedding and the head, for a shell to use."""
        modules = packed_modules(runner.model, runner.structure, self.layers)
        for key, vector in self.vectors.items():
            owner, _, name = key.rpartition(".")
            if owner not in modules:
                modules[owner] = runner.materializer()(runner.model.get_submodule(owner))
            set_parameter(modules[owner], name, vector)
        return modules

    def as_served(self) -> "Rounded":
        """Returns the same layers with the rounding of activations that the runtime adds."""
        served = [(stack, replace(packed, scheme=packed.scheme.as_served())) for stack, packed in self.stacks]
        return replace(self, stacks=served)

    def only(self, batched: bool) -> "Rounded":
        return replace(self, stacks=[(stack, packed) for stack, packed in self.stacks if stack.is_batched == batched])


class RoundedModel(LockedFolder):
    """Keeps the finished blocks of one run of one plan on disk."""

    def __init__(self, folder: Path, plan: Iterable[tuple[Layer, Scheme]]) -> None:
        self.schemes = {layer.name: scheme for layer, scheme in plan}
        self.layers = {layer.name: layer for layer, _ in plan}
        self._opened: dict[int | None, Entry | None] = {}
        super().__init__(folder)

    def _entry(self, block: int | None) -> Entry | None:
        """Reuses an open entry, since opening hashes its file and a run reads each block several times."""
        entry = self._opened.get(block)
        if not (entry and entry.folder.exists()):
            self._opened[block] = open_entry(self.folder / part_name(block))
        return self._opened[block]

    def has(self, block: int | None) -> bool:
        return self._entry(block) is not None

    def write(self, block: int | None, rounded: Rounded) -> None:
        with new_entry(self.folder / part_name(block)) as draft:
            draft.facts["errors"] = rounded.errors
            draft.facts["stacks"] = [stack.names for stack, _ in rounded.stacks]
            parts = {
                f"{number}:{key}": part
                for number, (_, packed) in enumerate(rounded.stacks)
                for key, part in packed.parts.items()
            }
            draft.write("packed", parts)
            draft.write("vectors", rounded.vectors)
            draft.write("caches", rounded.caches)

    def read(self, block: int | None) -> Rounded:
        """Maps a block's tensors from its file, so they take no memory that the system can't reclaim."""
        entry = self._entry(block)
        if entry is None:
            raise MixqError(f"The resume state in {self.folder} was removed while in use. Run again.")
        tensors = entry.read("packed")
        stacks = []
        for number, names in enumerate(entry.facts["stacks"]):
            scheme = self.schemes[names[0]]
            stack = Stack(tuple(self.layers[name] for name in names))
            packing = scheme.packing.for_columns(scheme, stack.first.columns)
            stacks.append((stack, Packed({key: tensors[f"{number}:{key}"] for key in packing.parts}, scheme, packing)))
        errors = {name: tuple(pair) for name, pair in entry.facts["errors"].items()}
        return Rounded(stacks, errors, entry.read("vectors"), entry.read("caches"))


class ResumeState:
    """Holds a run's rounded models on disk, and deletes them once they are saved or this object is dropped.

    If the run or its saving fails, they stay on disk for the next run.
    """

    def __init__(self) -> None:
        self._models: dict[Path, RoundedModel] = {}
        self._folders: list[Path] = []
        self._clear_when_dropped = weakref.finalize(self, clear_folders, self._folders)

    def open(self, folder: Path, plan: Iterable[tuple[Layer, Scheme]]) -> RoundedModel:
        if folder not in self._models:
            self._models[folder] = RoundedModel(folder, list(plan))
            self._folders.append(self._models[folder].folder)  # it is another one if `folder` was locked
        return self._models[folder]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for model in self._models.values():
            model.release()
        if error:
            self._clear_when_dropped.detach()

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._clear_when_dropped.detach()
        yield
        clear_folders(self._folders)
