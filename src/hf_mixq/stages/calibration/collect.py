"""Measures a model, in rounds until its experts have seen enough tokens, or finds the measurement in the cache."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_mixq.hf.data.sample import SampleBuffer, digest
from hf_mixq.hf.data.tokenize import batch_indices, stacked
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.memory import BatchPlan, forward_batch, plan_batches
from hf_mixq.hf.model.offload import is_out_of_memory
from hf_mixq.quant.layer import TOWER
from hf_mixq.quant.ranges import widest
from hf_mixq.spec import MixqError, warn
from hf_mixq.stages.calibration.backward import BackwardPass
from hf_mixq.stages.calibration.coverage import coverage, is_covered, lacking_experts, shortfall
from hf_mixq.stages.calibration.forward import forward_pass, token_counts
from hf_mixq.stages.calibration.resume import MeasuringState, is_of_text
from hf_mixq.stages.calibration.rng import with_unseen_tokens
from hf_mixq.stages.calibration.statistics import Measurement, Sampling, Sums, part_name
from hf_mixq.utils import Entry, cuda_precision, new_entry, open_in_all
from hf_mixq.utils.io import remove

METHOD_VERSION = 20  # raise it when the same settings would give other statistics
_LEAST_PROGRESS = 0.25  # rounds stop once one supplies less than this share of the tokens that experts lack


def measure(model: FloatModel, supply: SampleBuffer, sampling: Sampling, swappable: Tensor) -> Measurement:
    """Measures the model on the samples of `supply`, or reads the measurement from the cache.

    Before the model sees the samples, some repeated tokens are swapped for tokens that the text lacks. Only the ids in
    `swappable` are swapped in or out.
    """
    has_towers = any(layer.role == TOWER for layer in model.structure.layers)
    request = (digest(supply.first(sampling.num_samples)), asdict(sampling), digest([swappable]), has_towers)
    if any(other != request for other in model.group.gather(request)):
        raise MixqError("The processes differ in their text or options. Give each the same; hf-mixq shares it out.")
    folder = model.cache.path("measurements", METHOD_VERSION, *request)
    text = SampleBuffer(_swapped(supply, sampling, swappable))
    stored = open_in_all(folder, model.group)
    if stored and not is_of_text(stored, text):
        remove(folder)  # the data has changed beyond its first round
        stored = None
    entry = stored or _measure_anew(folder, model, text, sampling)
    asked = entry.facts["asked_rows"]
    measured = Measurement(entry, entry is stored, supply.first(asked), text.first(asked), **entry.facts)
    measured.forward_batch_size = forward_size(model, sampling, measured.batch_size)
    return replace(measured, ranges=widest(measured.ranges))  # JSON has stored the ranges as plain lists


def forward_size(model: FloatModel, sampling: Sampling, size: int) -> int:
    runner = model.runner
    may_grow = runner.streams_experts and runner.device.type != "cpu" and sampling.batch_size is None
    return forward_batch(size, sampling.seq_len, may_grow)


def _swapped(supply: SampleBuffer, sampling: Sampling, swappable: Tensor) -> Iterator[Tensor]:
    """Yields the samples as the model sees them. A round gets the tokens that it and the earlier rounds lack."""
    for done in range(0, sampling.max_samples, sampling.num_samples):
        samples = supply.first(min(done + sampling.num_samples, sampling.max_samples))
        if len(samples) <= done:
            return
        yield from with_unseen_tokens(samples, swappable, sampling.seed)[done:]


def _measure_anew(folder: Path, model: FloatModel, text: SampleBuffer, sampling: Sampling) -> Entry:
    """Measures into the cache entry at `folder`, and starts over with half the batch size if memory runs out."""
    group = model.group
    plan = plan_batches(model.runner, sampling.seq_len, sampling.batch_size)
    size = min(group.gather(plan.micro_batch_size))
    while True:
        state = MeasuringState(model.cache.path("resume", folder.name, group), group, text, size)
        size = state.progress.batch_size
        try:
            with new_entry(folder) as draft:
                _measure_into(draft, state, model, text, sampling, replace(plan, micro_batch_size=size))
            state.snapshots.drop()
            return Entry(folder, draft.facts)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            # Several processes would fall out of step if one started over.
            if size == 1 or group.size > 1:
                raise MixqError(
                    f"Out of memory at {size} × {sampling.seq_len} tokens. Lower batch_size or seq_len, or offload "
                    "more of the model with max_memory."
                ) from error
            state.snapshots.drop()
        finally:
            state.close()
        size //= 2
        warn(f"Out of memory; measuring again with {size} samples a batch.")


@cuda_precision("tf32")
def _measure_into(
    draft: Entry, state: MeasuringState, model: FloatModel, text: SampleBuffer, sampling: Sampling, plan: BatchPlan
) -> None:
    layers = model.structure.layers
    size = plan.micro_batch_size
    first_round = text.first(sampling.num_samples)
    backward = BackwardPass(model, first_round, sampling, size)
    micro_batches = len(backward.batches)
    sums: Sums = {}
    rounds: list[dict[str, Any]] = []
    samples: list[Tensor] = []
    lacking: list[dict[str, list[int]]] = []  # the experts that each further round is for
    missing = math.inf
    while True:
        done = len(samples)
        asked = min(done + sampling.num_samples, sampling.max_samples)
        state.progress.asked_rows = asked
        samples = text.first(asked)
        if len(samples) == done:
            break
        forward_only = [
            number for number in model.group.shard(range(done, len(samples))) if number >= len(backward.samples)
        ]
        batches = stacked(samples, batch_indices(samples, forward_only, forward_size(model, sampling, size)))
        micro_batches += len(batches)
        if done:
            forward_pass(model, state, [], batches, lacking[-1], sums)
        else:
            entering = forward_pass(model, state, backward.batches, batches, None, sums)
        counts = token_counts(layers, sums)
        covered = coverage(layers, counts)
        rounds.append(
            {"processed_samples": len(samples), "collection_sufficient": is_covered(covered), "coverage": covered}
        )
        missed_before = missing
        missing = shortfall(layers, counts)
        # Stop too if this round helped little: a router that never picks some experts on this kind of text won't pick
        # them on more of it.
        if is_covered(covered) or missing > (1 - _LEAST_PROGRESS) * missed_before:
            break
        lacking.append(lacking_experts(layers, counts))
        if not sampling.measures_rounds:
            asked = state.progress.asked_rows = min(2 * len(samples), sampling.max_samples)
            samples = text.first(asked)
            break

    backward.run(entering, sums, state)
    for path in map(state.path, map(part_name, model.structure.by_block)):
        path.rename(draft.folder / path.name)
    tokens = sum(map(len, samples))
    counted = sum(map(len, samples[: rounds[-1]["processed_samples"]]))
    collection = {
        "requested_samples": sampling.num_samples,
        "seq_length": sampling.seq_len,
        "adaptive": plan.num_experts > 0,
        "adaptive_step_samples": sampling.num_samples,
        "adaptive_max_samples": sampling.max_samples,
        "available_samples": len(samples) if len(samples) < asked else None,
        "micro_batch_size": size,
        "micro_batches": sum(model.group.gather(micro_batches)),
        "batch_plan": asdict(plan),
        "processed_samples": len(samples),
        "processed_tokens": tokens,
        "counted_tokens": counted,
        "installed_modules": len(counts),
        "requires_expert_counts": plan.num_experts > 0,
        "rounds": rounds,
    }
    draft.facts.update(
        asked_rows=asked,
        rows=digest(samples),
        first_round=len(first_round),
        batch_size=size,
        collection=collection,
        counts=counts | dict.fromkeys(filter(None, (model.structure.embedding, model.structure.head)), counted),
        gradient_tokens=backward.predictions,
        lacking=lacking[0] if lacking else {},
        ranges=state.progress.ranges,
    )
