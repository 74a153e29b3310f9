"""Finds a model's blocks and lists the matrices that can be packed. Works on a model without weights."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_mixq.hf.internals import own_parameters
from hf_mixq.hf.model.dense import as_layer, is_dense
from hf_mixq.hf.model.experts import layout_of
from hf_mixq.hf.model.tasks import Task, is_encoder, task_of
from hf_mixq.quant import Layer, SpecialCase
from hf_mixq.quant.layer import TOWER
from hf_mixq.spec import MixqError, role_of

_TOWERS = re.compile(r"vision|visual|audio|image|speech|talker|multi_modal_projector|(^|\.)connector\.")
_OTHER_SENSES = re.compile(r"vision|visual|audio|image|speech|talker|(^|\.)mtp")


@dataclass(frozen=True)
class ModelStructure:
    """Describes a language model's blocks, and the layers that are quantized with them."""

    block_list: str  # the name of the nn.ModuleList
    depth: int
    layers: tuple[Layer, ...]
    embedding: str
    head: str  # empty if the model predicts no tokens
    tied: bool  # whether the head is tied to the embedding, whose layer then stands for both
    modules: tuple[str, ...]  # the name of every module in the model
    block_lists: tuple[str, ...]  # the language model's first, then those of any towers
    task: Task = Task.TEXT
    pooling: str = "mean"  # how an embedding model turns its tokens' states into one vector

    def block_name(self, index: int) -> str:
        return f"{self.block_list}.{index}"

    def local_name(self, layer_name: str) -> str:
        """Returns a layer's name within its block."""
        return layer_name.removeprefix(f"{self.block_list}.").partition(".")[2]

    @cached_property
    def by_block(self) -> dict[int | None, list[Layer]]:
        blocks: dict[int | None, list[Layer]] = {index: [] for index in (*range(self.depth), None)}
        for layer in self.layers:
            blocks[layer.block].append(layer)
        return blocks

    @property
    def blocks(self) -> list[list[Layer]]:
        """The layers of each block, without those outside the blocks."""
        return [self.by_block[index] for index in range(self.depth)]

    @property
    def block_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.block is not None]

    @property
    def predicts_tokens(self) -> bool:
        return self.task == Task.TEXT

    def map(self, change: Callable[[Layer], Layer]) -> "ModelStructure":
        return replace(self, layers=tuple(map(change, self.layers)))

    def kind(self, layer: Layer) -> str:
        """Returns the layer's name without its block's prefix. All routed experts get the name of their module."""
        return layer.name if layer.block is None else self.local_name(layer.expert_group or layer.name)


def _has_stacked_weights(module: nn.Module) -> bool:
    return any(
        parameter.ndim == 3 and re.search("proj|^w[123]$", name)
        for name, parameter in module.named_parameters(recurse=False)
    )


def is_other_sense(name: str) -> bool:
    return bool(_OTHER_SENSES.search(name))


def is_tower(name: str) -> bool:
    """Tells whether a module is for images or sound, or projects those into the language model."""
    return bool(_TOWERS.search(name))


