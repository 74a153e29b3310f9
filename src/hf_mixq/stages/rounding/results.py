"""Packed layers with their errors, kept on disk so that a killed run picks up where it stopped."""

import socket
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.materialize import set_packed, set_parameter
from hf_mixq.hf.model.offload import home_device
from hf_mixq.hf.model.replace import packed_modules
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.nn.kv_cache import round_cache
from hf_mixq.quant import Layer, Packed, QTensor, Scheme, Stack
from hf_mixq.spec import MixqError
from hf_mixq.stages.calibration.statistics import part_name
from hf_mixq.utils import Entry, ProcessGroup, new_entry, open_entry, write_files
from hf_mixq.utils.cache import LockedFolder, clear_folders
from hf_mixq.utils.io import remove

_ROWS_AT_ONCE = 4096
_FILE_BYTES = 64 << 20
_ALONE = ProcessGroup()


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
            set_packed(runner.module_of(block, stack.first), stack, packed)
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
    """Keeps the finished blocks of one run of one plan on disk.

    Each process stores its share of a block. On one machine the others map that from its folder. Across machines it is
    sent to them.
    """

    def __init__(self, folder: Path, plan: Iterable[tuple[Layer, Scheme]], group: ProcessGroup = _ALONE) -> None:
        self.schemes = {layer.name: scheme for layer, scheme in plan}
        self.layers = {layer.name: layer for layer, _ in plan}
        self.group = group
        self._opened: dict[Path, Entry | None] = {}
        super().__init__(folder)
        places = group.gather((socket.gethostname(), self.folder.absolute()))
        self._is_local = all(group.gather(all(host == places[0][0] and path.exists() for host, path in places)))
        self._folders = [
            path if self._is_local or rank == group.rank else self.folder / f"rank-{rank}"
            for rank, (_, path) in enumerate(places)
        ]

    def _entries(self, block: int | None) -> list[Entry] | None:
        """Reuses open entries, since opening hashes their files and a run reads each block several times."""
        paths = [folder / part_name(block) for folder in self._folders]
        for path in paths:
            if not (self._opened.get(path) and path.exists()):
                self._opened[path] = open_entry(path)
        entries = [entry for path in paths if (entry := self._opened[path])]
        return entries if len(entries) == len(paths) else None

    def has(self, block: int | None) -> bool:
        return self._entries(block) is not None

    def write(self, block: int | None, rounded: Rounded) -> None:
        """Stores a part of the model that every process has whole."""
        with self.writing(block, replace(rounded, stacks=list(rounded.stacks)) if self.group.is_main else Rounded()):
            pass

    @contextmanager
    def writing(self, block: int | None, share: Rounded) -> Iterator[Callable[[], None]]:
        """Stores this process's `share` of a part of the model, as it is at the end of the `with`.

        Yields a function that moves the stacks out of `share` and on to the disk, if they have grown large.
        """
        folder = self.folder / part_name(block)
        remove(folder)  # the share is there already if another process was stopped before it had written its own
        for place in self._folders:
            self._opened.pop(place / folder.name, None)
        with new_entry(folder) as draft:
            names = draft.facts["stacks"] = []
            files = draft.facts["files"] = []

            def move(least_bytes: int = _FILE_BYTES) -> None:
                numbered = enumerate(share.stacks, len(names))
                parts = {
                    f"{number}:{key}": part for number, (_, packed) in numbered for key, part in packed.parts.items()
                }
                if sum(part.nbytes for part in parts.values()) >= least_bytes:
                    files.append(f"packed-{len(files)}" if files else "packed")
                    draft.write(files[-1], parts)
                    names.extend(stack.names for stack, _ in share.stacks)
                    share.stacks.clear()

            yield move
            move(0)
            draft.facts["errors"] = share.errors
            draft.write("vectors", share.vectors)
            draft.write("caches", share.caches)
        self._opened[folder] = Entry(folder, draft.facts)
        self._exchange(folder)

    def _exchange(self, folder: Path) -> None:
        """Waits until every process has written its share, and copies those that lie on other machines."""
        files = {} if self._is_local else {path.name: path.read_bytes() for path in folder.iterdir()}
        for rank, share in enumerate(self.group.gather(files)):
            if share and rank != self.group.rank:
                remove(self._folders[rank] / folder.name)
                write_files(self._folders[rank] / folder.name, share)

    def read(self, block: int | None) -> Rounded:
        """Maps a block's tensors from its files, so they take no memory that the system can't reclaim."""
        entries = self._entries(block)
        if entries is None:
            raise MixqError(f"The resume state in {self.folder} was removed while in use. Run again.")
        rounded = Rounded(vectors=entries[0].read("vectors"), caches=entries[0].read("caches"))
        for entry in entries:
            tensors = {key: tensor for file in entry.facts["files"] for key, tensor in entry.read(file).items()}
            for number, names in enumerate(entry.facts["stacks"]):
                scheme = self.schemes[names[0]]
                stack = Stack(tuple(self.layers[name] for name in names))
                packing = scheme.packing.for_columns(scheme, stack.first.columns)
                parts = {key: tensors[f"{number}:{key}"] for key in packing.parts}
                rounded.stacks.append((stack, Packed(parts, scheme, packing)))
            rounded.errors.update((name, tuple(pair)) for name, pair in entry.facts["errors"].items())
        return rounded


class ResumeState:
    """Holds a run's rounded models on disk, and deletes them once they are saved or this object is dropped.

    If the run or its saving fails, they stay on disk for the next run.
    """

    def __init__(self, is_kept: bool = False) -> None:
        """With `is_kept`, only saving deletes them."""
        self._models: dict[Path, RoundedModel] = {}
        self._folders: list[Path] = []
        self._clear_when_dropped = weakref.finalize(self, clear_folders, self._folders)
        if is_kept:
            self._clear_when_dropped.detach()

    def open(self, folder: Path, plan: Iterable[tuple[Layer, Scheme]], group: ProcessGroup) -> RoundedModel:
        if folder not in self._models:
            self._models[folder] = RoundedModel(folder, list(plan), group)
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
