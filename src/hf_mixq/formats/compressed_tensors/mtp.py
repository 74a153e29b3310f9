"""Rounds the blocks for multi-token prediction (MTP) to 8 bits, without calibration.

Transformers doesn't run them, and their errors only change how often a draft is accepted.
"""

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
    """Packs all MTP layers, or none of them if any one can't be packed.

    A layer can't be packed if it holds several experts in one tensor, or if the runtime refuses its shape.
    """
    in_blocks = [tensor for tensor in tensors if any(re.match(pattern, tensor.key) for pattern in mtp.patterns)]
    weights = {name: tensor for tensor in in_blocks if re.match(LAYERS, name := tensor.key.removesuffix(".weight"))}
    for name, tensor in weights.items():
        if len(tensor.shape) != 2 or runtime.objection(
            Layer.named(name, tensor.shape[0], tensor.shape[1], 0), SCHEME, ways
        ):
            return {}
    return {
        name: QuantizedLayer.made(SCHEME, SCHEME.packing, tensor.shape, partial(_rounded, tensor, SCHEME))
        for name, tensor in weights.items()
    }
