"""Reads a float GGUF that `thinning` has left matrices out of, and fills those in from the model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel, GgufTensor
from hf_mixq.formats.gguf.placement import Placement, Placements
from hf_mixq.formats.gguf.thinning import KEY
from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant import Stack


@dataclass(frozen=True)
class Thinned:
    """Says what a file has left out. For a whole file, all is empty."""

    like: Mapping[str, str] = field(default_factory=dict)  # by tensor, an earlier one that is made in the same way
    first_experts: Mapping[str, GgufTensor] = field(default_factory=dict)  # of the tensors that are `like` themselves
    omitted: frozenset[str] = frozenset()

    @classmethod
    def of(cls, gguf: GgufModel) -> tuple[GgufModel, Self]:
        """Also returns the model with all its tensors listed. Those that were omitted can't be read yet."""
        if KEY not in gguf.metadata:
            return gguf, cls()
        listed = json.loads(gguf.get(KEY))
        like = {entry["name"]: entry["like"] for entry in listed if "like" in entry}
        first_experts = {name: gguf.tensors[name] for name, first in like.items() if first == name}
        omitted = frozenset(name for name in like if name in first_experts or name not in gguf.tensors)

        def tensor(entry: Mapping[str, Any]) -> GgufTensor:
            name = entry["name"]
            if name not in omitted:
                return gguf.tensors[name]
            return GgufTensor(name, entry["type"], tuple(entry["shape"]), entry["nbytes"], partial(_unreadable, name))

        whole = replace(gguf.changed({KEY: None}), tensors={entry["name"]: tensor(entry) for entry in listed})
        return whole, cls(like, first_experts, omitted)

    def filled(self, gguf: GgufModel, placements: Placements, runner: Runner) -> GgufModel:
        """Makes the omitted tensors readable, for as long as the model of `runner` stays float."""
        tensors = dict(gguf.tensors)
        for name in self.omitted:
            tensors[name] = replace(tensors[name], read=partial(_from_model, tensors[name], placements[name], runner))
        return replace(gguf, tensors=tensors, is_thin=bool(self.omitted))


def _unreadable(name: str) -> NDArray[np.uint8]:
    raise LookupError(f"{name} was left out of the float GGUF")


def _from_model(tensor: GgufTensor, placements: Sequence[Placement], runner: Runner) -> NDArray[np.uint8]:
    assert tensor.block is not None
    block = runner.open(tensor.block)
    layers = {layer.name: layer for layer in runner.structure.by_block[tensor.block]}
    values = torch.empty(len(placements), *tensor.shape[-2:], dtype=FLOAT_TYPES[tensor.type])
    for matrix, placement in zip(values, placements, strict=True):
        weights = [runner.weight(block, Stack((layers[name],))).flatten(0, -2).cpu() for name in placement.layers]
        matrix.copy_(placement.arrange(weights))
    return values.view(tensor.shape).view(torch.uint8).numpy()
