"""Pads experts with dead neurons to a width that is a multiple of 256.

Their down projections can then take the types that pack 256 weights together. A dead neuron's rows are zeros, so its
output is zero, and the model computes exactly what it did without it.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hf_mixq.formats.gguf.files import GgufModel, GgufTensor, Metadatum
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant.layer import Layer
from hf_mixq.quant.scheme import WORD
from hf_mixq.quant.types.ggml import SUPER_BLOCK

# The keys are the model types whose experts' width llama.cpp reads from `_WIDTH_KEY` alone. The value is True if it
# takes the shared experts' width to be a multiple of that width, so that the shared experts must be padded too.
PADS_SHARED_EXPERTS = {
    "deepseek_v2": True,
    "deepseek_v3": True,
    "glm4_moe": True,
    "qwen2_moe": False,
    "qwen3_5_moe_text": False,
    "qwen3_moe": False,
    "qwen3_next": False,
}
_DEAD_WEIGHTS_KEY = "hf_mixq.dead_weights"
_WIDTH_KEY = "{}.expert_feed_forward_length"
_SHARED_WIDTH_KEY = "{}.expert_shared_feed_forward_length"
_EXPERT_TENSOR = re.compile(r"blk\.\d+\.ffn_(?P<projection>gate|up|down)_(?P<kind>exps|shexp)\.weight")
_OTHER_EXPERT_TENSOR = re.compile(r".*\.ffn_(gate_up_exps\.weight|(gate|up)_exps\.bias)")


@dataclass(frozen=True)
class Padding:
    width: int  # of the model's experts
    has_shared_experts: bool  # whether the shared experts are padded too

    @classmethod
    def of(cls, structure: ModelStructure, text_config: Any) -> "Padding | None":
        """Returns None if the model needs no padding, or if llama.cpp would not load it padded."""
        widths = {layer.columns for layer in structure.layers if layer.role == "expert.down"}
        if len(widths) != 1 or text_config.model_type not in PADS_SHARED_EXPERTS:
            return None
        width = widths.pop()
        if width % SUPER_BLOCK == 0 or width % WORD:
            return None
        return cls(width, PADS_SHARED_EXPERTS[text_config.model_type])

    @property
    def padded_width(self) -> int:
        return self.width + -self.width % SUPER_BLOCK

    def fits(self, gguf: GgufModel) -> bool:
        """Tells whether the file can be padded. A user's own GGUF may store its experts in a way that we can't pad."""
        return gguf.get(_WIDTH_KEY) == self.width and not any(map(_OTHER_EXPERT_TENSOR.match, gguf.tensors))

    def added_to_layers(self, structure: ModelStructure) -> ModelStructure:
        return structure.map(self._padded_layer)

    def _padded_layer(self, layer: Layer) -> Layer:
        is_shared = self.has_shared_experts and ".shared_experts." in layer.name
        # A layer with no stored rows stays float as the template has it, and the template's size already counts it.
        is_in_template = layer.storage is not None and layer.storage.rows == 0
        if is_in_template or not (layer.expert or is_shared):
            return layer
        if layer.name.endswith("down_proj"):
            return replace(layer, dead_columns=self._widened(layer.columns) - layer.columns)
        return replace(layer, dead_rows=self._widened(layer.rows) - layer.rows)

    def _widened(self, neurons: int) -> int:
        return neurons // self.width * self.padded_width

    def added_to_file(self, gguf: GgufModel) -> GgufModel:
        widths = {_WIDTH_KEY: self.padded_width}
        if self.has_shared_experts and gguf.get(_SHARED_WIDTH_KEY):
            widths[_SHARED_WIDTH_KEY] = self._widened(gguf.get(_SHARED_WIDTH_KEY))
        padded = self._resized(gguf.changed(widths), self.width, self.padded_width)
        dead_weights = live_weights(padded) - live_weights(gguf)
        padded.metadata[_DEAD_WEIGHTS_KEY] = Metadatum(dead_weights, ("UINT64",), 20 + len(_DEAD_WEIGHTS_KEY))
        return padded

    def removed_from_file(self, gguf: GgufModel) -> GgufModel:
        """Crops a padded file's experts back to the model's shapes, so that file and model can be compared."""
        is_padded = gguf.get(_WIDTH_KEY) == self.padded_width
        return self._resized(gguf, self.padded_width, self.width) if is_padded else gguf

    def _resized(self, gguf: GgufModel, old_width: int, new_width: int) -> GgufModel:
        tensors = dict(gguf.tensors)
        for name, tensor in gguf.tensors.items():
            match = _EXPERT_TENSOR.fullmatch(name)
            if match and (match["kind"] == "exps" or self.has_shared_experts):
                shape = list(tensor.shape)
                axis = -1 if match["projection"] == "down" else -2
                shape[axis] = shape[axis] // old_width * new_width
                tensors[name] = _resized_tensor(tensor, tuple(shape))
        return replace(gguf, tensors=tensors)


def live_weights(gguf: GgufModel) -> int:
    """Counts a file's weights without those of dead neurons, so that padding doesn't flatter its bits per weight."""
    dead_weights = gguf.get(_DEAD_WEIGHTS_KEY)
    stored = sum(tensor.weights for tensor in gguf.tensors.values())
    return stored - dead_weights if isinstance(dead_weights, int) else stored


def zero_padded(data: NDArray[np.uint8], shape: tuple[int, ...], nbytes: int) -> NDArray[np.uint8]:
    """Pads packed rows with zero bytes up to a tensor of this shape and size. In every type, those decode to zeros."""
    if data.size == nbytes:
        return data
    padded = np.zeros(nbytes, np.uint8).reshape(*shape[:-1], -1)
    padded[..., : data.shape[-2], : data.shape[-1]] = data
    return padded


def _resized_tensor(tensor: GgufTensor, shape: tuple[int, ...]) -> GgufTensor:
    if math.prod(shape) < tensor.weights:
        return _CroppedTensor(tensor.name, tensor.type, shape, tensor.nbytes, tensor.read)
    nbytes = tensor.nbytes * math.prod(shape) // tensor.weights
    return replace(tensor, shape=shape, nbytes=nbytes, read=lambda: zero_padded(tensor.read(), shape, nbytes))


class _CroppedTensor(GgufTensor):
    """A tensor whose padding is cut off only after unpacking, since the cut may fall inside a packed block."""

    def values(self, index: Any = ...) -> Tensor:
        return super().values(index)[..., : self.shape[-2], : self.shape[-1]]
