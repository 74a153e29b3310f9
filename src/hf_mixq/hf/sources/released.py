"""Tells which of a model's layers its source holds quantized, and reads their codes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from typing import Any

from hf_mixq.hf.model.key_mapping import KeyMapping
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.sources.decoded import MXFP4, DecodedTensor
from hf_mixq.hf.sources.four_bit import NVFP4
from hf_mixq.hf.sources.origin import coding_of, quantization_of, weight_schemes
from hf_mixq.quant import Integer, Layer, QTensor, expert_part, portable_name
from hf_mixq.quant.release import Release
from hf_mixq.utils import compiled, grouped


class ReleasedLayers:
    def __init__(self, structure: ModelStructure, names: KeyMapping) -> None:
        self._structure = structure
        self._tensors: dict[str, DecodedTensor] = {}
        for layers in grouped(structure.block_layers, lambda layer: layer.parameter).values():
            origins = [tensor for tensor in names.origins(layers[0]) if isinstance(tensor, DecodedTensor)]
            self._tensors |= _matched(layers, origins, layers[0].parameter in names.direct)

    def marked(self, reads_values: bool = True) -> ModelStructure:
        """Returns the structure with each such layer's `release`."""
        apart = self._with_own_scales() if reads_values else set()

        def mark(layer: Layer) -> Layer:
            tensor = self._tensors.get(layer.name)
            if tensor is None:
                return layer
            return replace(layer, release=replace(tensor.release, shares_scale=layer.name not in apart))

        return self._structure.map(mark) if self._tensors else self._structure

    def readers(self) -> dict[str, Callable[[], QTensor]]:
        """Returns a function that reads each layer's codes, for the layers that can be copied."""
        layers = {layer.name: layer for layer in self._structure.block_layers}
        return {
            name: partial(tensor.matrix, layers[name].expert) for name, tensor in self._tensors.items() if tensor.matrix
        }

    def _with_own_scales(self) -> set[str]:
        """Names the NVFP4 layers that read the same input as another, but have a different scale for the tensor."""
        scales = {
            name: float(tensor.parts[-1].read())
            for name, tensor in self._tensors.items()
            if tensor.release.scheme == NVFP4
        }
        layers = (layer for layer in self._structure.block_layers if layer.name in scales)
        apart = set()
        for readers in grouped(layers, _input_of).values():
            if len({scales[layer.name] for layer in readers}) > 1:
                apart |= {layer.name for layer in readers}
        return apart


def _input_of(layer: Layer) -> object:
    if layer.expert:
        return layer.parent_name, layer.role == "expert.down"
    return layer.first_reader or layer.name


def _matched(layers: list[Layer], origins: list[DecodedTensor], is_direct: bool) -> dict[str, DecodedTensor]:
    """Finds the stored tensor of each layer in one parameter. If loading rearranges one, its codes aren't copied."""
    if not origins:
        return {}
    by_expert = {}
    for tensor in origins:
        if part := expert_part(portable_name(tensor.key)):
            by_expert[part.index, part.projection] = tensor
    matched = {}
    for layer in layers:
        own = by_expert.get((layer.expert.index, layer.expert.projection)) if layer.expert else None
        tensor = own or origins[0]
        is_whole = tensor.shape == (layer.rows, layer.columns) and (own or is_direct)
        is_copyable = is_whole or tensor.release.scheme == MXFP4
        matched[layer.name] = tensor if is_copyable else tensor.released_as(Release(tensor.release.bits), None)
    return matched


def marked_by_config(structure: ModelStructure, config: Mapping[str, Any]) -> ModelStructure:
    """Estimates each layer's `release` from config.json, for a dry run that can't read the files' headers."""
    coding = coding_of(config, "")
    if not coding:
        return structure
    settings = quantization_of(config)
    weights = next(iter(weight_schemes(settings)), settings)
    sym = weights.get("symmetric", weights.get("sym", not weights.get("zero_point")))
    keys = ("ignore", "modules_to_not_convert", "exclude_modules")
    ignored = [pattern for key in keys for pattern in settings.get(key) or ()]

    def is_ignored(name: str, pattern: str) -> bool:
        if pattern.startswith("re:"):
            return bool(compiled(pattern.removeprefix("re:")).match(name))
        return fnmatch(f".{name}.", f"*.{pattern}.*")

    def mark(layer: Layer) -> Layer:
        name = re.sub(r"\.experts\.\d+\.", ".experts.0.", layer.name)
        if layer.block is None or layer.role == "router" or (coding == "MXFP4" and not layer.expert):
            return layer
        if any(is_ignored(name, pattern) for pattern in ignored):
            return layer
        group = max(weights.get("group_size") or 0, 0) or layer.columns
        schemes = {"MXFP4": MXFP4, "NVFP4": NVFP4, "INT4": Integer(4, group, bool(sym))}
        return replace(layer, release=Release(4, schemes[coding]) if coding in schemes else Release(8))

    return structure.map(mark)
