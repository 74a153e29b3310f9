"""Finds the largest weights, inputs, keys and values, which per-tensor scales must cover."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.nn.kv_cache import attention_modules, intercept_cache
from hf_mixq.quant import Layer, Scheme
from hf_mixq.quant.minifloat import FP8, power_of_two
from hf_mixq.quant.scheme import Peaks
from hf_mixq.stages.calibration.statistics import Measurement
from hf_mixq.utils import ProcessGroup

# Headroom, as factors on the largest value that was seen, since other text may give larger ones.
_LEAST_ROOM = 1.1
_MOST_ROOM = 4.0
_RANGE = 2000  # up to this ratio of the largest input to a typical one, NVFP4's scales lose no precision


def _sharing(layer: Layer) -> Hashable:
    """Returns a key that is equal for layers that must share a scale.

    vLLM gives fused layers one scale, and in some kernels all experts too. Such layers have the same parent module and
    the same number of inputs.
    """
    return layer.expert_group or layer.name.rpartition(".")[0], layer.columns, layer.role.endswith(".down")


class PeakFinder:
    """Finds one block's peaks at each call, and must be called on every block in order.

    It measures activations only if a scale needs them, and then on all of the calibration text.
    """

    def __init__(
        self, runner: Runner, group: ProcessGroup, schemes: Mapping[str, Scheme], text: Measurement | None, caches: bool
    ) -> None:
        self.runner = runner
        self.group = group
        self.schemes = schemes
        self.caches = caches
        self._stream: HiddenStates | None = None
        if text and (caches or any(scheme.has_input_scale for scheme in schemes.values())):
            samples = text.samples(swapped=True)
            batches = batch_indices(samples, group.shard(range(len(samples))), text.batch_size)
            with runner.shell() as shell:
                self._stream = shell.enter(stacked(samples, batches))

    def __call__(self, index: int, block: nn.Module) -> tuple[dict[str, Peaks], dict[str, Tensor]]:
        """Returns the peaks by module, and the scales of the keys and the values by attention module."""
        layers = {
            layer.module_name: layer for layer in self.runner.structure.by_block[index] if layer.name in self.schemes
        }
        alike = defaultdict(list)
        for layer in layers.values():
            alike[_sharing(layer)].append(layer)
        seen = self._run(index, block, list(layers.values()))
        peaks: dict[str, Peaks] = {}
        for members in alike.values():
            weights = (self.runner.module_of(block, layer).get_parameter("weight") for layer in members)
            weight = torch.stack([bound for matrix in weights for bound in matrix.aminmax()]).abs().max().float()
            largest, typical = torch.stack([seen.pop(layer.module_name, torch.ones(2)) for layer in members]).amax(0)
            inputs = (_RANGE * typical).clamp(_LEAST_ROOM * largest, _MOST_ROOM * largest).clamp_min(1e-20)
            peaks |= dict.fromkeys((layer.module_name for layer in members), Peaks(weight, inputs))
        # Only the keys' and values' peaks are left in `seen`. Their scales are powers of two, so that they are the
        # same in whichever float type they are loaded.
        return peaks, {
            name: power_of_two(pair * (_MOST_ROOM / FP8.largest)).clamp_min(2.0**-14) for name, pair in seen.items()
        }

    def _run(self, index: int, block: nn.Module, layers: Sequence[Layer]) -> dict[str, Tensor]:
        if self._stream is None:
            return {}
        seen: dict[str, list[Tensor]] = defaultdict(list)

        def of_inputs(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
            sizes = args[0].abs()
            seen[name].append(torch.stack([sizes.max(), sizes.mean(-1, dtype=torch.float32).median()]))

        def of_cache(name: str, _: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            seen[name].append(torch.stack([keys.abs().max(), values.abs().max()]))
            return keys, values

        with ExitStack() as hooks:
            for layer in layers:
                module = self.runner.module_of(block, layer)
                hooks.enter_context(module.register_forward_pre_hook(partial(of_inputs, layer.module_name)))
            for name, module in attention_modules(block).items() if self.caches else ():
                full_name = f"{self.runner.structure.block_name(index)}.{name}"
                hooks.enter_context(intercept_cache(module, partial(of_cache, full_name)))
            self._stream.advance(block, index)
        shares = self.group.gather({name: torch.stack(pairs).float().amax(0).cpu() for name, pairs in seen.items()})
        names = dict.fromkeys(name for share in shares for name in share)
        return {name: torch.stack([share[name] for share in shares if name in share]).amax(0) for name in names}
