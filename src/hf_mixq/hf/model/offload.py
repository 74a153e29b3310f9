"""Reads and replaces a module's weights, wherever they are: on a device, offloaded, or shared between processes."""

import itertools
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import PrefixedDataset
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.quantizers.quantizers_utils import get_module_from_name

from hf_mixq.hf.internals import drop_hook_wrapper, offload_hook
from hf_mixq.utils import ProcessGroup, StoredTensor, scratch_path
from hf_mixq.utils.devices import accelerator
from hf_mixq.utils.shards import save_tensors

_LEAST_SHARED_BYTES = 1 << 20
_MOST_WHOLE_BYTES = 64 << 20
_REMEMBERED: ContextVar[dict[tuple[nn.Module, str], Tensor] | None] = ContextVar("remembered", default=None)


def read_tensor(root: nn.Module, key: str) -> Tensor:
    """Reads a parameter or buffer, such as "weight" or "mlp.up_proj.weight", from wherever accelerate keeps it."""
    module, name = get_module_from_name(root, key)
    tensor: Tensor = getattr(module, name)
    weights = getattr(offload_hook(module), "weights_map", None)
    if not tensor.is_meta or weights is None:
        return tensor.detach()
    remembered = _REMEMBERED.get()
    if remembered is None:
        return weights[name]
    if (module, name) not in remembered:
        remembered[module, name] = weights[name]
    return remembered[module, name]


@contextmanager
def reading_once() -> Iterator[None]:
    """Within the `with`, `read_tensor` keeps each offloaded tensor that it has read."""
    token = _REMEMBERED.set({})
    try:
        yield
    finally:
        _REMEMBERED.reset(token)


@dataclass(frozen=True)
class StoredExperts:
    """Reads a fused parameter of experts, whose files have a tensor for each expert and projection."""

    whole: Callable[[], Tensor]
    parts: Sequence[Sequence[StoredTensor]]  # by projection, in the order in which they are fused, and then by expert

    def __call__(self) -> Tensor:
        return self.whole()


def stored_experts(root: nn.Module, key: str) -> StoredExperts | None:
    """Returns what a parameter was last supplied from, if that can be read an expert at a time."""
    module, name = get_module_from_name(root, key)
    weights = getattr(offload_hook(module), "weights_map", None) if getattr(module, name).is_meta else None
    while isinstance(weights, _SuppliedWeights) and weights.name != name:
        weights = weights.stored
    return weights.read if isinstance(weights, _SuppliedWeights) and isinstance(weights.read, StoredExperts) else None


def _large_experts(root: nn.Module, key: str) -> StoredExperts | None:
    stored = stored_experts(root, key)
    return stored if stored and root.get_parameter(key).nbytes > _MOST_WHOLE_BYTES else None


def read_for(device: torch.device, module: nn.Module, name: str) -> Tensor:
    """Does what `read_tensor` does, but joins many experts on `device`, which saves two copies on the host."""
    stored = _large_experts(module, name)
    if stored is None:
        return read_tensor(module, name)
    fused = torch.empty_like(module.get_parameter(name), device=device)
    for projection, tensors in zip(fused.chunk(len(stored.parts), 1), stored.parts, strict=True):
        for matrix, tensor in zip(projection, tensors, strict=True):
            matrix.copy_(tensor.read_to(device))
    return fused


def read_pieces(model: nn.Module, key: str) -> Iterator[Tensor]:
    """Yields all values of a parameter: an expert at a time if it is large and stored so, and otherwise whole."""
    stored = _large_experts(model, key)
    if stored is None:
        yield read_tensor(model, key)
        return
    device = compute_device(get_module_from_name(model, key)[0])
    dtype = model.get_parameter(key).dtype
    for tensor in itertools.chain(*stored.parts):
        yield tensor.read_to(device).to(dtype)


def is_offloaded(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters())


