"""A pretend accelerator. Its tensors compute on the CPU, and it refuses what CUDA or MPS would.

Registering it changes torch for good, so only a process of its own may import this.
"""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

NAME, CAPACITY = "pretend", 80 << 30
aten = torch.ops.aten
_COPIES = {aten.copy_, aten._to_copy, aten.to}
_TAKES_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.lift_fresh}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Refused(BaseException):
    """No Exception, so that no fallback in the code under test can swallow it."""


@dataclass
class Ledger:
    launches: Counter = field(default_factory=Counter)  # by line of hf-mixq
    waits: Counter = field(default_factory=Counter)
    operations: set = field(default_factory=set)
    held: dict = field(default_factory=dict)  # bytes by storage
    live: int = 0
    peak: int = 0

    def hold(self, storage):
        if id(storage) not in self.held:
            self.held[id(storage)] = storage.nbytes()
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._let_go, id(storage))

    def _let_go(self, key):
        self.live -= self.held.pop(key)

    def reset(self):
        self.launches.clear()
        self.waits.clear()
        self.peak = self.live


LEDGER = Ledger()


def _line():
    frame = sys._getframe(1)
    while frame and "/hf_mixq/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/hf_mixq/')[2]}:{frame.f_lineno}" if frame else "elsewhere"


class PretendTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, index=None, requires_grad=False):
        if index is None:  # accelerate calls a parameter's own class to make another parameter
            return torch.nn.Parameter(host, requires_grad)
        if host.dtype == torch.float64:
            raise Refused(f"float64 on the device, at {_line()}")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=torch.device(NAME, index)
        )
        tensor.host = host
        LEDGER.hold(host.untyped_storage())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["host"], self.device.index

    @staticmethod
    def __tensor_unflatten__(parts, index, *_):
        return PretendTensor(parts["host"], index)

    def __repr__(self):
        return f"PretendTensor({self.host!r})"

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        LEDGER.waits[_line()] += 1
        return self.host.tolist()


def _mapped(change, value):
    """As torch's tree_map does for an operation's arguments, in a fraction of the time."""
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_mapped(change, item) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _on_host(value):
    return value.host if isinstance(value, PretendTensor) else value


def _require_one_device(operation, args, tensors):
    if operation.overloadpacket in _TAKES_HOST_INDICES:
        tensors = [one for one in tensors if not (one.is_cpu and any(one is index for index in args[1]))]
    written = args[0] if args and operation._schema.is_mutable else None
    if len({one.device for one in tensors if not (one.is_cpu and one.ndim == 0 and one is not written)}) > 1:
        raise Refused(f"{operation} mixes devices, at {_line()}")


def _waits(operation, args):
    if operation.overloadpacket in _TAKES_HOST_INDICES:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_WAITING_TAGS.intersection(operation.tags)) or operation.overloadpacket is aten._linalg_check_errors


def _dispatch(operation, args, kwargs):
    tensors = []
    plain_args, plain_kwargs = _mapped(lambda one: tensors.append(one) or _on_host(one), (args, kwargs))
    devices = [one.device for one in tensors if isinstance(one, PretendTensor)]
    asked = None if kwargs.get("device") is None else torch.device(kwargs["device"])
    if not devices and (asked is None or asked.type != NAME):
        return operation(*args, **kwargs)
    if operation.overloadpacket in _COPIES:
        target = asked or args[0].device
        LEDGER.waits[_line()] += target.type == "cpu"
    else:
        target = asked or devices[0]
        _require_one_device(operation, args, tensors)
        LEDGER.waits[_line()] += _waits(operation, args)
    if not operation.is_view and operation.overloadpacket not in _FREE:
        LEDGER.launches[_line()] += 1
        LEDGER.operations.add(operation.name())
    if operation.overloadpacket is aten.histc:  # CUDA counts integers, and the CPU only floats
        return PretendTensor(operation(plain_args[0].float(), *plain_args[1:]).to(args[0].dtype), target.index or 0)
    result = operation(*plain_args, **plain_kwargs | ({"device": "cpu"} if asked and asked.type == NAME else {}))
    if target.type != NAME:
        return result
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, args, kwargs, args[0])
    written = {id(_on_host(one)): one for one in tensors if operation._schema.is_mutable}

    def on_device(value):
        return written[id(value)] if id(value) in written else PretendTensor(value, target.index or 0)

    return _mapped(on_device, result)


class _Factories(TorchDispatchMode):
    """Sees the calls that have no tensor of ours among their arguments."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def _empty(shape, stride=None, dtype=None, **_):
    host = torch.empty(shape, dtype=dtype) if stride is None else torch.empty_strided(shape, stride, dtype=dtype)
    return PretendTensor(host, 0)


def _copy(source, destination, non_blocking=False):
    _on_host(destination).copy_(_on_host(source))
    return destination


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
# `torch.tensor(data, device=...)` reaches the backend without passing any dispatch mode.
_KERNELS = torch.library.Library("aten", "IMPL", "PrivateUse1")
for _name, _kernel in {"empty.memory_format": _empty, "empty_strided": _empty, "_copy_from": _copy}.items():
    _KERNELS.impl(_name, _kernel)
vars(torch.accelerator).update(
    empty_cache=lambda: None,
    synchronize=lambda *_: None,
    device_count=lambda: 1,
    get_memory_info=lambda *_: (CAPACITY - LEDGER.live, CAPACITY),
    memory_reserved=lambda *_: LEDGER.live,
    memory_allocated=lambda *_: LEDGER.live,
    max_memory_allocated=lambda *_: LEDGER.peak,
    reset_peak_memory_stats=lambda *_: setattr(LEDGER, "peak", LEDGER.live),
)


@contextmanager
def running():
    with torch.autograd.set_multithreading_enabled(False), _Factories():
        yield torch.device(NAME, 0)
