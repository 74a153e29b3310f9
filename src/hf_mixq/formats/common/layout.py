"""A model's layers under every name that a loader may know them by. A format builds its config from this."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_mixq.hf.model.auto import opens_both_ways, other_class
from hf_mixq.hf.model.key_mapping import KeyMapping, renamer
from hf_mixq.hf.model.structure import ModelStructure, find_block_lists, is_tower
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.origin import Origin, text_section
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.quant import FLOAT, MIXTRAL_PROJECTIONS, Layer, Runtime, Scheme

_BY_NAME = r"(.*\.)?mtp(_\w+)?\."  # as in mtp.layers.0, model.mtp_layers.0 and model.mtp_block.0
FORMAT_VERSION = 1


@dataclass(frozen=True)
class MtpBlocks:
    """A checkpoint's blocks for multi-token prediction, which stay float.

    Transformers doesn't load them, but vLLM does for speculative decoding. It looks their layers up under names of its
    own, so a config must call whole blocks float, and not just the stored names.
    """

    patterns: tuple[str, ...] = ()  # regexes that match the start of vLLM's names for the MTP layers
    blocks: tuple[str, ...] = ()  # the MTP blocks that have a block list of their own, such as mtp.layers.0

    def namesakes(self, names: Iterable[str]) -> Iterator[str]:
        """Yields the MTP layers whose names end in one of `names`, as mtp.layers.0.mlp ends in layers.0.mlp."""
        for name in names:
            for owner, mark, block in (path.rpartition("mtp.") for path in self.blocks):
                if mark and name.startswith(f"{block}."):
                    yield from (mark + name, owner + mark + name)


class _Part(NamedTuple):
    """Names a direct child of a block, such as ("model.layers", 3, "self_attn")."""

    block_list: str
    block: int
    name: str


def _parts(names: Iterable[str]) -> set[_Part]:
    matches = (re.match(r"(.*?)\.(\d+)\.(\w+)", name) for name in names)
    return {_Part(match[1], int(match[2]), match[3]) for match in matches if match}


def _either(choices: Iterable[str] | Iterable[int]) -> str:
    return f"({'|'.join(map(str, sorted(choices)))})"


def is_mtp(name: str, depth: object) -> bool:
    number = re.search(r"\.layers\.(\d+)\.", name)
    return bool(
        re.match(_BY_NAME, name)
        or (number and isinstance(depth, int) and int(number[1]) >= depth and not is_tower(name))
    )


def find_mtp(tensors: Iterable[str], schemes: Mapping[str, Scheme], depth: object) -> MtpBlocks:
    """Finds the MTP blocks by the stored tensors' names. `depth` is the model's number of blocks, if it is known."""
    packed = [name for name, scheme in schemes.items() if not (scheme.is_float or is_tower(name))]
    stored = _parts(tensors)
    quantized = _parts(packed)
    block_lists = {part.block_list for part in quantized}
    end = depth if isinstance(depth, int) else max((part.block + 1 for part in quantized), default=0)
    apart = {part for part in stored if re.match(_BY_NAME, f"{part.block_list}.")}
    appended = {part for part in stored if part.block_list in block_lists and part.block >= end}
    if not (apart or appended):
        return MtpBlocks()
    # However MTP blocks are stored, most of vLLM's models number them on from the model's last block.
    numbers = {part.block for part in appended} | {end + part.block for part in apart}
    patterns = [_BY_NAME, rf"(.*\.)?layers\.{_either(numbers)}\."]
    # vLLM's other models number MTP blocks from 0 again. Then only the modules that no ordinary block has, such as
    # eh_proj, can be told apart by name.
    usual = {part.name for part in quantized | (stored - apart - appended)}
    if unusual := {part.name for part in apart | appended} - usual:
        patterns.append(rf"(.*\.)?layers\.\d+\.{_either(unusual)}(\.|$)")
    # Another tool's checkpoint may have packed MTP layers, so a pattern that matches a packed layer is dropped.
    kept = tuple(pattern for pattern in patterns if not any(map(re.compile(pattern).match, packed)))
    return MtpBlocks(kept, tuple(sorted({f"{part.block_list}.{part.block}" for part in apart if _BY_NAME in kept})))


@dataclass(frozen=True)
class ModelLayout:
    name: str
    runtime: Runtime
    tensor_parallel: int
    layers: Mapping[Layer, Scheme]  # as Transformers loads them
    stored_names: Mapping[str, str]  # each layer's name in the files, by its loaded name
    schemes: Mapping[str, Scheme]  # every matrix of the blocks, and any other packed one, under each of its names
    block_lists: Sequence[str]  # under each of their names, the loaded one first
    mtp: MtpBlocks
    model_type: str  # of the config.json that is saved
    dtype: torch.dtype  # of the float tensors that are saved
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


def layout_for(
    model: PreTrainedModel,
    structure: ModelStructure,
    names: KeyMapping,
    origin: Origin,
    runtime: Runtime,
    tensor_parallel: int,
    layers: Mapping[Layer, Scheme],
) -> ModelLayout:
    """Builds a layout that lists each layer under both its name in the loaded model and its name in the files.

    Transformers looks a layer up by the first name, and vLLM by the second.
    """
    stored = {layer.name: names.stored_name(layer) for layer in layers}
    numbered = ((stored[layer.name], f".{layer.block}.") for layer in layers)
    lists = [structure.block_list, *(name.partition(number)[0] for name, number in numbered if number in name)]
    listed = {layer.name: scheme for layer, scheme in layers.items() if layer.block is not None or not scheme.is_float}
    schemes = {name: scheme for loaded, scheme in listed.items() for name in (loaded, stored[loaded])}
    # A multimodal checkpoint can be loaded as a whole or as its language model alone, with different layer names. Both
    # sets of names are listed, since a layer that the config omits gets random weights.
    other = other_class(model, origin.config) if opens_both_ways(origin.config) else None
    if other:
        ours, theirs = (path.rpartition(".")[0] + "." for path in (structure.block_list, find_block_lists(other)[0]))
        lists.append(theirs + structure.block_list.removeprefix(ours))
        schemes |= {
            theirs + name.removeprefix(ours): scheme for name, scheme in listed.items() if name.startswith(ours)
        }
    lists = list(dict.fromkeys(lists))
    for tensor in names.unloaded:
        if len(tensor.shape) == 2 and tensor.key.startswith(tuple(lists)) and tensor.key.endswith(".weight"):
            schemes[tensor.key.removesuffix(".weight")] = FLOAT
    types = Counter(sources[0].dtype for sources in names.direct.values() if sources[0].dtype.is_floating_point)
    dtype = max(types, key=types.__getitem__, default=model.dtype)
    kind = origin.config.get("model_type") or model.config.model_type
    keys = [tensor.key for sources in (names.unloaded, *names.direct.values()) for tensor in sources]
    return ModelLayout(
        origin.name, runtime, tensor_parallel, layers, stored, schemes, lists, find_mtp(keys, schemes, structure.depth),
        kind, dtype, f"{model.base_model_prefix}.", structure.task, expert_names(model, structure) or {},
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


def unknown_layout(
    origin: Origin,
    runtime: Runtime,
    tensor_parallel: int,
    block_lists: Sequence[str],
    packed: Mapping[str, Scheme],
    shapes: Mapping[str, tuple[int, ...]],
) -> ModelLayout:
    """Builds a layout from the stored tensors alone. A model with custom code loads them under the same names."""
    matrices = {key.removesuffix(".weight"): shape for key, shape in shapes.items() if len(shape) == 2}
    schemes = {name: FLOAT for name in matrices if name.startswith(tuple(block_lists))} | dict(packed)
    layers = {Layer.named(name, matrices[name][0], matrices[name][1], None): scheme for name, scheme in schemes.items()}
    mtp = find_mtp(shapes, schemes, text_section(origin.config, CONFIG).get("num_hidden_layers"))
    stored = {name: name for name in schemes}
    kind = origin.config["model_type"]
    return ModelLayout(
        origin.name, runtime, tensor_parallel, layers, stored, schemes, block_lists, mtp, kind, torch.float16
    )
