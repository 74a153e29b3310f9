"""Wraps every private name and patch of another library that we rely on. tests/hf/test_internals.py pins each.

A newer Transformers may lack one. Then we do without it, or only the feature that needs it fails.
"""

import copy
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import PreTrainedConfig, PreTrainedModel, conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file

from hf_mixq.spec import MixqError

__all__ = ["tree_flatten", "tree_unflatten"]  # for the state that blocks share, which may nest tensors in any way


def _unavailable(feature: str, way_out: str = "Upgrade hf-mixq, or install an earlier Transformers.") -> MixqError:
    return MixqError(f"With Transformers {transformers.__version__}, hf-mixq can't {feature}. {way_out}")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own dict of parameters.

    Unlike `named_parameters`, it lists those that are None. A plain tensor can be put in it, and keeps its autograd
    history.
    """
    return module._parameters


def copy_members(
    module: nn.Module, parameter: Callable[[str], Any], buffer: Callable[[str], Any], child: Callable[[nn.Module], Any]
) -> nn.Module:
    """Copies a module, with the tensors and children that the callbacks give.

    It reads the private dicts, since no public call lists members that are None or are registered under two names.
    """
    twin = hollow_copy(module)
    for key, original in module._parameters.items():
        twin._parameters[key] = None if original is None else parameter(key)
    for key, tensor in module._buffers.items():
        twin._buffers[key] = None if tensor is None else buffer(key)
    for key, submodule in module._modules.items():
        twin._modules[key] = None if submodule is None else child(submodule)
    twin._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
    return twin


_BLANK = nn.Module()


def hollow_copy(module: nn.Module) -> nn.Module:
    """Copies a module's class and settings, but not its tensors, children or hooks, which `copy.copy` would share."""
    twin = object.__new__(type(module))
    wrappers = ("forward", "_old_forward", "_hf_hook", "to", "cuda", "_compiled_call_impl")
    vars(twin).update({key: value for key, value in vars(module).items() if key not in wrappers})
    vars(twin).update({key: copy.copy(value) for key, value in vars(_BLANK).items()})
    twin.training = False
    # Transformers may have swapped functions such as the rotary embedding for kernels from the Hub. Those that it picks
    # for inference need have no gradient, and run neither on a CPU nor in every float type. New wrappers have none.
    if "_kernel_funcs" in vars(module):
        vars(twin)["_kernel_funcs"] = {name: type(wrapper)() for name, wrapper in vars(module)["_kernel_funcs"].items()}
    return twin


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class _Parameters(dict[str, Any]):
    """Reports each access to `weight`, which `nn.Module.__getattr__` looks up here.

    Even a look at the weight's dtype counts, since that would fail on a packed layer.
    """

    on_read: Callable[[], None]

    def __getitem__(self, key: str) -> Any:
        if key == "weight":
            self.on_read()
        return super().__getitem__(key)


@contextmanager
def watching_weight(module: nn.Module, on_read: Callable[[], None]) -> Iterator[None]:
    original = module._parameters
    watched = _Parameters(original)
    watched.on_read = on_read
    module._parameters = watched
    try:
        yield
    finally:
        original.update(watched.items())  # accelerate swaps the tensors as it offloads them
        module._parameters = original


class Convertible(nn.Module):
    """A module whose `to`, `cuda` and `half` run inside the context that its `converting` method returns.

    When those methods are called on a parent module, they reach this one only through `_apply`, which has no hook.
    """

    def converting(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self.converting():
            return super()._apply(fn, recurse)


class Tagged(Tensor):
    """A tensor with attributes. Whatever is computed from it is a plain tensor, as with `nn.Parameter`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def int4_layout(codes: Tensor) -> Tensor:
    """Packs codes for torch's int4 CPU kernel. torch has no public name for that kernel or for its layout."""
    if not hasattr(torch, "_weight_int4pack_mm_for_cpu"):
        raise AttributeError("torch has no int4 kernel for the CPU")
    return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)


def int4_product(inputs: Tensor, nibbles: Tensor, group_size: int, affine: Tensor) -> Tensor:
    return torch._weight_int4pack_mm_for_cpu(inputs, nibbles, group_size, affine)


def hide_cuda() -> None:
    """Makes torch report no GPU. In a forked process, any use of the parent's CUDA context would raise."""
    vars(torch.cuda).update(is_available=lambda: False, is_initialized=lambda: False, device_count=lambda: 0)


def offload_hook(module: nn.Module) -> Any:
    """Returns accelerate's hook, or None. Only the hook knows where an offloaded weight is, and where it runs."""
    return getattr(module, "_hf_hook", None)


def drop_hook_wrapper(module: nn.Module) -> None:
    """Removes accelerate's wrapper of `forward`, a reference cycle that keeps the weights alive.

    `remove_hook_from_module` would load the weights first.
    """
    vars(module).pop("forward", None)
    vars(module).pop("_old_forward", None)


