"""Recognizes dense modules, which compute a plain matrix product, and makes them without allocating weights."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_mixq.hf.internals import hollow_copy, own_parameters
from hf_mixq.quant import Layer

_TRIED: dict[tuple[object, ...], bool] = {}


def is_dense(module: nn.Module) -> bool:
    """Tells whether the module is a plain matrix product, so that a packed layer would compute the same."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear) or [*module.children(), *module.buffers()]:
        return False
    if not own_parameters(module).keys() <= {"weight", "bias"} or module.weight.ndim != 2:
        return False
    settings = [
        (name, value) for name, value in vars(module).items() if isinstance(value, int | float | str) and name[0] != "_"
    ]
    key = (type(module), module.weight.shape, module.bias is None, *settings)
    if key not in _TRIED:
        _TRIED[key] = _multiplies_only(module)
    return _TRIED[key]


@torch.no_grad()
def _multiplies_only(module: nn.Linear) -> bool:
    """Tells whether a subclass of `nn.Linear` computes only the usual product.

    The test runs on made-up weights, so it works before the module's own weights are loaded.
    """
    twin = hollow_copy(module)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    rows, columns = module.weight.shape
    weight = noise(rows, 1) * noise(1, columns)
    bias = None if module.bias is None else noise(rows)
    own_parameters(twin).update(weight=weight, bias=bias)
    # The three inputs differ widely in magnitude, so that any clamp in the module changes at least one output.
    inputs = noise(1, 3, columns) * torch.tensor([[0.01], [1], [1000]], device="cpu")
    try:
        outputs = twin(inputs)
        expected = nn.functional.linear(inputs, weight, bias)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # it wants other arguments or shapes
        return False
    if not isinstance(outputs, Tensor) or outputs.shape != expected.shape:
        return False
    return bool(((outputs - expected).norm(dim=-1) <= 1e-4 * expected.norm(dim=-1)).all())


def as_layer(name: str, module: nn.Module, block: int | None, role: str | None = None) -> Layer:
    layer = Layer.named(name, *weight_shape(module), block, module.get_parameter("weight").element_size())
    layer = replace(layer, role=role or layer.role)
    if type(module) is nn.Linear or not isinstance(module, nn.Linear):
        return layer
    kind = type(module).__name__
    if is_dense(module):
        return replace(layer, subclass=kind)
    return replace(layer, float_reason=f"{kind} computes more than a matrix product")


def weight_shape(module: nn.Module) -> tuple[int, int]:
    """Returns (outputs, inputs), also for a Conv1D, which stores its weight transposed."""
    rows, columns = module.get_parameter("weight").shape
    return (columns, rows) if isinstance(module, Conv1D) else (rows, columns)


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = object.__new__(nn.Linear)
    nn.Module.__init__(layer)  # skips allocating and initializing a weight that would be thrown away
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
    return layer
