"""Plain modules: recognizing them, and making them without allocating weights."""

import copy

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_BLANK = nn.Module()


def is_dense(module: nn.Module) -> bool:
    # Subclasses add behaviour that a packed layer would lose, and the loaders don't replace them either.
    return type(module) in (nn.Linear, Conv1D)


def weight_shape(module: nn.Module) -> tuple[int, int]:
    """Outputs and inputs."""
    rows, columns = module.get_parameter("weight").shape
    return (columns, rows) if isinstance(module, Conv1D) else (rows, columns)


def hollow_copy(module: nn.Module) -> nn.Module:
    """The module's class and settings, without its tensors, children or hooks."""
    twin = object.__new__(type(module))
    wrappers = ("forward", "_old_forward", "_hf_hook", "to", "cuda", "_compiled_call_impl")
    vars(twin).update({key: value for key, value in vars(module).items() if key not in wrappers})
    vars(twin).update({key: copy.copy(value) for key, value in vars(_BLANK).items()})
    twin.training = False
    return twin


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = object.__new__(nn.Linear)
    nn.Module.__init__(layer)  # skips allocating and initializing a weight that would be thrown away
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
    return layer
