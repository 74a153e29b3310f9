"""Weights that are worked out each time that they are used, through the hook with which accelerate offloads."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor, device, nn

from hf_mixq.hf.model.offload import read_tensor


class _Weights(Mapping[str, Tensor]):
    def __init__(self, name: str, read: Callable[[], Tensor], others: Mapping[str, Tensor]) -> None:
        self._name, self._read, self._others = name, read, others

    def __getitem__(self, name: str) -> Tensor:
        return self._read() if name == self._name else self._others[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys((self._name, *self._others)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def reader(module: nn.Module, name: str) -> Callable[[], Tensor]:
    """What gives the parameter as it is now, even after `supply` has replaced it."""
    if not getattr(module, name).is_meta:
        tensor = read_tensor(module, name)
        return lambda: tensor
    weights = getattr(module, "_hf_hook").weights_map  # noqa: B009
    return lambda: weights[name]


def supply(module: nn.Module, name: str, read: Callable[[], Tensor], computes_on: device) -> None:
    """A parameter that is in memory takes the values at once. One on the meta device reads them at each use."""
    old = module.get_parameter(name)
    if not old.is_meta:
        setattr(module, name, nn.Parameter(read().to(old).contiguous(), old.requires_grad))
        return
    hook: Any = getattr(module, "_hf_hook", None)
    if not getattr(hook, "offload", False):
        held = {key: one.detach() for key, one in module.named_parameters(recurse=False) if not one.is_meta}
        hook = AlignDevicesHook(computes_on, offload=True, io_same_device=True, weights_map=held)
        add_hook_to_module(module, hook)
    dtype = old.dtype
    hook.weights_map = _Weights(name, lambda: read().to(dtype), hook.weights_map)
