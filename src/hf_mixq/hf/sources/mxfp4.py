"""MXFP4 experts, as GPT-OSS is released: two 4-bit floats a byte, and a power of two for each 32 of them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_mixq_spec.errors import MixqError
from hf_mixq.hf.sources.decoded import DecodedTensor, scale_values
from hf_mixq.utils.shards import StoredTensor

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the fourth bit is the sign


def decoded(tensors: Mapping[str, StoredTensor], settings: Mapping[str, Any], name: str) -> dict[str, StoredTensor]:
    found = dict(tensors)
    for key in (key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")):
        codes, scales = found.pop(f"{key}_blocks"), found.pop(f"{key}_scales", None)
        if scales is None:
            raise MixqError(f"{name} lacks the scales of {codes.key}, {key}_scales. Copy or download it again.")
        if len(codes.shape) != 4 or scales.shape != codes.shape[:-1] or codes.dtype != torch.uint8:
            raise MixqError(
                f"{scales.key} of {name} is {list(scales.shape)}, which doesn't fit {codes.key}, {list(codes.shape)}. "
                "Copy or download it again."
            )
        shape = (codes.shape[0], 2 * math.prod(codes.shape[2:]), codes.shape[1])
        found[key] = DecodedTensor(key, shape, torch.bfloat16, codes.file, (codes, scales), _decode)
    if found.keys() == tensors.keys():
        raise MixqError(f"{name} says that it is MXFP4, but has no tensors named *_blocks. Start from its float model.")
    return found


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    """[experts, inputs, outputs] in bf16, which holds every value exactly."""
    levels = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)], device="cpu")
    pairs = torch.cartesian_prod(levels, levels).flip(1)  # by byte; the low half comes first
    weight = torch.empty(len(codes), 2 * codes[0, 0].numel(), codes.shape[1], dtype=torch.bfloat16, device="cpu")
    for expert, (own, exponents) in enumerate(zip(codes, scales, strict=True)):
        weight[expert] = (pairs[own.int()].flatten(-2) * scale_values(exponents)[..., None]).flatten(1).T
    return weight