def home_device(module: nn.Module) -> torch.device:
    """Returns where a module's packed weights belong: with its float ones, or on the CPU if those are offloaded."""
    tensor = next(itertools.chain(module.parameters(), module.buffers()), None)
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
    """Puts `new` in a module's place and lets go of the old weights, also those that accelerate holds on the CPU."""
    old = model.get_submodule(name)
    hook = offload_hook(old)
    model.set_submodule(name, new.train(old.training))
    if hook is None:
        return
    if not getattr(hook, "offload", False):
        add_hook_to_module(new, hook)
    weights = getattr(hook, "weights_map", None)
    while isinstance(weights, _SuppliedWeights):
        weights = weights.stored
    if isinstance(weights, PrefixedDataset):
        for key, _ in old.named_parameters():
            getattr(weights.dataset, "state_dict", {}).pop(weights.prefix + key, None)
    drop_hook_wrapper(old)


@dataclass(frozen=True)
class _SuppliedWeights(Mapping[str, Tensor]):
    """Stands in for accelerate's map of a module's offloaded weights, and gets one of them from a function instead."""

    stored: Mapping[str, Tensor]
    name: str
    read: Callable[[], Tensor]
    dtype: torch.dtype

    def __getitem__(self, name: str) -> Tensor:
        return self.read().to(self.dtype) if name == self.name else self.stored[name]

    def __iter__(self) -> Iterator[str]:
        return iter({self.name, *self.stored})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def reader(root: nn.Module, key: str) -> Callable[[], Tensor]:
    """Returns a function that gives the parameter's present values, even after `supply` has replaced it."""
    module, name = get_module_from_name(root, key)
    parameter = module.get_parameter(name)
    if not parameter.is_meta:
        return parameter.detach
    weights = offload_hook(module).weights_map
    return lambda: weights[name]


def supply(root: nn.Module, key: str, read: Callable[[], Tensor], computes_on: torch.device | None = None) -> None:
    """Gives a parameter the values of `read`: at once if it is in memory, or at each use if on the meta device."""
    module, name = get_module_from_name(root, key)
    old = module.get_parameter(name)
    if not old.is_meta:
        setattr(module, name, nn.Parameter(read().to(old).contiguous(), old.requires_grad))
        return
    hook = offload_hook(module)
    if not getattr(hook, "offload", False):
        parameters = module.named_parameters(recurse=False)
        in_memory = {own: tensor.detach() for own, tensor in parameters if not tensor.is_meta}
        device = computes_on or compute_device(module)
        hook = AlignDevicesHook(device, offload=True, io_same_device=True, weights_map=in_memory)
        add_hook_to_module(module, hook)
    # A new map is made, since a function from `reader` may still read the present one.
    hook.weights_map = _SuppliedWeights(hook.weights_map, name, read, old.dtype)


def write_parameter(root: nn.Module, key: str, values: Tensor) -> None:
    """Replaces a parameter without overwriting the old tensor, which may be mapped from the source's file."""
    kept = values.detach().clone()
    supply(root, key, kept.detach)


def share_host_weights(model: nn.Module, folder: Path, group: ProcessGroup) -> None:
    """Replaces each process's private copies of large weights with memory maps of one shared file.

    Such copies arise where loading converts a weight, as when it fuses experts. The other weights are mapped from the
    source's files already. The shared file is deleted once it is mapped. A process keeps its own copy of a weight whose
    values differ from the file's.
    """
    if group.size == 1:
        return
    copies = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.is_cpu and weight.nbytes >= _LEAST_SHARED_BYTES and weight.untyped_storage().resizable()
    }
    machines = group.gather((socket.gethostname(), list(copies)))
    first = machines.index(machines[group.rank])
    if len(set(map(str, machines))) == group.size:
        return
    with scratch_path(folder, folder) as scratch:
        path = group.gather(scratch)[first]
        if group.rank == first:
            save_tensors(path, {name: weight.detach() for name, weight in copies.items()})
        group.gather(None)
        for name, mapped in load_file(path).items() if path.exists() else ():
            if torch.equal(mapped, copies[name]):
                copies[name].data = mapped
        group.gather(None)
