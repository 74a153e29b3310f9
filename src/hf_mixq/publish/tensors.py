"""Lists the tensors of a quantized model, under the names that Transformers loads them by.

They come from a packed model's modules, or from a float model together with a run's rounded layers on disk.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_mixq.hf.model.experts import layout_of
from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.nn.kv_cache import SCALES
from hf_mixq.hf.nn.moe import GroupedExperts
from hf_mixq.hf.nn.qlinear import PackedMatrix
from hf_mixq.quant import QuantizedLayer
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.utils import LazyTensor


@dataclass(frozen=True)
class ModelTensors:
    floats: dict[str, LazyTensor]
    layers: dict[str, QuantizedLayer]
    tied: set[str]  # keys of `floats` that are tied copies of other weights


def of_packed_model(model: PreTrainedModel) -> ModelTensors:
    floats = {}
    layers: dict[str, QuantizedLayer] = {}
    for key, tensor in _state(model).items():
        owner, _, part = key.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(module, PackedMatrix) and part in module.part_names:
            known = layers[owner].parts if owner in layers else {}
            layers[owner] = QuantizedLayer(module.scheme, module.packing, {**known, part: tensor})
        else:
            floats[key] = tensor
    return ModelTensors(floats, layers, set(model.all_tied_weights_keys))


def of_rounded_model(model: PreTrainedModel, structure: ModelStructure, parts: Iterable[Rounded]) -> ModelTensors:
    """Lists the float model's tensors, with the packed layers and other changes in `parts` put in their place.

    The result is what `of_packed_model` would give once the `parts` were installed, but the model stays float.
    """
    floats = _with_experts_apart(model, structure)
    layers = {}
    for rounded in parts:
        for key, vector in rounded.vectors.items():
            floats[key] = _lazy(vector.to(floats[key].dtype))
        for name, scales in rounded.caches.items():
            for key, scale in zip(SCALES, scales.split(1), strict=True):
                floats[f"{name}.{key}"] = _lazy(scale)
        for name, packed in rounded.layers.items():
            del floats[f"{name}.weight"]
            stored = {key: _lazy(part) for key, part in packed.parts.items()}
            layers[name] = QuantizedLayer(packed.scheme, packed.packing, stored)
    head = f"{structure.head}.weight"
    tied = set(model.all_tied_weights_keys)
    if not structure.tied:
        tied.discard(head)
    elif structure.embedding in layers:  # the head reads the packed embedding
        floats.pop(head, None)
    return ModelTensors(floats, layers, tied)


def _lazy(tensor: Tensor) -> LazyTensor:
    return LazyTensor(tuple(tensor.shape), tensor.dtype, tensor.detach)


def _state(model: nn.Module) -> dict[str, LazyTensor]:
    state = {}
    for key, tensor in model.state_dict().items():
        state[key] = _lazy(tensor)
        if tensor.is_meta:  # it is offloaded
            state[key] = replace(state[key], read=partial(read_tensor, model, key))
    return state


def _with_experts_apart(model: nn.Module, structure: ModelStructure) -> dict[str, LazyTensor]:
    """Lists the model's tensors. Fused experts get a tensor for each projection of each expert, as in checkpoints."""

    @lru_cache(maxsize=1)  # a block's experts are written one after another, and an offloaded block is slow to read
    def grouped(experts: nn.Module) -> GroupedExperts:
        return _split(experts, partial(read_tensor, experts))

    def read(experts: nn.Module, key: str, index: int) -> Tensor:
        return grouped(experts).get_parameter(key)[index].detach()

    floats = _state(model)
    fused = dict.fromkeys(layer.expert_group for layer in structure.layers if layer.fused_in and layer.expert_group)
    for name in fused:
        experts = model.get_submodule(name)
        for key in experts.state_dict():
            del floats[f"{name}.{key}"]
        outline = _split(experts, experts.get_parameter)
        for index in range(outline.num_experts):
            for key, stack in outline.named_parameters():
                reader = partial(read, experts, key, index)
                floats[f"{name}.{index}.{key}"] = LazyTensor(tuple(stack.shape[1:]), stack.dtype, reader)
    return floats


def _split(experts: nn.Module, read: Callable[[str], Tensor]) -> GroupedExperts:
    layout = layout_of(experts)
    grouped = layout.split(experts, read) if layout else None
    assert grouped is not None
    return grouped
