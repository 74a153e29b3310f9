"""FP8 and MXFP4 sources: float tensors that are worked out from codes and scales each time that they are read."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq.spec import MixqError
from hf_mixq.utils import StoredTensor

_SCALES = ("_scale_inv", "_scale")  # despite the name "_inv", the codes are multiplied by either kind
_OF_ACTIVATIONS = re.compile(r"[._](input_scale(_ub)?|activation_scale|output_scale)$|\.(k|v|q|kv|prob)_scale$")
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # FP4 values, by a code's low three bits; the fourth is the sign


@dataclass(frozen=True)
class DecodedTensor(StoredTensor):
    parts: tuple[StoredTensor, ...]
    decode: Callable[..., Tensor] = field(compare=False)

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(part.file for part in self.parts)

    @property
    def source_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def values(self) -> Tensor:
        return self.decode(*(part.read() for part in self.parts))

    def read(self) -> Tensor:
        return self.values().to(self.dtype)


def half_type(tensors: Iterable[StoredTensor]) -> torch.dtype:
    """Returns the dtype for decoded matrices: fp16 if the checkpoint's embeddings are in fp16, and otherwise bf16."""
    is_fp16 = any(tensor.dtype == torch.float16 and "embed" in tensor.key for tensor in tensors)
    return torch.float16 if is_fp16 else torch.bfloat16


def scale_values(scales: Tensor) -> Tensor:
    """Returns the scales in fp32. A one-byte scale is the exponent of a power of two, with a bias of 127."""
    return scales.float() if scales.itemsize > 1 else (scales.view(torch.uint8).float() - 127).exp2()


def is_fp8(tensor: StoredTensor) -> bool:
    return tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def from_fp8(tensors: Mapping[str, StoredTensor], settings: Mapping[str, Any], name: str) -> dict[str, StoredTensor]:
    """Replaces FP8 codes and their scales with tensors that are decoded as they are read.

    A scale may cover a block, a channel or the whole tensor. Decoding needs no FP8 hardware.
    """
    decoded = {key: tensor for key, tensor in tensors.items() if not _OF_ACTIVATIONS.search(key)}
    dtype = half_type(tensors.values())
    stated = _stated_block(settings)
    for key, codes in tensors.items():
        scale_keys = (*(key + suffix for suffix in _SCALES), re.sub(r"\.weight$", ".scale", key))
        scales = next((tensors[other] for other in scale_keys if other != key and other in tensors), None)
        if scales and not codes.dtype.is_floating_point:
            raise MixqError(f"{key} of {name} holds {codes.dtype} codes, not FP8. Start from its float base model.")
        if not is_fp8(codes):
            continue
        if scales is None:
            raise MixqError(
                f"{name} lacks the scale of {key}, {scale_keys[0]} or {scale_keys[1]}. Copy or download it again."
            )
        grid = _grid(codes.shape, scales.shape)
        block = _block(codes.shape[-2:], grid[-2:], stated) if grid else None
        if block is None:
            raise MixqError(
                f"{scales.key} of {name} is {list(scales.shape)}, which doesn't fit {key}, {list(codes.shape)}"
                + (f", in blocks of {list(stated)}" if stated else "")
                + ". Copy or download it again."
            )
        decoded[key] = DecodedTensor(
            key, codes.shape, dtype, codes.file, (codes, scales), partial(_decode, grid, block)
        )
        del decoded[scales.key]
    return decoded


def _stated_block(settings: Mapping[str, Any]) -> Sequence[int] | None:
    schemes = (group.get("weights") or {} for group in (settings.get("config_groups") or {}).values())
    sizes = (settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes))
    return next((size for size in sizes if isinstance(size, list) and len(size) == 2), None)


def _grid(codes: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the scales' shape, padded with ones to as many axes as the codes have, or () if it doesn't fit them."""
    grid = (*scales, *[1] * (len(codes) - len(scales)))
    fits = len(grid) == len(codes) >= 2 and all(
        count in (1, size) for count, size in zip(grid[:-2], codes, strict=False)
    )
    return grid if fits and all(grid) else ()


def _block(shape: Sequence[int], grid: Sequence[int], stated: Sequence[int] | None) -> Sequence[int] | None:
    """Returns the size of the block that shares a scale, or None if no size fits.

    The last block of a row or column may be partial. The shapes then don't give the size, so the config's `stated` size
    is needed.
    """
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


def from_mxfp4(tensors: Mapping[str, StoredTensor], settings: Mapping[str, Any], name: str) -> dict[str, StoredTensor]:
    """Replaces MXFP4 experts with tensors that are decoded as they are read.

    The layout is GPT-OSS's: two 4-bit floats in a byte, and a power-of-two scale for each 32 of them.
    """
    decoded = dict(tensors)
    for key in (key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")):
        codes = decoded.pop(f"{key}_blocks")
        scales = decoded.pop(f"{key}_scales", None)
        if scales is None:
            raise MixqError(f"{name} lacks the scales of {codes.key}, {key}_scales. Copy or download it again.")
        if len(codes.shape) != 4 or scales.shape != codes.shape[:-1] or codes.dtype != torch.uint8:
            raise MixqError(
                f"{scales.key} of {name} is {list(scales.shape)}, which doesn't fit {codes.key}, {list(codes.shape)}. "
                "Copy or download it again."
            )
        shape = (codes.shape[0], 2 * math.prod(codes.shape[2:]), codes.shape[1])
        decoded[key] = DecodedTensor(key, shape, torch.bfloat16, codes.file, (codes, scales), _decode_mxfp4)
    if decoded.keys() == tensors.keys():
        raise MixqError(f"{name} says that it is MXFP4, but has no tensors named *_blocks. Start from its float model.")
    return decoded


def _decode_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Returns [experts, inputs, outputs] in bf16, which holds every value exactly."""
    levels = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)], device="cpu")
    pairs = torch.cartesian_prod(levels, levels).flip(1)  # the two values of each byte, low nibble first
    weight = torch.empty(len(codes), 2 * codes[0, 0].numel(), codes.shape[1], dtype=torch.bfloat16, device="cpu")
    for expert, (packed, exponents) in enumerate(zip(codes, scales, strict=True)):
        weight[expert] = (pairs[packed.int()].flatten(-2) * scale_values(exponents)[..., None]).flatten(1).T
    return weight
