"""Learns from one forward pass of the real model what names can't tell: how each layer is used."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from hf_mixq.hf.internals import watching_weight
from hf_mixq.hf.model.hidden_states import first_output, watch_input
from hf_mixq.hf.model.offload import home_device
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.model.tasks import output_of
from hf_mixq.quant import Layer
from hf_mixq.quant.scheme import FP16_STEP

_PROBE_TOKENS = 24
_CHOOSING = ("topk", "kthvalue", "argmax", "argmin", "argsort", "sort", "max", "min")
_PRODUCTS = ("linear", "addmm", "matmul", "bmm", "mm", "einsum", "_grouped_mm", "grouped_mm")
_HALF = (torch.float16, torch.bfloat16)
_MOST_UNDERFLOW = 0.01  # the most noise that too-coarse fp16 scales may add, relative to a layer's output


@dataclass
class Observation:
    logits: Tensor = field(default_factory=lambda: torch.empty(0))
    entering: dict[int, Tensor] = field(default_factory=dict)  # by block index: the hidden state that goes in
    leaving: dict[int, Tensor] = field(default_factory=dict)
    called: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)  # layers whose `weight` another module asked for
    routers: set[str] = field(default_factory=set)
    underflowing: set[str] = field(default_factory=set)
    # For each layer, the first layer of the same parent module that read the same input.
    first_readers: dict[str, str] = field(default_factory=dict)


def probe_ids(vocabulary: int, most: int | None = None, count: int = _PROBE_TOKENS) -> Tensor:
    """Returns made-up token ids, as [1, tokens].

    By default there are too many for the int4 CPU kernel, which works in bf16, so packed layers multiply exactly.
    """
    return (torch.arange(min(count, most or count))[None] * 7 + 11) % vocabulary


def observe(model: PreTrainedModel, structure: ModelStructure, ids: Tensor) -> Observation:
    flow = _DataFlow()
    seen = Observation(routers=flow.routers)
    names = {layer.name for layer in structure.layers if not layer.fused_in} | ({structure.head} - {""})

    def enter(index: int, hidden: Tensor) -> None:
        seen.entering[index] = hidden.to("cpu", copy=True)

    def leave(index: int, _: nn.Module, __: object, output: Any) -> None:
        hidden = first_output(output)
        if isinstance(hidden, Tensor):
            seen.leaving[index] = hidden.to("cpu", copy=True)
        flow.origins.clear()

    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for name in names:
            undo.enter_context(_watched(model.get_submodule(name), name, seen, flow))
        for index, block in enumerate(model.get_submodule(structure.block_list).children()):
            undo.enter_context(watch_input(block, partial(enter, index)))
            undo.enter_context(block.register_forward_hook(partial(leave, index)))
        device = home_device(model.get_input_embeddings())
        with flow:
            logits = output_of(model.eval()(input_ids=ids.to(device), use_cache=False))
    seen.logits = logits.float().cpu()
    return seen


def as_observed(structure: ModelStructure, seen: Observation) -> ModelStructure:
    """Marks the routers, the layers that must stay float, and the layers that share an input."""
    readers = Counter(seen.first_readers.values())

    def learned(layer: Layer) -> Layer:
        uses = {layer.name, structure.head} if structure.tied and layer.name == structure.embedding else {layer.name}
        is_table = layer.role == "embedding"  # a packed embedding still has a `weight`, so the model may read it
        if layer.name in seen.routers and layer.block is not None:
            return replace(layer, role="router")
        reasons = {
            "the model reads its weight directly": (uses - {layer.name} if is_table else uses) & seen.read,
            "text never passes through it": not (layer.expert_group or is_table or layer.name in seen.called),
            "its weights are too small for fp16 scales": uses & seen.underflowing,
        }
        first = seen.first_readers.get(layer.name, "")
        return replace(
            layer,
            float_reason=layer.float_reason or next(filter(reasons.get, reasons), None),
            first_reader=first if readers[first] > 1 and not layer.expert_group else None,
        )

    return structure.map(learned)


@contextmanager
def _watched(module: nn.Module, name: str, seen: Observation, flow: "_DataFlow") -> Iterator[None]:
    is_running = False

    def before(_: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal is_running
        is_running = True
        seen.called.add(name)
        if args and isinstance(args[0], Tensor):
            by_parent = flow.readers.setdefault(args[0], {})
            seen.first_readers[name] = by_parent.setdefault(name.rpartition(".")[0], name)

    def after(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        nonlocal is_running
        is_running = False
        if isinstance(output, Tensor):
            if args and args[0].is_floating_point() and _underflows(args[0], output):
                seen.underflowing.add(name)
            flow.origins[output] = {name}

    with (
        module.register_forward_pre_hook(before, prepend=True),
        module.register_forward_hook(after),
        watching_weight(module, lambda: None if is_running else seen.read.add(name)),
    ):
        yield


def _underflows(inputs: Tensor, outputs: Tensor) -> bool:
    """Tells whether even the finest grid that fp16 scales allow would add noticeable noise to the outputs."""
    noise = FP16_STEP * float(inputs.float().norm()) * math.sqrt(outputs.shape[-1] / 12)
    return 0 < _MOST_UNDERFLOW * float(outputs.float().norm()) < noise


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)


class _DataFlow(TorchFunctionMode):
    """Follows tensors through a forward pass to find the routers.

    A layer is a router if its output decides a choice, such as a top-k, without first passing another weight matrix.
    """

    def __init__(self) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary()  # by float tensor: the layers that it was computed from
        self.readers = WeakIdKeyDictionary()  # by input tensor, then by parent module: the first layer that read it
        self._choices = WeakIdKeyDictionary()  # by tensor of chosen indices: the layers that decided them
        self._weights = WeakIdKeyDictionary()  # views and copies of parameters
        self.routers: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        given = list(_tensors([args, list((kwargs or {}).values())]))
        if name in ("linear", "addmm") and given[0].is_cpu and given[0].dtype in _HALF:
            # Half-precision products crawl on most CPUs, and they sum in fp32 anyway.
            wide = [item.float() if isinstance(item, Tensor) else item for item in args]
            result = func(*wide, **kwargs or {}).to(given[0].dtype)
        else:
            result = func(*args, **kwargs or {})
        weights = [tensor for tensor in given if isinstance(tensor, nn.Parameter) or tensor in self._weights]
        origins = set().union(*(self.origins.get(tensor, ()) for tensor in given))
        if name in _PRODUCTS and any(weight.ndim >= 2 for weight in weights):
            origins = set()
        # A topk marks a router at once. Other choices, such as a max or a sort, do so only when their indices are used,
        # since a numerically stable softmax takes a maximum too.
        self.routers.update(*(self._choices.get(tensor, ()) for tensor in given), origins if name == "topk" else ())
        for tensor in given[:1] if name == "__setitem__" else _tensors(result):
            if given and len(weights) == len(given):
                self._weights[tensor] = True
            elif tensor.is_floating_point():
                self.origins[tensor] = origins
            elif name in _CHOOSING:
                self._choices[tensor] = origins
        return result
