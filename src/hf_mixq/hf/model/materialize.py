"""Makes working copies of modules: on the compute device, in the compute type, and free of accelerate's hooks.

All measuring and rounding happens on these. The user's model is only read until packed modules go into it,
and the arithmetic is the same wherever its weights are stored.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import get_module_from_name

from hf_mixq.hf.internals import copy_members, own_parameters
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.dense import linear
from hf_mixq.hf.model.experts import ExpertLayout, expert_readers, layout_of, with_routing
from hf_mixq.hf.model.offload import read_for, read_tensor
from hf_mixq.hf.model.structure import is_block_table
from hf_mixq.hf.nn.grouped import GroupedLinear
from hf_mixq.hf.nn.kv_cache import SCALES, has_cache_scales, round_cache
from hf_mixq.hf.nn.moe import GroupedExperts
from hf_mixq.hf.nn.qlinear import PackedEmbedding, PackedLinear
from hf_mixq.hf.nn.streamed import StreamedLinear, placeholder
from hf_mixq.quant import Packed, QTensor, Stack
from hf_mixq.quant.activations import Activations
from hf_mixq.utils.devices import moved

# A tensor that isn't aligned to this many bytes, as one mapped from a file may not be, is copied. BLAS may sum in
# another order at another alignment, which would change the results.
_ALIGNMENT = 64


class Materializer:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, streaming: Mapping[nn.Module, ActivationCache] | None = None
    ) -> None:
        """`streaming` has the modules of experts that are too large to copy whole, each with a store for changes."""
        self.device = device
        self.dtype = dtype
        self._streaming = streaming or {}
        self._tied: dict[int, nn.Parameter] = {}

    def _compute_type(self, dtype: torch.dtype) -> torch.dtype:
        """A tensor that a half-precision model keeps in fp32 needs that precision, so it isn't cast."""
        return self.dtype if dtype in (torch.float16, torch.bfloat16, torch.float64) else dtype

    def tensor(self, module: nn.Module, name: str) -> Tensor:
        if name == "weight" and isinstance(module, StreamedLinear):
            return placeholder(module.weight.shape, self._compute_type(module.weight.dtype), self.device)
        tensor = read_for(self.device, module, name)
        dtype = self._compute_type(tensor.dtype)
        if tensor.itemsize <= dtype.itemsize:  # torch would cast on the host, and then have twice the bytes to move
            tensor = moved(tensor, self.device)
        tensor = tensor.to(self.device, dtype)
        return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor

    def __call__(self, module: nn.Module, special: Mapping[nn.Module, nn.Module] | None = None) -> nn.Module:
        """Returns a working copy of `module`. `special` gives ready-made copies for some of the modules within."""
        if special and module in special:
            return special[module]
        if isinstance(module, PackedLinear):
            bias = None if module.bias is None else self.tensor(module, "bias")
            return PackedLinear(module.packed(self.device), bias)
        if isinstance(module, PackedEmbedding):
            return PackedEmbedding(module.packed(self.device), module.multiplier, self.dtype)
        layout = layout_of(module)
        if layout and module in self._streaming:
            return self._streamed(module, layout)
        if layout:
            return layout.split(module, partial(self.tensor, module))
        if type(module) is Conv1D:
            return linear(self.tensor(module, "weight").T.contiguous(), self.tensor(module, "bias"))

        def parameter(name: str) -> nn.Parameter:
            key = id(getattr(module, name))
            if key not in self._tied:
                self._tied[key] = nn.Parameter(self.tensor(module, name), requires_grad=False)
            return self._tied[key]

        tables = {child for name, child in module.named_children() if is_block_table(f".{name}")}

        def copied(child: nn.Module) -> nn.Module:
            return (
                self.lookup_only(child) if child in tables and isinstance(child, nn.Embedding) else self(child, special)
            )

        twin = copy_members(module, parameter, partial(self.tensor, module), copied)
        if "input_rounding" in vars(twin):
            twin.register_forward_pre_hook(_with_rounded_inputs)
        if has_cache_scales(twin):
            round_cache(twin, *map(twin.get_buffer, SCALES))
        return with_routing(twin)

    def _streamed(self, module: nn.Module, layout: ExpertLayout) -> GroupedExperts:
        def outline(name: str) -> Tensor:
            fused = module.get_parameter(name)
            if name not in layout.projections:
                return self.tensor(module, name)
            return placeholder(fused.shape, self._compute_type(fused.dtype), self.device)

        experts = layout.split(module, outline)
        store = self._streaming[module]
        for projection, readers in expert_readers(module, layout).items():
            plain = getattr(experts, projection)
            streamed = StreamedLinear(plain.weight, plain.bias, readers, lambda tensor: store.put(tensor).get)
            setattr(experts, projection, streamed)
        return experts

    def lookup_only(self, embedding: nn.Embedding) -> nn.Module:
        """Returns a copy of a large embedding that moves only the rows that each call looks up to the device."""
        table = read_tensor(embedding, "weight")
        twin: Any = copy_members(embedding, lambda _: table, partial(self.tensor, embedding), self)
        twin.padding_idx = None

        def forward(ids: Tensor) -> Tensor:
            used, places = ids.unique(return_inverse=True)
            own_parameters(twin)["weight"] = table[used.to(table.device)].to(self.device, self.dtype)
            try:
                return twin.forward(places.to(self.device))
            finally:
                own_parameters(twin)["weight"] = table

        # `forward` refers to `twin`. Set on `twin` itself, it would make a cycle that keeps the working copies alive.
        return with_forward(copy.copy(twin), forward)


