"""Converts between a codebook type's codes and the blocks in which ggml stores a row."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Scheme
from hf_mixq.quant.types.ggml_blocks import BlockPacking

if TYPE_CHECKING:
    from hf_mixq.quant.types.codebook import Codebook

# A block is a little-endian stream of bits. A field (kind, count) holds the next `count` bits of that kind. The kinds
# are `d`, the fp16 scale; `s`, the groups' integer scales; `low` and `high`, the low byte and the other bits of each
# codebook index; `sign`, the weights' signs; and `shift`, the signs of IQ1_M's shifts by ⅛.
_D = ("d", 16)
_LOW = ("low", 256)
_SIGNS_AND_SCALE = (("sign", 28), ("s", 4))
_LAYOUTS: dict[str, tuple[tuple[str, int], ...]] = {
    "IQ1_S": (_D, _LOW, *(("high", 12), ("s", 4)) * 8),
    "IQ1_M": (_LOW, *(("high", 3), ("shift", 1)) * 32, *(("s", 12), ("d", 4)) * 4),
    "IQ2_XXS": (_D, *(("low", 32), *_SIGNS_AND_SCALE) * 8),
    "IQ2_XS": (_D, *(("low", 8), ("high", 1), ("sign", 7)) * 32, ("s", 64)),
    "IQ2_S": (_D, _LOW, ("sign", 256), ("high", 64), ("s", 64)),
    "IQ3_XXS": (_D, ("low", 512), *_SIGNS_AND_SCALE * 8),
    "IQ3_S": (_D, ("low", 512), ("high", 64), ("sign", 256), ("s", 32)),
}


@functools.cache
def _places(name: str, device: torch.device) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the positions in a block of the bits of each kind of field in `_LAYOUTS`, and a permutation.

    Given all bits, concatenated kind by kind, the permutation puts them in the order of the block.
    """
    kinds = [kind for kind, bits in _LAYOUTS[name] for _ in range(bits)]
    places = {kind: torch.tensor([at for at, other in enumerate(kinds) if other == kind]) for kind in Counter(kinds)}
    order = torch.cat([*places.values()]).argsort()
    return {kind: indices.to(device) for kind, indices in places.items()}, order.to(device)


def _to_bits(values: Tensor, each: int) -> Tensor:
    return ((values[..., None] >> torch.arange(each, dtype=torch.uint8, device=values.device)) & 1).flatten(-2)


def _from_bits(bits: Tensor, count: int) -> Tensor:
    each = bits.unflatten(-1, (count, -1))
    return (each << torch.arange(each.shape[-1], dtype=torch.uint8, device=bits.device)).sum(-1, dtype=torch.uint8)


def _fields(data: Tensor, scheme: "Codebook") -> dict[str, Tensor]:
    bits = _to_bits(data.unflatten(-1, (-1, scheme.block_bytes)), 8)
    return {kind: bits[..., places] for kind, places in _places(scheme.name, data.device)[0].items()}


@dataclass(frozen=True)
class CodebookPacking(BlockPacking):
    def scales(self, data: Tensor, scheme: Scheme) -> Tensor:
        return _from_bits(_fields(data, cast("Codebook", scheme))["d"], 2).flatten(-2).view(torch.float16)

    def pack(self, matrix: QTensor) -> dict[str, Tensor]:
        scheme = cast("Codebook", matrix.scheme)
        unit, multiples = matrix.params
        codes = matrix.codes.unflatten(-1, (-1, scheme.block))
        places, order = _places(scheme.name, unit.device)
        entries = scheme.entries_of(codes)
        flags = codes // len(scheme.levels)
        stored_signs = 7 if scheme.has_even_signs else 8
        values = {
            "d": unit.contiguous().view(torch.uint8).unflatten(-1, (-1, 2)),
            "s": multiples.view(torch.uint8).unflatten(-1, (unit.shape[-1], -1)),
            "low": (entries & 255).to(torch.uint8),
            "high": (entries >> 8).to(torch.uint8),
            "sign": flags.unflatten(-1, (-1, 8))[..., :stored_signs].flatten(-2),
            "shift": flags[..., ::8],
        }
        bits = [_to_bits(values[kind], len(indices) // values[kind].shape[-1]) for kind, indices in places.items()]
        return {"blocks": _from_bits(torch.cat(bits, -1)[..., order], scheme.block_bytes).flatten(-2)}

    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: Tensor | None = None) -> QTensor:
        scheme = cast("Codebook", scheme)
        bits = _fields(parts["blocks"] if rows is None else parts["blocks"][rows], scheme)
        count = 256 // scheme.entry
        multiples = _from_bits(bits["s"], 256 // scheme.group_size)
        entries = _from_bits(bits["low"], count).int()
        if "high" in bits:
            entries += _from_bits(bits["high"], count).int() << 8
        if "sign" in bits:
            flags = bits["sign"].unflatten(-1, (32, -1))
            parity = [flags.sum(-1, keepdim=True, dtype=torch.uint8) & 1] if scheme.has_even_signs else []
            flags = torch.cat([flags, *parity], -1).flatten(-2)
        else:
            flags = bits.get("shift", multiples >> 3)
            flags = flags.repeat_interleave(256 // flags.shape[-1], -1)
        codes = scheme.levels_of(entries).flatten(-2) + flags * len(scheme.levels)
        unit = _from_bits(bits["d"], 2).flatten(-2).view(torch.float16)
        return QTensor(scheme, codes.flatten(-2), (unit, multiples.flatten(-2).view(torch.int8)))
