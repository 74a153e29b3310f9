"""INT4 and NVFP4 sources. Their codes are decoded as they are read, or copied to a type that holds them."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.sources.decoded import DecodedTensor, float_type, from_fp8, is_fp8, misfit, nibbles
from hf_mixq.quant import Integer, QTensor
from hf_mixq.quant.activations import NVFP4_GROUP
from hf_mixq.quant.release import Release
from hf_mixq.quant.types import BY_WIDTH
from hf_mixq.spec import MixqError
from hf_mixq.utils import StoredTensor

NVFP4 = BY_WIDTH["NVFP4A16"]
_A_WORD = 8  # codes in 32 bits
_MIDDLE = 8  # the zero point of a symmetric layer
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where AWQ puts each of a word's codes
_UNUSED = re.compile(r"\.(weight_shape|input_global_scale)$")


class _Layer:
    """Takes one layer's stored parts out of `tensors`."""

    def __init__(self, name: str, tensors: dict[str, StoredTensor]) -> None:
        self.name = name
        self._tensors = tensors

    def optional(self, part: str) -> StoredTensor | None:
        return self._tensors.pop(f"{self.name}.{part}", None)

    def take(self, part: str) -> StoredTensor:
        tensor = self.optional(part)
        if tensor is None:
            raise MixqError(f"it lacks the scales or zero points {self.name}.{part}. Copy or download it again.")
        return tensor


