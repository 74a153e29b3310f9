"""Converts schemes to and from the config's groups, and layers to and from the format's tensors."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_mixq.formats.common.safetensors_format import take_parts
from hf_mixq.quant import WORD, BitPacking, QuantizedLayer, Scheme, parse_scheme
from hf_mixq.quant.activations import FP8_BLOCK, NVFP4_GROUP, Activations
from hf_mixq.quant.minifloat import FP4, INT8
from hf_mixq.quant.types.tensor_core import TYPES, EightBit, TensorCoreType
from hf_mixq.utils import LazyTensor

PACKED = "pack-quantized"
INTEGER_PARTS = {"qweight": "weight_packed", "scales": "weight_scale", "qzeros": "weight_zero_point"}
SHAPE = "weight_shape"
_EIGHT_BIT_PARTS = {"codes": "weight", "scales": "weight_scale", "input_scale": "input_scale"}
_FOUR_BIT_PARTS = {
    "codes": "weight_packed",
    "scales": "weight_scale",
    "global_scale": "weight_global_scale",
    "input_scale": "input_global_scale",
}
CACHE_SCHEME = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "tensor", "dynamic": False}


def _arguments(scheme: TensorCoreType) -> dict[str, Any]:
    """Returns the quantization arguments that the scheme's weights and activations have in common."""
    common = {"type": "int" if scheme.element == INT8 else "float", "num_bits": scheme.element.bits, "symmetric": True}
    if scheme.element != FP4:
        return common
    is_nvfp4 = scheme.group_size == NVFP4_GROUP
    kind = torch.float8_e4m3fn if is_nvfp4 else torch.uint8
    return common | {
        "strategy": "tensor_group" if is_nvfp4 else "group",
        "group_size": scheme.group_size,
        "scale_dtype": str(kind),
        "zp_dtype": str(kind),
    }


