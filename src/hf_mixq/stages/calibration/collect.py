"""Measures a model, in rounds until its experts have seen enough tokens, or finds the measurement in the cache."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.data.sample import SampleBuffer, digest, extras_of, with_extras
from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.memory import BatchPlan, plan_batches
from hf_mixq.hf.model.offload import is_out_of_memory
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.tasks import Task
from hf_mixq.quant import Layer
from hf_mixq.quant.layer import TOWER
from hf_mixq.quant.ranges import widest
from hf_mixq.spec import MixqError, warn
from hf_mixq.stages.calibration.compensation import Fold
from hf_mixq.stages.calibration.fisher import BackwardPass, Batch
from hf_mixq.stages.calibration.imatrix import RANGES, Sums, block_imatrix, token_counts
from hf_mixq.stages.calibration.resume import MeasuringState
from hf_mixq.stages.calibration.rng import with_unseen_tokens
from hf_mixq.stages.calibration.statistics import (
    Measurement,
    coverage,
    is_covered,
    lacking_experts,
    part_name,
    shortfall,
)
from hf_mixq.utils import Entry, ProcessGroup, cuda_precision, new_entry, open_entry, track
from hf_mixq.utils.io import remove

METHOD_VERSION = 19  # raise it when the same settings would give other statistics
_LEAST_PROGRESS = 0.25  # rounds stop once one supplies less than this share of the tokens that experts lack
_DISCOUNT_TOKENS = 4096  # the tokens to estimate discounts on; a quarter of the samples is used if that is more
_MOST_VALIDATION_TOKENS = 8192  # limited, since their activations are stored and not summed


@dataclass(frozen=True)
class Sampling:
    num_samples: int
    max_samples: int
    gradient_samples: int  # how many of the first round's samples go through the backward pass
    seq_len: int
    seed: int
    batch_size: int | None
    for_gptq: bool
    input_types: tuple[int, ...] = ()  # indices into `INPUT_TYPES`: the activation types whose error is measured


def measure(model: FloatModel, supply: SampleBuffer, sampling: Sampling, swappable: Tensor) -> Measurement:
    """Measures the model on the samples of `supply`, or reads the measurement from the cache.

    Before the model sees the samples, some repeated tokens are swapped for tokens that the text lacks. Only the ids in
    `swappable` are swapped in or out.
    """
    cache = model.cache
    group = model.group
    has_towers = any(layer.role == TOWER for layer in model.structure.layers)
    request = (digest(supply.first(sampling.num_samples)), asdict(sampling), digest([swappable]), has_towers)
    if any(other != request for other in group.gather(request)):
        raise MixqError("The processes differ in their text or options. Give each the same; hf-mixq shares it out.")
    folder = cache.path("measurements", METHOD_VERSION, *request)
    entry = open_entry(folder)
    # Checking the entry reads further samples, which the model may have to write. All processes must write together, so
    # the entry is checked only if each of them has it.
    if all(group.gather(entry is not None)) and entry:
        if entry.facts["rows"] == digest(supply.first(entry.facts["asked_rows"])):
            return _opened(entry, supply, reused=True)
        remove(folder)  # the data has changed beyond its first round

    plan = plan_batches(model.runner, sampling.seq_len, sampling.batch_size)
    plan = replace(plan, micro_batch_size=min(group.gather(plan.micro_batch_size)))
    while True:
        place = cache.path("resume", folder.name, group)
        state = MeasuringState(place, group, lambda count: digest(supply.first(count)), plan.micro_batch_size)
        plan = replace(plan, micro_batch_size=state.batch_size)
        is_over = False
        try:
            with new_entry(folder) as draft:
                _measure_into(draft, state, model, supply, sampling, swappable, plan)
            is_over = True
            break
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            # Several processes would fall out of step if one started over.
            if plan.micro_batch_size == 1 or group.size > 1:
                raise MixqError(
                    f"Out of memory at {plan.micro_batch_size} × {sampling.seq_len} tokens. Lower batch_size or "
                    "seq_len, or offload more of the model with max_memory."
                ) from error
            is_over = True
        finally:
            state.close(keep=not is_over)
        plan = replace(plan, micro_batch_size=plan.micro_batch_size // 2)
        warn(f"Out of memory; measuring again with {plan.micro_batch_size} samples a batch.")
    entry = open_entry(folder)
    if entry is None:
        raise MixqError(f"The cache entry {folder} was removed while in use. Run again.")
    return _opened(entry, supply, reused=False)


def _opened(entry: Entry, supply: SampleBuffer, reused: bool) -> Measurement:
    extras = [extras_of(sample) for sample in supply.first(entry.facts["asked_rows"])]
    return Measurement(entry, reused, extras, ranges=widest(entry.facts["ranges"]))


@cuda_precision("tf32")
def _measure_into(
    draft: Entry,
    state: MeasuringState,
    model: FloatModel,
    supply: SampleBuffer,
    sampling: Sampling,
    swappable: Tensor,
    plan: BatchPlan,
) -> None:
    runner = model.runner
    structure = model.structure
    group = model.group
    sums: Sums = {}
    entering: list[HiddenStates] = []
    batches: list[Batch] = []
    rounds: list[dict[str, Any]] = []
    samples: list[Tensor] = []
    swapped: list[Tensor] = []
    lacking: dict[str, list[int]] = {}
    layers = list(structure.layers)
    micro_batches = 0
    missing = math.inf
    while True:
        done = len(samples)
        asked = min(len(samples) + sampling.num_samples, sampling.max_samples)
        samples = supply.first(asked)
        state.samples = asked
        if len(samples) == done:
            break
        changed = with_unseen_tokens(samples, swappable, sampling.seed)
        swapped += map(with_extras, changed[done:], map(extras_of, samples[done:]))
        fresh, kept = _batches(swapped, done, sampling, plan.micro_batch_size, group)
        entering += _forward(runner, state, f"round-{len(rounds)}", fresh, kept, layers, sums, group)
        batches += fresh[:kept]
        micro_batches += len(fresh)
        counts = token_counts(structure.layers, sums)
        covered = coverage(structure.layers, counts)
        rounds.append(
            {"processed_samples": len(samples), "collection_sufficient": is_covered(covered), "coverage": covered}
        )
        missed_before = missing
        missing = shortfall(structure.layers, counts)
        # Stop too if this round helped little: a router that never picks some experts on this kind of text won't pick
        # them on more of it.
        if is_covered(covered) or missing > (1 - _LEAST_PROGRESS) * missed_before:
            break
        still_lacking = lacking_experts(structure.layers, counts)
        layers = [layer for layer in layers if layer.expert_group in still_lacking]
        lacking = lacking or still_lacking

    tokens = sum(map(len, samples))
    backward = BackwardPass(
        runner, batches, sampling.for_gptq, group, rounds[0]["processed_samples"], sampling.input_types
    )
    backward.run(entering, sampling.seed, sums, state)
    for name in map(part_name, structure.by_block):
        state.path(name).rename(draft.folder / state.path(name).name)
    lengths = torch.tensor([len(sample) for sample in samples])
    draft.write("tokens", {"ids": torch.cat(samples), "swapped_ids": torch.cat(swapped), "lengths": lengths})
    collection = {
        "requested_samples": sampling.num_samples,
        "seq_length": sampling.seq_len,
        "adaptive": plan.num_experts > 0,
        "adaptive_step_samples": sampling.num_samples,
        "adaptive_max_samples": sampling.max_samples,
        "available_samples": len(samples) if len(samples) < asked else None,
        "micro_batch_size": plan.micro_batch_size,
        "micro_batches": sum(group.gather(micro_batches)),
        "batch_plan": asdict(plan),
        "processed_samples": len(samples),
        "processed_tokens": tokens,
        "counted_tokens": tokens,
        "installed_modules": len(counts),
        "requires_expert_counts": plan.num_experts > 0,
        "rounds": rounds,
    }
    draft.facts.update(
        collection=collection,
        counts=counts | dict.fromkeys(filter(None, (structure.embedding, structure.head)), tokens),
        gradient_tokens=sum(group.gather(sum(_predictions(runner, batch) for batch in batches))),
        rows=digest(samples),
        asked_rows=asked,
        lacking=lacking,
        ranges={name: largest.tolist() for name, largest in sums[RANGES].items()},
    )


def _predictions(runner: Runner, batch: Batch) -> int:
    return int(runner.predicting(batch.ids).sum()) if runner.structure.task == Task.TEXT else len(batch.ids)


def _forward(
    runner: Runner,
    state: MeasuringState,
    name: str,
    batches: Sequence[Batch],
    kept: int,
    layers: Sequence[Layer],
    sums: Sums,
    group: ProcessGroup,
) -> list[HiddenStates]:
    """Runs `batches` through the blocks, and adds the input statistics of `layers` to `sums`.

    Returns the hidden states of the first `kept` batches at each block's input, and then at the last block's output.
    """
    by_block = defaultdict(list)
    entering = []
    for layer in layers:
        by_block[layer.block].append(layer)
    with runner.shell() as shell:
        stream = shell.enter([batch.ids for batch in batches])
    for index in track(range(runner.structure.depth), "Measuring inputs"):
        entering.append(stream.only(range(kept)))
        if state.is_replaying:
            block_sums = state.read(f"{name}-{index}")
            replayed = stream.only(range(kept))
            if kept:
                replayed.advance(runner.open(index), index)
            stream.hidden[:kept] = replayed.hidden
            stream.shared[:kept] = replayed.shared
        else:
            block_sums = block_imatrix(runner, index, by_block[index], stream, group)
            state.write(f"{name}-{index}", block_sums)
        for holder, fields in block_sums.items():
            join = torch.maximum if holder == RANGES else torch.add
            earlier = sums.setdefault(holder, {})
            earlier |= {field: join(earlier[field], new) if field in earlier else new for field, new in fields.items()}
        state.end_step(stream.hidden, runner.store, is_complete=not any(stream.shared))
    return [*entering, stream.only(range(kept))] if kept else []


def _batches(
    samples: Sequence[Tensor], first: int, sampling: Sampling, size: int, group: ProcessGroup
) -> tuple[list[Batch], int]:
    """Returns this process's batches of the samples from `first` on, and how many of them the backward pass takes."""
    gradients = 0 if first else max(sampling.gradient_samples, group.size)
    discounts = max(math.ceil(_DISCOUNT_TOKENS / sampling.seq_len), sampling.num_samples // 4, group.size, 2)
    discounts = min(discounts, gradients, len(samples))
    validating = 0
    if sampling.for_gptq:
        validating = min(math.ceil((discounts - 1) / 4), math.ceil(_MOST_VALIDATION_TOKENS / sampling.seq_len))
    mine = group.shard(range(first, len(samples)))
    batches = []
    kept = 0
    # The samples come in four spans: the two folds, the rest of the backward pass, and those that only go forward.
    spans = itertools.pairwise((0, discounts - validating, discounts, gradients, len(samples)))
    for fold, (low, high) in zip((Fold.FIT, Fold.VALIDATION, None, None), spans, strict=True):
        groups = batch_indices(samples, (sample for sample in mine if low <= sample - first < high), size)
        for numbers, ids in zip(groups, stacked(samples, groups), strict=True):
            batches.append(Batch(ids, numbers, fold))
        if low < gradients:
            kept += len(groups)
    return batches, kept
