"""Lists the tensors of a quantized model, under the names that Transformers loads them by.

They come from a packed model's modules, or from a float model together with a run's rounded layers on disk.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_mixq.hf.model.experts import layout_of
from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.nn.kv_cache import SCALES
from hf_mixq.hf.nn.qlinear import PackedMatrix
from hf_mixq.quant import QuantizedLayer
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.utils import LazyTensor


@dataclass(frozen=True)
class ModelTensors:
    floats: dict[str, LazyTensor] = field(default_factory=dict)
    layers: dict[str, QuantizedLayer] = field(default_factory=dict)
    tied: set[str] = field(default_factory=set)  # keys of `floats` that are tied copies of other weights


def of_packed_model(model: PreTrainedModel) -> ModelTensors:
    tensors = ModelTensors(tied=set(model.all_tied_weights_keys))
    for key, tensor in _state(model).items():
        owner, _, part = key.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(module, PackedMatrix) and part in module.part_names:
            known = tensors.layers[owner].parts if owner in tensors.layers else {}
            tensors.layers[owner] = QuantizedLayer(module.scheme, module.packing, {**known, part: tensor})
        else:
            tensors.floats[key] = tensor
    return tensors


def of_rounded_model(model: PreTrainedModel, structure: ModelStructure, parts: Iterable[Rounded]) -> ModelTensors:
    """Lists the float model's tensors, with the packed layers and other changes in `parts` put in their place.

    The result is what `of_packed_model` would give once the `parts` were installed, but the model stays float.
    """
    tensors = ModelTensors(_state(model), tied=set(model.all_tied_weights_keys))
    fused = dict.fromkeys(layer.expert_group for layer in structure.layers if layer.fused_in and layer.expert_group)
    for name in fused:
        experts = model.get_submodule(name)
        for key in experts.state_dict():
            del tensors.floats[f"{name}.{key}"]
        tensors.floats.update(_unfused(experts, name))
    for rounded in parts:
        for key, vector in rounded.vectors.items():
            tensors.floats[key] = _lazy(vector.to(tensors.floats[key].dtype))
        for name, scales in rounded.caches.items():
            tensors.floats.update(
                {f"{name}.{key}": _lazy(scale) for key, scale in zip(SCALES, scales.split(1), strict=True)}
            )
        for name, packed in rounded.layers.items():
            del tensors.floats[f"{name}.weight"]
            stored = {key: _lazy(part) for key, part in packed.parts.items()}
            tensors.layers[name] = QuantizedLayer(packed.scheme, packed.packing, stored)
    head = f"{structure.head}.weight"
    if not structure.tied:
        tensors.tied.discard(head)
    elif structure.embedding in tensors.layers:  # the head reads the packed embedding
        tensors.floats.pop(head, None)
    return tensors


def _lazy(tensor: Tensor) -> LazyTensor:
    return LazyTensor(tuple(tensor.shape), tensor.dtype, tensor.detach)


def _state(model: nn.Module) -> dict[str, LazyTensor]:
    state = {}
    for key, tensor in model.state_dict().items():
        state[key] = _lazy(tensor)
        if tensor.is_meta:  # it is offloaded
            owner, _, part = key.rpartition(".")
            state[key] = replace(state[key], read=partial(read_tensor, model.get_submodule(owner), part))
    return state


def _unfused(experts: nn.Module, name: str) -> Iterator[tuple[str, LazyTensor]]:
    """Yields a tensor for each projection of each expert, as checkpoints store them.

    In the model, the module `experts` holds all experts together in fused tensors.
    """
    layout = layout_of(experts)
    assert layout is not None

    def split() -> nn.Module:
        grouped = layout.split(experts, partial(read_tensor, experts))
        assert grouped is not None
        return grouped

    def read(key: str, expert: int) -> Tensor:
        return _last_split(split).get_parameter(key)[expert].detach()

    outline = layout.split(experts, experts.get_parameter)
    assert outline is not None
    for expert in range(outline.num_experts):
        for key, tensor in outline.named_parameters():
            yield (
                f"{name}.{expert}.{key}",
                LazyTensor(tuple(tensor.shape[1:]), tensor.dtype, partial(read, key, expert)),
            )


@lru_cache(maxsize=1)  # a block's experts are written one after another, and an offloaded block is slow to read
def _last_split(split: Callable[[], nn.Module]) -> nn.Module:
    return split()
