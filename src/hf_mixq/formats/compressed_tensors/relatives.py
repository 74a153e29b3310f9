"""Other tools' formats for FP8 and NVFP4. We only read them, so that `eval` can score their checkpoints."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_mixq.formats.common.safetensors_format import SafetensorsFormat, take_parts
from hf_mixq.formats.compressed_tensors.groups import as_layer
from hf_mixq.quant import QuantizedModel, Runtime
from hf_mixq.quant.activations import FP8_BLOCK, Activations
from hf_mixq.quant.minifloat import FP8
from hf_mixq.quant.types.tensor_core import TYPES
from hf_mixq.utils import LazyTensor

_TYPES = {scheme.name: scheme for scheme in TYPES}

_PARTS = {"codes": "weight", "scales": "weight_scale", "global_scale": "weight_scale_2", "input_scale": "input_scale"}


class Fp8Format(SafetensorsFormat):
    """Reads DeepSeek's and Qwen's own FP8 releases. The tensors tell each layer's scheme."""

    name = "fp8"
    is_translated = has_own_models = True

    @property
    def unreadable(self) -> str | None:
        block = self.fields.get("weight_block_size")
        return None if block in (None, [FP8_BLOCK, FP8_BLOCK]) else f"its blocks are {block}, not 128 by 128"

    @property
    def rounds_cache(self) -> bool:
        return True  # the KV cache is rounded only in the attention modules that have scales for it

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        yield f"hf-mixq only scores the {self.method} format, with `eval`"

    def read(self, config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> QuantizedModel:
        floats = {
            re.sub(r"\.(k_proj\.(?=k_scale)|v_proj\.(?=v_scale))", ".", key): tensor for key, tensor in tensors.items()
        }
        layers = {}
        for key in [key for key, tensor in floats.items() if key.endswith(".weight") and tensor.dtype.itemsize == 1]:
            name = key.removesuffix(".weight")
            parts = take_parts(floats, name, {"scales": "weight_scale_inv"}) | take_parts(floats, name, _PARTS)
            if parts["codes"].dtype == torch.uint8:
                scheme = _TYPES["NVFP4" if "input_scale" in parts else "NVFP4A16"]
                for part in parts.keys() & {"global_scale", "input_scale"}:
                    parts[part] = parts[part].then(Tensor.reciprocal)
            else:
                scheme = _TYPES["FP8_BLOCK" if self.fields.get("weight_block_size") else "FP8"]
                if "input_scale" in parts:
                    scheme = replace(scheme, inputs=Activations(FP8, is_static=True))
            layers[name] = as_layer(scheme, parts)
        return QuantizedModel(config, layers, floats)


class ModelOptFormat(Fp8Format):
    """Reads NVIDIA's format. Its per-tensor scales are multipliers, where those of compressed-tensors are divisors."""

    name = "modelopt"

    @property
    def unreadable(self) -> str | None:
        kind = self.fields.get("quant_algo")
        return None if kind in ("FP8", "NVFP4", "FP8_PER_CHANNEL_PER_TOKEN") else f"its quant_algo is {kind!r:.60}"
