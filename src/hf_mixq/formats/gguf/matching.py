"""Finds the layer that each GGUF tensor came from, by comparing the values of their rows.

Names are no guide, since only llama.cpp's converter knows how it renames tensors and reorders their rows.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel, GgufTensor
from hf_mixq.formats.gguf.placement import Placement
from hf_mixq.formats.gguf.presets import is_packable
from hf_mixq.formats.gguf.rows import apartness, is_ambiguous, is_related, match_columns, match_rows, probe_rows
from hf_mixq.formats.gguf.thin import Thinned
from hf_mixq.hf.model.key_mapping import is_pooler
from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import is_other_sense, is_tower
from hf_mixq.quant import Layer, Stack
from hf_mixq.spec import MixqError
from hf_mixq.utils import grouped, track

# The converter splits MLA's kv_b_proj into these two tensors, each with a matrix for each head. The one for the keys is
# transposed.
SPLIT_MLA = re.compile(r"attn_[kv]_b\.weight")
# Tensors count as equal up to this `apartness` (relative squared distance). It is not 0, since the matching may have
# swapped two nearly equal rows.
_SAME = 1e-9
_WEIGHTS_AT_ONCE = 1 << 24
_WHOLE = Thinned()


@dataclass
class Match:
    placements: dict[str, list[Placement]] = field(default_factory=dict)  # by tensor
    unmatched: list[str] = field(default_factory=list)  # parts of the model, such as "block 3", with no placed tensor
    differing: list[str] = field(default_factory=list)  # layers whose values the GGUF has only roughly, or not at all
    absent: list[str] = field(default_factory=list)  # layers, norms and biases that the GGUF has in no form
    foreign: list[str] = field(default_factory=list)  # the GGUF's norms and biases that are not the model's
    needed: list[str] = field(default_factory=list)  # tensors that a thin GGUF omits, and that can't be placed unseen
    # Tensors that no other placement would fit as well, so that theirs holds for all that are made in the same way.
    telling: set[str] = field(default_factory=set)

    def require_all_blocks(self, verdict: str, way_out: str) -> None:
        if self.unmatched:
            raise MixqError(f"{verdict}: none of its tensors has the values of {self.unmatched[0]}. {way_out}")


def match_gguf(runner: Runner, gguf: GgufModel, thinned: Thinned = _WHOLE) -> Match:
    match = Match()
    for index in track(list(runner.structure.by_block), "Matching the GGUF"):
        _BlockMatcher(runner, index, match, thinned).run(gguf)
    return match


def weight_of(runner: Runner, block: nn.Module | None, layer: Layer) -> Tensor:
    return runner.weight(block, Stack((layer,))).reshape(-1, layer.columns).cpu()


def joined_mla(gguf: GgufModel, block: int | None) -> GgufTensor | None:
    """Joins a block's `attn_k_b` and `attn_v_b` back into the model's `kv_b_proj`."""
    keys = gguf.tensors.get(f"blk.{block}.attn_k_b.weight")
    values = gguf.tensors.get(f"blk.{block}.attn_v_b.weight")
    if not (keys and values):
        return None
    return GgufTensor.of("attn_kv_b.weight", torch.cat([keys.values().mT, values.values()], 1).flatten(0, 1))


class _BlockMatcher:
    """Matches the tensors of one block, or with an `index` of None, those outside the blocks."""

    def __init__(self, runner: Runner, index: int | None, match: Match, thinned: Thinned) -> None:
        self.thinned = thinned
        self.runner = runner
        self.index = index
        self.match = match
        self.layers = runner.structure.by_block[index]
        self.taken: set[str] = set()  # the layers that some tensor is made of
        self.by_expert = grouped(self.layers, lambda layer: layer.expert.index if layer.expert else None)

    @cached_property
    def block(self) -> nn.Module | None:
        """Most blocks of a thin GGUF are matched without their weights, and so are never opened."""
        return None if self.index is None else self.runner.open(self.index)

    def weight(self, layer: Layer) -> Tensor:
        return weight_of(self.runner, self.block, layer)

    def run(self, gguf: GgufModel) -> None:
        tensors = gguf.in_block(self.index)
        for tensor in tensors:
            if len(tensor.shape) in (2, 3) and not SPLIT_MLA.search(tensor.name) and not self._follow(tensor, gguf):
                if tensor.name not in self.thinned.omitted:
                    self._place(tensor)
        unseen = [tensor.name for tensor in tensors if tensor.name in self.thinned.omitted]
        self.match.needed += [name for name in unseen if name not in self.match.placements]
        if self.match.needed:
            return
        left = [tensor for tensor in tensors if tensor.name not in self.match.placements]
        if self.layers and len(left) == len(tensors):
            self.match.unmatched.append("the embedding" if self.index is None else f"block {self.index}")
        if mla := joined_mla(gguf, self.index):
            left.append(mla)
        self._check_other_layers(left)
        self._check_vectors(left)

    def _follow(self, tensor: GgufTensor, gguf: GgufModel) -> bool:
        """Places a tensor as the one that it is like, or all its experts as the first. Returns whether it could."""
        match = self.match
        like = self.thinned.like.get(tensor.name)
        is_first = like == tensor.name
        if is_first:
            self._place(self.thinned.first_experts[tensor.name])
        known = match.placements.pop(tensor.name, []) if is_first else match.placements.get(like or "", [])
        if like not in match.telling or not known or self.index is None:
            return False
        structure = self.runner.structure
        origin = gguf.tensors[like].block
        assert origin is not None
        theirs = {layer.name: layer for layer in structure.by_block[origin]}
        own = {layer.name: layer for layer in self.layers}

        def counterpart(name: str, number: int) -> str | None:
            layer = theirs[name]
            if is_first:
                name = f"{layer.expert.group}.{number}.{layer.expert.projection}" if layer.expert else ""
            twin = own.get(name.replace(structure.block_name(origin), structure.block_name(self.index or 0), 1))
            return twin.name if twin and (twin.rows, twin.columns) == (layer.rows, layer.columns) else None

        placements = []
        for number, placement in enumerate(known * tensor.shape[0] if is_first else known):
            layers = {counterpart(name, number) or "": rows for name, rows in placement.layers.items()}
            if "" in layers:
                return False
            placements.append(replace(placement, layers=layers))
        match.placements[tensor.name] = placements
        self.taken.update(name for placement in placements for name in placement.layers)
        return True

    def _is_same(self, ours: Tensor, theirs: Tensor, tensor: GgufTensor) -> bool:
        """Tells whether the values are equal, apart from rounding to the float types of the GGUF and of the model."""
        stored = FLOAT_TYPES.get(tensor.type, torch.float32)
        return apartness(self._as_loaded(ours.to(stored)), self._as_loaded(theirs)) <= _SAME

    def _as_loaded(self, values: Tensor) -> Tensor:
        return values.to(self.runner.model.dtype).float()

    def _place(self, tensor: GgufTensor) -> None:
        """Records where each of the tensor's matrices comes from, if all are found."""
        placements = []
        if tensor.name in self.thinned.like.values():
            self.match.telling.add(tensor.name)
        for expert in tensor.matrices:
            layers = self.by_expert.get(expert) or self.by_expert.get(None, [])
            layers = [layer for layer in layers if layer.columns == tensor.shape[-1]]
            if not layers:
                return
            layers.sort(key=lambda layer: layer.name in self.taken)
            placement = self._table(tensor, layers) if self.index is None else self._matrix(tensor, expert, layers)
            if placement is None:
                return
            placements.append(placement)
            self.taken.update(placement.layers)
        self.match.placements[tensor.name] = placements

    def _matrix(self, tensor: GgufTensor, expert: Any, layers: Sequence[Layer]) -> Placement | None:
        theirs = tensor.values(expert)
        weights = {layer.name: self.weight(layer).float() for layer in layers}
        placement = match_rows(theirs, weights) or match_columns(theirs, weights)
        if placement:
            ours = placement.arrange([weights[name] for name in placement.layers])
            if not self._is_same(ours, theirs, tensor):
                self.match.differing += placement.layers
                self.match.telling.discard(tensor.name)
            elif tensor.name in self.match.telling and is_ambiguous(theirs, placement, weights):
                self.match.telling.discard(tensor.name)
        return placement

    def _table(self, tensor: GgufTensor, layers: Sequence[Layer]) -> Placement | None:
        """Finds the embedding or head that `tensor` came from.

        The converter keeps such a layer's rows in order, but it may add rows of zeros or cut unused rows off.
        """
        if len(tensor.shape) != 2:
            return None
        count = tensor.shape[0]
        probed = probe_rows(min(count, *(layer.rows for layer in layers)))
        theirs = tensor.values(probed.numpy())
        layer = min(layers, key=lambda layer: apartness(theirs, self.weight(layer)[probed].float()))
        ours = self.weight(layer)[:count]
        has_extra_rows = count > layer.rows and tensor.values(slice(layer.rows, None)).any()
        if has_extra_rows or not is_related(theirs, ours[probed].float()):
            return None
        lots = torch.arange(len(ours)).split(max(_WEIGHTS_AT_ONCE // layer.columns, 1))
        if not all(self._is_same(ours[lot], tensor.values(lot.numpy()), tensor) for lot in lots):
            self.match.differing.append(layer.name)
        rows = torch.arange(count)
        return Placement({layer.name: count}, None if count == layer.rows else rows.where(rows < layer.rows, -1))

    def _check_other_layers(self, left: Sequence[GgufTensor]) -> None:
        """Looks for the layers that were not placed in `left`, the tensors that matched no layer."""
        unplaced = [layer for layer in self.layers if layer.name not in self.taken]
        for layer in unplaced:
            # The converter may rearrange a layer in a way that we can't follow, but its values must be there.
            twins = [tensor for tensor in left if tensor.weights == layer.weights]
            if twins and not layer.expert:
                values = self.weight(layer).flatten().float().msort()
                if not any(self._is_same(values, twin.values().flatten().msort(), twin) for twin in twins):
                    self.match.differing.append(layer.name)
        # The converter may change values in any way, so a failed match proves nothing. Weights count as absent only if
        # the tensors in `left` are too small to hold them.
        needed = {layer.name: layer.weights for layer in unplaced if not layer.float_reason}
        if sum(needed.values()) > sum(tensor.weights for tensor in left if len(tensor.shape) > 1):
            self.match.absent += needed

    def _check_vectors(self, left: Sequence[GgufTensor]) -> None:
        """Records the norms and biases that only the GGUF has, and those that only the model has."""
        ours = self._vectors()
        unexplained = list(ours)
        strangers = []
        for tensor in left:
            if len(tensor.shape) == 1 and tensor.type in FLOAT_TYPES:
                twins = self._twins(tensor.values(), ours)
                explained = [name for name in unexplained if name in twins]
                if explained:
                    unexplained.remove(explained[0])
                if not twins:
                    strangers.append(tensor)
        # The converter adds vectors of its own, so a stranger is foreign only if it may have replaced one of ours.
        lengths = {len(ours[name]) for name in unexplained}
        self.match.foreign += [tensor.name for tensor in strangers if tensor.weights in lengths]
        # As with layers, vectors count as absent only if there is no room for them. A bias of zeros needs none.
        needed = {name: len(vector) for name, vector in ours.items() if vector.any() or "norm" in name}
        room = sum(tensor.weights for tensor in left if not is_packable(tensor))
        if sum(needed.values()) > room:
            self.match.absent += [name for name in unexplained if name in needed]

    def _twins(self, values: Tensor, vectors: Mapping[str, Tensor]) -> set[str]:
        """Names the model's vectors that a GGUF's `values` may have been made from."""
        # Converters add 1 to some norms, and store a decay rate in place of its logarithm.
        forms = [(values, 0.0), (values - 1, 1e-3), (values.neg().log(), 1e-3)]
        return {
            name
            for form, slack in forms
            for name, vector in vectors.items()
            if len(vector) == len(form) and self._as_loaded(form.msort()).allclose(vector, 1e-6, slack)
        }

    def _vectors(self) -> dict[str, Tensor]:
        """Returns the model's norms and biases in this block, or outside all blocks, each with its values sorted."""
        structure = self.runner.structure
        module = self.runner.model if self.index is None else self.runner.blocks[self.index]
        prefix = "" if self.index is None else f"{structure.block_name(self.index)}."
        vectors = {}
        for key, tensor in module.named_parameters():
            is_elsewhere = (
                key.startswith(f"{structure.block_list}.") or is_other_sense(key) or is_tower(key) or is_pooler(key)
            )
            if tensor.ndim == 1 and not is_elsewhere:
                vectors[prefix + key] = self._as_loaded(read_tensor(module, key).cpu()).msort()
        return vectors
