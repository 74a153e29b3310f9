"""Rounds the blocks for multi-token prediction (MTP) to 8 bits, without calibration.

Transformers doesn't run them, and their errors only change how often a draft is accepted.
"""

import re
from functools import partial

from hf_mixq.formats.common.layout import Blueprint
from hf_mixq.formats.common.mtp import find_mtp
from hf_mixq.formats.compressed_tensors.runtimes import LeanInteger
from hf_mixq.hf.model.structure import head_counts
from hf_mixq.quant import (
    USUAL_SPLITS,
    WORD,
    Layer,
    Packed,
    QuantizedLayer,
    Runtime,
    head_split_objection,
    round_to_nearest,
)
from hf_mixq.utils import StoredTensor, TensorInfo

# vLLM has other names for these blocks, and fuses their layers, so the config names them all by one pattern.
LAYERS = r"(.*\.)?(self_attn|mlp)\.(.*\.)?(\w+_proj(_with_mqa)?|w[123])$"
SCHEME = LeanInteger(8, WORD)


def _rounded(tensor: TensorInfo) -> Packed:
    assert isinstance(tensor, StoredTensor)
    return Packed.of(round_to_nearest(tensor.read().float(), SCHEME))


def packed_mtp(blueprint: Blueprint, runtime: Runtime, ways: int | None) -> dict[str, QuantizedLayer]:
    """Packs all MTP layers, or none of them if any one can't be packed.

    A layer can't be packed if it holds several experts in one tensor, or if the runtime refuses its shape. `ways` is
    the tensor-parallel size, by default the largest that the attention heads allow.
    """
    heads = head_counts(blueprint.text_config)
    ways = ways or max(count for count in USUAL_SPLITS if not head_split_objection(*heads, ways=count))
    names = blueprint.names
    structure = blueprint.structure
    packed = {names.stored_name(layer): SCHEME for layer in structure.block_layers}
    patterns = find_mtp((tensor.key for tensor in names.unloaded), packed, structure.depth).patterns
    layers = {}
    for tensor in names.unloaded:
        name = tensor.key.removesuffix(".weight")
        if re.match(LAYERS, name) and any(re.match(pattern, tensor.key) for pattern in patterns):
            shape = tensor.shape
            if len(shape) != 2 or runtime.objection(Layer.named(name, *shape, 0), SCHEME, ways):
                return {}
            layers[name] = QuantizedLayer.made(SCHEME, SCHEME.packing, shape, partial(_rounded, tensor))
    return layers
