"""Makes a weight source of a model in memory.

The model may have been changed since it was loaded, so its folder's tensors are used only where they still match it.
"""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from hf_mixq.hf.internals import conversions_of, original_conversions
from hf_mixq.hf.model.key_mapping import KeyMapping, map_keys
from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.replace import follow_real_ties
from hf_mixq.hf.model.structure import find_block_lists
from hf_mixq.hf.sources.conversion import as_loaded
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.origin import Origin, WeightSource, coding_of, text_section
from hf_mixq.spec import MixqError
from hf_mixq.utils import StoredTensor, TensorInfo


def live_source(model: PreTrainedModel) -> WeightSource:
    _require_plain(model)
    follow_real_ties(model)
    origin = _origin(model)
    digest = _digest(model)
    files = FileSource.find(origin) if origin.folder else None
    try:
        files = files and files.decoded()
    except MixqError:  # the model was dequantized from a quantized checkpoint that we can't read
        files = None
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    is_pruned = text_section(origin.config, origin.name).get("num_hidden_layers", depth) != depth
    tensors = _tensors(model, files.tensors if files else {}, is_pruned)
    if origin.folder and tensors != (files and files.tensors):
        origin = replace(origin, name=f"{origin.name.rpartition('/')[2]}-edited", repo_id=None, revision=None)
    return WeightSource(origin, tensors, files.coding if files else None, digest)


def _require_plain(model: object) -> None:
    if isinstance(model, nn.Module) and any(hasattr(module, "base_layer") for module in model.modules()):
        raise MixqError("The model has an adapter that is not merged. Pass what `merge_and_unload()` returns.")
    if not isinstance(model, PreTrainedModel):
        raise MixqError(
            f"quantize takes a loaded Transformers model, not a {type(model).__name__}. Load one with "
            "AutoModelForCausalLM.from_pretrained, and take any wrapper off it."
        )
    if coding := coding_of(model.config.to_dict(), "The model"):
        raise MixqError(f"The model is loaded as {coding}. Give quantization_config to from_pretrained instead.")


def _origin(model: PreTrainedModel) -> Origin:
    name = model.name_or_path
    nowhere = Origin(model.config.model_type or "model")
    try:
        is_local = os.path.isdir(name)
        file = Path(name, "config.json") if is_local else try_to_load_from_cache(name, "config.json")
    except HFValidationError:  # no name, or a folder that is gone
        return nowhere
    origin = Origin.of(Path(file).absolute().parent) if isinstance(file, str | Path) else nowhere
    kinds = origin.config.get("model_type"), (origin.config.get("text_config") or {}).get("model_type")
    return origin if model.config.model_type in kinds else nowhere


def _read(model: nn.Module, key: str) -> Tensor:
    tensor = read_tensor(model, key)
    if tensor.is_meta:
        raise MixqError(f"{key} has no values: it is on the meta device. Load the model's weights first.")
    return tensor.cpu()


def _digest(model: nn.Module) -> str:
    """Hashes every tensor, and each module's class and scalar settings, since those change its outputs too."""
    digest = hashlib.sha256()
    for name, module in model.named_modules():
        settings = sorted(
            (key, value)
            for key, value in vars(module).items()
            if isinstance(value, int | float) and key != "training" and not key.startswith("_")
        )
        digest.update(repr((name, type(module).__qualname__, settings)).encode())
        for key, _ in (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False)):
            tensor = _read(model, key)
            digest.update(repr((key, tensor.shape, tensor.dtype)).encode())
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _tensors(model: PreTrainedModel, stored: Mapping[str, StoredTensor], is_pruned: bool) -> dict[str, TensorInfo]:
    """Lists the model's tensors by their stored names.

    An entry refers to the tensor in the model's folder if the model still has the same values. Otherwise it describes
    the model's own tensor, in the model's dtype. `is_pruned` says that the model's number of blocks was changed.
    """
    state = model.state_dict()
    names = map_keys(model, stored)
    tensors: dict[str, TensorInfo] = {}
    lost = [tensor.key for tensor in names.unloaded if ".experts." in tensor.key]
    fresh = [key for key in names.absent(model) if ".experts." in key] if lost else []
    if fresh:
        raise MixqError(
            f"{fresh[0]} was not loaded from {lost[0]}, and is random. That happens once auto-round has loaded a "
            "quantized model of this family. Load the float model first, or in a new process."
        )
    for key, (source, *_) in names.direct.items():
        tensor = _read(model, key)
        is_same = stored[source.key].read().to(tensor.dtype).equal(tensor)
        tensors[source.key] = source if is_same else TensorInfo(source.key, tuple(tensor.shape), tensor.dtype)

    ties = model.all_tied_weights_keys
    covered = {*names.direct, *ties, *(original for copy, original in ties.items() if copy in names.direct)}
    others = {key: tensor.to("meta") for key, tensor in state.items() if key not in covered}
    steps = conversions_of(model)
    unchanged = {key for name, sources in names.merged.items() for key in _unchanged(model, steps, name, sources)}
    if unchanged.issuperset(others):
        tensors |= {source.key: source for sources in names.merged.values() for source in sources}
    else:
        with original_conversions():
            reverted = revert_weight_conversion(model, others)
        tensors |= {key: TensorInfo(key, tuple(tensor.shape), tensor.dtype) for key, tensor in reverted.items()}
    # A stored block past the model's last one is kept as an MTP block, unless the user removed it.
    removed = _stored_block_lists(model, names) if is_pruned else ()
    return tensors | {tensor.key: tensor for tensor in names.unloaded if not tensor.key.startswith(removed)}


def _unchanged(model: PreTrainedModel, steps: list[Any], name: str, sources: list[TensorInfo]) -> list[str]:
    """Converts `sources` again as loading did, and returns the names of the results that the model still holds."""
    dtype = model.get_parameter_or_buffer(name).dtype
    try:
        loaded = as_loaded(model, steps, name, sources, lambda source: source.read().to(dtype))
        return [key for key, tensor in loaded.items() if tensor.equal(_read(model, key))]
    except (AttributeError, RuntimeError, ValueError):  # the user has changed the model's config or modules
        return []


def _stored_block_lists(model: PreTrainedModel, names: KeyMapping) -> tuple[str, ...]:
    """Returns how the names of the blocks' tensors start in the checkpoint."""
    first = f"{find_block_lists(model)[0]}.0."
    return tuple(
        sources[0].key.partition(".0.")[0] + "." for key, sources in names.direct.items() if key.startswith(first)
    )
