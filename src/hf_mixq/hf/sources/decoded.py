"""FP8 and MXFP4 sources: float tensors that are worked out from codes and scales each time that they are read."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from hf_mixq.hf.sources.origin import weight_schemes
from hf_mixq.quant import QTensor
from hf_mixq.quant.layer import ExpertPart
from hf_mixq.quant.release import Release
from hf_mixq.quant.types import BY_WIDTH
from hf_mixq.spec import MixqError
from hf_mixq.utils import StoredTensor

_OF_ACTIVATIONS = re.compile(r"[._](input_scale(_ub)?|activation_scale|output_scale)$|\.(k|v|q|kv|prob)_scale$")
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # FP4 values, by a code's low three bits; the fourth is the sign
_EIGHT_BITS = Release(8)
MXFP4 = BY_WIDTH["MXFP4"]


@dataclass(frozen=True)
class DecodedTensor(StoredTensor):
    parts: tuple[StoredTensor, ...]
    decode: Callable[..., Tensor] = field(compare=False)  # takes the values of `parts`
    release: Release = _EIGHT_BITS
    # Reads its codes, if they can be copied. For a tensor with all experts, it reads those of the given layer.
    matrix: Callable[[ExpertPart | None], QTensor] | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls, key: str, shape: tuple[int, ...], dtype: torch.dtype, decode: Callable[..., Tensor], *parts: StoredTensor
    ) -> Self:
        return cls(key, shape, dtype, parts[0].file, lambda: decode(*(part.read() for part in parts)), parts, decode)

    def released_as(self, release: Release, matrix: Callable[[Any], QTensor] | None) -> Self:
        return replace(self, release=release, matrix=matrix if release.scheme else None)

    def read_to(self, device: torch.device) -> Tensor:
        """Decodes on a CUDA device, which is far faster, and leaves fewer bytes to move. MPS has no FP8 type."""
        if device.type != "cuda":
            return super().read_to(device)
        return self.decode(*(part.read_to(device) for part in self.parts))

    @property
    def in_files(self) -> Sequence[StoredTensor]:
        return self.parts

    @property
    def source_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


def _scale_values(scales: Tensor) -> Tensor:
    """Returns the scales in fp32. A one-byte scale is the exponent of a power of two, with a bias of 127."""
    return scales.float() if scales.itemsize > 1 else (scales.view(torch.uint8).float() - 127).exp2()


def is_fp8(tensor: StoredTensor) -> bool:
    return tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def misfit(codes: StoredTensor, scales: StoredTensor, block: object = None) -> MixqError:
    return MixqError(
        f"{scales.key} is {list(scales.shape)}, which doesn't fit {codes.key}, {list(codes.shape)}"
        + (f", in blocks of {block}" if block else "")
        + ". Copy or download it again."
    )


def float_type(tensors: Mapping[str, StoredTensor]) -> torch.dtype:
    is_fp16 = any(tensor.dtype == torch.float16 and "embed" in key for key, tensor in tensors.items())
    return torch.float16 if is_fp16 else torch.bfloat16


def nibbles(pairs: Tensor) -> Tensor:
    """Splits bytes into their two 4-bit codes along the last axis, the low one first."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def from_fp8(tensors: Mapping[str, StoredTensor], settings: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """Replaces FP8 codes and their scales with tensors that are decoded as they are read.

    A scale may cover a block, a channel or the whole tensor. Decoding needs no FP8 hardware.
    """
    decoded = {key: tensor for key, tensor in tensors.items() if not _OF_ACTIVATIONS.search(key)}
    dtype = float_type(tensors)
    sizes = [settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in weight_schemes(settings))]
    stated = next((size for size in sizes if isinstance(size, list) and len(size) == 2), None)
    for key, codes in tensors.items():
        # Despite the name "_inv", the codes are multiplied by every kind of scale.
        names = (f"{key}_scale_inv", f"{key}_scale", re.sub(r"\.weight$", ".scale", key))
        scales = next((tensors[name] for name in names if name != key and name in tensors), None)
        if scales and not codes.dtype.is_floating_point:
            raise MixqError(f"{key} holds {codes.dtype} codes, not FP8. Start from its float base model.")
        if not is_fp8(codes):
            continue
        if scales is None:
            raise MixqError(f"it lacks the scale of {key}, {names[0]} or {names[1]}. Copy or download it again.")
        decoded[key] = DecodedTensor.of(key, codes.shape, dtype, _fp8_decoder(codes, scales, stated), codes, scales)
        del decoded[scales.key]
    return decoded


def _fp8_decoder(codes: StoredTensor, scales: StoredTensor, stated: list[int] | None) -> Callable[..., Tensor]:
    """Finds the size of the block that shares a scale, and returns a function that decodes the tensor.

    The last block of a row or column may be partial. The shapes then don't give the size, so the config's `stated` size
    is needed. Beside such blocks, a checkpoint may have tensors with one scale, or with one for each row.
    """
    grid = scales.shape + (1,) * (len(codes.shape) - len(scales.shape))
    if len(grid) == len(codes.shape) >= 2 and all(grid):
        *stacked, rows, columns = codes.shape
        is_stacked_alike = all(count in (1, size) for count, size in zip(grid, stacked, strict=False))
        even = (rows // grid[-2] or 1, columns // grid[-1] or 1)
        blocks = [stated, (rows, columns), (1, columns)] if stated else [even]
        for height, width in blocks:
            if is_stacked_alike and grid[-2:] == (math.ceil(rows / height), math.ceil(columns / width)):
                return partial(_decode_fp8, grid, height, width)
    raise misfit(codes, scales, stated)


def _decode_fp8(grid: tuple[int, ...], height: int, width: int, codes: Tensor, scales: Tensor) -> Tensor:
    weight = codes.float()
    by_row = _scale_values(scales).reshape(grid).repeat_interleave(height, -2)[..., : weight.shape[-2], :]
    whole = weight.shape[-1] // width  # the last block of a row may be partial
    weight[..., : whole * width].unflatten(-1, (whole, width)).mul_(by_row[..., :whole, None])
    weight[..., whole * width :].mul_(by_row[..., -1:])
    return weight


def from_mxfp4(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Replaces MXFP4 experts with tensors that are decoded as they are read.

    The layout is GPT-OSS's: two 4-bit floats in a byte, and a power-of-two scale for each 32 of them.
    """
    decoded = dict(tensors)
    keys = [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]
    if not keys:
        raise MixqError("it says that it is MXFP4, but has no tensors named *_blocks. Start from its float model.")
    for key in keys:
        codes = decoded.pop(f"{key}_blocks")
        scales = decoded.pop(f"{key}_scales", None)
        if scales is None:
            raise MixqError(f"it lacks the scales of {codes.key}, {key}_scales. Copy or download it again.")
        if len(codes.shape) != 4 or scales.shape != codes.shape[:-1] or codes.dtype != torch.uint8:
            raise misfit(codes, scales)
        experts, outputs, groups, group_bytes = codes.shape
        shape = (experts, 2 * groups * group_bytes, outputs)
        tensor = DecodedTensor.of(key, shape, torch.bfloat16, partial(_decode_mxfp4, shape), codes, scales)
        decoded[key] = tensor.released_as(Release(4, MXFP4), partial(_mxfp4_matrix, codes, scales))
    return decoded


def _mxfp4_matrix(codes: StoredTensor, scales: StoredTensor, expert: ExpertPart) -> QTensor:
    """Returns one projection of one expert. We call the first half of a joined matrix's rows its gate projection."""
    half = codes.shape[1] // 2
    rows = {"gate_proj": slice(half), "up_proj": slice(half, None)}.get(expert.projection, slice(None))
    pairs, exponents = (tensor.read()[expert.index, rows] for tensor in (codes, scales))
    return QTensor(MXFP4, nibbles(pairs.flatten(-2)), (exponents.view(torch.uint8).contiguous(),))


def _decode_mxfp4(shape: tuple[int, ...], codes: Tensor, scales: Tensor) -> Tensor:
    """Returns [experts, inputs, outputs] in bf16, which holds every value exactly."""
    levels = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)], device=codes.device)
    pairs = torch.cartesian_prod(levels, levels).flip(1)  # the two values of each byte, low nibble first
    weight = torch.empty(shape, dtype=torch.bfloat16, device=codes.device)
    for expert, (packed, exponents) in enumerate(zip(codes, scales, strict=True)):
        weight[expert] = (pairs[packed.int()].flatten(-2) * _scale_values(exponents)[..., None]).flatten(1).T
    return weight
