"""The forward pass: each layer's squared inputs, which are the imatrix, its token count and its largest activations."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.sample import digest
from hf_mixq.hf.data.tokenize import batch_indices, packaged, passages, stacked
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.finite import require_all_finite, require_finite
from hf_mixq.hf.model.hidden_states import HiddenStates, first_output
from hf_mixq.hf.model.passes import Walk, each_block
from hf_mixq.hf.model.tasks import Task
from hf_mixq.quant import Layer
from hf_mixq.quant.ranges import SUMMED_INPUTS, ActivationRange, widest
from hf_mixq.stages.calibration.resume import MeasuringState
from hf_mixq.stages.calibration.statistics import Sums
from hf_mixq.stages.calibration.tallies import over_tokens, routes_of
from hf_mixq.utils import cuda_precision, new_entry, open_in_all, track

# A run without calibration text takes about this many passages, and as many prompts. A few suffice, since massive
# activations sit on first tokens and delimiters.
SAMPLES_FOR_RANGES = 8


def forward_pass(
    model: FloatModel,
    state: MeasuringState,
    kept_batches: Sequence[Tensor],
    other_batches: Sequence[Tensor],
    only: Collection[str] | None,
    sums: Sums,
) -> list[HiddenStates]:
    """Runs all batches through the blocks, and adds the layers' input statistics to `sums`.

    `only` names the modules of experts to measure, or is None for all layers. Returns the hidden states of
    `kept_batches` at each block's input, and then at the last block's output.
    """
    runner = model.runner
    with runner.shell() as shell:
        kept = shell.enter(kept_batches)
        others = shell.enter(other_batches)
    entering = []
    for index in track(range(model.structure.depth), "Measuring inputs"):
        entering.append(kept.fork())
        step = f"forward-{state.step}"
        if state.is_replaying:
            block_sums = state.read(step)
            # The kept states are needed at every depth, which no snapshot holds, so they are computed again.
            if kept:
                kept.advance(runner.open(index), index)
        else:
            block_sums, ranges = measure_block(model, index, only, (kept, others))
            state.write(step, block_sums)
            state.progress.ranges = widest(state.progress.ranges, ranges)
        for name, fields in block_sums.items():
            earlier = sums.get(name, {})
            sums[name] = {field: new + earlier.get(field, 0) for field, new in fields.items()}
        state.end_step(others.hidden, runner.store, is_complete=not any(others.shared))
    return [*entering, kept]


def measure_block(
    model: FloatModel, index: int, only: Collection[str] | None, streams: Sequence[HiddenStates]
) -> tuple[Sums, dict[str, ActivationRange]]:
    """Advances `streams` through one block. Returns all processes' sums, and their largest activations."""
    block = model.runner.open(index)
    block_name = model.structure.block_name(index)
    sums: Sums = {}
    largest: dict[str, Tensor] = {}
    block.register_forward_hook(partial(_note_largest, largest, block_name))
    for layer, module in model.runner.matmul_modules(block, model.structure.by_block[index]).items():
        name = layer.module_name
        module.register_forward_hook(partial(_note_largest, largest, name))
        gate = f"{layer.expert_group}.gate_proj"
        if layer.role == "expert.up" and gate in sums:  # up_proj has the same inputs as gate_proj
            sums[name] = sums[gate]
        elif only is None or layer.expert_group in only:
            sums[name] = _input_sums(module)
    for stream in streams:
        stream.advance(block, index)
    for name, fields in sums.items():
        # These are copies, since sums that two layers share would be added up over the processes twice.
        sums[name] = {field: total.to("cpu", copy=True) for field, total in fields.items()}
        model.group.sum(*sums[name].values())
        require_finite(sums[name]["input_squares"].sum(), name, "input activations")
    outputs = (cached.get() for stream in streams for cached in stream.hidden)
    require_all_finite((block_name, "output activations", output) for output in outputs)
    return sums, widest(*model.group.gather({name: peaks.tolist() for name, peaks in largest.items()}))


def _input_sums(module: nn.Module) -> dict[str, Tensor]:
    """Returns sums that each later call of `module` adds its inputs to."""
    weight = module.get_parameter("weight")
    *experts, _, columns = weight.shape
    squares = torch.zeros(*experts, columns, device=weight.device)
    tokens = torch.zeros(experts, dtype=torch.long, device=weight.device)

    def add(_: nn.Module, args: tuple[Any, ...]) -> None:
        inputs = args[0].flatten(0, -2).float()
        routes = routes_of(args)
        squares.add_(over_tokens(inputs.square(), routes))
        tokens.add_(len(inputs) if routes is None else routes.counts)

    module.register_forward_pre_hook(add)
    return {"input_squares": squares, "tokens": tokens}


def _note_largest(largest: dict[str, Tensor], name: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    output = first_output(output)
    inputs = args[0] if args else output
    if not inputs.numel():
        return
    runs = inputs.unflatten(-1, (-1, math.gcd(inputs.shape[-1], SUMMED_INPUTS)))
    tensors = (inputs, runs.sum(-1, dtype=torch.float32), output)
    peaks = torch.stack([torch.stack(tensor.aminmax()).abs().max().float() for tensor in tensors])
    largest[name] = peaks.maximum(largest.get(name, peaks))


def token_counts(layers: Sequence[Layer], sums: Sums) -> dict[str, int]:
    """Returns how many tokens each layer saw. A module of experts has a count for each expert."""
    counts = {}
    for layer in layers:
        if layer.module_name in sums:
            tokens = sums[layer.module_name]["tokens"]
            counts[layer.name] = int(tokens[layer.expert.index] if layer.expert and tokens.ndim else tokens)
    return counts


def measure_ranges(
    model: FloatModel, samples: Sequence[Tensor], batch_size: int = 1
) -> Walk[dict[str, ActivationRange]]:
    """Runs `samples` through the model only to find the largest activations.

    The calibration text needs no such run, since measuring its statistics records them too.
    """
    if not samples:
        return {}
    folder = model.cache.path("measurements", "ranges", digest(samples))
    entry = open_in_all(folder, model.group)
    if entry:
        return widest(entry.facts)
    shard = model.group.shard(range(len(samples)))
    stream = model.runner.enter(stacked(samples, batch_indices(samples, shard, batch_size)))
    ranges: dict[str, ActivationRange] = {}

    @cuda_precision("tf32")
    def step(index: int) -> None:
        ranges.update(measure_block(model, index, only=(), streams=[stream])[1])

    yield from each_block(model.runner, step)
    for name, largest in ranges.items():
        require_finite(torch.tensor(largest), name)
    with new_entry(folder) as draft:
        draft.facts.update(ranges)
    return ranges


def own_samples(encoder: Encoder) -> list[Tensor]:
    """Returns some of the package's passages and prompts, for a run that has no calibration text."""
    samples = passages("passages.jsonl", encoder)[:SAMPLES_FOR_RANGES]
    if encoder.task == Task.TEXT:
        prompts = packaged("prompts.jsonl", encoder, as_prompt=True)
        samples += [torch.tensor(ids[: encoder.length]) for ids in prompts[:: len(prompts) // SAMPLES_FOR_RANGES]]
    return samples