def with_forward(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    vars(module)["forward"] = forward
    return module


def set_parameter(root: nn.Module, key: str, values: Tensor) -> None:
    """Replaces a working copy's parameter. The old tensor may be shared with the model, so it isn't overwritten."""
    module, name = get_module_from_name(root, key)
    setattr(module, name, nn.Parameter(values.to(module.get_parameter(name)).contiguous(), requires_grad=False))


def set_trainable(root: nn.Module, key: str, values: Tensor) -> None:
    """Replaces a parameter with a plain tensor, since a new nn.Parameter would cut `values` off from their graph."""
    module, name = get_module_from_name(root, key)
    parameters = own_parameters(module)
    parameters[name] = values.to(parameters[name])


def storable(vector: Tensor) -> Tensor:
    """Rounds to values that bf16, fp16 and fp32 all hold, so that a checkpoint of any float type keeps them."""
    return vector.bfloat16().half().float()


def set_weights(module: nn.Module, stack: Stack, weight: Tensor) -> None:
    if isinstance(module, GroupedLinear):
        module.overwrite(stack.indices, weight)
    else:
        set_parameter(module, "weight", weight)


def set_stack(module: nn.Module, stack: Stack, matrix: QTensor) -> None:
    """Makes a working copy's float module compute what the packed one will."""
    if isinstance(module, StreamedLinear):
        packed = Packed.of(matrix)
        kept = (
            {name: module.keep(part[place]) for name, part in packed.parts.items()}
            for place in range(len(matrix.codes))
        )
        outline = replace(packed, parts={})
        readers = (partial(_unpacked_expert, outline, parts) for parts in kept)
        module.redirect(dict(zip(stack.indices, readers, strict=True)))
    else:
        set_weights(module, stack, matrix.to(module.get_parameter("weight").device).dequantize())
    round_inputs(module, matrix.scheme.inputs, matrix.scheme.input_scale(matrix.params))


def set_packed(module: nn.Module, stack: Stack, packed: Packed) -> None:
    """Does what `set_stack` does. Streamed experts are unpacked from `packed` at each use, so it should be mapped."""
    to_device = partial(Tensor.to, device=module.get_parameter("weight").device)
    if not isinstance(module, StreamedLinear):
        set_stack(module, stack, packed.map(to_device).matrix())
        return
    for place, expert in enumerate(stack.indices):
        parts = {name: part[place].detach for name, part in packed.parts.items()}
        module.redirect({expert: partial(_unpacked_expert, packed, parts)})
    scale = None
    if packed.scheme.has_input_scale:
        scale = packed.scheme.input_scale(packed.map(lambda part: to_device(part[:1])).matrix().params)
    round_inputs(module, packed.scheme.inputs, scale)


def _unpacked_expert(like: Packed, parts: Mapping[str, Callable[[], Tensor]], device: torch.device) -> Tensor:
    return replace(like, parts={name: moved(get(), device) for name, get in parts.items()}).matrix().dequantize()


def round_inputs(module: nn.Module, rule: Activations | None, scale: Tensor | None) -> None:
    """Makes a module round its inputs by `rule`, if there is one.

    A module of experts is passed here once for each of its stacks, always with the same rule. So a later call replaces
    the rounding function, and adds no second hook.
    """
    if rule:
        if "input_rounding" not in vars(module):
            module.register_forward_pre_hook(_with_rounded_inputs)
        vars(module)["input_rounding"] = partial(rule.round, scale=scale)


def _with_rounded_inputs(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return vars(module)["input_rounding"](args[0]), *args[1:]


def unpacked(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Replaces a working copy's packed layers, which would unpack their weights at every call, with float ones."""
    if isinstance(module, PackedLinear):
        # Unpacking takes several times the memory of its result, so a large head is filled in a slice at a time.
        weight = torch.empty(module.rows, module.columns, dtype=dtype, device=module.home)
        for rows, values in module.unpacked(weight):
            weight[rows] = values
        layer = linear(weight, None if module.bias is None else module.bias.to(dtype))
        round_inputs(layer, module.scheme.inputs, module.input_scale if module.scheme.has_input_scale else None)
        return layer
    for name, child in module.named_children():
        module.add_module(name, unpacked(child, dtype))
    return module
