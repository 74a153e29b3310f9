"""Finds a model's blocks and lists the matrices that can be packed. Works on a model without weights."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn
from transformers import PreTrainedModel

from hf_mixq.core.layer import Layer, role_of
from hf_mixq.errors import MixqError
from hf_mixq.model.experts import layout_of
from hf_mixq.model.modules import is_dense, weight_shape

_OTHER_SENSES = re.compile(r"vision|visual|audio|image|speech|talker|(^|\.)mtp")


@dataclass(frozen=True)
class ModelStructure:
    stack: str  # the name of the list of blocks
    depth: int
    layers: tuple[Layer, ...]
    embedding: str
    head: str
    tied: bool  # then the embedding's layer stands for both
    modules: tuple[str, ...]  # the name of every module in the model

    def block_name(self, index: int) -> str:
        return f"{self.stack}.{index}"

    def local_name(self, layer_name: str) -> str:
        """A layer's name within its block."""
        return layer_name.removeprefix(f"{self.stack}.").partition(".")[2]

    @cached_property
    def by_block(self) -> dict[int | None, list[Layer]]:
        blocks: dict[int | None, list[Layer]] = {index: [] for index in (*range(self.depth), None)}
        for layer in self.layers:
            blocks[layer.block].append(layer)
        return blocks

    def with_float_sizes(self, sizes: dict[str, int]) -> "ModelStructure":
        return replace(self, layers=tuple(replace(layer, float_size=sizes[layer.name]) for layer in self.layers))


def _has_stacked_weights(module: nn.Module) -> bool:
    return any(
        parameter.ndim == 3 and re.search("proj|^w[123]$", name)
        for name, parameter in module.named_parameters(recurse=False)
    )


def is_other_sense(name: str) -> bool:
    return bool(_OTHER_SENSES.search(name))


def find_stack(model: PreTrainedModel) -> str:
    """The largest list of blocks that is not part of a vision or audio tower."""
    sizes = {
        name: sum(tensor.numel() for tensor in (*module.parameters(), *module.buffers()))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and not is_other_sense(name)
        and all(any(True for _ in block.children()) for block in module)
        and any(is_dense(part) or hasattr(part, "in_features") or hasattr(part, "qweight") for part in module.modules())
    }
    if not sizes:
        raise MixqError(
            f"Found no decoder blocks in {type(model).__name__}. hf-mixq needs an nn.ModuleList of blocks that hold "
            "linear layers and pass one hidden state along."
        )
    return max(sizes, key=lambda name: sizes[name])


def outline(model: PreTrainedModel) -> ModelStructure:
    """A structure without layers, which is enough to run a model, quantized or not."""
    names = {module: name for name, module in model.named_modules()}
    head = model.get_output_embeddings()
    if head is None or model.config.is_encoder_decoder or not model.can_generate():
        raise MixqError(
            f"{type(model).__name__} is not a decoder with a language-model head. Load it with AutoModelForCausalLM "
            "or AutoModelForImageTextToText."
        )
    stack = find_stack(model)
    depth = len(list(model.get_submodule(stack).children()))
    tied = f"{names[head]}.weight" in model.all_tied_weights_keys
    return ModelStructure(
        stack, depth, (), names[model.get_input_embeddings()], names[head], tied, tuple(names.values())[1:]
    )


def find_structure(model: PreTrainedModel) -> ModelStructure:
    structure = outline(model)
    layers = []
    if isinstance(embedding := model.get_submodule(structure.embedding), nn.Embedding):
        layers.append(_layer(structure.embedding, embedding, "embedding", None))
    for index, block in enumerate(model.get_submodule(structure.stack).children()):
        layers += _layers(block, structure.block_name(index), index)
    if is_dense(head := model.get_submodule(structure.head)) and not structure.tied:
        layers.append(_layer(structure.head, head, "lm_head", None))
    return replace(structure, layers=tuple(layers))


def _layer(name: str, module: nn.Module, role: str, block: int | None) -> Layer:
    return Layer(name, *weight_shape(module), role, block, module.get_parameter("weight").element_size())


def _layers(module: nn.Module, name: str, index: int) -> Iterator[Layer]:
    role = role_of(name)
    if is_dense(module) or (role == "router" and getattr(getattr(module, "weight", None), "ndim", 0) == 2):
        yield _layer(name, module, role, index)
    if name.endswith(".experts") and (layout := layout_of(module)):
        yield from layout.layers(name, module, index)
    elif _has_stacked_weights(module):
        raise MixqError(
            f"{name} ({type(module).__name__}) holds experts in a layout that hf-mixq can't pack. It needs an "
            "`experts` module with gate_up_proj [experts, 2·inner, hidden] and down_proj, without biases."
        )
    else:
        for part, child in module.named_children():
            yield from _layers(child, f"{name}.{part}", index)
