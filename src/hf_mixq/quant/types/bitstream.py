"""Integer codes as bitstreams in 32-bit words. docs/formats.md describes the layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.qtensor import Packed, QTensor
from hf_mixq.quant.scheme import ALL_ROWS, WORD, Packing, RowChoice, Scheme, Shapes
from hf_mixq.quant.tensors import padded


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Packs [..., count, n] codes into int32 [..., ⌈count/32⌉·bits, n], as a little-endian bitstream per column."""
    runs = padded(codes.contiguous(), WORD, -2).unflatten(-2, (-1, WORD))
    starts = torch.arange(WORD, dtype=torch.int32, device=codes.device)[:, None] * bits
    words = []
    for word in range(bits):
        first, last = (-(-edge * WORD // bits) for edge in (word, word + 1))  # the codes that start in this word
        # Their bits don't overlap, so a sum joins them.
        words.append((runs[..., first:last, :].int() << (starts[first:last] % WORD)).sum(-2, dtype=torch.int32))
        spilled = first * bits - word * WORD  # how many bits of the previous code lie in this word
        if spilled:
            words[-1] |= runs[..., first - 1, :] >> (bits - spilled)
    return torch.stack(words, -2).flatten(-3, -2)


def unpack_bits(words: Tensor, bits: int, places: Tensor | None = None) -> Tensor:
    """Returns the codes at `places` in each column's bitstream, or all of them."""
    count = words.shape[-2]
    if places is None:
        places = torch.arange(count * WORD // bits, device=words.device)
    start = places.int() * bits
    word = start // WORD
    shift = (start % WORD)[:, None]
    first = (WORD - shift).clamp_max(bits)  # how many of a code's bits lie in its first word
    codes = words.index_select(-2, word).bitwise_right_shift_(shift).bitwise_and_((1 << first) - 1)
    if WORD % bits:
        spilled = words.index_select(-2, (word + 1).clamp_max(count - 1)).bitwise_and_((1 << (bits - first)) - 1)
        codes |= spilled.bitwise_left_shift_(first)
    return codes.to(torch.uint8)


@dataclass(frozen=True)
class BitPacking(Packing):
    zero_offset: int = 0  # some formats store each zero point minus one
    parts = ("qweight", "scales", "qzeros")

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> Shapes:
        groups = columns // scheme.group_size
        bits = int(scheme.bits)
        return {
            "qweight": ((columns * bits // WORD, rows), torch.int32),
            "scales": ((groups, rows), torch.float16),
            "qzeros": ((groups, math.ceil(rows / WORD) * bits), torch.int32),
        }

    def tensors(self, matrix: QTensor) -> Sequence[Tensor]:
        scales, zeros = matrix.params
        bits = int(matrix.scheme.bits)
        return pack_bits(matrix.codes.mT, bits), scales.mT, self.pack_zeros(zeros, bits)

    def repack(self, packed: Packed) -> dict[str, Tensor]:
        if not isinstance(packed.packing, BitPacking):
            return super().repack(packed)
        bits = int(packed.scheme.bits)
        rows = packed.size[0]
        zeros = packed.packing.unpack_zeros(packed.parts["qzeros"], bits)[..., :rows, :]
        return {**packed.parts, "qzeros": self.pack_zeros(zeros, bits)}  # the packed codes stay as they are

    def pack_zeros(self, zeros: Tensor, bits: int) -> Tensor:
        return pack_bits((zeros - self.zero_offset).to(torch.uint8), bits).mT.contiguous()

    def unpack_zeros(self, qzeros: Tensor, bits: int, rows: Tensor | None = None) -> Tensor:
        return unpack_bits(qzeros.mT, bits, rows).half() + self.zero_offset

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: RowChoice = ALL_ROWS) -> QTensor:
        bits = int(scheme.bits)
        scales = parts["scales"]
        places = torch.arange(scales.shape[-1], device=scales.device)[rows]
        zeros = self.unpack_zeros(parts["qzeros"], bits, places)
        return QTensor(scheme, unpack_bits(parts["qweight"][..., rows], bits).mT, (scales[..., rows].mT, zeros))