def group_of(scheme: Scheme) -> dict[str, Any]:
    """Returns the config's group for a scheme, without its targets."""
    if not isinstance(scheme, TensorCoreType):
        integers = {"type": "int", "num_bits": scheme.width, "symmetric": scheme.sym, "strategy": "group"}
        return {"format": PACKED, "weights": integers | {"group_size": scheme.group_size, "dynamic": False}}
    weights = _arguments(scheme) | {"dynamic": False}
    inputs = _arguments(scheme) | {"dynamic": True}
    if not isinstance(scheme, EightBit):
        layout = f"{scheme.name[:2].lower()}fp4-{PACKED}"
        if scheme.has_input_scale:
            inputs["dynamic"] = "local"
    elif scheme.by_block:
        layout = "float-quantized"
        weights |= {"strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}
        inputs |= {"strategy": "group", "group_size": FP8_BLOCK}
    else:
        layout = f"{weights['type']}-quantized"
        weights["strategy"] = "channel"
        inputs["strategy"] = "token"
    return {"format": layout, "weights": weights, "input_activations": inputs if scheme.inputs else None}


def scheme_of(name: str, group: Any, layout: str) -> Scheme | str:
    """Returns the scheme of a group that compressed-tensors has parsed, or a string that says why we can't read it."""
    weights = group.weights
    inputs = group.input_activations
    layout = getattr(layout, "value", layout)
    if not weights or weights.actorder in ("group", "dynamic") or group.output_activations:
        return "its groups are reordered, or its weights are float, or its outputs are rounded"
    if layout == PACKED and weights.type == "int" and not inputs and weights.strategy in ("group", "channel"):
        return parse_scheme(weights.num_bits, name, weights.group_size or -1, weights.symmetric)
    for scheme in TYPES:
        ours = group_of(scheme)
        is_stored_alike = ours["format"] == layout or (layout == "naive-quantized" and isinstance(scheme, EightBit))
        if not (is_stored_alike and _fits(weights, ours["weights"])):
            continue
        if ours["input_activations"] and inputs and _fits(inputs, ours["input_activations"]):
            return scheme
        if not inputs and scheme.name != "NVFP4":
            return replace(scheme, inputs=None)
        if inputs and isinstance(scheme, EightBit) and _fits(inputs, CACHE_SCHEME | _arguments(scheme)):
            return replace(scheme, inputs=Activations(scheme.element, is_static=True))
    return f"its layout is {layout}, with a kind of weights or activations that hf-mixq doesn't have"


def _fits(given: Any, wanted: dict[str, Any]) -> bool:
    """Says whether `given` has the `wanted` arguments. A per-tensor scale counts as the same scale for every row."""
    actual = {key: getattr(given, key) for key in wanted if not key.endswith("_dtype")}
    if (given.strategy, wanted["strategy"]) == ("tensor", "channel"):
        actual["strategy"] = "channel"
    return all(value == wanted[key] for key, value in actual.items())


def _viewed(tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    return tensor.then(lambda values: values.view(dtype), dtype=dtype) if tensor.dtype.itemsize == 1 else tensor


def stored_parts(layer: QuantizedLayer) -> dict[str, LazyTensor]:
    scheme = layer.scheme
    if not isinstance(scheme, TensorCoreType):
        parts = layer.repacked(BitPacking()).parts
        names = ("qweight", "scales") if scheme.sym else ("qweight", "scales", "qzeros")
        stored = {INTEGER_PARTS[name]: parts[name].transposed() for name in names}
        return stored | {SHAPE: LazyTensor((2,), torch.int64, partial(torch.tensor, layer.size))}
    parts = dict(layer.parts)
    is_eight = isinstance(scheme, EightBit)
    if is_eight:
        parts["codes"] = _viewed(parts["codes"], torch.int8 if scheme.element == INT8 else torch.float8_e4m3fn)
    elif scheme.group_size == NVFP4_GROUP:
        parts["scales"] = _viewed(parts["scales"], torch.float8_e4m3fn)
    return {(_EIGHT_BIT_PARTS if is_eight else _FOUR_BIT_PARTS)[name]: part for name, part in parts.items()}


def take_layer(name: str, scheme: Scheme, tensors: dict[str, LazyTensor]) -> QuantizedLayer:
    """Removes the layer's parts from `tensors`. It takes damaged ones as they are, for `check` to judge."""
    tensors.pop(f"{name}.{SHAPE}", None)
    if isinstance(scheme, TensorCoreType):
        names = _EIGHT_BIT_PARTS if isinstance(scheme, EightBit) else _FOUR_BIT_PARTS
        return as_layer(scheme, take_parts(tensors, name, {part: names[part] for part in scheme.packing.parts}))
    taken = take_parts(tensors, name, INTEGER_PARTS)
    parts = {part: tensor.transposed(torch.float16 if part == "scales" else None) for part, tensor in taken.items()}
    if not scheme.is_float and all(part in parts and len(parts[part].shape) == 2 for part in ("qweight", "scales")):
        groups, rows = parts["scales"].shape
        bits = int(scheme.bits)
        if scheme.group_size < 1:  # one group a row
            scheme = replace(scheme, group_size=parts["qweight"].shape[0] * WORD // bits)
        if scheme.sym:
            shape = (groups, -(-rows // WORD) * bits)
            parts.setdefault("qzeros", LazyTensor(shape, torch.int32, partial(_middles, rows, groups, bits)))
    return QuantizedLayer(scheme, BitPacking(), parts)


def as_layer(scheme: TensorCoreType, parts: dict[str, LazyTensor]) -> QuantizedLayer:
    """Builds a layer from its stored tensors.

    The codes and any 8-bit scales are viewed as bytes. All other scales become fp32, in the shapes that our packing
    expects.
    """

    def own(part: str, tensor: LazyTensor) -> LazyTensor:
        if tensor.dtype.itemsize == 1 or part == "codes":
            return _viewed(tensor, torch.uint8)
        shape = tensor.shape or (1,)
        if part == "scales" and scheme.name != "FP8_BLOCK" and shape == (1,) and "codes" in parts:
            shape = (*parts["codes"].shape[:1], 1)
        return tensor.then(lambda values: values.float().expand(shape).contiguous(), shape=shape, dtype=torch.float32)

    return QuantizedLayer(scheme, scheme.packing, {part: own(part, tensor) for part, tensor in parts.items()})


def _middles(rows: int, groups: int, bits: int) -> Tensor:
    return BitPacking().pack_zeros(torch.full((rows, 1), 2 ** (bits - 1)), bits).expand(groups, -1).contiguous()
