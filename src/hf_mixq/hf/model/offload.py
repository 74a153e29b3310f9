"""Finds where accelerate stores a module's weights and where it runs the module. Reads and replaces those weights."""

from collections.abc import Callable, Iterator, Mapping

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import PrefixedDataset
from torch import Tensor, nn

from hf_mixq.hf.internals import drop_hook_wrapper, offload_hook
from hf_mixq.utils.devices import accelerator


def read_tensor(module: nn.Module, name: str) -> Tensor:
    """Reads a parameter or buffer of the module itself, from wherever accelerate keeps it."""
    tensor: Tensor = getattr(module, name)
    weights = getattr(offload_hook(module), "weights_map", None)
    return weights[name] if tensor.is_meta and weights is not None else tensor.detach()


def write_parameter(module: nn.Module, name: str, values: Tensor) -> None:
    """Replaces a parameter without overwriting the old tensor, which may be mapped from the source's file."""
    old = module.get_parameter(name)
    if old.is_meta:
        weights = offload_hook(module).weights_map
        getattr(weights.dataset, "state_dict", weights.dataset)[weights.prefix + name] = values.to(old.dtype, copy=True)
    else:
        setattr(module, name, nn.Parameter(values.to(old, copy=True), requires_grad=old.requires_grad))


def is_offloaded(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters())


def home_device(module: nn.Module) -> torch.device:
    """Returns where a module's packed weights belong: with its float ones, or on the CPU if those are offloaded."""
    tensor = next(module.parameters(), next(module.buffers(), None))
    return torch.device("cpu") if tensor is None or tensor.is_meta else tensor.device


def compute_device(module: nn.Module) -> torch.device:
    """Returns the device to compute a module on.

    In order of preference: the accelerator that holds its weights, the one that accelerate runs it on, the current CUDA
    GPU, or the CPU.
    """
    home = home_device(module)
    if home.type != "cpu":
        return home
    for part in module.modules():
        chosen = getattr(offload_hook(part), "execution_device", None)
        if chosen not in (None, "disk"):
            device = accelerator(chosen) if isinstance(chosen, int) else torch.device(str(chosen))
            if device.type != "cpu":
                # This turns "cuda" into, say, "cuda:0", so that it compares equal to a tensor's device.
                return torch.empty(0, device=device).device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else home


def is_out_of_memory(error: BaseException) -> bool:
    said = str(error).lower()
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in said or "allocate memory" in said
    )


def replace_module(model: nn.Module, name: str, new: nn.Module) -> None:
    """Put `new` in a module's place and let go of the old weights, also those that accelerate holds on the CPU."""
    old = model.get_submodule(name)
    hook = offload_hook(old)
    if hook is not None and not getattr(hook, "offload", False):
        add_hook_to_module(new, hook)
    model.set_submodule(name, new.train(old.training))
    weights = getattr(hook, "weights_map", None)
    if isinstance(weights, PrefixedDataset):
        for key, _ in old.named_parameters():
            getattr(weights.dataset, "state_dict", {}).pop(weights.prefix + key, None)
    if hook is not None:
        drop_hook_wrapper(old)


class _Weights(Mapping[str, Tensor]):
    def __init__(self, name: str, read: Callable[[], Tensor], others: Mapping[str, Tensor]) -> None:
        self._name = name
        self._read = read
        self._others = others

    def __getitem__(self, name: str) -> Tensor:
        return self._read() if name == self._name else self._others[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys((self._name, *self._others)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def reader(module: nn.Module, name: str) -> Callable[[], Tensor]:
    """Returns a function that gives the parameter's present values, even after `supply` has replaced it."""
    if not getattr(module, name).is_meta:
        tensor = read_tensor(module, name)
        return lambda: tensor
    weights = offload_hook(module).weights_map
    return lambda: weights[name]


def supply(module: nn.Module, name: str, read: Callable[[], Tensor], computes_on: torch.device) -> None:
    """Gives a parameter the values of `read`: at once if it is in memory, or at each use if on the meta device."""
    old = module.get_parameter(name)
    if not old.is_meta:
        setattr(module, name, nn.Parameter(read().to(old).contiguous(), old.requires_grad))
        return
    hook = offload_hook(module)
    if not getattr(hook, "offload", False):
        in_memory = {
            key: tensor.detach() for key, tensor in module.named_parameters(recurse=False) if not tensor.is_meta
        }
        hook = AlignDevicesHook(computes_on, offload=True, io_same_device=True, weights_map=in_memory)
        add_hook_to_module(module, hook)
    dtype = old.dtype
    hook.weights_map = _Weights(name, lambda: read().to(dtype), hook.weights_map)


def read_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the parameters one at a time, from wherever they are offloaded to."""
    for key in dict(model.named_parameters()):
        owner, _, name = key.rpartition(".")
        yield key, read_tensor(model.get_submodule(owner), name)
