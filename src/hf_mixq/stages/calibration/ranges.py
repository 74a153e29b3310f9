"""Measures the largest activations of every layer."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.sample import digest
from hf_mixq.hf.data.tokenize import batch_indices, packaged, passages, stacked
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.hidden_states import first_output
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.tasks import Task
from hf_mixq.quant.ranges import SUMMED_INPUTS, ActivationRange, widest
from hf_mixq.utils import ProcessGroup, cuda_precision, new_entry, open_entry, track

# A run without calibration text takes about this many passages, and as many prompts. A few suffice, since massive
# activations sit on first tokens and delimiters.
_OWN_SAMPLES = 8


class RangeFinder:
    """Records the largest activations of each layer in a working copy of one block, and of the block itself."""

    def __init__(self, runner: Runner, block: nn.Module, index: int) -> None:
        self._largest: dict[str, Tensor] = {}
        for layer, module in runner.matmul_modules(block, runner.structure.by_block[index]).items():
            module.register_forward_hook(partial(self._watch, layer.module_name))
        block.register_forward_hook(partial(self._watch, runner.structure.block_name(index)))

    def _watch(self, name: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        output = first_output(output)
        inputs = args[0] if args else output
        if not inputs.numel():
            return
        runs = inputs.unflatten(-1, (-1, math.gcd(inputs.shape[-1], SUMMED_INPUTS)))
        tensors = (inputs, runs.sum(-1, dtype=torch.float32), output)
        largest = torch.stack([torch.stack(tensor.aminmax()).abs().max().float() for tensor in tensors])
        self._largest[name] = largest.maximum(self._largest.get(name, largest))

    def finish(self, group: ProcessGroup) -> dict[str, ActivationRange]:
        rows = torch.stack(list(self._largest.values())).tolist() if self._largest else []
        return widest(*group.gather(dict(zip(self._largest, rows, strict=True))))


@cuda_precision("tf32")
def measure_ranges(model: FloatModel, samples: Sequence[Tensor], batch_size: int = 1) -> dict[str, ActivationRange]:
    """Runs `samples` through the model only to find the largest activations.

    The calibration text needs no such run, since measuring its statistics records them too.
    """
    runner = model.runner
    folder = model.cache.path("measurements", "ranges", digest(samples))
    entry = open_entry(folder)
    if all(model.group.gather(entry is not None)) and entry:
        return widest(entry.facts)
    shard = model.group.shard(range(len(samples)))
    with runner.shell() as shell:
        stream = shell.enter(stacked(samples, batch_indices(samples, shard, batch_size)))
    ranges: dict[str, ActivationRange] = {}
    for index in track(range(runner.structure.depth), "Measuring ranges"):
        block = runner.open(index)
        finder = RangeFinder(runner, block, index)
        stream.advance(block, index)
        ranges |= finder.finish(model.group)
    for name, largest in ranges.items():
        require_finite(torch.tensor(largest), name)
    with new_entry(folder) as draft:
        draft.facts.update({name: list(largest) for name, largest in ranges.items()})
    return ranges


def own_samples(encoder: Encoder) -> list[Tensor]:
    """Returns some of the package's passages and prompts, for a run that has no calibration text."""
    samples = passages("passages.jsonl", encoder)[:_OWN_SAMPLES]
    if encoder.task == Task.TEXT:
        prompts = packaged("prompts.jsonl", encoder, as_prompt=True)
        samples += [torch.tensor(ids[: encoder.length]) for ids in prompts[:: len(prompts) // _OWN_SAMPLES]]
    return samples
