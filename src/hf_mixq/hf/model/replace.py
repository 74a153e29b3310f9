"""Puts packed modules in the place of float ones or the reverse, and keeps the list of tied weights up to date."""

from collections import Counter
from collections.abc import Container, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_mixq.hf.internals import declare_ties, declared_ties, hollow_copy
from hf_mixq.hf.model.dense import linear
from hf_mixq.hf.model.experts import layout_of, with_routing
from hf_mixq.hf.model.offload import home_device, is_offloaded, read_tensor, replace_module
from hf_mixq.hf.model.structure import ModelStructure, is_other_sense
from hf_mixq.hf.nn.kv_cache import SCALES, has_cache_scales
from hf_mixq.hf.nn.moe import Experts, FloatExpertLayer, GroupedExperts, InputScaledMoe, with_children
from hf_mixq.hf.nn.qlinear import PackedEmbedding, PackedLinear, PackedMatrix
from hf_mixq.hf.nn.streamed import placeholder
from hf_mixq.quant import Packed
from hf_mixq.spec import MixqError


def packed_modules(model: nn.Module, structure: ModelStructure, packed: Mapping[str, Packed]) -> dict[str, nn.Module]:
    """Returns modules for the packed layers, by name. If any are experts, call `unfuse_experts` first."""

    def packed_linear(name: str, layer: Packed, shared: bool = False) -> PackedLinear:
        old = model.get_submodule(name)
        return PackedLinear(layer, None if getattr(old, "bias", None) is None else read_tensor(old, "bias"), shared)

    modules: dict[str, nn.Module] = {}
    for name, layer in packed.items():
        old = model.get_submodule(name)
        if not layer.codes.is_meta:
            layer = layer.map(partial(Tensor.to, device=home_device(old)))
        if not isinstance(old, nn.Embedding):
            modules[name] = packed_linear(name, layer)
            continue
        # Gemma's embedding, like some others, multiplies each row that it looks up by a factor.
        multiplier = getattr(old, "scalar_embed_scale", None) or getattr(old, "embed_scale", 1.0)
        modules[name] = PackedEmbedding(layer, float(multiplier), old.weight.dtype)
        if structure.tied and name == structure.embedding:
            modules[structure.head] = packed_linear(structure.head, layer, shared=True)
    return modules


def adjustable_vectors(model: nn.Module) -> frozenset[str]:
    """Names the norm weights and biases that text passes through, except shared ones and those of routed experts."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, parameters.values()))
    return frozenset(
        name
        for name, parameter in parameters.items()
        if parameter.ndim == 1 and uses[id(parameter)] == 1 and name.endswith((".weight", ".bias"))
        if not (is_other_sense(name) or ".experts." in name)
    )


def packed_block(block: nn.Module, structure: ModelStructure, packed: Mapping[str, Packed]) -> nn.Module:
    """Gives a working copy of a block the packed modules that the finished model will have."""
    local = {structure.local_name(name): layer for name, layer in packed.items()}
    for name, module in packed_modules(block, structure, local).items():
        block.set_submodule(name, module)
    return block


def unfuse_experts(model: nn.Module, within: str = "", packed: Container[str] = ()) -> None:
    """Gives each expert its own linear layers, which share the fused tensors' memory.

    Offloaded experts aren't read if all their layers are among the `packed` ones, which will replace them.
    """

    def read(module: nn.Module, is_replaced: bool, key: str) -> Tensor:
        fused = module.get_parameter(key)
        if is_replaced and fused.is_meta and fused.ndim == 3:
            return placeholder(fused.shape, fused.dtype, torch.device("cpu"))
        return read_tensor(module, key)

    for name, module in list(model.get_submodule(within).named_modules(prefix=within)):
        grouped = module
        layout = layout_of(module)
        if layout:
            is_replaced = all(layer.name in packed for layer in layout.layers(name, module, 0))
            grouped = layout.split(module, partial(read, module, is_replaced))
        if isinstance(grouped, GroupedExperts):
            experts = [_expert(grouped, index) for index in range(grouped.num_experts)]
            replace_module(model, name, Experts(experts, grouped.arithmetic))
            parent_name = name.rpartition(".")[0]
            parent = model.get_submodule(parent_name)
            routing = with_routing(parent)
            if routing is not parent:
                replace_module(model, parent_name, routing)


def _expert(grouped: GroupedExperts, index: int) -> nn.ModuleDict:
    layers = {}
    for name in grouped.arithmetic.projections:
        stacked = getattr(grouped, name)
        layers[name] = linear(stacked.weight[index], None if stacked.bias is None else stacked.bias[index].clone())
    return nn.ModuleDict(layers)


def install(model: PreTrainedModel, structure: ModelStructure, packed: Mapping[str, Packed], within: str = "") -> None:
    for name, module in packed_modules(model, structure, packed).items():
        replace_module(model, name, module)
    for module in model.get_submodule(within).modules():
        if isinstance(module, Experts):
            _settle_float_experts(module)
    is_untied = not structure.tied and f"{structure.head}.weight" in model.all_tied_weights_keys
    if is_untied:
        record_ties(model, structure)
    if is_untied or (structure.embedding in packed and structure.tied):
        _forget_ties(model, structure)


def _settle_float_experts(experts: Experts) -> None:
    layers = [layer for layer in experts.modules() if type(layer) is nn.Linear]
    for layer in layers:
        layer.__class__ = FloatExpertLayer
        # This weight is a view of the fused tensor. If some layers were packed, it is copied so that tensor is freed.
        if len(layers) < len(experts.arithmetic.projections) * experts.num_experts:
            layer.weight.data = layer.weight.data.clone()


def _forget_ties(model: PreTrainedModel, structure: ModelStructure) -> None:
    """Drops the head's tie. A packed head shares the embedding's buffers, and has no `weight` to be tied."""
    head = f"{structure.head}.weight"
    model.all_tied_weights_keys = {key: value for key, value in model.all_tied_weights_keys.items() if key != head}
    declare_ties(model, {key: value for key, value in declared_ties(model).items() if key != head})


def share_table(model: nn.Module, structure: ModelStructure) -> None:
    """Points a tied head at the packed embedding's buffers, once those are loaded."""
    embedding = model.get_submodule(structure.embedding)
    head = model.get_submodule(structure.head)
    if structure.tied and isinstance(embedding, PackedEmbedding):
        for name, part in embedding.parts().items():
            setattr(head, name, part)


