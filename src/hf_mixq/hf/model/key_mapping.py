"""Matches a loaded model's tensors with those of its checkpoint, whose names Transformers may have changed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from hf_mixq.hf.internals import conversions_of, optional_keys
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Layer, SpecialCase
from hf_mixq.utils import TensorInfo


@dataclass(frozen=True)
class KeyMapping:
    direct: dict[str, list[TensorInfo]]  # by name in the model: the checkpoint's tensor, loaded without conversion
    merged: dict[str, list[TensorInfo]]  # by name in the model: the checkpoint's tensors that were converted into it
    unloaded: list[TensorInfo]

    def absent(self, model: nn.Module) -> list[str]:
        """Lists the weights that the model has and the checkpoint lacks, which Transformers would fill at random."""
        present = {*self.direct, *self.merged}
        for copy, original in getattr(model, "all_tied_weights_keys", {}).items():
            if present & {copy, original}:
                present |= {copy, original}
        optional = optional_keys(model)[0]
        # If loading splits a stored tensor, as a fused qkv into q, k and v, `merged` lists only the first part. So all
        # layers of that part's parent module count as present.
        split = {name.rsplit(".", 2)[0] for name in self.merged if "experts" not in name}
        return [
            key
            for key, tensor in model.state_dict().items()
            if key not in present and tensor.ndim >= 2 and key.rsplit(".", 2)[0] not in split
            if not (is_pooler(key) or any(re.search(pattern, key) for pattern in optional))
        ]

    @property
    def rearranged(self) -> list[str]:
        """Lists the source's tensors that loading joins, splits or permutes, routed experts aside.

        We save them in the form that they have after loading, since auto-round's loader does no such conversions.
        """
        return [source.key for key, parts in self.merged.items() if ".experts." not in key for source in parts]

    def origins(self, layer: Layer) -> list[TensorInfo]:
        return self.direct.get(layer.parameter) or self.merged.get(layer.parameter) or []

    def stored_name(self, layer: Layer) -> str:
        """Returns the layer's name in the source checkpoint.

        An expert within a fused tensor has no name of its own. It gets the stored name of the experts' module, followed
        by its index and projection.
        """
        if sources := self.direct.get(f"{layer.name}.weight"):
            return sources[0].key.removesuffix(".weight")
        if expert := layer.expert:
            key = next((source.key for source in self.origins(layer)), "")
            prefix, separator, _ = key.partition(".experts.")
            return f"{prefix}.experts.{expert.index}.{expert.projection}" if separator else layer.name
        return layer.name


def is_pooler(key: str) -> bool:
    """Tells whether a tensor is in an encoder's pooler, which text embeddings don't use and many checkpoints lack."""
    return key.startswith("pooler.")


def renamer(model: nn.Module, converts: bool = True) -> Callable[[str], tuple[str, bool]]:
    """Returns a function that gives a stored tensor's name in the model, and whether loading converts the tensor."""
    state = model.state_dict()
    conversions = conversions_of(model)
    renamings = [step for step in conversions if isinstance(step, WeightRenaming)]
    converters = [step for step in conversions if isinstance(step, WeightConverter) and converts]
    prefix = getattr(model, "base_model_prefix", None)

    def rename(key: str) -> tuple[str, bool]:
        name, converter = rename_source_key(key, renamings, converters, prefix, state)
        return (key, False) if name not in state and key in state else (name, bool(converter))

    return rename


def map_keys(model: nn.Module, tensors: Mapping[str, TensorInfo]) -> KeyMapping:
    state = model.state_dict()
    rename = renamer(model)
    names = KeyMapping({}, {}, [])
    for key, tensor in tensors.items():
        name, is_converted = rename(key)
        if name in state:
            sources = names.merged if is_converted else names.direct
            sources.setdefault(name, []).append(tensor)
        else:
            names.unloaded.append(tensor)
    return names


def as_stored(structure: ModelStructure, names: KeyMapping) -> ModelStructure:
    """Adds what only the source's files tell: each layer's bytes per weight, and whether loading joins any tensors."""
    case = SpecialCase.JOINED if names.rearranged else None

    def stored(layer: Layer) -> Layer:
        size = next((source.dtype.itemsize for source in names.origins(layer)), layer.float_size)
        return replace(layer, float_size=size, special_case=layer.special_case or case)

    return structure.map(stored)