def optional_file(name: str | os.PathLike[str], file: str, **hub: Any) -> str | None:
    """Returns the path of a model's file, or None if the model has no such file.

    Without the private switch, a missing file raises the same error as a Hub that is out of reach.
    """
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def config_from_json(like: PreTrainedConfig, fields: Mapping[str, Any]) -> PreTrainedConfig:
    """Builds a config of `like`'s class. `from_dict` alone can't read the way that config.json spells infinities."""
    decode = getattr(like, "_decode_special_floats", dict)
    decoded = decode(copy.deepcopy(dict(fields)))
    if "'__float__'" in repr(decoded):
        raise _unavailable("read a config that holds an infinity")
    return type(like).from_dict(decoded)


def declared_ties(model: nn.Module) -> dict[str, str]:
    """Returns the weight ties that the model's class declares, whatever the config says."""
    return getattr(model, "_tied_weights_keys", None) or {}


def declare_ties(model: nn.Module, ties: Mapping[str, str] | None) -> None:
    """Overrides the class's weight ties for this model. None restores them."""
    vars(model).pop("_tied_weights_keys", None)
    vars(model).update({} if ties is None else {"_tied_weights_keys": ties})


def optional_keys(model: nn.Module) -> tuple[Collection[str], Collection[str]]:
    """Returns patterns for the tensors that files may lack, and the names of those that are never saved."""
    missing = getattr(model, "_keys_to_ignore_on_load_missing", None)
    unsaved = getattr(model, "_keys_to_ignore_on_save", None)
    return missing or (), unsaved or ()


