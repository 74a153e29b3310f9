"""Between codes and the tensors of a checkpoint. docs/formats.md describes the layouts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import WORD, Scheme
from hf_mixq.quant.types.ggml_blocks import BlockPacking
from hf_mixq.quant.types import Affine, Ggml, Integer, LeanInteger
from hf_mixq.quant.types.ternary import TRITS_A_BYTE, Ternary


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """[..., count, n] codes to int32 [..., ⌈count/32⌉·bits, n]: one little-endian bitstream down each column."""
    runs = F.pad(codes, (0, 0, 0, -codes.shape[-2] % WORD)).unflatten(-2, (-1, WORD))
    starts = torch.arange(WORD, dtype=torch.int32, device=codes.device)[:, None] * bits
    words = []
    for word in range(bits):
        first, last = (-(-edge * WORD // bits) for edge in (word, word + 1))  # the codes that start in this word
        # Their bits don't overlap, so a sum joins them.
        words.append((runs[..., first:last, :].int() << (starts[first:last] % WORD)).sum(-2, dtype=torch.int32))
        if spilled := first * bits - word * WORD:
            words[-1] |= runs[..., first - 1, :] >> (bits - spilled)
    return torch.stack(words, -2).flatten(-3, -2)


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    start = torch.arange(WORD, device=words.device, dtype=torch.int32) * bits
    word, shift = start // WORD, (start % WORD)[:, None]
    runs = words.unflatten(-2, (-1, bits))
    first = (WORD - shift).clamp_max(bits)  # how many of a code's bits lie in its first word
    codes = runs.index_select(-2, word).bitwise_right_shift_(shift).bitwise_and_((1 << first) - 1)
    if WORD % bits:
        spilled = runs.index_select(-2, (word + 1).clamp_max(bits - 1)).bitwise_and_((1 << (bits - first)) - 1)
        codes |= spilled.bitwise_left_shift_(first)
    return codes.flatten(-3, -2).to(torch.uint8)


class Packing(Protocol):
    """`pack` and `unpack` also take a batch of experts, as a first axis of every tensor."""

    @property
    def parts(self) -> tuple[str, ...]:
        """The last parts of its tensors' names, the codes first."""

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]: ...

    def size(self, parts: Mapping[str, Tensor], scheme: Scheme) -> tuple[int, int]:
        """The rows and columns of the matrix."""

    def pack(self, matrix: QTensor) -> dict[str, Tensor]: ...

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        """The whole matrix, or only the given rows of it."""


class _ScalesByGroup:
    def size(self, parts: Mapping[str, Tensor], scheme: Scheme) -> tuple[int, int]:
        groups, rows = parts["scales"].shape[-2:]
        return rows, groups * scheme.group_size


