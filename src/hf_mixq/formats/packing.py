"""Between codes and the tensors of a checkpoint. docs/formats.md describes the layouts."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_mixq.core.qtensor import QTensor
from hf_mixq.core.scheme import TRITS_A_BYTE, WORD, Scheme

INTEGER_PARTS = ("qweight", "scales", "qzeros")
TERNARY_PARTS = ("trits", "scales", "negative_scales")


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """[count, n] codes to int32 [⌈count/32⌉·bits, n]: one little-endian bitstream down each column."""
    runs = F.pad(codes, (0, 0, 0, -len(codes) % WORD)).unflatten(0, (-1, WORD))
    words = torch.empty(len(runs), bits, codes.shape[1], dtype=torch.int32, device=codes.device)
    starts = torch.arange(WORD, dtype=torch.int32, device=codes.device)[:, None] * bits
    for word in range(bits):
        first, last = (-(-edge * WORD // bits) for edge in (word, word + 1))  # the codes that start in this word
        # Their bits don't overlap, so a sum joins them.
        words[:, word] = (runs[:, first:last].int() << (starts[first:last] % WORD)).sum(1, dtype=torch.int32)
        if spilled := first * bits - word * WORD:
            words[:, word] |= runs[:, first - 1] >> (bits - spilled)
    return words.flatten(0, 1)


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    start = torch.arange(WORD, device=words.device, dtype=torch.int32) * bits
    word, shift = start // WORD, (start % WORD)[:, None]
    runs = words.unflatten(0, (-1, bits))
    first = (WORD - shift).clamp_max(bits)  # how many of a code's bits lie in its first word
    codes = (runs[:, word] >> shift) & ((1 << first) - 1)
    if WORD % bits:
        codes |= (runs[:, (word + 1).clamp_max(bits - 1)] & ((1 << (bits - first)) - 1)) << first
    return codes.flatten(0, 1).to(torch.uint8)


def _trit_places(device: torch.device) -> Tensor:
    return torch.tensor([3**place for place in range(TRITS_A_BYTE)], dtype=torch.uint8, device=device)[:, None]


def part_shapes(scheme: Scheme, rows: int, columns: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
    groups = columns // scheme.group_size
    scales = ((groups, rows), torch.float16)
    if scheme.is_ternary:
        trits = ((math.ceil(columns / TRITS_A_BYTE), rows), torch.uint8)
        return {"trits": trits, "scales": scales, "negative_scales": scales}
    return {
        "qweight": ((columns * scheme.bits // WORD, rows), torch.int32),
        "scales": scales,
        "qzeros": ((groups, math.ceil(rows / WORD) * scheme.bits), torch.int32),
    }


def pack(matrix: QTensor, zero_offset: int) -> dict[str, Tensor]:
    """`zero_offset` is 1 in the GPTQ layout, which stores each zero point minus one, and otherwise 0."""
    codes, scales, zeros = (tensor.T.contiguous() for tensor in (matrix.codes, matrix.scales, matrix.zeros))
    if matrix.scheme.is_ternary:
        runs = F.pad(codes, (0, 0, 0, -len(codes) % TRITS_A_BYTE)).unflatten(0, (-1, TRITS_A_BYTE))
        trits = (runs * _trit_places(codes.device)).sum(1, dtype=torch.uint8)
        return {"trits": trits, "scales": scales, "negative_scales": zeros}
    qzeros = pack_bits((matrix.zeros - zero_offset).to(torch.uint8), matrix.scheme.bits).T.contiguous()
    return {"qweight": pack_bits(codes, matrix.scheme.bits), "scales": scales, "qzeros": qzeros}


def unpack(parts: Mapping[str, Tensor], scheme: Scheme, zero_offset: int, rows: Tensor | None = None) -> QTensor:
    """The whole matrix, or only the given rows of it."""
    chosen = slice(None) if rows is None else rows
    scales = parts["scales"][:, chosen].T
    if scheme.is_ternary:
        trits = parts["trits"][:, None, chosen] // _trit_places(scales.device) % 3
        codes = trits.flatten(0, 1)[: scales.shape[1] * scheme.group_size]
        return QTensor(scheme, codes.T, scales, parts["negative_scales"][:, chosen].T)
    words = parts["qzeros"].T
    if rows is None:
        zeros = unpack_bits(words, scheme.bits)[: len(scales)]
    else:
        runs = unpack_bits(words.unflatten(0, (-1, scheme.bits))[rows // WORD].flatten(0, 1), scheme.bits)
        zeros = runs[torch.arange(len(rows), device=rows.device) * WORD + rows % WORD]
    codes = unpack_bits(parts["qweight"][:, chosen], scheme.bits)
    return QTensor(scheme, codes.T, scales, zeros.half() + zero_offset)


def widen(matrix: QTensor, bits: int) -> QTensor:
    """The same weights as wider integer codes."""
    shift = 2 ** (bits - 1) - 2 ** (matrix.scheme.bits - 1)
    scheme = Scheme(bits, matrix.scheme.group_size, matrix.scheme.sym)
    return QTensor(scheme, matrix.codes + shift, matrix.scales, matrix.zeros + shift)
