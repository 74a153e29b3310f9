"""Linear layers and embeddings whose weights stay packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_mixq.hf.internals import Convertible
from hf_mixq.hf.nn import cpu_kernel
from hf_mixq.hf.nn.dequantize import dequantized
from hf_mixq.quant import WORD, Packed, QTensor
from hf_mixq.spec import MixqError

# Weights are unpacked this many at a time, since a whole unpacked lm_head might not fit in the memory left free.
_WEIGHTS_AT_ONCE = 1 << 26
_FACTS = ("shape", "size", "ndim", "dim", "numel", "dtype", "is_floating_point", "device", "is_meta", "requires_grad")


class PackedMatrix(Convertible):
    """Holds a checkpoint's tensors for one matrix as buffers.

    If `shared`, they belong to another module, as a tied head's belong to the embedding, and stay out of `state_dict`.
    """

    def __init__(self, layer: Packed, shared: bool = False) -> None:
        nn.Module.__init__(self)
        self.scheme = layer.scheme
        self.packing = layer.packing
        self.part_names = layer.packing.parts
        self.rows, self.columns = layer.size
        for name in self.part_names:
            self.register_buffer(name, layer.parts[name], persistent=not shared)

    def parts(self, device: torch.device | None = None) -> dict[str, Tensor]:
        return {name: getattr(self, name).to(device) for name in self.part_names}

    def packed(self, device: torch.device) -> Packed:
        return Packed(self.parts(device), self.scheme, self.packing)

    @property
    def home(self) -> torch.device:
        return self.get_buffer(self.part_names[0]).device

    def matrix(self, device: torch.device | None = None) -> QTensor:
        return self.packing.unpack(self.parts(device), self.scheme)

    @contextmanager
    def converting(self) -> Iterator[None]:
        # `model.to(dtype)` would round the scales. They are viewed as integers meanwhile, which `to` only moves.
        scales = {name: part.dtype for name in self.part_names if (part := getattr(self, name)).is_floating_point()}
        for name, dtype in scales.items():
            setattr(self, name, getattr(self, name).view(torch.int16 if dtype.itemsize == 2 else torch.int32))
        try:
            yield
        finally:
            for name, dtype in scales.items():
                setattr(self, name, getattr(self, name).view(dtype))

    def extra_repr(self) -> str:
        return f"{self.rows}×{self.columns}, {self.scheme}"


class _AbsentWeight(Tensor):
    """Stands in for a packed layer's `weight`, and tells only facts such as its shape and device.

    With dequantized values in its place, an adapter would be merged into a temporary copy and silently lost.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(func, "__self__", func), "__name__", "") not in _FACTS:
            raise MixqError(
                "A packed layer's `weight` has no values. To merge an adapter or to use DoRA, load the model, call "
                "dequantize(), and then put the adapter on it."
            )
        return super().__torch_function__(func, types, args, kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"packed weight of shape {list(self.shape)}"


class _Product(torch.autograd.Function):
    """Unpacks the weights once more for the backward pass, where autograd would keep a float copy of every layer."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: "PackedLinear") -> Tensor:
        context.layer = layer
        outputs = [F.linear(inputs, weight) for _, weight in layer.unpacked(inputs)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        gradient = gradients[0].float() if gradients[0].is_cpu else gradients[0]
        return reduce(Tensor.add_, (gradient[:, rows] @ part for rows, part in context.layer.unpacked(gradient))), None


class PackedLinear(PackedMatrix, nn.Linear):
    """A linear layer whose weights stay packed.

    On its first call on a CPU, it rearranges its codes into the int4 kernel's layout, if that kernel supports them. The
    checkpoint's layout is rebuilt when the layer is saved or moved.

    It is an `nn.Linear` so that PEFT puts adapters on it, but its `weight` has no values.
    """

    quantization_enabled = True  # whether activations are quantized; compressed-tensors uses this name

    def __init__(self, layer: Packed, bias: Tensor | None, shared: bool = False) -> None:
        super().__init__(layer, shared)
        self.in_features = self.columns
        self.out_features = self.rows
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))
        self._cpu: cpu_kernel.CpuWeight | None = None
        self.register_load_state_dict_pre_hook(PackedLinear._leave_cpu_layout)
        self.register_state_dict_post_hook(PackedLinear._with_stored_codes)

    def parts(self, device: torch.device | None = None) -> dict[str, Tensor]:
        return self.packing.pack(self.matrix(device)) if self._cpu else super().parts(device)

    def matrix(self, device: torch.device | None = None) -> QTensor:
        return self._cpu.matrix().to(device or "cpu") if self._cpu else super().matrix(device)

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, self.columns)
        if self.scheme.inputs and self.quantization_enabled:
            flat = self.scheme.inputs.round(flat, self.input_scale if self.scheme.has_input_scale else None)
        if self._cpu is None and flat.is_cpu and cpu_kernel.supports(self.scheme, self.rows):
            self._enter_cpu_layout()
        if self._cpu and flat.is_cpu and not flat.requires_grad:
            outputs = self._cpu.multiply(flat)
        else:  # half-precision matmuls crawl on most CPUs
            outputs = _Product.apply(flat.float() if flat.is_cpu else flat, self)
        outputs = outputs.to(inputs.dtype).view(*inputs.shape[:-1], self.rows)
        return outputs if self.bias is None else outputs + self.bias.to(outputs)

    def unpacked(self, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields the float weights, a slice of rows at a time."""
        if self._cpu:
            yield slice(None), self.matrix(like.device).dequantize().to(like.dtype)
            return
        packed = self.packed(like.device)
        step = max(_WEIGHTS_AT_ONCE // self.columns // WORD, 1) * WORD
        for start in range(0, self.rows, step):
            stop = min(start + step, self.rows)
            yield slice(start, stop), dequantized(packed, like.dtype, range(start, stop))

    def __getattr__(self, name: str) -> Any:
        if name != "weight":
            return super().__getattr__(name)
        return torch.empty((), device=self.home).expand(self.rows, self.columns).as_subclass(_AbsentWeight)

    @torch.inference_mode(False)
    def _enter_cpu_layout(self) -> None:
        self._cpu = cpu_kernel.CpuWeight.of(self.matrix())
        # The kernel's bytes take the place of the codes' buffer, so that counts of the model's memory stay right.
        setattr(self, self.part_names[0], self._cpu.nibbles)
        self.scales = self._cpu.scales

    def _leave_cpu_layout(self, *_: object) -> None:
        if self._cpu:
            setattr(self, self.part_names[0], self.parts()[self.part_names[0]])
            self._cpu = None

    def converting(self) -> Any:
        self._leave_cpu_layout()
        return super().converting()

    def _with_stored_codes(self, state: dict[str, Any], prefix: str, _: object) -> None:
        codes = self.part_names[0]
        if self._cpu and prefix + codes in state:
            state[prefix + codes] = self.parts()[codes]


class PackedEmbedding(PackedMatrix):
    """Looks rows up without unpacking the table."""

    def __init__(self, layer: Packed, multiplier: float, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self.num_embeddings = self.rows
        self.embedding_dim = self.columns
        self.multiplier = multiplier
        # Being a float buffer, this follows `model.to(dtype)`, and so tells the type that outputs should have.
        self.register_buffer("dtype_marker", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.packing.unpack(self.parts(), self.scheme, ids.flatten().to(self.home)).dequantize()
        rows = rows.to(ids.device, self.get_buffer("dtype_marker").dtype).reshape(*ids.shape, self.columns)
        return rows if self.multiplier == 1 else rows * torch.tensor(self.multiplier, dtype=rows.dtype)

    @property
    def weight(self) -> Tensor:
        """The unpacked table, for model code that reads it directly."""
        return self.matrix().dequantize().to(self.get_buffer("dtype_marker").dtype)
