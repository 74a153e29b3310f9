"""A model's layers under every name that a loader may know them by. A format builds its config from this."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_mixq.formats.common.mtp import MtpBlocks, find_mtp
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.auto import opens_both_ways, other_class
from hf_mixq.hf.model.key_mapping import KeyMapping, renamer
from hf_mixq.hf.model.structure import ModelStructure, find_block_lists
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.origin import text_section
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.quant import FLOAT, MIXTRAL_PROJECTIONS, Layer, QuantizedModel, Runtime, Scheme

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Blueprint:
    """Describes a model by its shapes and names alone, so `model` needs no weights."""

    model: PreTrainedModel
    structure: ModelStructure
    names: KeyMapping
    config: Mapping[str, Any]  # the source's config.json, or empty if that is not at hand
    # Gives the path of one of the source's files, if it has that file. Only a dry run sets this.
    find_file: Callable[[str], str | None] = field(default=lambda _: None, kw_only=True)

    @staticmethod
    def of(opened: FloatModel) -> "Blueprint":
        return Blueprint(opened.runner.model, opened.structure, opened.names, opened.source.origin.config)

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def model_type(self) -> str:
        """Returns the type that the saved config.json has, even if only the source's language model was loaded."""
        return self.config.get("model_type") or self.model.config.model_type


@dataclass(frozen=True)
class ModelLayout:
    runtime: Runtime
    tensor_parallel: int
    layers: Mapping[Layer, Scheme]  # as Transformers loads them
    stored_names: Mapping[str, str]  # each layer's name in the files, by its loaded name
    schemes: Mapping[str, Scheme]  # every matrix of the blocks, and any other packed one, under each of its names
    block_lists: Sequence[str]  # under each of their names, the loaded one first
    mtp: MtpBlocks
    model_type: str  # of the config.json that is saved
    text_config: Any
    dtype: torch.dtype = torch.float16  # of the float tensors that are saved
    prefix: str = ""  # the base model's prefix, such as "model.", which `AutoModel` leaves out of layers' names
    task: Task = Task.TEXT
    # From our name for an expert's projection to the one that Transformers reads, such as gate_proj to w1.
    expert_names: Mapping[str, str] = field(default_factory=dict)
    rounds_cache: bool = False
    needs_bfloat16: bool = False  # its activations overflow fp16

    @property
    def packed(self) -> dict[str, Scheme]:
        return {name: scheme for name, scheme in self.schemes.items() if not scheme.is_float}

    @property
    def packed_as_stored(self) -> dict[str, Scheme]:
        """Returns the scheme of each packed layer under its stored name alone."""
        return {self.stored_names[layer.name]: scheme for layer, scheme in self.layers.items() if not scheme.is_float}

    @property
    def provenance(self) -> dict[str, Any]:
        facts = {
            "format_version": FORMAT_VERSION,
            "runtime": self.runtime.name,
            "tensor_parallel": self.tensor_parallel,
        }
        if self.needs_bfloat16:
            facts["needs_bfloat16"] = True
        if self.task != Task.TEXT:
            facts["task"] = self.task.value
        return facts


def layout_for(blueprint: Blueprint, runtime: Runtime, ways: int, layers: Mapping[Layer, Scheme]) -> ModelLayout:
    """Builds a layout that lists each layer under both its name in the loaded model and its name in the files.

    Transformers looks a layer up by the first name, and vLLM by the second. `ways` is the tensor-parallel size.
    """
    model = blueprint.model
    structure = blueprint.structure
    names = blueprint.names
    stored = {layer.name: names.stored_name(layer) for layer in layers}
    numbered = ((stored[layer.name], f".{layer.block}.") for layer in layers)
    lists = [structure.block_list, *(name.partition(number)[0] for name, number in numbered if number in name)]
    listed = {layer.name: scheme for layer, scheme in layers.items() if layer.block is not None or not scheme.is_float}
    schemes = {name: scheme for loaded, scheme in listed.items() for name in (loaded, stored[loaded])}
    # A multimodal checkpoint can be loaded as a whole or as its language model alone, with different layer names. Both
    # sets of names are listed, since a layer that the config omits gets random weights.
    other = opens_both_ways(blueprint.config) and other_class(model, blueprint.config)
    if other:
        ours, theirs = (path.rpartition(".")[0] + "." for path in (structure.block_list, find_block_lists(other)[0]))
        lists.append(theirs + structure.block_list.removeprefix(ours))
        schemes |= {
            theirs + name.removeprefix(ours): scheme for name, scheme in listed.items() if name.startswith(ours)
        }
    block_lists = tuple(dict.fromkeys(lists))
    for tensor in names.unloaded:
        if len(tensor.shape) == 2 and tensor.key.startswith(block_lists) and tensor.key.endswith(".weight"):
            schemes[tensor.key.removesuffix(".weight")] = FLOAT
    types = Counter(sources[0].dtype for sources in names.direct.values() if sources[0].dtype.is_floating_point)
    keys = (tensor.key for tensor in chain(names.unloaded, *names.direct.values()))
    return ModelLayout(
        runtime, ways, layers, stored, schemes, block_lists, find_mtp(keys, schemes, structure.depth),
        blueprint.model_type, blueprint.text_config, max(types, key=types.__getitem__, default=model.dtype),
        f"{model.base_model_prefix}.", structure.task, expert_names(model, structure) or {},
    )  # fmt: skip


def expert_names(model: PreTrainedModel, structure: ModelStructure) -> Mapping[str, str] | None:
    """Maps our names for an expert's projections to Transformers' names, where they differ.

    Returns None if Transformers can't load this model's experts from separate tensors.
    """
    layer = next((layer for layer in structure.layers if layer.expert and layer.fused_in), None)
    if layer is None:
        return {}
    rename = renamer(model)
    for names in ({}, MIXTRAL_PROJECTIONS):
        if rename(f"{layer.expert_group}.0.{names.get('down_proj', 'down_proj')}.weight")[1]:
            return names
    return None


def block_lists_of(layers: Iterable[str]) -> tuple[str, ...]:
    """Returns the names of the block lists that hold these layers."""
    matches = (re.match(r"(.+?)\.\d+\.", name) for name in layers)
    return tuple(dict.fromkeys(match[1] for match in matches if match))


def unknown_layout(model: QuantizedModel, runtime: Runtime, ways: int) -> ModelLayout:
    """Builds a layout from the stored tensors alone. A model with custom code loads them under the same names."""
    block_lists = block_lists_of(model.layers)
    layers: dict[Layer, Scheme] = {
        Layer.named(key.removesuffix(".weight"), tensor.shape[0], tensor.shape[1], None): FLOAT
        for key, tensor in model.floats.items()
        if len(tensor.shape) == 2 and key.startswith(block_lists)
    }
    layers |= stored_layers(model)
    schemes = {layer.name: scheme for layer, scheme in layers.items()}
    config = model.config
    mtp = find_mtp(model.tensors, schemes, text_section(config, CONFIG).get("num_hidden_layers"))
    stored = {name: name for name in schemes}
    text_config = SimpleNamespace(**config)
    return ModelLayout(runtime, ways, layers, stored, schemes, block_lists, mtp, config["model_type"], text_config)


def stored_layers(model: QuantizedModel) -> dict[Layer, Scheme]:
    """Describes each packed layer as far as its stored name and shape tell."""
    return {Layer.named(name, *layer.size, None): layer.scheme for name, layer in model.layers.items()}
