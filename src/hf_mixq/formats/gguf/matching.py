"""Finds the layer that each GGUF tensor came from, by comparing the values of their rows.

Names are no guide, since only llama.cpp's converter knows how it renames tensors and reorders their rows.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel, GgufTensor
from hf_mixq.formats.gguf.placement import Placement
from hf_mixq.formats.gguf.presets import is_packable
from hf_mixq.formats.gguf.rows import apartness, is_related, match_rows, probe_rows
from hf_mixq.hf.model.key_mapping import is_pooler
from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure, is_other_sense, is_tower
from hf_mixq.quant import Layer, Stack
from hf_mixq.spec import MixqError
from hf_mixq.utils import track

# The converter splits MLA's kv_b_proj into these two tensors, each with a matrix for each head. The one for the keys is
# transposed.
SPLIT_MLA = re.compile(r"attn_[kv]_b\.weight")
# Tensors count as equal up to this `apartness` (relative squared distance). It is not 0, since the matching may have
# swapped two nearly equal rows.
_SAME = 1e-9
_WEIGHTS_AT_ONCE = 1 << 24


@dataclass
class Match:
    placements: dict[str, list[Placement]] = field(default_factory=dict)  # by tensor
    differing: list[str] = field(default_factory=list)  # layers whose values the GGUF has only roughly, or not at all
    absent: list[str] = field(default_factory=list)  # layers, norms and biases that the GGUF has in no form
    foreign: list[str] = field(default_factory=list)  # the GGUF's norms and biases that are not the model's

    @property
    def layers(self) -> set[str]:
        return {
            name for placements in self.placements.values() for placement in placements for name in placement.layers
        }


def match_gguf(runner: Runner, gguf: GgufModel) -> Match:
    tensors: dict[int | None, list[GgufTensor]] = defaultdict(list)
    for tensor in gguf.tensors.values():
        tensors[tensor.block].append(tensor)
    match = Match()
    for index in track(list(runner.structure.by_block), "Matching the GGUF"):
        _Part(runner, index, match).run(tensors[index])
    return match


class _Part:
    """Matches the tensors of one block, or with an `index` of None, those outside the blocks."""

    def __init__(self, runner: Runner, index: int | None, match: Match) -> None:
        self.runner = runner
        self.match = match
        self.layers = runner.structure.by_block[index]
        self.block = None if index is None else runner.open(index)
        self.index = index
        self.taken: set[str] = set()
        self.unexplained: list[str] = []
        self.by_expert: dict[int | None, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            self.by_expert[layer.expert.index if layer.expert else None].append(layer)

    def run(self, tensors: Sequence[GgufTensor]) -> None:
        left = []
        for tensor in tensors:
            is_placeable = len(tensor.shape) in (2, 3) and not SPLIT_MLA.search(tensor.name)
            placements = self._place(tensor) if is_placeable else None
            if placements:
                self.match.placements[tensor.name] = placements
            else:
                left.append(tensor)
        if mla := joined_mla({tensor.name: tensor for tensor in tensors}, tensors[0].block if tensors else None):
            left.append(mla)
        for layer in self.by_expert[None]:
            # The converter may rearrange a layer in a way that we can't follow, but its values must be there.
            twins = [tensor for tensor in left if tensor.weights == layer.weights and layer.name not in self.taken]
            values = self.weight(layer).flatten().float().sort().values if twins else None
            if values is not None and not any(
                self._is_same(values, twin.values().flatten().sort().values, twin) for twin in twins
            ):
                self.match.differing.append(layer.name)
        self._compare_vectors([tensor for tensor in left if len(tensor.shape) == 1])
        self._find_absent(left)

    def _find_absent(self, left: Sequence[GgufTensor]) -> None:
        """Records the layers, norms and biases that the GGUF lacks. `left` are its tensors that matched no layer.

        The converter may change values in any way, so a failed match proves nothing. Weights count as absent only if
        the tensors in `left` are too small to hold them.
        """
        unplaced = {
            layer.name: layer.weights
            for layer in self.layers
            if layer.name not in self.taken and not layer.float_reason
        }
        if sum(unplaced.values()) > sum(tensor.weights for tensor in left if len(tensor.shape) > 1):
            self.match.absent += unplaced
        vectors = {name: len(vector) for name, vector in self._vectors.items() if vector.any() or "norm" in name}
        room = sum(
            tensor.weights
            for tensor in left
            if "weight" not in tensor.name or not is_packable(tensor.name, tensor.shape)
        )
        if sum(vectors.values()) > room:
            self.match.absent += [name for name in vectors if name in self.unexplained]

    def weight(self, layer: Layer) -> Tensor:
        stack = Stack((layer,))
        return stack.each(self.runner.weight(self.block, stack))[0].cpu()

    def _is_same(self, ours: Tensor, theirs: Tensor, tensor: GgufTensor) -> bool:
        """Tells whether the values are equal, apart from rounding to the float types of the GGUF and of the model."""
        stored = FLOAT_TYPES.get(tensor.type, torch.float32)
        loaded = self.runner.model.dtype
        return apartness(ours.to(stored).to(loaded).float(), theirs.to(loaded).float()) <= _SAME

    def _place(self, tensor: GgufTensor) -> list[Placement] | None:
        placements = []
        for expert in range(tensor.shape[0]) if len(tensor.shape) == 3 else [None]:
            layers = self.by_expert.get(expert) or self.by_expert[None]
            layers = [layer for layer in layers if layer.columns == tensor.shape[-1]]
            layers.sort(key=lambda layer: layer.name in self.taken)
            placement = self._table(tensor, layers) if self.block is None else self._matrix(tensor, expert, layers)
            if placement is None:
                return None
            placements.append(placement)
            self.taken.update(placement.layers)
        return placements

    def _matrix(self, tensor: GgufTensor, expert: int | None, layers: Sequence[Layer]) -> Placement | None:
        if not layers:
            return None
        theirs = tensor.values(... if expert is None else expert)
        weights = [self.weight(layer).float() for layer in layers]
        if matched := match_rows(theirs, weights):
            numbers, rows = matched
            placement = Placement(tuple(layers[number].name for number in numbers), rows)
        else:  # the converter may have reordered the columns of one layer instead
            alike = [number for number, weight in enumerate(weights) if weight.shape == theirs.shape]
            moved = match_rows(theirs.T, [weights[number].T for number in alike])
            if not moved or len(moved[0]) > 1:
                return None
            numbers = [alike[moved[0][0]]]
            placement = Placement((layers[numbers[0]].name,), None, moved[1])
        if not self._is_same(placement.arrange([weights[number] for number in numbers]), theirs, tensor):
            self.match.differing += placement.layers
        return placement

    def _table(self, tensor: GgufTensor, layers: Sequence[Layer]) -> Placement | None:
        """Finds the embedding or head that `tensor` came from.

        The converter keeps such a layer's rows in order, but it may add rows of zeros or cut unused rows off.
        """
        if len(tensor.shape) != 2 or not layers:
            return None
        probed = probe_rows(min(tensor.shape[0], *(layer.rows for layer in layers)))
        theirs = tensor.values(probed.numpy())
        layer = min(layers, key=lambda layer: apartness(theirs, self.weight(layer)[probed].float()))
        ours = self.weight(layer)
        if not is_related(theirs, ours[probed].float()):
            return None
        shared = min(layer.rows, tensor.shape[0])
        rows = torch.arange(tensor.shape[0])
        if shared < len(rows) and tensor.values(slice(shared, None)).any():  # padding must be zeros
            return None
        step = max(_WEIGHTS_AT_ONCE // layer.columns, 1)
        slices = (slice(start, min(start + step, shared)) for start in range(0, shared, step))
        if not all(self._is_same(ours[some], tensor.values(some), tensor) for some in slices):
            self.match.differing.append(layer.name)
        return Placement((layer.name,), None if len(rows) == layer.rows else rows.where(rows < shared, -1))

    @cached_property
    def _vectors(self) -> dict[str, Tensor]:
        """Returns the model's norms and biases in this block, or outside all blocks, each with its values sorted."""
        structure = self.runner.structure
        module: nn.Module = self.runner.model if self.block is None else self.block
        prefix = "" if self.index is None else f"{structure.block_name(self.index)}."
        vectors = {}
        for key, tensor in module.named_parameters():
            is_elsewhere = (
                key.startswith(f"{structure.block_list}.") or is_other_sense(key) or is_tower(key) or is_pooler(key)
            )
            if tensor.ndim == 1 and not is_elsewhere:
                owner, _, name = key.rpartition(".")
                vectors[prefix + key] = read_tensor(module.get_submodule(owner), name).cpu().float().sort().values
        return vectors

    def _compare_vectors(self, tensors: Sequence[GgufTensor]) -> None:
        """Adds the GGUF's norms and biases that are not the model's to `match.foreign`.

        Such a vector equals none of the model's, while one of the model's vectors of the same length has no match.
        """
        loaded = self.runner.model.dtype
        ours = {name: vector.to(loaded).float() for name, vector in self._vectors.items()}
        self.unexplained = list(ours)
        strangers = []
        for tensor in (tensor for tensor in tensors if tensor.type in FLOAT_TYPES):
            values = tensor.values()
            # Converters add 1 to some norms, and store a decay rate in place of its logarithm.
            forms = [(values, 0.0), (values - 1, 1e-3), (values.neg().log(), 1e-3)]
            twins = {
                name
                for form, slack in forms
                for name, vector in ours.items()
                if len(vector) == len(form) and form.sort().values.to(loaded).float().allclose(vector, 1e-6, slack)
            }
            explained = [name for name in self.unexplained if name in twins]
            if explained:
                self.unexplained.remove(explained[0])
            if not twins:
                strangers.append(tensor)
        lengths = {len(ours[name]) for name in self.unexplained}
        self.match.foreign += [tensor.name for tensor in strangers if tensor.weights in lengths]


def column_run(columns: Tensor | None) -> int:
    """Returns the largest n such that the order `columns` only moves whole, aligned groups of n columns.

    Returns 0 if the columns are not reordered.
    """
    if columns is None:
        return 0
    starts = (columns.diff() != 1).nonzero()[:, 0] + 1
    return math.gcd(len(columns), *starts.tolist(), *columns[starts].tolist())


def require_all_blocks(match: Match, structure: ModelStructure, verdict: str, way_out: str) -> None:
    placed = match.layers
    for index, layers in structure.by_block.items():
        if layers and not any(layer.name in placed for layer in layers):
            part = "the embedding" if index is None else f"block {index}"
            raise MixqError(f"{verdict}: none of its tensors has the values of {part}. {way_out}")


def joined_mla(tensors: Mapping[str, GgufTensor], block: int | None) -> GgufTensor | None:
    """Joins a block's `attn_k_b` and `attn_v_b` back into the model's `kv_b_proj`."""
    keys, values = (tensors.get(f"blk.{block}.attn_{part}_b.weight") for part in "kv")
    if not (keys and values):
        return None
    return GgufTensor.of(
        f"blk.{block}.attn_kv_b.weight", torch.cat([keys.values().mT, values.values()], 1).flatten(0, 1)
    )
