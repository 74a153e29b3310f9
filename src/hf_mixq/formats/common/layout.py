"""From a model and its layers' schemes to the config that makes every loader find them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel

from hf_mixq.stages.allocation.units import Rules
from hf_mixq.quant.layer import Layer
from hf_mixq.quant.scheme import FLOAT, Scheme
from hf_mixq.core.task import Task
from hf_mixq.formats import FORMATS
from hf_mixq.formats.common.format import Format, ModelFacts
from hf_mixq.formats.common.mtp import find_mtp
from hf_mixq.formats.common.runtimes import MLX, RUNTIMES
from hf_mixq.hf.model.auto import opens_both_ways, other_class
from hf_mixq.hf.model.key_mapping import KeyMapping
from hf_mixq.formats.common.limits import expert_names
from hf_mixq.hf.model.structure import ModelStructure, find_structure
from hf_mixq.hf.sources.origin import Origin


def format_for(
    model: PreTrainedModel,
    structure: ModelStructure,
    names: KeyMapping,
    rules: Rules,
    chosen: Mapping[Layer, Scheme],
    origin: Origin,
) -> Format:
    """Transformers looks layers up by their loaded names, vLLM by their stored ones, so both are listed."""
    stacks = [structure.block_list]
    for layer in chosen:
        stored, number = names.stored_name(layer), f".{layer.block}."
        if layer.block is not None and number in stored:
            stacks.append(stored.partition(number)[0])
    schemes = {
        name: scheme
        for layer, scheme in chosen.items()
        if layer.block is not None or not scheme.is_float
        for name in (layer.name, names.stored_name(layer))
    }
    if rules.runtime.formats[0] in RUNTIMES["transformers"].formats:
        stacks, schemes = with_other_class(model, structure, origin.config, stacks, schemes)
    stacks = list(dict.fromkeys(stacks))
    if rules.runtime.name == MLX:  # its one loader goes by the stored names
        schemes = {names.stored_name(layer): scheme for layer, scheme in chosen.items()}
    for tensor in names.unloaded:
        if len(tensor.shape) == 2 and tensor.key.startswith(tuple(stacks)) and tensor.key.endswith(".weight"):
            schemes[tensor.key.removesuffix(".weight")] = FLOAT
    format = FORMATS[rules.runtime.formats[0]].build(schemes, stacks, rules.runtime, rules.tensor_parallel)
    if structure.task != Task.TEXT:
        format = type(format)({**format.fields, "hf_mixq": {**format.provenance, "task": structure.task.value}})
    stored_types = Counter(found[0].dtype for found in names.direct.values() if found[0].dtype.is_floating_point)
    dtype = max(stored_types, key=stored_types.__getitem__, default=model.dtype)
    kind = origin.config.get("model_type") or model.config.model_type
    format = format.for_model(ModelFacts(kind, dtype, expert_names(model, structure) or {}))
    format = format.without_prefix(structure.block_list, f"{model.base_model_prefix}.")
    keys = [tensor.key for found in (names.unloaded, *names.direct.values()) for tensor in found]
    return format.keeping_float(find_mtp(keys, schemes, len(model.get_submodule(structure.block_list))))


def with_other_class(
    model: PreTrainedModel,
    structure: ModelStructure,
    stored_config: Mapping[str, Any],
    stacks: Sequence[str],
    schemes: Mapping[str, Scheme],
) -> tuple[list[str], dict[str, Scheme]]:
    """Adds the names that a multimodal model's layers have in its other class: the whole, or the language model.

    Transformers gives random weights to a layer whose loaded name the config doesn't list.
    """
    if not opens_both_ways(stored_config) or not (other := other_class(model, stored_config)):
        return list(stacks), dict(schemes)
    ours, theirs = (stack.rpartition(".")[0] + "." for stack in (structure.block_list, find_structure(other).stack))
    loaded = {layer.name for layer in structure.layers if layer.name.startswith(ours)}
    renamed = {theirs + name.removeprefix(ours): scheme for name, scheme in schemes.items() if name in loaded}
    return [*stacks, theirs + structure.block_list.removeprefix(ours)], {**schemes, **renamed}


def record_ties(model: PreTrainedModel, structure: ModelStructure) -> None:
    """Transformers unties a head that is stored unlike the embedding. Other loaders go by the config."""
    if structure.tied or f"{structure.head}.weight" in (model._tied_weights_keys or ()):
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False) != structure.tied:
                config.tie_word_embeddings = structure.tied