def fp32_modules(model: nn.Module) -> set[str]:
    """Returns parts of the names of the modules that Transformers may load in fp32, whatever the model's dtype."""
    lists = (getattr(model, name, None) for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    return {part for parts in lists for part in parts or ()}


def ignore_unexpected(model: PreTrainedModel, pattern: str) -> Callable[[], None]:
    """Keeps stored tensors out of the warning about unexpected ones. Returns a function that undoes this."""
    before = getattr(model, "_keys_to_ignore_on_load_unexpected", None)
    model._keys_to_ignore_on_load_unexpected = {*(before or ()), pattern}
    return partial(setattr, model, "_keys_to_ignore_on_load_unexpected", before)


def skip_initialization(module: nn.Module) -> None:
    vars(module)["_is_hf_initialized"] = True


def skip_hub_kernels(model: PreTrainedModel) -> None:
    """Stops the running `from_pretrained` from fetching kernels from the Hub, as it does by default on a GPU.

    Working copies never use them, and offline the attempt raises, after all weights have been loaded.
    """
    vars(model)["set_use_kernels"] = lambda *_, **__: vars(model).pop("set_use_kernels")


def has_adapter(model: PreTrainedModel) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", hasattr(model, "peft_config")))


def keep_experts_apart(model: nn.Module, is_kept: bool) -> None:
    """Marks the model as custom code, or removes the mark.

    Without the mark, PEFT fuses the adapter's per-expert weights as it loads them. It then finds no fused module to put
    them on, since our model holds each expert separately.
    """
    for part in (part for part in model.modules() if isinstance(part, PreTrainedModel)):
        vars(part).pop("is_custom_code", None)
        vars(part).update({"is_custom_code": partial(bool, True)} if is_kept else {})


def gating(experts: Any) -> Callable[[Tensor], Tensor]:
    """Returns the activation function of a module of fused experts, including any clamp.

    It is private, but the module's public `forward` offers no way to run the activation alone.
    """
    if not hasattr(experts, "_apply_gate"):
        raise _unavailable(f"split a {type(experts).__name__} into its experts")
    return experts._apply_gate


def record_conversions(model: PreTrainedModel, conversions: list[Any] | None) -> None:
    model._weight_conversions = conversions


def conversions_of(model: nn.Module) -> list[WeightConverter | WeightRenaming]:
    """Returns the steps by which loading renamed and joined the stored tensors."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:  # the model was built from a config, not loaded
        with original_conversions():
            conversions = conversion_mapping.get_model_conversion_mapping(model)
    return conversions


_CONVERSION_TABLES = (
    "_checkpoint_conversion_mapping_cache",
    "_build_checkpoint_conversion_mapping",
    "USER_REGISTERED_MAPPINGS",
)


@contextmanager
def original_conversions() -> Iterator[bool]:
    """Restores Transformers' rules for fusing experts at loading, inside the `with`. Yields whether any were lost.

    Loading a quantized MoE through auto-round deletes those rules for the whole process. A float MoE that is loaded
    afterwards would get random experts.
    """

    def fuses(steps: Sequence[object]) -> bool:
        return any(isinstance(step, WeightConverter) for step in steps)

    conversion_mapping.get_checkpoint_conversion_mapping("legacy")  # fills the table
    if not all(hasattr(conversion_mapping, name) for name in _CONVERSION_TABLES):
        yield False  # a model that then loads without its experts is refused, as one that lacks weights
        return
    table = conversion_mapping._checkpoint_conversion_mapping_cache
    registered = conversion_mapping.USER_REGISTERED_MAPPINGS
    before = dict(table)
    were_registered = set(registered)
    original = conversion_mapping._build_checkpoint_conversion_mapping() if registered else {}
    lost = {kind: steps for kind, steps in original.items() if fuses(steps) and not fuses(table.get(kind, ()))}
    table |= lost
    try:
        yield bool(lost)
    finally:
        table.clear()
        table |= before
        registered &= were_registered


@contextmanager
def unpatched_models() -> Iterator[None]:
    """On exit, undoes the patches that auto-round has made to Transformers' modeling code.

    They would break the user's float model wherever auto-round can't be run in a forked process.
    """
    code = {module: dict(vars(module)) for name, module in list(sys.modules.items()) if ".modeling_" in name}
    try:
        yield
    finally:
        for module, names in code.items():
            vars(module).update(names)


_ADAPTER_VARIABLE = "_adapter_model_path"


def _is_loading(frame: FrameType) -> bool:
    return frame.f_code.co_name == "from_pretrained" and frame.f_globals["__name__"] == PreTrainedModel.__module__


class LoadingCall:
    """Reads the arguments of the running `from_pretrained` call from its stack frame.

    Transformers passes neither the Hub token nor the adapter's path on to a quantizer.
    """

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame and not _is_loading(frame):
            frame = frame.f_back
        self._frame = frame
        given = frame.f_locals if frame else {}
        self.shows_adapters = _ADAPTER_VARIABLE in given
        self.adapter: str | None = given.get(_ADAPTER_VARIABLE)
        self.hub: dict[str, Any] = dict(given.get("download_kwargs") or {})
        # Newer versions put the commit's hash in `download_kwargs`, and keep what the user asked for apart.
        self.hub["revision"] = given.get("requested_revision", self.hub.get("revision"))
        self.has_generation_config = given.get("generation_config") is not None

    def skip_adapter(self, model: PreTrainedModel) -> None:
        """Stops `from_pretrained` from loading the adapter at its end, since we have merged the adapter by then."""

        def load_adapter(*_: Any, **__: Any) -> Any:
            del vars(model)["load_adapter"]
            return self._frame and self._frame.f_locals["loading_info"]

        vars(model)["load_adapter"] = load_adapter

    @staticmethod
    def refuse_adapter(model: PreTrainedModel) -> None:
        """Stops `from_pretrained` from loading an adapter that we could not see, and so could not merge."""

        def load_adapter(*args: Any, **kwargs: Any) -> Any:
            del vars(model)["load_adapter"]
            if _is_loading(sys._getframe(1)):
                raise _unavailable("merge an adapter in from_pretrained", "Use `hf-mixq quantize`, or merge it first.")
            return model.load_adapter(*args, **kwargs)

        vars(model)["load_adapter"] = load_adapter


def prefer_given_configs(prefix: str) -> None:
    """Lets the user's quantization_config override the checkpoint's, if its `quant_method` starts with `prefix`.

    If a checkpoint has a quantization_config, Transformers refuses one of another class before any hook runs.
    """
    merge = getattr(AutoHfQuantizer, "merge_quantization_configs", None)
    if merge is None:
        return

    def merged(stored: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = str(getattr(given, "quant_method", "")).startswith(prefix)
        return given if is_ours else merge(stored, given, *args, **kwargs)

    AutoHfQuantizer.merge_quantization_configs = staticmethod(merged)


def bounded_reader(reader: Any, most_reads: int) -> Any:
    """Subclasses the gguf package's reader, which a damaged length would otherwise keep looping for hours."""

    class BoundedReader(reader):
        reads = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            self.reads += 1
            kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            if self.reads > most_reads or offset + int(count) * kind.itemsize > len(self.data):
                raise ValueError("it is cut off, or has far too many fields")
            return np.frombuffer(self.data, kind, int(count), int(offset))  # faster than slicing its memmap, too

    return BoundedReader


def add_ggml_type(package: Any, name: str, number: int, block: int, block_bytes: int) -> None:
    """Teaches the gguf package a type that is newer than it, so that it reads and writes files with that type."""
    kinds = package.GGMLQuantizationType
    if name in kinds.__members__:
        return
    member = int.__new__(kinds, number)
    vars(member).update(_name_=name, _value_=number)
    kinds._member_map_[name] = kinds._value2member_map_[number] = member
    package.GGML_QUANT_SIZES[member] = (block, block_bytes)
