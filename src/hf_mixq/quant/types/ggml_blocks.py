"""The blocks in which ggml stores a row.

A block is a little-endian stream of bits, which are taken from these kinds of values. Each value is held in a byte.

- `d` and `m` are the two bytes of the fp16 scale, and those of the fp16 offset.
- `s` and `t` are the integers by which each group multiplies `d` and `m`.
- `q` are the codes. In a codebook type, `q` is the low byte of each entry's index, and `high` is its other bits.
- `sign` is each weight's sign in a codebook type, or in IQ1_M the sign of its shift by ⅛.

`_LAYOUTS` says where each bit goes. Both packing and unpacking are worked out from that.
"""

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from hf_mixq.quant.activations import ggml_inputs
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import ALL_ROWS, NamedType, Packing, RowChoice, Scheme, Shapes
from hf_mixq.quant.tensors import padded
from hf_mixq.quant.types.shuffle import Shuffle


class _Field(NamedTuple):
    """A field of a block holds `bits` bits, from bit `shift` up, of the values of one `kind`.

    A field that stands several times in a layout is cut into that many equal pieces.
    """

    kind: str
    bits: int = 8
    shift: int = 0
    stride: int = 1  # values that lie this far apart share a byte
    among: range = range(8)  # which of every eight values the field holds

    def numbers(self, span: range) -> list[int]:
        """Returns the numbers of this field's bits in the stored order, given the numbers of its kind's bytes."""
        values = [value for value in range(len(span)) if value % 8 in self.among]
        run = self.stride * 8 // self.bits  # how many neighbouring values are interleaved
        values.sort(key=lambda value: (value // run, value % self.stride))
        return [8 * span[value] + self.shift + bit for value in values for bit in range(self.bits)]


_D = _Field("d")
_M = _Field("m")
_Q = _Field("q")
_NIBBLES = _Field("q", 4, stride=16)
_S4 = _Field("s", 4)
_SIGNS = _Field("sign", 1)
_SEVEN_SIGNS = _Field("sign", 1, among=range(7))
# Q4_K and Q5_K give each of eight groups a 6-bit scale and offset. For the last four groups, the top two bits of each
# are stored in the spare bits of the first four groups' bytes.
_FIRST_FOUR = range(4)
_LAST_FOUR = range(4, 8)
_K_MULTIPLES = (
    *(_Field("s", 6, among=_FIRST_FOUR), _Field("s", 2, shift=4, among=_LAST_FOUR)) * 4,
    *(_Field("t", 6, among=_FIRST_FOUR), _Field("t", 2, shift=4, among=_LAST_FOUR)) * 4,
    *(_Field("s", 4, among=_LAST_FOUR), _Field("t", 4, among=_LAST_FOUR)) * 4,
)
_LAYOUTS = {
    "Q2_0": (_D, _Field("q", 2)),
    "Q4_0": (_D, _NIBBLES),
    "IQ4_NL": (_D, _NIBBLES),
    "Q4_1": (_D, _M, _NIBBLES),
    "Q5_0": (_D, _Field("q", 1, shift=4), _NIBBLES),
    "Q5_1": (_D, _M, _Field("q", 1, shift=4), _NIBBLES),
    "Q8_0": (_D, _Q),
    "IQ4_XS": (_D, _Field("s", 2, shift=4), _S4, _NIBBLES),
    "Q2_K": (*(_S4, _Field("t", 4)) * 16, _Field("q", 2, stride=32), _D, _M),
    "Q3_K": (
        _Field("q", 1, shift=2, stride=32),
        _Field("q", 2, stride=32),
        _Field("s", 4, stride=8),
        _Field("s", 2, shift=4, stride=4),
        _D,
    ),
    "Q4_K": (_D, _M, *_K_MULTIPLES, _Field("q", 4, stride=32)),
    "Q5_K": (_D, _M, *_K_MULTIPLES, _Field("q", 1, shift=4, stride=32), _Field("q", 4, stride=32)),
    "Q6_K": (_Field("q", 4, stride=64), _Field("q", 2, shift=4, stride=32), _Field("s"), _D),
    "IQ1_S": (_D, _Q, *(_Field("high", 3), _S4) * 8),
    "IQ1_M": (_Q, *(_Field("high", 3), _Field("sign", 1, among=range(1))) * 32, *(_Field("s", 3), _D) * 4),
    "IQ2_XXS": (_D, *(_Q, _SEVEN_SIGNS, _S4) * 8),
    "IQ2_XS": (_D, *(_Q, _Field("high", 1), _SEVEN_SIGNS) * 32, _S4),
    "IQ2_S": (_D, _Q, _SIGNS, _Field("high", 2), _S4),
    "IQ3_XXS": (_D, _Q, *(_SEVEN_SIGNS, _S4) * 8),
    "IQ3_S": (_D, _Q, _Field("high", 1), _SIGNS, _S4),
}
# What ggml adds to our values, modulo 256, by type and kind. It stores 8-bit values as signed numbers, and narrower
# ones as unsigned.
_BIASES = {("Q8_0", "q"): 128, ("Q3_K", "s"): 32, ("IQ4_XS", "s"): 32}


class _Layout:
    """Converts between a type's blocks and their values by kind. All are [..., rows, bytes of a row]."""

    def __init__(self, scheme: "BlockType", device: torch.device) -> None:
        self._scheme = scheme
        fields = _LAYOUTS[scheme.name]
        groups = scheme.block // scheme.group_size
        codes = scheme.block // scheme.entry
        counts = {"d": 2, "m": 2, "s": groups, "t": groups, "q": codes, "high": codes, "sign": scheme.block}
        # A block's values are numbered through, one kind after another, and so are their bits.
        self._spans: dict[str, range] = {}
        start = 0
        for kind in dict.fromkeys(field.kind for field in fields):
            self._spans[kind] = range(start, start + counts[kind])
            start += counts[kind]
        stream: list[int] = []
        for place, field in enumerate(fields):
            numbers = field.numbers(self._spans[field.kind])
            size = len(numbers) // fields.count(field)
            piece = fields[:place].count(field)
            stream += numbers[piece * size : (piece + 1) * size]
        self._writer = Shuffle(dict(enumerate(stream)), range(scheme.block_bytes), device)
        places = {number: place for place, number in enumerate(stream)}
        self._readers = {kind: Shuffle(places, span, device) for kind, span in self._spans.items()}

    def write(self, values: Mapping[str, Tensor]) -> Tensor:
        by_block = []
        for kind, span in self._spans.items():
            data = padded(values[kind].contiguous().view(torch.uint8), len(span))
            by_block.append(data.unflatten(-1, (-1, len(span))) + self._bias(kind))
        return self._writer(torch.cat(by_block, -1)).flatten(-2)

    def read(self, data: Tensor, kinds: Container[str] | None = None) -> dict[str, Tensor]:
        blocks = data.unflatten(-1, (-1, self._scheme.block_bytes))
        return {
            kind: reader(blocks).sub_(self._bias(kind)).flatten(-2)
            for kind, reader in self._readers.items()
            if kinds is None or kind in kinds
        }

    def _bias(self, kind: str) -> int:
        return _BIASES.get((self._scheme.name, kind), 0)


_layout = functools.cache(_Layout)


@dataclass(frozen=True)
class BlockPacking(Packing):
    # The length of rows that end inside a super-block, and otherwise 0. That super-block is filled with columns whose
    # inputs are always zero.
    ragged_columns: int = 0

    parts = ("blocks",)

    def for_columns(self, scheme: Scheme, columns: int) -> Packing:
        return BlockPacking(columns) if columns % scheme.block else self

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        return {"blocks": ((rows, scheme.packed_bytes(1, columns + -columns % scheme.block)), torch.uint8)}

    def size(self, parts: Mapping[str, Any], scheme: Scheme) -> tuple[int, int]:
        rows, length = parts["blocks"].shape[-2:]
        return rows, self.ragged_columns or length // scheme.packed_bytes(1, scheme.block) * scheme.block

    def scales(self, data: Tensor, scheme: Scheme) -> Tensor:
        """Returns all fp16 parameters, without unpacking the weights."""
        values = _layout(scheme, data.device).read(data, ("d", "m"))
        return torch.cat(list(values.values()), -1).view(torch.float16)

    def tensors(self, matrix: QTensor) -> Sequence[Tensor]:
        scheme = cast(BlockType, matrix.scheme)
        values = scheme.split_codes(padded(matrix.codes, scheme.block))
        # These are the kinds of the parameters, in order. Types without super-blocks have no "s" or "t".
        values.update(zip("ds" if scheme.sym else "dmst", matrix.params, strict=False))
        return [_layout(scheme, matrix.codes.device).write(values)]

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: RowChoice = ALL_ROWS) -> QTensor:
        data = parts["blocks"][..., rows, :]
        values = _layout(scheme, data.device).read(data)
        codes = cast(BlockType, scheme).joined_codes(values)[..., : self.ragged_columns or None]
        groups = codes.shape[-1] // scheme.group_size
        units = [values[kind].view(torch.float16) for kind in "dm" if kind in values]
        multiples = [values[kind].view(torch.int8)[..., :groups] for kind in "st" if kind in values]
        return QTensor(scheme, codes, (*units, *multiples))


@dataclass(frozen=True, kw_only=True)
class BlockType(NamedType):
    """A type of llama.cpp."""

    block_bytes: int
    entry: int = 1  # how many weights one stored code stands for

    packing = BlockPacking()

    def as_served(self) -> Self:
        return replace(self, inputs=ggml_inputs(self.block))

    def packed_bytes(self, rows: int, columns: int) -> int:
        return rows * (columns // self.block) * self.block_bytes

    def split_codes(self, codes: Tensor) -> dict[str, Tensor]:
        """Turns codes into the kinds of values that a block stores."""
        return {"q": codes}

    def joined_codes(self, values: Mapping[str, Tensor]) -> Tensor:
        return values["q"]
