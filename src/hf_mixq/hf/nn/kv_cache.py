"""Rounds keys and values as an FP8 KV cache would.

An attention module hands its keys and values to its cache's `update`, so we pass it a stand-in cache that sees them.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hf_mixq.quant.activations import Activations
from hf_mixq.quant.minifloat import FP8

SCALES = ("k_scale", "v_scale")
Change = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]
_STATIC = Activations(FP8, is_static=True)


class _StandIn:
    def __init__(self, real: Any, change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        self._cache = real
        self._change = change

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        changed = self._change(keys, values)
        return changed if self._cache is None else self._cache.update(*changed, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


@cache
def _argument(forward: Callable[..., Any]) -> str | None:
    """Returns the name of `forward`'s cache argument, if known. A model with its own code may use an older name."""
    return next((name for name in ("cache", "past_key_values") if name in inspect.signature(forward).parameters), None)


def attention_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Returns the attention modules whose KV cache can be given FP8 scales.

    They must cache full keys and values, not MLA's latent, and have the names under which vLLM looks for the scales.
    """
    return {
        name: module
        for name, module in root.named_modules()
        if name.rpartition(".")[2] == "self_attn" and (hasattr(module, "k_proj") or hasattr(module, "qkv_proj"))
        if _argument(type(module).forward)
    }


def _with_stand_in(change: Change, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    name = _argument(type(module).forward) or ""
    return args, {**kwargs, name: _StandIn(kwargs.get(name), partial(change, module))}


def intercept_cache(attention: nn.Module, change: Change) -> RemovableHandle:
    return attention.register_forward_pre_hook(partial(_with_stand_in, change), with_kwargs=True)


def _rounded(attention: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if not (has_cache_scales(attention) and getattr(attention, "quantization_enabled", True)):
        return keys, values
    # Each of the two is either a single scale for all heads, or has one scale for each head.
    k_scale, v_scale = (attention.get_buffer(name).float() for name in SCALES)
    return _STATIC.round(keys, k_scale[..., None]), _STATIC.round(values, v_scale[..., None])


def has_cache_scales(module: nn.Module) -> bool:
    return set(SCALES) <= dict(module.named_buffers(recurse=False)).keys()


def round_cache(attention: nn.Module, keys_scale: Tensor, values_scale: Tensor) -> None:
    for name, scale in zip(SCALES, (keys_scale, values_scale), strict=True):
        attention.register_buffer(name, scale.clone())
    intercept_cache(attention, _rounded)
