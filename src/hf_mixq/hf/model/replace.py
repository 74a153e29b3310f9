"""Puts packed modules in the place of float ones, and keeps the list of tied weights up to date."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_mixq.hf.internals import declare_ties, declared_ties
from hf_mixq.hf.model.experts import layout_of, with_routing
from hf_mixq.hf.model.modules import linear
from hf_mixq.hf.model.offload import home_device, read_tensor, replace_module
from hf_mixq.hf.model.structure import ModelStructure, is_other_sense
from hf_mixq.hf.nn.moe import Expert, Experts, FloatExpertLayer, GroupedExperts
from hf_mixq.hf.nn.qlinear import PackedEmbedding, PackedLinear
from hf_mixq.quant import Packed


def embedding_multiplier(embedding: nn.Module) -> float:
    """Returns the factor by which an embedding multiplies each row that it looks up, as Gemma's and some others do."""
    return float(getattr(embedding, "scalar_embed_scale", None) or getattr(embedding, "embed_scale", 1.0))


def packed_modules(model: nn.Module, structure: ModelStructure, packed: Mapping[str, Packed]) -> dict[str, nn.Module]:
    """Returns modules for the packed layers, by name. If any are experts, call `unfuse_experts` first."""

    def packed_linear(name: str, layer: Packed, shared: bool = False) -> PackedLinear:
        old = model.get_submodule(name)
        return PackedLinear(layer, None if getattr(old, "bias", None) is None else read_tensor(old, "bias"), shared)

    modules: dict[str, nn.Module] = {}
    for name, layer in packed.items():
        old = model.get_submodule(name)
        layer = layer.map(partial(_moved, home_device(old)))
        if not isinstance(old, nn.Embedding):
            modules[name] = packed_linear(name, layer)
            continue
        modules[name] = PackedEmbedding(layer, embedding_multiplier(old), old.get_parameter("weight").dtype)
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
    for name, layer in packed.items():
        local = structure.local_name(name)
        old = block.get_submodule(local)
        block.set_submodule(
            local, PackedLinear(layer.map(partial(_moved, home_device(old))), getattr(old, "bias", None))
        )
    return block


def _moved(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta or tensor.device == device else tensor.to(device)


def unfuse_experts(model: nn.Module, within: str = "") -> None:
    """Gives each expert its own linear layers, which share the fused tensors' memory."""
    for name, module in list(model.get_submodule(within).named_modules(prefix=within)):
        layout = layout_of(module)
        grouped = layout.split(module, partial(read_tensor, module)) if layout else module
        if isinstance(grouped, GroupedExperts):
            replace_module(model, name, _one_by_one(grouped))
            parent_name = name.rpartition(".")[0]
            parent = model.get_submodule(parent_name)
            routing = with_routing(parent)
            if routing is not parent:
                replace_module(model, parent_name, routing)


def _one_by_one(grouped: GroupedExperts) -> Experts:
    layers = {}
    for name in grouped.arithmetic.projections:
        stacked = getattr(grouped, name)
        biases = [None] * grouped.num_experts if stacked.bias is None else [bias.clone() for bias in stacked.bias]
        layers[name] = map(linear, stacked.weight, biases)
    experts = [Expert(dict(zip(layers, linears, strict=True))) for linears in zip(*layers.values(), strict=True)]
    return Experts(experts, grouped.arithmetic)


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
    """Point a tied head at the packed embedding's buffers, once those are loaded."""
    embedding = model.get_submodule(structure.embedding)
    head = model.get_submodule(structure.head)
    if structure.tied and isinstance(embedding, PackedEmbedding):
        for name, part in embedding.parts().items():
            setattr(head, name, part)


def follow_real_ties(model: PreTrainedModel) -> list[str]:
    """Unties the weights that are listed as tied but hold different values, and returns their names."""

    def values(key: str) -> Tensor:
        owner, _, name = key.rpartition(".")
        return read_tensor(model.get_submodule(owner), name)

    def are_apart(first: Tensor, second: Tensor) -> bool:
        if first.is_meta or second.is_meta or first.data_ptr() == second.data_ptr():
            return False
        return first.shape != second.shape or not first.isclose(second.to(first), 0, 0, equal_nan=True).all()

    keys = model.state_dict().keys()
    ties = {copy: original for copy, original in model.all_tied_weights_keys.items() if {copy, original} <= keys}
    untied = [copy for copy, original in ties.items() if are_apart(values(copy), values(original))]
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
