"""Converts between codes and the blocks in which ggml stores a row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Packing, Scheme, Shapes

if TYPE_CHECKING:
    from hf_mixq.quant.types.ggml import Ggml


class _Field(NamedTuple):
    """Describes one field of a ggml block, which holds `bits` bits, from bit `shift` up, of each value of one `kind`.

    Values that lie `stride` apart share a byte.
    """

    kind: str
    shift: int = 0
    bits: int = 8
    stride: int = 1


# The kinds d and m are the bytes of the fp16 scale and offset, and q is the codes. s is the integers by which the
# groups multiply d, followed by those for m.
_D = _Field("d")
_M = _Field("m")
_NIBBLES = _Field("q", 0, 4, 16)
_K_MULTIPLES = (_Field("head"), _Field("tail", 0, 4, 4))
_LAYOUTS = {
    "Q4_0": (_D, _NIBBLES),
    "IQ4_NL": (_D, _NIBBLES),
    "Q4_1": (_D, _M, _NIBBLES),
    "Q5_0": (_D, _Field("q", 4, 1), _NIBBLES),
    "Q5_1": (_D, _M, _Field("q", 4, 1), _NIBBLES),
    "Q8_0": (_D, _Field("q")),
    "IQ4_XS": (_D, _Field("s", 4, 2), _Field("s", 0, 4), _NIBBLES),
    "Q2_K": (_Field("s", 0, 4, 16), _Field("q", 0, 2, 32), _D, _M),
    "Q3_K": (_Field("q", 2, 1, 32), _Field("q", 0, 2, 32), _Field("s", 0, 4, 8), _Field("s", 4, 2, 4), _D),
    "Q4_K": (_D, _M, *_K_MULTIPLES, _Field("q", 0, 4, 32)),
    "Q5_K": (_D, _M, *_K_MULTIPLES, _Field("q", 4, 1, 32), _Field("q", 0, 4, 32)),
    "Q6_K": (_Field("q", 0, 4, 64), _Field("q", 4, 2, 32), _Field("s"), _D),
}


def _shifts(field: _Field, device: torch.device) -> Tensor:
    return torch.arange(0, 8, field.bits, dtype=torch.uint8, device=device)[:, None]


def _to_bytes(values: Tensor, field: _Field) -> Tensor:
    runs = ((values >> field.shift) & (2**field.bits - 1)).unflatten(-1, (-1, 8 // field.bits, field.stride))
    return reduce(Tensor.bitwise_or, (runs << _shifts(field, values.device)).unbind(-2)).flatten(-2)


def _from_bytes(data: Tensor, field: _Field) -> Tensor:
    runs = data.unflatten(-1, (-1, 1, field.stride)) >> _shifts(field, data.device)
    return runs.bitwise_and_(2**field.bits - 1).bitwise_left_shift_(field.shift).flatten(-3)


def _biases(scheme: "Ggml") -> tuple[int, int]:
    """Returns what ggml adds, modulo 256, to our codes and to the groups' integer scales when it stores them.

    It stores 8-bit values as signed numbers, and narrower ones as unsigned.
    """
    code_bias = 128 if scheme.bits == 8 else 0
    multiple_bias = 32 if scheme.sym and scheme.multiple_bits == 6 else 0
    return code_bias, multiple_bias


def _quarters(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Swaps the second half of `first` with the first half of `second`. Each has 8 values on its last axis."""
    return torch.cat([first[..., :4], second[..., :4]], -1), torch.cat([first[..., 4:], second[..., 4:]], -1)


def _split(data: Tensor, scheme: "Ggml") -> Iterator[tuple[_Field, Tensor]]:
    """Returns each field with its bytes, as [..., blocks, bytes]."""
    layout = _LAYOUTS[scheme.name]
    units = 1 if scheme.sym else 2
    counts = {"d": 2, "m": 2, "head": 8, "tail": 8, "q": scheme.block, "s": units * scheme.block // scheme.group_size}
    lengths = [counts[field.kind] * field.bits // 8 for field in layout]
    return zip(layout, data.unflatten(-1, (-1, scheme.block_bytes)).split(lengths, -1), strict=True)


@dataclass(frozen=True)
class BlockPacking(Packing):
    parts = ("blocks",)

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        return {"blocks": ((rows, scheme.packed_bytes(1, columns)), torch.uint8)}

    def size(self, parts: Mapping[str, Any], scheme: Scheme) -> tuple[int, int]:
        rows, length = parts["blocks"].shape[-2:]
        return rows, length // scheme.packed_bytes(1, scheme.block) * scheme.block

    def scales(self, data: Tensor, scheme: Scheme) -> Tensor:
        """Returns all fp16 parameters, without unpacking the weights."""
        fields = _split(data, cast("Ggml", scheme))
        return torch.cat([part for field, part in fields if field in (_D, _M)], -1).view(torch.float16)

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        scheme = cast("Ggml", matrix.scheme)
        units = 1 if scheme.sym else 2
        code_bias, multiple_bias = _biases(scheme)
        values = {"q": matrix.codes.unflatten(-1, (-1, scheme.block)) + code_bias}
        for kind, unit in zip("dm", matrix.params[:units], strict=False):
            values[kind] = unit.contiguous().view(torch.uint8).unflatten(-1, (-1, 2))
        count = scheme.block // scheme.group_size
        multiples = [param.view(torch.uint8).unflatten(-1, (-1, count)) for param in matrix.params[units:]]
        if multiples:
            values["s"] = torch.cat(multiples, -1) + multiple_bias
        # Q4_K and Q5_K give each group a 6-bit scale and offset. For the last four groups, the top two bits of each
        # are stored in the spare bits of the first four groups' bytes.
        if _K_MULTIPLES[0] in _LAYOUTS[scheme.name]:
            head, values["tail"] = _quarters(*multiples)
            values["head"] = head | (values["tail"] >> 4 << 6)
        fields = [_to_bytes(values[field.kind], field) for field in _LAYOUTS[scheme.name]]
        return {"blocks": torch.cat(fields, -1).flatten(-2)}

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        scheme = cast("Ggml", scheme)
        units = 1 if scheme.sym else 2
        code_bias, multiple_bias = _biases(scheme)
        values: dict[str, Tensor] = {}
        for field, data in _split(parts["blocks"] if rows is None else parts["blocks"][rows], scheme):
            bits = _from_bytes(data, field)
            values[field.kind] = bits.bitwise_or_(values[field.kind]) if field.kind in values else bits
        multiples = (values["s"] - multiple_bias).chunk(units, -1) if "s" in values else ()
        if "head" in values:
            multiples = _quarters(values["head"] & 63, values["tail"] | (values["head"] >> 6 << 4))
        params = [values[kind].flatten(-2).view(torch.float16) for kind in "dm"[:units]]
        params += [multiple.flatten(-2).view(torch.int8) for multiple in multiples]
        return QTensor(scheme, values["q"].sub_(code_bias).flatten(-2), tuple(params))
