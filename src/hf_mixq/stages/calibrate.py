"""The calibration stage: from the options to samples, and from samples to statistics."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from hf_mixq.stages.calibration.collect import Sampling, measure
from hf_mixq.stages.calibration.self_generation import generated_samples
from hf_mixq.stages.calibration.statistics import Measurement, Needs
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq_spec.effort import get_effort
from hf_mixq.hf.data.sample import extras_of
from hf_mixq.core.task import Task
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.load import describe
from hf_mixq.hf.data.samples import SampleBuffer, blended
from hf_mixq.hf.data.tokenize import dataset_samples, passages
from hf_mixq_spec.errors import MixqError, warn
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.stages.rounding.rounders import get_rounder

_MOST_ROUNDS = 8
_SEEDS = 2**32  # that users can give


@dataclass(frozen=True)
class Samples:
    sampling: Sampling
    supply: SampleBuffer

    @property
    def first(self) -> list[Tensor]:
        """Those of the first round. Further rounds follow only while experts lack coverage."""
        return self.supply.first(self.sampling.num_samples)


def dataset_name(context: FloatModel, config: MixedQuantConfig) -> str:
    is_text = context.runner.structure.task == Task.TEXT
    own = "written by the model itself" if is_text else "model-written passages and queries that come with hf-mixq"
    added = f" and {config.written_samples} samples {own}" if config.written_samples and is_text else ""
    return own if config.dataset is None else describe(config.dataset) + added


def dataset_supply(runner: Runner, encoder: Encoder, config: MixedQuantConfig, length: int) -> Iterator[Tensor]:
    """As many of the dataset's samples as a run may ask for."""
    has_experts = any(layer.expert_group for layer in runner.structure.layers)
    most = (config.max_samples or _MOST_ROUNDS * config.num_samples) if has_experts else config.num_samples
    column, seed = config.text_column, config.seed
    return dataset_samples(config.dataset, encoder, column=column, length=length, most=int(most), seed=seed)


def gather_samples(context: FloatModel, config: MixedQuantConfig) -> Samples:
    is_text, rounder = context.runner.structure.task == Task.TEXT, get_rounder(config.rounding)
    wanted, added, length = int(config.num_samples), config.written_samples * is_text, context.seq_len
    most, effort = config.max_samples or _MOST_ROUNDS * wanted, get_effort(config.effort)
    if config.dataset is None and not is_text:
        given = SampleBuffer(iter(passages("passages.jsonl", context.encoder, length)))
    elif config.dataset is None:
        given = SampleBuffer(_generated(context, wanted, config.seed))
    else:
        given = SampleBuffer(dataset_supply(context.runner, context.encoder, config, length))
    if not (first := given.first(wanted)):
        raise MixqError(
            f"dataset ({describe(config.dataset)}) holds no text. Give some, or leave it out and the model "
            "writes its own."
        )
    if (count := len(first) + added) < context.group.size:
        raise MixqError(f"{count} samples can't be shared by {context.group.size} processes. Give more samples.")
    if not rounder.takes_images and any(map(extras_of, first)):
        raise MixqError(f'rounding="{config.rounding}" takes no images. Use rounding="gptq", or text alone.')
    if not is_text or any(map(extras_of, first)):  # each sample is as long as its record
        if len(first) < (wanted if config.dataset is not None else min(wanted, effort.samples)):
            warn(f"The dataset gives {len(first)} samples, where {wanted} were asked for. Quality may suffer.")
    elif (tokens := sum(map(len, first))) < wanted * length:
        warn(
            f"The dataset gives {tokens} tokens, where {wanted} × {length} = "
            f"{wanted * length} were asked for. Quality may suffer."
        )
    if added:
        given = SampleBuffer(blended(given, wanted, itertools.islice(_generated(context, added, config.seed), added)))
    # A text that has one output gives one probe, not one a token, so all of them are needed.
    enough = effort.gradient_samples(wanted + added, length) if is_text else wanted
    gradients, for_gptq = config.gradient_samples or enough, rounder.needs is Needs.HESSIANS
    counts = wanted + added, most + added, min(gradients, wanted + added)
    if for_gptq and min(gradients, count) == 1:
        warn(
            "With one sample for gradients, none is left to validate on, so the predicted KL will be far too low and "
            "the widths poorly chosen. Give more text, raise num_samples or gradient_samples, or lower seq_len."
        )
    given.first(wanted + added)  # so that generating them is timed with this stage
    return Samples(Sampling(*counts, length, config.seed, config.batch_size, for_gptq), given)


def refining_samples(context: FloatModel, config: MixedQuantConfig, samples: Samples, bpw: float) -> list[Tensor]:
    """Self-generated text that rounding doesn't see. It could undo what calibration did for images."""
    count = get_effort(config.effort).refining_samples(samples.sampling.num_samples, bpw)
    if not count or not refines(context, config) or any(map(extras_of, samples.first)):
        return []
    count = max(count, 2 * context.group.size)
    return list(itertools.islice(_generated(context, count, config.seed + _SEEDS), count))


def refines(context: FloatModel, config: MixedQuantConfig) -> bool:
    return bool(get_effort(config.effort).samples_a_refining) and context.runner.structure.task == Task.TEXT


def _generated(context: FloatModel, count: int, seed: int) -> Iterator[Tensor]:
    return generated_samples(
        context.runner, context.encoder, count=count, length=context.seq_len, seed=seed,
        identity=context.identity, cache=context.cache, group=context.group,
    )  # fmt: skip


def calibrate(context: FloatModel, samples: Samples) -> Measurement:
    # An imatrix may go to other tools, so it is of the text as given. An embedding model fared worse with swaps.
    swaps = samples.sampling.for_gptq and context.runner.structure.task == Task.TEXT
    swappable = context.encoder.ordinary[: None if swaps else 0]
    return measure(
        context.runner, samples.supply, samples.sampling, swappable, context.identity, context.cache, context.group
    )
