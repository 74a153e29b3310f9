"""FP8 weights with one scale for a block, a channel or the whole tensor. Decoding needs no FP8 hardware."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_mixq_spec.errors import MixqError
from hf_mixq.hf.sources.decoded import DecodedTensor, half_type, scale_values
from hf_mixq.utils.shards import StoredTensor

_SCALES = ("_scale_inv", "_scale")  # both multiply the codes
_OF_ACTIVATIONS = re.compile(r"[._](input_scale(_ub)?|activation_scale|output_scale)$|\.(k|v|q|kv|prob)_scale$")


def is_fp8(tensor: StoredTensor) -> bool:
    return tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def decoded(tensors: Mapping[str, StoredTensor], settings: Mapping[str, Any], name: str) -> dict[str, StoredTensor]:
    found = {key: tensor for key, tensor in tensors.items() if not _OF_ACTIVATIONS.search(key)}
    dtype, stated = half_type(tensors.values()), _stated_block(settings)
    for key, codes in tensors.items():
        names = (*(key + suffix for suffix in _SCALES), re.sub(r"\.weight$", ".scale", key))
        scales = next((tensors[one] for one in names if one != key and one in tensors), None)
        if scales and not codes.dtype.is_floating_point:
            raise MixqError(f"{key} of {name} holds {codes.dtype} codes, not FP8. Start from its float base model.")
        if not is_fp8(codes):
            continue
        if scales is None:
            raise MixqError(f"{name} lacks the scale of {key}, {names[0]} or {names[1]}. Copy or download it again.")
        grid = _grid(codes.shape, scales.shape)
        block = _block(codes.shape[-2:], grid[-2:], stated) if grid else None
        if block is None:
            raise MixqError(
                f"{scales.key} of {name} is {list(scales.shape)}, which doesn't fit {key}, {list(codes.shape)}"
                + (f", in blocks of {list(stated)}" if stated else "")
                + ". Copy or download it again."
            )
        found[key] = DecodedTensor(key, codes.shape, dtype, codes.file, (codes, scales), partial(_decode, grid, block))
        del found[scales.key]
    return found


def _stated_block(settings: Mapping[str, Any]) -> Sequence[int] | None:
    schemes = (group.get("weights") or {} for group in (settings.get("config_groups") or {}).values())
    sizes = (settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes))
    return next((size for size in sizes if isinstance(size, list) and len(size) == 2), None)


def _grid(codes: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, ...]:
    """The scales' shape with as many axes as the codes have; empty if there is none."""
    grid = (*scales, *[1] * (len(codes) - len(scales)))
    fits = len(grid) == len(codes) >= 2 and all(own in (1, size) for own, size in zip(grid[:-2], codes, strict=False))
    return grid if fits and all(grid) else ()


def _block(shape: Sequence[int], grid: Sequence[int], stated: Sequence[int] | None) -> Sequence[int] | None:
    """The last block of a row or column may be partial, and then only the config can tell the size."""
    if stated and all(-(-size // step) == count for size, step, count in zip(shape, stated, grid, strict=True)):
        return stated
    is_even = not any(size % count for size, count in zip(shape, grid, strict=True))
    is_possible = not stated or tuple(grid) in ((1, 1), (shape[0], 1))
    return [size // count for size, count in zip(shape, grid, strict=True)] if is_even and is_possible else None


def _decode(grid: Sequence[int], block: Sequence[int], codes: Tensor, scales: Tensor) -> Tensor:
    weight = codes.float()
    by_row = scale_values(scales).reshape(tuple(grid)).repeat_interleave(block[0], -2)[..., : weight.shape[-2], :, None]
    for columns, factors in zip(weight.split(block[1], -1), by_row.unbind(-2), strict=True):
        columns.mul_(factors)
    return weight
