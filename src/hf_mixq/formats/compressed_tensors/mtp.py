"""MTP blocks at 8 bits. Transformers doesn't run them, and their errors only change how often a draft is accepted."""

import re
from collections.abc import Sequence
from functools import partial

from hf_mixq.formats.common.layout import MtpBlocks
from hf_mixq.formats.compressed_tensors.runtimes import LeanInteger
from hf_mixq.quant import WORD, Layer, Packed, QuantizedLayer, Runtime, Scheme, round_to_nearest
from hf_mixq.utils import StoredTensor, TensorInfo

# vLLM has other names for these blocks, and fuses their layers, so the config names them all by one pattern.
LAYERS = r"(.*\.)?(self_attn|mlp)\.(.*\.)?(\w+_proj(_with_mqa)?|w[123])$"
SCHEME = LeanInteger(8, WORD)


def _rounded(tensor: TensorInfo, scheme: Scheme) -> Packed:
    assert isinstance(tensor, StoredTensor)
    return Packed.of(round_to_nearest(tensor.read().float(), scheme))


def packed_mtp(tensors: Sequence[TensorInfo], mtp: MtpBlocks, runtime: Runtime, ways: int) -> dict[str, QuantizedLayer]:
    """All of their layers, or none if one doesn't fit: experts that are stored as one tensor, or an odd shape."""
    own = [one for one in tensors if any(re.match(pattern, one.key) for pattern in mtp.patterns)]
    found = {name: one for one in own if re.match(LAYERS, name := one.key.removesuffix(".weight"))}
    if any(
        len(one.shape) != 2 or runtime.objection(Layer.named(name, one.shape[0], one.shape[1], 0), SCHEME, ways)
        for name, one in found.items()
    ):
        return {}
    return {
        name: QuantizedLayer.made(SCHEME, SCHEME.packing, one.shape, partial(_rounded, one, SCHEME))
        for name, one in found.items()
    }
