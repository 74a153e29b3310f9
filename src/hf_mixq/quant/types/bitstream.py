"""Integer codes as bitstreams in 32-bit words. docs/formats.md describes the layout."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_mixq.quant.qtensor import Packed, QTensor
from hf_mixq.quant.scheme import WORD, Packing, Scheme, Shapes


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Packs [..., count, n] codes into int32 [..., ⌈count/32⌉·bits, n], as a little-endian bitstream per column."""
    runs = F.pad(codes, (0, 0, 0, -codes.shape[-2] % WORD)).unflatten(-2, (-1, WORD))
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


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    start = torch.arange(WORD, device=words.device, dtype=torch.int32) * bits
    word = start // WORD
    shift = (start % WORD)[:, None]
    runs = words.unflatten(-2, (-1, bits))
    first = (WORD - shift).clamp_max(bits)  # how many of a code's bits lie in its first word
    codes = runs.index_select(-2, word).bitwise_right_shift_(shift).bitwise_and_((1 << first) - 1)
    if WORD % bits:
        spilled = runs.index_select(-2, (word + 1).clamp_max(bits - 1)).bitwise_and_((1 << (bits - first)) - 1)
        codes |= spilled.bitwise_left_shift_(first)
    return codes.flatten(-3, -2).to(torch.uint8)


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

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        scales, zeros = matrix.params
        bits = int(matrix.scheme.bits)
        qweight = pack_bits(matrix.codes.mT.contiguous(), bits)
        return {"qweight": qweight, "scales": scales.mT.contiguous(), "qzeros": self.pack_zeros(zeros, bits)}

    def repack(self, packed: Packed) -> dict[str, Tensor]:
        if not isinstance(packed.packing, BitPacking):
            return super().repack(packed)
        bits = int(packed.scheme.bits)
        rows = packed.size[0]
        zeros = packed.packing.unpack_zeros(packed.parts["qzeros"], bits)[..., :rows, :]
        return {**packed.parts, "qzeros": self.pack_zeros(zeros, bits)}  # the packed codes stay as they are

    def pack_zeros(self, zeros: Tensor, bits: int) -> Tensor:
        return pack_bits((zeros - self.zero_offset).to(torch.uint8), bits).mT.contiguous()

    def unpack_zeros(self, qzeros: Tensor, bits: int) -> Tensor:
        return unpack_bits(qzeros.mT, bits).half() + self.zero_offset

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        chosen = slice(None) if rows is None else rows
        bits = int(scheme.bits)
        scales = parts["scales"][..., chosen].mT
        if rows is None:
            zeros = self.unpack_zeros(parts["qzeros"], bits)[..., : scales.shape[-2], :]
        else:
            runs = self.unpack_zeros(parts["qzeros"].unflatten(1, (-1, bits))[:, rows // WORD].flatten(1), bits)
            zeros = runs[torch.arange(len(rows), device=rows.device) * WORD + rows % WORD]
        return QTensor(scheme, unpack_bits(parts["qweight"][..., chosen], bits).mT, (scales, zeros))