def from_four_bits(tensors: Mapping[str, StoredTensor], settings: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """Replaces the layers in compressed-tensors', GPTQ's, AWQ's and ModelOpt's layouts with decoded ones.

    Such a release may have some layers in FP8, which are decoded too.
    """
    dtype = float_type(tensors)
    left = {key: tensor for key, tensor in tensors.items() if not _UNUSED.search(key)}
    decoded = {tensor.key: tensor for tensor in _layers(left, settings, dtype)}
    if not decoded:
        raise MixqError("it says that it is quantized to 4 bits, but has no such tensors. Start from its float model.")
    return from_fp8(left, settings) | decoded


def _layers(left: dict[str, StoredTensor], settings: Mapping[str, Any], dtype: torch.dtype) -> Iterator[DecodedTensor]:
    for key, codes in list(left.items()):
        name, _, part = key.rpartition(".")
        is_modelopt = part == "weight" and f"{name}.weight_scale_2" in left
        if part not in ("qweight", "weight_packed") and not is_modelopt:
            continue
        if len(codes.shape) != 2:
            raise MixqError(f"{key} packs several matrices in one tensor. Start from its float model.")
        del left[key]
        layer = _Layer(name, left)
        if part == "qweight":
            yield _in_columns(layer, codes, settings, dtype)
        elif codes.dtype == torch.int32:
            yield _in_rows(layer, codes, dtype)
        else:
            yield _nvfp4(layer, codes, is_modelopt, dtype)


def _decoded(
    layer: _Layer,
    shape: tuple[int, int],
    dtype: torch.dtype,
    release: Release,
    unpack: Callable[..., QTensor],
    parts: tuple[StoredTensor, ...],
    groups: StoredTensor | None = None,
) -> DecodedTensor:
    """`unpack` takes the values of `parts`. `groups` gives each column's group, if those were reordered."""

    def decode(*values: Tensor) -> Tensor:
        if groups is None:
            return unpack(*values).dequantize()
        matrix = unpack(*values[:-1])
        scales, zeros = (param.float()[:, values[-1].long()] for param in matrix.params)
        return (matrix.codes - zeros) * scales

    def matrix(_: object) -> QTensor:
        return unpack(*(part.read() for part in parts))

    every = (*parts, groups) if groups else parts
    tensor = DecodedTensor.of(f"{layer.name}.weight", shape, dtype, decode, *every)
    return tensor.released_as(Release(release.bits) if groups else release, matrix)


def _integers(codes: StoredTensor, scales: StoredTensor, columns: int, groups: int, sym: bool) -> Integer:
    if not groups or columns % groups:
        raise misfit(codes, scales)
    return Integer(4, columns // groups, sym)


def _codes(words: Tensor) -> Tensor:
    return nibbles(words.contiguous().view(torch.uint8))


def _in_rows(layer: _Layer, codes: StoredTensor, dtype: torch.dtype) -> DecodedTensor:
    """compressed-tensors packs the codes along each row, and any zero points along each column."""
    scales = layer.take("weight_scale")
    zeros = layer.optional("weight_zero_point")
    rows, columns = codes.shape[0], _A_WORD * codes.shape[1]
    if len(scales.shape) != 2 or scales.shape[0] != rows:
        raise misfit(codes, scales)
    if zeros and zeros.shape != (-(-rows // _A_WORD), scales.shape[1]):
        raise misfit(codes, zeros)
    scheme = _integers(codes, scales, columns, scales.shape[1], zeros is None)

    def unpack(words: Tensor, steps: Tensor, zero_words: Tensor | None = None) -> QTensor:
        points = torch.full_like(steps, _MIDDLE) if zero_words is None else _codes(zero_words.T).T[:rows]
        return QTensor(scheme, _codes(words), (steps, points.half()))

    parts = (codes, scales, zeros) if zeros else (codes, scales)
    return _decoded(layer, (rows, columns), dtype, Release(4, scheme), unpack, parts, layer.optional("weight_g_idx"))


def _in_columns(layer: _Layer, codes: StoredTensor, settings: Mapping[str, Any], dtype: torch.dtype) -> DecodedTensor:
    """GPTQ and AWQ store the transpose. GPTQ packs its codes along the inputs, and AWQ along the outputs."""
    scales = layer.take("scales")
    zeros = layer.take("qzeros")
    order = layer.optional("g_idx")
    is_awq = str(settings.get("quant_method")).lower() == "awq"
    columns, rows = (codes.shape[0], _A_WORD * codes.shape[1]) if is_awq else (_A_WORD * codes.shape[0], codes.shape[1])
    if len(scales.shape) != 2 or scales.shape[1] != rows or zeros.shape != (scales.shape[0], rows // _A_WORD):
        raise misfit(codes, scales)
    sym = not settings.get("zero_point", True) if is_awq else bool(settings.get("sym", True))
    scheme = _integers(codes, scales, columns, scales.shape[0], sym)
    # GPTQ's first layout stores each zero point minus one.
    shift = int(not is_awq and (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2")

    def along_outputs(words: Tensor) -> Tensor:
        values = _codes(words)
        return (values.unflatten(-1, (-1, _A_WORD))[..., _AWQ_ORDER].flatten(-2) if is_awq else values).T

    def unpack(words: Tensor, steps: Tensor, zero_words: Tensor) -> QTensor:
        values = along_outputs(words).contiguous() if is_awq else _codes(words.T)
        return QTensor(scheme, values, (steps.T, ((along_outputs(zero_words) + shift) % 16).half()))

    is_reordered = settings.get("desc_act") and not settings.get("static_groups")
    parts = (codes, scales, zeros)
    return _decoded(layer, (rows, columns), dtype, Release(4, scheme), unpack, parts, order if is_reordered else None)


def _nvfp4(layer: _Layer, codes: StoredTensor, is_modelopt: bool, dtype: torch.dtype) -> DecodedTensor:
    """ModelOpt multiplies by the scale of the whole tensor, and compressed-tensors divides by it."""
    scales = layer.take("weight_scale")
    whole = layer.take("weight_scale_2" if is_modelopt else "weight_global_scale")
    rows, columns = codes.shape[0], 2 * codes.shape[1]
    if scales.shape != (rows, columns // NVFP4_GROUP) or not is_fp8(scales) or whole.nbytes != whole.dtype.itemsize:
        raise misfit(codes, scales)
    unpack = partial(_unpack_nvfp4, is_modelopt)
    return _decoded(layer, (rows, columns), dtype, Release(4, NVFP4), unpack, (codes, scales, whole))


def _unpack_nvfp4(is_modelopt: bool, pairs: Tensor, steps: Tensor, whole: Tensor) -> QTensor:
    factor = whole.float() if is_modelopt else whole.float().reciprocal()
    return QTensor(NVFP4, nibbles(pairs), (steps.view(torch.uint8), factor.view(1, 1).expand(len(pairs), 1)))