def follow_real_ties(model: PreTrainedModel) -> list[str]:
    """Unties the weights that are listed as tied but hold different values, and returns their names."""

    def are_apart(first: Tensor, second: Tensor) -> bool:
        if first.is_meta or second.is_meta or first.data_ptr() == second.data_ptr():
            return False
        return first.shape != second.shape or not first.isclose(second.to(first), 0, 0, equal_nan=True).all()

    keys = model.state_dict().keys()
    ties = {copy: original for copy, original in model.all_tied_weights_keys.items() if {copy, original} <= keys}
    untied = [
        copy for copy, original in ties.items() if are_apart(read_tensor(model, copy), read_tensor(model, original))
    ]
    for copy in untied:
        del model.all_tied_weights_keys[copy]
    return untied


def record_ties(model: PreTrainedModel, structure: ModelStructure) -> None:
    """Makes `tie_word_embeddings` in the configs match the structure.

    Transformers unties a head whose stored values differ from the embedding's, but other loaders go by the config.
    """
    if structure.tied or f"{structure.head}.weight" in declared_ties(model):
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False) != structure.tied:
                config.tie_word_embeddings = structure.tied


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
            replace_module(model, name, _fused(module, original.to(dtype)))
        elif isinstance(module, PackedMatrix):
            replace_module(model, name, _plain(module, original, dtype))
    if is_table_packed and ties:
        declare_ties(model, None)
        model.all_tied_weights_keys = ties
        model.tie_weights()


def _plain(packed: PackedMatrix, original: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Fills the empty float module `original` with the values of `packed`."""
    weight = packed.matrix().dequantize().to(dtype)
    original.weight = nn.Parameter((weight.T if isinstance(original, Conv1D) else weight).contiguous())
    if isinstance(packed, PackedEmbedding):
        for name, _ in original.named_buffers():  # the embedding's multiplier, which no checkpoint stores
            setattr(original, name, torch.tensor(packed.multiplier, dtype=dtype, device=weight.device))
    elif packed.bias is not None:
        original.bias = nn.Parameter(packed.get_parameter("bias").detach())
    return original


def _fused(experts: Experts, original: nn.Module) -> nn.Module:
    """Fills the empty module of fused experts `original` with the values of `experts`."""
    layout = layout_of(original.to_empty(device=home_device(experts)))
    assert layout is not None
    grouped = layout.split(original, original.get_parameter)
    for index in range(experts.num_experts):
        for name, layer in experts[index].items():
            views = getattr(grouped, name)
            views.weight[index] = layer.matrix().dequantize() if isinstance(layer, PackedMatrix) else layer.weight
            if layer.bias is not None:
                views.bias[index] = layer.bias
    return original