def context_length(text_config: object) -> int | None:
    length = getattr(text_config, "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None  # some configs say -1 for no limit


def head_counts(text_config: object) -> list[int | None]:
    """Returns the numbers of query heads and of key-value heads."""
    counts = (getattr(text_config, key, None) for key in ("num_attention_heads", "num_key_value_heads"))
    # Some models give a list with a count for each block. That yields None.
    return [count if isinstance(count, int) else None for count in counts]


def find_block_lists(model: PreTrainedModel) -> list[str]:
    """Names the model's lists of blocks. The largest one outside the vision and audio towers comes first."""
    sizes = {
        name: (not is_other_sense(name), sum(tensor.numel() for tensor in (*module.parameters(), *module.buffers())))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and all(list(block.children()) for block in module)
        and any(is_dense(part) or hasattr(part, "in_features") or hasattr(part, "qweight") for part in module.modules())
    }
    if all(map(is_other_sense, sizes)):
        raise MixqError(
            f"Found no decoder blocks in {type(model).__name__}. hf-mixq needs an nn.ModuleList of blocks that hold "
            "linear layers and pass one hidden state along."
        )
    outermost = (name for name in sizes if not any(name.startswith(f"{other}.") for other in sizes))
    return sorted(outermost, key=sizes.__getitem__, reverse=True)


def outline(model: PreTrainedModel, needs_head: bool = True) -> ModelStructure:
    """Returns a structure without layers, which is enough to run a model, quantized or not."""
    names = {module: name for name, module in model.named_modules()}
    task = task_of(model) if needs_head else Task.TEXT
    lists = tuple(find_block_lists(model))
    embedding = names[model.get_input_embeddings()]
    head = names.get(model.get_output_embeddings(), "")
    depth = len(list(model.get_submodule(lists[0]).children()))
    tied = f"{head}.weight" in model.all_tied_weights_keys
    return ModelStructure(lists[0], depth, (), embedding, head, tied, tuple(names.values())[1:], lists, task)


def find_structure(model: PreTrainedModel) -> ModelStructure:
    """Returns the structure with its layers: the embedding, those of the blocks, and the head unless it is tied."""
    structure = outline(model)
    layers = []
    embedding = model.get_submodule(structure.embedding)
    if isinstance(embedding, nn.Embedding):
        table = as_layer(structure.embedding, embedding, None, "embedding")
        has_parts = any(embedding.children())  # such as a norm, which a packed embedding would drop
        layers.append(replace(table, float_reason="it does more than look rows up") if has_parts else table)
    for index, block in enumerate(model.get_submodule(structure.block_list).children()):
        layers += _layers(block, structure.block_name(index), index)
    head = model.get_submodule(structure.head)
    if is_dense(head) and not structure.tied:
        layers.append(as_layer(structure.head, head, None, "lm_head"))
    if not structure.predicts_tokens and is_encoder(model.config):
        layers = [replace(layer, special_case=SpecialCase.ENCODER) for layer in layers]
    return replace(structure, layers=tuple(layers))


def _with_layers(structure: ModelStructure, model: nn.Module, names: Iterable[str], role: str) -> ModelStructure:
    """Adds layers outside the blocks, taken to be stored in the same float type as the others."""
    size = structure.layers[0].float_size
    added = (replace(as_layer(name, model.get_submodule(name), None, role), float_size=size) for name in names)
    return replace(structure, layers=(*structure.layers, *added))


def with_all_tables(structure: ModelStructure, model: nn.Module) -> ModelStructure:
    """Adds the per-layer embeddings of Gemma 3n and 4."""
    names = (name for name in structure.modules if name.endswith(".embed_tokens_per_layer"))
    return _with_layers(structure, model, names, "embedding")


def block_tables(structure: ModelStructure, model: nn.Module) -> dict[str, Any]:
    """Finds the tables of n-grams that Qwen4-Exp has inside a block. One may hold a quarter of the model's weights."""
    return {name: model.get_submodule(name) for name in structure.modules if is_block_table(name)}


def is_block_table(name: str) -> bool:
    return name.removesuffix(".weight").endswith(".ngram_embedding")


def with_towers(structure: ModelStructure, model: nn.Module) -> ModelStructure:
    """Adds the linear layers of the towers' blocks. Tower layers outside the blocks are small, and stay float."""
    lists = tuple(f"{name}." for name in structure.block_lists if is_tower(name))
    names = (name for name, module in model.named_modules() if name.startswith(lists) and type(module) is nn.Linear)
    return _with_layers(structure, model, names, TOWER)


def untied(structure: ModelStructure, model: nn.Module) -> ModelStructure:
    """Adds the head as a layer of its own. The model's parameter stays shared until packed modules replace it."""
    return replace(_with_layers(structure, model, [structure.head], "lm_head"), tied=False)


def _layers(module: nn.Module, name: str, index: int) -> Iterator[Layer]:
    has_matrix = getattr(own_parameters(module).get("weight"), "ndim", 0) == 2
    if has_matrix and (isinstance(module, nn.Linear) or is_dense(module) or role_of(name) == "router"):
        yield as_layer(name, module, index)
    layout = layout_of(module) if name.endswith(".experts") else None
    if layout:
        yield from layout.layers(name, module, index)
    elif _has_stacked_weights(module):
        raise MixqError(
            f"{name} ({type(module).__name__}) holds experts in a layout that hf-mixq can't pack. It needs an "
            "`experts` module that holds gate_up_proj or up_proj, down_proj, and at most their biases."
        )
    else:
        for part, child in module.named_children():
            yield from _layers(child, f"{name}.{part}", index)
