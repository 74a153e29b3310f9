"""Finds the largest weights, inputs, keys and values, which per-tensor scales must cover."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.nn.grouped import GroupedLinear
from hf_mixq.hf.nn.kv_cache import attention_modules, intercept_cache
from hf_mixq.quant import Layer
from hf_mixq.quant.minifloat import FP8, power_of_two
from hf_mixq.quant.scheme import Peaks
from hf_mixq.stages.calibration.statistics import Measurement
from hf_mixq.utils import ProcessGroup, grouped

# Headroom, as factors on the largest value that was seen, since other text may give larger ones.
_LEAST_ROOM = 1.1
_MOST_ROOM = 4.0
_RANGE = 2000  # up to this ratio of the largest input to a typical one, NVFP4's scales lose no precision


def _sharing(layer: Layer) -> Hashable:
    """Returns a key that is equal for layers that must share a scale.

    vLLM gives fused layers one scale, and in some kernels all experts too. Such layers have the same parent module and
    the same number of inputs.
    """
    return layer.expert_group or layer.parent_name, layer.columns, layer.role.endswith(".down")


def _largest_weight(module: nn.Module) -> Tensor:
    if isinstance(module, GroupedLinear):
        return module.largest()
    return torch.stack(module.get_parameter("weight").aminmax()).abs().max()


class PeakFinder:
    """Finds one block's peaks at each call, and must be called on every block in order."""

    def __init__(self, runner: Runner, group: ProcessGroup, text: Measurement | None, caches: bool) -> None:
        """Activations are measured on all of `text`, if it is given. With `caches`, so are the keys and the values."""
        self.runner = runner
        self.group = group
        self.caches = caches
        self._stream: HiddenStates | None = None
        if text:
            samples = text.swapped
            batches = batch_indices(samples, group.shard(range(len(samples))), text.batch_size)
            self._stream = runner.enter(stacked(samples, batches))

    def __call__(
        self, index: int, block: nn.Module, layers: Sequence[Layer], of_weights: bool
    ) -> tuple[dict[str, Peaks], dict[str, Tensor]]:
        """Returns the peaks by module, and the scales of the keys and the values by attention module.

        Without `of_weights`, the weights aren't read, and their peaks are zero.
        """
        modules = {layer.module_name: self.runner.module_of(block, layer) for layer in layers}
        seen = self._run(index, block, modules)
        peaks: dict[str, Peaks] = {}
        for alike in grouped(layers, _sharing).values():
            names = {layer.module_name for layer in alike}
            bounds = [_largest_weight(modules[name]) if of_weights else torch.zeros(()) for name in names]
            largest, typical = torch.stack([seen.pop(name, torch.ones(2)) for name in names]).amax(0)
            inputs = (_RANGE * typical).clamp(_LEAST_ROOM * largest, _MOST_ROOM * largest).clamp_min(1e-20)
            peaks |= dict.fromkeys(names, Peaks(torch.stack(bounds).max().float(), inputs))
        # Only the keys' and values' peaks are left in `seen`. Their scales are powers of two, so that they are the
        # same in whichever float type they are loaded.
        return peaks, {
            name: power_of_two(pair * (_MOST_ROOM / FP8.largest)).clamp_min(2.0**-14) for name, pair in seen.items()
        }

    def _run(self, index: int, block: nn.Module, modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
        """Returns the largest and the typical input of `modules`, and each attention's largest key and value."""
        if self._stream is None:
            return {}
        seen: dict[str, Tensor] = {}

        def record(name: str, *values: Tensor) -> None:
            pair = torch.stack(values).float()
            seen[name] = pair.maximum(seen.get(name, pair))

        def of_inputs(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
            sizes = args[0].abs()
            record(name, sizes.max(), sizes.mean(-1, dtype=torch.float32).median())

        def of_cache(name: str, _: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            record(f"{self.runner.structure.block_name(index)}.{name}", keys.abs().max(), values.abs().max())
            return keys, values

        with ExitStack() as hooks:
            for name, module in modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(of_inputs, name)))
            for name, module in attention_modules(block).items() if self.caches else ():
                hooks.enter_context(intercept_cache(module, partial(of_cache, name)))
            self._stream.advance(block, index)
        seen = {name: pair.cpu() for name, pair in seen.items()}
        for share in self.group.gather(seen):
            for name, pair in share.items():
                record(name, *pair)
        return seen
