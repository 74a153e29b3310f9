"""The calibration stage: from the options to samples, and from samples to statistics."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.sample import SampleBuffer, blended, extras_of
from hf_mixq.hf.data.tokenize import dataset_samples, passages
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.model.tasks import Task
from hf_mixq.quant import Scheme
from hf_mixq.quant.activations import INPUT_TYPES
from hf_mixq.stages.calibration.collect import Sampling, measure
from hf_mixq.stages.calibration.self_generation import generated_samples
from hf_mixq.stages.calibration.statistics import Measurement, Needs
from hf_mixq.stages.rounding.rounders.rtn import Rounder
from hf_mixq_spec import MixqError, warn
from hf_mixq_spec.datasets import describe
from hf_mixq_spec.settings import CalibrationSettings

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


def dataset_name(settings: CalibrationSettings, task: Task) -> str:
    is_text = task == Task.TEXT
    own = "written by the model itself" if is_text else "model-written passages and queries that come with hf-mixq"
    added = f" and {settings.written_samples} samples {own}" if settings.written_samples and is_text else ""
    return own if settings.dataset is None else describe(settings.dataset) + added


def dataset_supply(structure: ModelStructure, encoder: Encoder, settings: CalibrationSettings) -> Iterator[Tensor]:
    """As many of the dataset's samples as a run may ask for."""
    has_experts = any(layer.expert_group for layer in structure.layers)
    most = (settings.max_samples or _MOST_ROUNDS * settings.num_samples) if has_experts else settings.num_samples
    column, seed = settings.text_column, settings.seed
    return dataset_samples(settings.dataset, encoder, column=column, most=most, seed=seed)


def gather_samples(
    model: FloatModel, encoder: Encoder, settings: CalibrationSettings, rounder: type[Rounder]
) -> Samples:
    is_text = model.structure.task == Task.TEXT
    wanted, added, length = settings.num_samples, settings.written_samples * is_text, encoder.length
    most, effort = settings.max_samples or _MOST_ROUNDS * wanted, settings.effort
    if settings.dataset is None and not is_text:
        given = SampleBuffer(iter(passages("passages.jsonl", encoder)))
    elif settings.dataset is None:
        given = SampleBuffer(generated_samples(model, encoder, wanted, settings.seed))
    else:
        given = SampleBuffer(dataset_supply(model.structure, encoder, settings))
    if not (first := given.first(wanted)):
        raise MixqError(
            f"dataset ({describe(settings.dataset)}) holds no text. Give some, or leave it out and the model "
            "writes its own."
        )
    if (count := len(first) + added) < model.group.size:
        raise MixqError(f"{count} samples can't be shared by {model.group.size} processes. Give more samples.")
    if not rounder.takes_images and any(map(extras_of, first)):
        raise MixqError(f'rounding="{rounder.name}" takes no images. Use rounding="gptq", or text alone.')
    if not is_text or any(map(extras_of, first)):  # each sample is as long as its record
        if len(first) < (wanted if settings.dataset is not None else min(wanted, effort.samples)):
            warn(f"The dataset gives {len(first)} samples, where {wanted} were asked for. Quality may suffer.")
    elif (tokens := sum(map(len, first))) < wanted * length:
        warn(
            f"The dataset gives {tokens} tokens, where {wanted} × {length} = "
            f"{wanted * length} were asked for. Quality may suffer."
        )
    if added:
        given = SampleBuffer(
            blended(given, wanted, itertools.islice(generated_samples(model, encoder, added, settings.seed), added))
        )
    # A text that has one output gives one probe, not one a token, so all of them are needed.
    enough = effort.gradient_samples(wanted + added, length) if is_text else wanted
    gradients, for_gptq = settings.gradient_samples or enough, rounder.needs is Needs.HESSIANS
    counts = wanted + added, most + added, min(gradients, wanted + added)
    if for_gptq and min(gradients, count) == 1:
        warn(
            "With one sample for gradients, none is left to validate on, so the predicted KL may be far off and "
            "the widths poorly chosen. Give more text, raise num_samples or gradient_samples, or lower seq_len."
        )
    given.first(wanted + added)  # so that generating them is timed with this stage
    return Samples(Sampling(*counts, length, settings.seed, settings.batch_size, for_gptq), given)


def refining_samples(
    model: FloatModel, encoder: Encoder, settings: CalibrationSettings, samples: Samples, bpw: float
) -> list[Tensor]:
    """Self-generated text that rounding doesn't see. There is none with images, whose calibration it could undo."""
    count = settings.effort.refining_samples(samples.sampling.num_samples, bpw)
    if not count or model.structure.task != Task.TEXT or any(map(extras_of, samples.first)):
        return []
    count = max(count, 2 * model.group.size)
    return list(itertools.islice(generated_samples(model, encoder, count, settings.seed + _SEEDS), count))


def calibrate(model: FloatModel, encoder: Encoder, samples: Samples, schemes: Iterable[Scheme] = ()) -> Measurement:
    """`schemes` are those that may be chosen."""
    input_types = tuple(sorted({INPUT_TYPES.index(scheme.inputs) for scheme in schemes if scheme.inputs}))
    # An imatrix may go to other tools, so it is of the text as given. An embedding model fared worse with swaps.
    swaps = samples.sampling.for_gptq and model.structure.task == Task.TEXT
    swappable = encoder.ordinary[: None if swaps else 0]
    return measure(model, samples.supply, replace(samples.sampling, input_types=input_types), swappable)
