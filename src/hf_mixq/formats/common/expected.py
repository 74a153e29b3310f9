"""Compares a checkpoint's tensors with those that Transformers expects from its config."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from hf_mixq.hf.internals import conversions_of, optional_keys
from hf_mixq.hf.model.auto import auto_class, empty_model, read_config
from hf_mixq.hf.model.key_mapping import is_pooler, renamer
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.sources.origin import text_section
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.quant import Layer, expert_part, portable_name
from hf_mixq.spec import MixqError, first_line

if TYPE_CHECKING:
    from hf_mixq.formats.common.safetensors_checkpoint import SafetensorsCheckpoint


class Unsupported(MixqError):
    """Transformers knows the architecture, but hf-mixq can't analyse its structure, and so can't check its files."""


@dataclass(frozen=True)
class Expected:
    layers: dict[str, Layer]  # the matrices that can be packed, by portable name
    tied: bool
    faults: list[str]  # the tensors that the files lack, or hold in a wrong shape, each as "tensor: why"
    unused: set[str]  # tensors that the files have and the model lacks
    # Tensors that are stored in the form that Transformers converts them to as it loads, and not in the form that the
    # architecture's original checkpoints have.
    rearranged: list[str]
    loaded: Callable[[str], str]  # the loaded name of a stored tensor
    model: PreTrainedModel  # without weights

    def layer(self, stored_layer: str) -> Layer | None:
        renamed = self.layers.get(portable_name(self.loaded(f"{stored_layer}.weight")))
        return renamed or self.layers.get(portable_name(stored_layer))


def _architecture(checkpoint: "SafetensorsCheckpoint") -> PreTrainedModel | None:
    fields = checkpoint.config
    where = checkpoint.folder / CONFIG
    kind = fields.get("model_type")
    if not isinstance(kind, str):
        raise MixqError(f'{where} has no "model_type". Copy or download it again.')
    generates = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if not (generates or (kind in CONFIG_MAPPING and "task" in checkpoint.format.provenance)):
        if kind in CONFIG_MAPPING and not fields.get("auto_map"):
            raise Unsupported(f"a {kind} model is no causal language model")
        return None
    # Loading an encoder-decoder model as its decoder alone switches the config's flag off, but leaves its class name.
    is_whole = "ForConditionalGeneration" in str(fields.get("architectures"))
    if fields.get("is_encoder_decoder") or (is_whole and getattr(CONFIG_MAPPING[kind], "is_encoder_decoder", False)):
        raise Unsupported(f"a {kind} model is an encoder-decoder model")
    depth = text_section(fields, where).get("num_hidden_layers")
    if isinstance(depth, int) and depth > len(checkpoint.tensors):  # building that many blocks could take hours
        raise MixqError(f"{where} names {depth} blocks, but the weight files hold {len(checkpoint.tensors)} tensors.")
    try:
        config = read_config(checkpoint.folder)
        loader = auto_class(config)
        config.quantization_config = None
        return empty_model(config, loader=loader)
    except Exception as error:  # each architecture fails in its own way on a value that makes no sense
        if isinstance(error, ImportError) or fields.get("auto_map"):
            return None  # it needs code that isn't here, which is no fault of the files
        cause = first_line(error.__cause__ or error)
        raise MixqError(f"{where} describes no model that Transformers can build: {cause:.200}") from error


def expect(checkpoint: "SafetensorsCheckpoint") -> Expected | None:
    """Compares the files' tensors with the model that the config describes. Returns None if Transformers lacks it."""
    floats = checkpoint.model.floats
    packed = checkpoint.model.layers
    keys = [*floats, *(f"{name}.weight" for name in packed)]
    model = _architecture(checkpoint)
    if model is None:
        return None
    try:
        structure = checkpoint.format.limited(find_structure(model), model)
    except MixqError as error:
        raise Unsupported(str(error).rstrip(".")) from error
    state = model.state_dict()
    convert = cache(renamer(model))
    rename = cache(renamer(model, converts=False))

    def loaded(key: str) -> str:
        return (rename if expert_part(key.rpartition(".")[0]) else convert)(key)[0]

    portable = {key: portable_name(loaded(key)) for key in keys}
    present = set(portable.values())
    fused = {layer.fused_in for layer in structure.layers}
    wanted = [key for key in state if key.removesuffix("_bias") not in fused]
    for layer in structure.layers:
        if layer.fused_in and portable_name(layer.fused_in) not in present:
            wanted.append(layer.name)
            if f"{layer.fused_in}_bias" in state:
                wanted.append(f"{layer.name}.bias")
    spare = {*filter(is_pooler, state), *model.all_tied_weights_keys, *optional_keys(model)[1]}
    if any(portable_name(copy) in present for copy in model.all_tied_weights_keys):
        spare |= {key for key in model.all_tied_weights_keys.values() if structure.head not in packed}
    conversions = conversions_of(model)
    faults = []
    # One stored tensor may be split into several at loading; then only the first of them shows up by name.
    if not any(len(step.target_patterns) > 1 for step in conversions):
        missing = (key for key in wanted if portable_name(key) not in present and key not in spare)
        faults = [f"{key}: it is missing from the weight files" for key in missing]
    known = set(map(portable_name, (*state, *wanted)))
    unused = {key for key in keys if portable[key] not in known}
    layers = {portable_name(layer.name): layer for layer in structure.layers}
    for key, tensor in floats.items():
        name, is_converted = convert(key)
        matrix = layers.get(portable[key])
        if matrix and matrix.expert:
            shape = [matrix.rows, matrix.columns]
        elif name in state and not is_converted:
            shape = list(state[name].shape)
        else:
            continue
        if list(tensor.shape) != shape:
            faults.append(f"{key}: it is {list(tensor.shape)}, but config.json makes it {shape}")
    converters = (step for step in conversions if isinstance(step, WeightConverter))
    results = [pattern for step in converters for pattern in step.target_patterns if "experts" not in pattern]
    rearranged = [
        key
        for key in keys
        if not convert(key)[1] and ".experts." not in key and any(result in loaded(key) for result in results)
    ]
    return Expected(layers, structure.tied, faults, unused, rearranged, loaded, model)
