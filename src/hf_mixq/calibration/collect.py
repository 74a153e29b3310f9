"""Measures a model, in rounds until its experts are covered, or finds the measurement in the cache."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq.calibration.augmentation import with_unseen_tokens
from hf_mixq.calibration.fisher import BackwardPass, Batch
from hf_mixq.calibration.imatrix import Sums, collect_imatrix
from hf_mixq.calibration.statistics import Measurement, coverage, flatten, is_covered, part_name
from hf_mixq.data.samples import SampleBuffer
from hf_mixq.data.tokenize import batch_indices, stacked
from hf_mixq.errors import MixqError, warn
from hf_mixq.model.hidden_states import HiddenStates
from hf_mixq.model.memory import BatchPlan, plan_batches
from hf_mixq.model.offload import is_out_of_memory
from hf_mixq.model.runner import Runner
from hf_mixq.utils.cache import Entry, new_entry, open_entry
from hf_mixq.utils.distributed import ProcessGroup
from hf_mixq.utils.io import fingerprint, remove

METHOD_VERSION = 5  # raise it when the same settings would give other statistics
_DISCOUNT_TOKENS = 4096  # or a quarter of the samples, if that is more


@dataclass(frozen=True)
class Sampling:
    num_samples: int
    max_samples: int
    gradient_samples: int  # of each round
    seq_len: int
    seed: int
    batch_size: int | None
    for_gptq: bool


def digest(samples: Sequence[Tensor]) -> str:
    lengths = torch.tensor([len(sample) for sample in samples])
    return hashlib.sha256(torch.cat([lengths, *samples]).numpy().tobytes()).hexdigest()


def measure(
    runner: Runner,
    supply: SampleBuffer,
    sampling: Sampling,
    swappable: Tensor,
    identity: str,
    cache: Path,
    group: ProcessGroup,
) -> Measurement:
    """`swappable` are the token ids that may be swapped in and out of the samples before the model sees them."""
    request = (digest(supply.first(sampling.num_samples)), asdict(sampling), digest([swappable]))
    if any(other != request for other in group.gather(request)):
        raise MixqError("The processes differ in their text or options. Give each the same; hf-mixq shares it out.")
    folder = cache / "measurements" / fingerprint(METHOD_VERSION, identity, *request)
    entry = open_entry(folder)
    # Reading further samples may have the model write them, which all processes must do together.
    if all(group.gather(entry is not None)) and entry:
        if entry.facts["rows"] == digest(supply.first(entry.facts["asked_rows"])):
            return Measurement(entry, reused=True)
        remove(folder)  # the data has changed beyond its first round

    plan = plan_batches(runner, sampling.seq_len, sampling.batch_size)
    plan = replace(plan, micro_batch_size=min(group.gather(plan.micro_batch_size)))
    while True:
        try:
            with new_entry(folder) as draft:
                _measure_into(draft, runner, supply, sampling, swappable, plan, group)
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
        plan = replace(plan, micro_batch_size=plan.micro_batch_size // 2)
        warn(f"Out of memory; measuring again with {plan.micro_batch_size} samples a batch.")
    if (entry := open_entry(folder)) is None:
        raise MixqError(f"The cache entry {folder} was removed while in use. Run again.")
    return Measurement(entry, reused=False)


def _measure_into(
    draft: Entry,
    runner: Runner,
    supply: SampleBuffer,
    sampling: Sampling,
    swappable: Tensor,
    plan: BatchPlan,
    group: ProcessGroup,
) -> None:
    structure = runner.structure
    sums: Sums = {}
    entering = [HiddenStates(runner.store, [], [], []) for _ in range(structure.depth + 1)]
    batches: list[Batch] = []
    rounds: list[dict[str, Any]] = []
    samples: list[Tensor] = []
    swapped: list[Tensor] = []
    micro_batches = 0
    while True:
        done, asked = len(samples), min(len(samples) + sampling.num_samples, sampling.max_samples)
        samples = supply.first(asked)
        if len(samples) == done:
            break
        swapped += with_unseen_tokens(samples, swappable, sampling.seed)[done:]
        fresh, kept = _batches(swapped, done, sampling, plan.micro_batch_size, group)
        with runner.shell() as shell:
            stream = shell.enter([batch.ids for batch in fresh])
        passed = collect_imatrix(runner, stream, range(kept), sums, group)
        entering = [old + new for old, new in zip(entering, passed, strict=True)]
        del passed, stream
        batches += fresh[:kept]
        micro_batches += len(fresh)
        counts = {name: int(fields["tokens"]) for name, fields in sums.items()}
        found = coverage(structure.layers, counts)
        rounds.append(
            {"processed_samples": len(samples), "collection_sufficient": is_covered(found), "coverage": found}
        )
        if is_covered(found):
            break

    tokens = sum(map(len, samples))
    backward = BackwardPass(runner, batches, sampling.for_gptq, group)
    for index, found in backward.run(entering, sampling.seed):
        draft.write(part_name(index), flatten({name: sums.pop(name, {}) | fields for name, fields in found.items()}))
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
        "installed_modules": len(counts),
        "requires_expert_counts": plan.num_experts > 0,
        "rounds": rounds,
    }
    draft.facts.update(
        collection=collection,
        counts=counts | dict.fromkeys((structure.embedding, structure.head), tokens),
        gradient_tokens=sum(group.gather(sum(batch.ids.numel() for batch in batches))),
        rows=digest(samples),
        asked_rows=asked,
    )


def _batches(
    samples: Sequence[Tensor], first: int, sampling: Sampling, size: int, group: ProcessGroup
) -> tuple[list[Batch], int]:
    """This process's batches of the samples from `first` on, and how many of them go through the backward pass."""
    gradients = max(sampling.gradient_samples, group.size)
    discounts = min(max(-(-_DISCOUNT_TOKENS // sampling.seq_len), sampling.num_samples // 4, group.size), gradients)
    mine, batches, kept = group.shard(range(first, len(samples))), [], 0
    for low, high in itertools.pairwise((0, discounts, gradients, len(samples))):
        groups = batch_indices(samples, (sample for sample in mine if low <= sample - first < high), size)
        for numbers, ids in zip(groups, stacked(samples, groups), strict=True):
            batches.append(Batch(ids, numbers, feeds_discounts=low == 0))
        kept += len(groups) * (low < gradients)
    return batches, kept