@dataclass(frozen=True)
class BitPacking(_ScalesByGroup):
    zero_offset: int = 0  # the GPTQ layout stores each zero point minus one
    parts = ("qweight", "scales", "qzeros")

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        groups, bits = columns // scheme.group_size, int(scheme.bits)
        return {
            "qweight": ((columns * bits // WORD, rows), torch.int32),
            "scales": ((groups, rows), torch.float16),
            "qzeros": ((groups, math.ceil(rows / WORD) * bits), torch.int32),
        }

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        (scales, zeros), bits = matrix.params, int(matrix.scheme.bits)
        qweight = pack_bits(matrix.codes.mT.contiguous(), bits)
        return {"qweight": qweight, "scales": scales.mT.contiguous(), "qzeros": self.pack_zeros(zeros, bits)}

    def pack_zeros(self, zeros: Tensor, bits: int) -> Tensor:
        return pack_bits((zeros - self.zero_offset).to(torch.uint8), bits).mT.contiguous()

    def unpack_zeros(self, qzeros: Tensor, bits: int) -> Tensor:
        return unpack_bits(qzeros.mT, bits).half() + self.zero_offset

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        chosen, bits = slice(None) if rows is None else rows, int(scheme.bits)
        scales = parts["scales"][..., chosen].mT
        if rows is None:
            zeros = self.unpack_zeros(parts["qzeros"], bits)[..., : scales.shape[-2], :]
        else:
            runs = self.unpack_zeros(parts["qzeros"].unflatten(1, (-1, bits))[:, rows // WORD].flatten(1), bits)
            zeros = runs[torch.arange(len(rows), device=rows.device) * WORD + rows % WORD]
        return QTensor(scheme, unpack_bits(parts["qweight"][..., chosen], bits).mT, (scales, zeros))


@dataclass(frozen=True)
class AffinePacking(_ScalesByGroup):
    parts = ("qweight", "scales", "biases")

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        codes, scales, _ = BitPacking().shapes(scheme, rows, columns).values()
        return dict(zip(self.parts, (codes, scales, scales), strict=True))

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        codes, *params = (tensor.mT.contiguous() for tensor in (matrix.codes, *matrix.params))
        return dict(zip(self.parts, (pack_bits(codes, int(matrix.scheme.bits)), *params), strict=True))

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        words, scales, offsets = (parts[name][..., slice(None) if rows is None else rows] for name in self.parts)
        return QTensor(scheme, unpack_bits(words, int(scheme.bits)).mT, (scales.mT, offsets.mT))


@dataclass(frozen=True)
class TritPacking(_ScalesByGroup):
    parts = ("trits", "scales", "negative_scales")

    def shapes(self, scheme: Scheme, rows: int, columns: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        scales = ((columns // scheme.group_size, rows), torch.float16)
        return dict(
            zip(self.parts, (((math.ceil(columns / TRITS_A_BYTE), rows), torch.uint8), scales, scales), strict=True)
        )

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        codes, *scales = (tensor.mT.contiguous() for tensor in (matrix.codes, *matrix.params))
        runs = F.pad(codes, (0, 0, 0, -codes.shape[-2] % TRITS_A_BYTE)).unflatten(-2, (-1, TRITS_A_BYTE))
        return dict(zip(self.parts, ((runs * _trit_places(codes)).sum(-2, dtype=torch.uint8), *scales), strict=True))

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        trits, scales, negative = (parts[name][..., slice(None) if rows is None else rows] for name in self.parts)
        codes = (trits.unsqueeze(-2) // _trit_places(trits) % 3).flatten(-3, -2)
        return QTensor(scheme, codes[..., : scales.shape[-2] * scheme.group_size, :].mT, (scales.mT, negative.mT))


def _trit_places(like: Tensor) -> Tensor:
    return (3.0 ** torch.arange(TRITS_A_BYTE, device=like.device)).round().to(torch.uint8)[:, None]


GPTQ_PACKING = BitPacking(zero_offset=1)
_PLAIN: dict[type[Scheme], Packing] = {
    Integer: BitPacking(),
    LeanInteger: BitPacking(),
    Affine: AffinePacking(),
    Ternary: TritPacking(),
    Ggml: BlockPacking(),
}


@dataclass(frozen=True)
class Packed:
    parts: Mapping[str, Tensor]
    scheme: Scheme
    packing: Packing

    @classmethod
    def of(cls, matrix: QTensor, packing: Packing | None = None) -> "Packed":
        packing = packing or plain_packing(matrix.scheme)
        return cls(packing.pack(matrix), matrix.scheme, packing)

    @property
    def size(self) -> tuple[int, int]:
        return self.packing.size(self.parts, self.scheme)

    @property
    def codes(self) -> Tensor:
        return self.parts[self.packing.parts[0]]

    def matrix(self) -> QTensor:
        return self.packing.unpack(self.parts, self.scheme)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        return replace(self, parts={name: change(part) for name, part in self.parts.items()})

    def repacked(self, packing: Packing) -> "Packed":
        if packing == self.packing:
            return self
        if not (isinstance(packing, BitPacking) and isinstance(self.packing, BitPacking)):
            return Packed.of(self.matrix(), packing)
        bits, rows = int(self.scheme.bits), self.parts["scales"].shape[-1]
        zeros = packing.pack_zeros(self.packing.unpack_zeros(self.parts["qzeros"], bits)[..., :rows, :], bits)
        return Packed({**self.parts, "qzeros": zeros}, self.scheme, packing)  # the codes needn't be read


def plain_packing(scheme: Scheme) -> Packing:
    """One that holds every matrix of the type, whatever the format."""
    return _PLAIN[type(scheme)]


def widen(matrix: QTensor, bits: int) -> QTensor:
    """The same weights as wider integer codes."""
    (scales, zeros), shift = matrix.params, 2 ** (bits - 1) - 2 ** (int(matrix.scheme.bits) - 1)
    return QTensor(replace(matrix.scheme, bits=bits), matrix.codes + shift, (scales, zeros + shift))
