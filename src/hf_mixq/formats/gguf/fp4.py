"""Says where a GGUF can keep a release's FP4 codes, and makes those tensors."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from hf_mixq.formats.gguf.files import GgufModel, GgufTensor, aligned, scale_name
from hf_mixq.formats.gguf.placement import Placements
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Layer, QuantizedLayer
from hf_mixq.quant.release import Release
from hf_mixq.quant.types.ggml_fp4 import GGML_MXFP4, GGML_NVFP4, GgmlFp4

# NVFP4's scale for a whole matrix is a tensor of its own. llama.cpp loads that for any architecture, but silently
# ignores it unless the architecture's own code applies it. By model type, these are the tensors for which b9222 does.
_DENSE = "attn_(q|k|v|output)|ffn_(gate|up|down)"
_WITH_EXPERTS = f"{_DENSE}|ffn_(gate|up|down)_exps"
SCALED = {
    **dict.fromkeys(("llama", "mistral", "qwen3", "gemma4_text"), _DENSE),
    **dict.fromkeys(("mixtral", "qwen3_moe"), _WITH_EXPERTS),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), f"{_WITH_EXPERTS}|attn_(qkv|gate)|ffn_(gate|up|down)_shexp"),
}


def _applies_scale(model_type: str, gguf: GgufModel, tensor: str) -> bool:
    """llama.cpp would scale some biases too."""
    has_bias = f"{tensor.removesuffix('.weight')}.bias" in gguf.tensors
    return not has_bias and bool(re.fullmatch(rf"blk\.\d+\.({SCALED[model_type]})\.weight", tensor))


def _copied_as(layer: Layer) -> GgmlFp4 | None:
    held = (scheme for scheme in (GGML_MXFP4, GGML_NVFP4) if layer.release and layer.release.is_held_by(scheme))
    return next(held, None)


def _rounded_again(structure: ModelStructure, unfit: Collection[str]) -> ModelStructure:
    def marked(layer: Layer) -> Layer:
        return replace(layer, release=Release(4)) if layer.name in unfit else layer

    return structure.map(marked) if unfit else structure


def without_unfit_layers(structure: ModelStructure, model_type: str) -> ModelStructure:
    """Marks the FP4 layers whose codes no GGUF can take, so that they are rounded again. This needs only shapes."""
    unfit = set()
    for layer in structure.block_layers:
        scheme = _copied_as(layer)
        if scheme and (layer.columns % scheme.file_block or (scheme.has_tensor_scale and model_type not in SCALED)):
            unfit.add(layer.name)
    return _rounded_again(structure, unfit)


def without_unfit_tensors(
    structure: ModelStructure, model_type: str, gguf: GgufModel, placements: Placements
) -> ModelStructure:
    """Goes on from `without_unfit_layers`, with what only the converted file shows."""
    unfit: set[str] = set()
    schemes = {layer.name: _copied_as(layer) for layer in structure.layers}
    for name, matrices in placements.items():
        for placement in matrices:
            for scheme in filter(None, map(schemes.get, placement.layers)):
                is_unscaled = scheme.has_tensor_scale and not (
                    len(placement.layers) == 1 and _applies_scale(model_type, gguf, name)
                )
                if is_unscaled or placement.column_run % scheme.file_block:
                    unfit.update(placement.layers)
    return _rounded_again(structure, unfit)


def scale_bytes(structure: ModelStructure, placements: Placements) -> int:
    """Returns an upper bound on the headers and padding of the tensors of scales."""
    scaled = {layer.name for layer in structure.layers if layer.release and layer.release.is_held_by(GGML_NVFP4)}
    names = (name for name, matrices in placements.items() if scaled & matrices[0].layers.keys())
    return sum(GgufTensor.of(name, torch.zeros(1)).header_bytes + aligned(1) for name in names)


def scale_tensors(name: str, matrices: Sequence[QuantizedLayer]) -> Iterator[GgufTensor]:
    """Yields the tensor with each matrix's scale, if their type has one."""
    if matrices[0].scheme == GGML_NVFP4:
        scales = [matrix.parts["global_scale"].read().reciprocal() for matrix in matrices]
        yield GgufTensor.of(scale_name(name), torch.cat(scales))
