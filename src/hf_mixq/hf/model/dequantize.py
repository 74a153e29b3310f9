"""Turns a packed model back into an ordinary one that holds the quantized values."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_mixq.hf.internals import declare_ties, hollow_copy
from hf_mixq.hf.model.experts import layout_of
from hf_mixq.hf.model.offload import home_device, is_offloaded, read_tensor, replace_module
from hf_mixq.hf.nn.kv_cache import SCALES, has_cache_scales
from hf_mixq.hf.nn.moe import Experts, InputScaledMoe, with_children
from hf_mixq.hf.nn.qlinear import PackedEmbedding, PackedMatrix
from hf_mixq.spec import MixqError


@torch.no_grad()
def dequantize(model: PreTrainedModel) -> None:
    """Replaces the packed modules in place, with float ones taken from an empty model of the same config."""
    if is_offloaded(model):
        raise MixqError(
            "dequantize() needs the whole model in memory. Save it, and hf_mixq.load it without offloading."
        )
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise MixqError(
            "The model has an adapter. Save that, dequantize a freshly loaded model, and load it onto that."
        )
    with torch.device("meta"):
        empty = type(model)(model.config)
    dtype = model.dtype
    ties = empty.all_tied_weights_keys
    is_table_packed = isinstance(model.get_input_embeddings(), PackedEmbedding)
    for name, original in empty.named_modules():
        try:
            module = model.get_submodule(name)
        except AttributeError:  # `model` lacks it: a module that was removed, or the fused experts' activation
            continue
        for scale in SCALES if has_cache_scales(module) else ():
            delattr(module, scale)
        if isinstance(module, InputScaledMoe):
            replace_module(model, name, with_children(hollow_copy(original), dict(module.named_children())))
        elif isinstance(module, Experts):
            replace_module(model, name, _fused(module, original, dtype))
        elif isinstance(module, PackedMatrix):
            replace_module(model, name, _plain(module, original, dtype))
    if is_table_packed and ties:
        declare_ties(model, None)
        model.all_tied_weights_keys = ties
        model.tie_weights()


def _values(layer: nn.Module) -> Tensor:
    return layer.matrix().dequantize() if isinstance(layer, PackedMatrix) else read_tensor(layer, "weight")


def _plain(packed: PackedMatrix, original: nn.Module, dtype: torch.dtype) -> nn.Module:
    weight = _values(packed).to(dtype)
    original.weight = nn.Parameter((weight.T if isinstance(original, Conv1D) else weight).contiguous())
    if isinstance(packed, PackedEmbedding):
        for name, _ in original.named_buffers():  # the embedding's multiplier, which no checkpoint stores
            setattr(original, name, torch.tensor(packed.multiplier, dtype=dtype, device=weight.device))
    elif packed.bias is not None:
        original.bias = nn.Parameter(packed.get_parameter("bias").detach())
    return original


def _fused(experts: Experts, original: nn.Module, dtype: torch.dtype) -> nn.Module:
    layout = layout_of(original.to(dtype).to_empty(device=home_device(experts)))
    grouped = layout.split(original, original.get_parameter) if layout else None
    assert grouped is not None
    for name in experts.arithmetic.projections:
        views = getattr(grouped, name)
        for index in range(experts.num_experts):
            layer = getattr(experts[index], name)
            views.weight[index] = _values(layer)
            if layer.bias is not None:
                views.bias[index] = layer.bias
    return original
