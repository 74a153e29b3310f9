"""The calibration stage: from the options to samples, and from samples to statistics."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.sample import SampleBuffer, blended, extras_of
from hf_mixq.hf.data.tokenize import dataset_samples, packaged, packaged_lines, passages
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.passes import together
from hf_mixq.hf.model.runnable import require_gradients
from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant import Scheme
from hf_mixq.quant.activations import INPUT_TYPES
from hf_mixq.quant.ranges import Ranges
from hf_mixq.spec import MixqError, note, warn
from hf_mixq.spec.datasets import describe
from hf_mixq.spec.settings import CalibrationSettings
from hf_mixq.stages.calibration.collect import measure
from hf_mixq.stages.calibration.extra_text import ExtraText
from hf_mixq.stages.calibration.forward import SAMPLES_FOR_RANGES, measure_ranges, own_samples
from hf_mixq.stages.calibration.overfit import measured_overfit, most_samples
from hf_mixq.stages.calibration.rng import with_unseen_tokens
from hf_mixq.stages.calibration.statistics import Measurement, Needs, Sampling
from hf_mixq.stages.rounding.rounders.rtn import Rounder

_FILLING = "The {} samples that the dataset lacks are {}, unless written_samples=0 (--written-samples 0)."
_PASSAGES = "model-written passages and queries that come with hf-mixq"
_MOST_ROUNDS = 8
# Samples are added in multiples of this, so that float noise between machines seldom changes how many are added.
_STEP = 16
_SEEDS = 2**32  # users' seeds are below this, so adding a multiple of it gives a seed that no user can give


@dataclass(frozen=True)
class Samples:
    sampling: Sampling
    supply: SampleBuffer
    settings: CalibrationSettings
    most: int  # the most samples that rounding may use, apart from further rounds for experts
    written: int  # how many samples the model wrote to add to the first round
    writes: bool  # whether the model may write any further samples that are needed
    given: Sequence[Tensor]  # the dataset's plain text in the first round, which generated text continues
    extra: ExtraText
    refining: list[Tensor] = field(default_factory=list)  # `refining_samples` fills it

    @property
    def first(self) -> list[Tensor]:
        """The samples of the first round. Further rounds follow only while some experts have seen too few tokens."""
        return self.supply.first(self.sampling.num_samples)


def dataset_name(settings: CalibrationSettings, measured: Measurement | None) -> str:
    origin = measured.origin if measured else ""
    added = f" and {measured.written} samples {origin}" if measured and measured.written else ""
    return origin if settings.dataset is None else describe(settings.dataset) + added


def _most(runner: Runner, encoder: Encoder, settings: CalibrationSettings) -> int:
    return most_samples(runner.structure, top_k(runner.text_config), settings, encoder.length)


def dataset_supply(runner: Runner, encoder: Encoder, settings: CalibrationSettings) -> Iterator[Tensor]:
    """Yields as many of the dataset's samples as a run may ask for."""
    has_experts = any(layer.expert_group for layer in runner.structure.layers)
    most = (settings.max_samples or _MOST_ROUNDS * settings.num_samples) if has_experts else settings.num_samples
    most = max(most, _most(runner, encoder, settings) - settings.written_samples)
    return dataset_samples(settings.dataset, encoder, column=settings.text_column, most=most, seed=settings.seed)


def _supply(model: FloatModel, encoder: Encoder, settings: CalibrationSettings, extra: ExtraText) -> Iterator[Tensor]:
    if settings.dataset is not None:
        return dataset_supply(model.runner, encoder, settings)
    if model.structure.predicts_tokens:
        return extra.supply(settings.num_samples, settings.seed)
    return iter(passages("passages.jsonl", encoder))


def _tell_if_short(
    first: Sequence[Tensor], settings: CalibrationSettings, length: int | None, filling: ExtraText | None
) -> None:
    """Tells the user if the dataset is too short. `length` is None if each sample is one record, of any length."""
    wanted = settings.num_samples
    if filling:
        if len(first) < wanted:
            note(_FILLING.format(wanted - len(first), filling.origin))
    elif length is None:
        if len(first) < (wanted if settings.dataset is not None else min(wanted, settings.effort.samples)):
            warn(f"The dataset gives {len(first)} samples, where {wanted} were asked for. Quality may suffer.")
    else:
        tokens = sum(map(len, first))
        if tokens < wanted * length:
            warn(
                f"The dataset gives {tokens} tokens, where {wanted} × {length} = "
                f"{wanted * length} were asked for. Quality may suffer."
            )


def gather_samples(
    model: FloatModel, encoder: Encoder, settings: CalibrationSettings, rounder: type[Rounder]
) -> Samples:
    require_gradients(model.runner)
    is_text = model.structure.predicts_tokens
    for_gptq = rounder.needs is Needs.HESSIANS
    wanted = settings.num_samples
    length = encoder.length
    extra = ExtraText(model, encoder, must_write=settings.dataset is not None and not settings.fills)
    supply = SampleBuffer(_supply(model, encoder, settings, extra))
    first = supply.first(wanted)
    if not first:
        raise MixqError(
            f"dataset ({describe(settings.dataset)}) holds no text. Give some, or leave it out and the model "
            "writes its own."
        )
    is_plain = is_text and not any(map(extras_of, first))
    writes = is_plain and for_gptq and (settings.fills or settings.dataset is None)
    total = wanted + settings.written_samples if is_text else wanted
    added = total - (len(first) if writes else wanted)
    count = len(first) + added
    if count < model.group.size:
        raise MixqError(f"{count} samples can't be shared by {model.group.size} processes. Give more samples.")
    if not rounder.takes_images and any(map(extras_of, first)):
        raise MixqError(f'rounding="{rounder.name}" takes no images. Use rounding="gptq", or text alone.')
    _tell_if_short(first, settings, length if is_plain else None, extra if writes else None)
    given = first if is_plain and settings.dataset is not None else []
    if added:
        written = extra.take(added, settings.seed, "Generating text", given)
        supply = SampleBuffer(blended(supply, len(first), written, settings.effort.dataset_weight))
    largest = _most(model.runner, encoder, settings) if is_plain and for_gptq else total
    gradients = settings.for_gradients(largest, length, is_text)
    if for_gptq and min(gradients, count) == 1:
        warn(
            "With one sample for gradients, none is left to validate on, so the predicted KL may be far off and "
            "the widths poorly chosen. Give more text, raise num_samples or gradient_samples, or lower seq_len."
        )
    most = (settings.max_samples or _MOST_ROUNDS * wanted) + total - wanted
    sampling = Sampling(total, most, gradients, length, settings.seed, settings.batch_size, for_gptq)
    has_experts = any(layer.expert_group for layer in model.structure.layers)
    if has_experts and for_gptq and most > total and any(model.group.gather(model.runner.fetches_weights)):
        sampling = replace(sampling, measures_rounds=False)
    return Samples(sampling, supply, settings, largest, added, writes, given, extra)


def refining_samples(model: FloatModel, settings: CalibrationSettings, samples: Samples, bpw: float) -> list[Tensor]:
    """Generates the samples for refinement, which rounding doesn't see.

    A run with images gets none, since refining on text alone could undo what was calibrated on the images.
    """
    count = settings.effort.refining_samples(samples.sampling.num_samples, bpw)
    if not count or not model.structure.predicts_tokens or any(map(extras_of, samples.first)):
        return []
    count = max(count, 2 * model.group.size)
    if not samples.refining:  # every size of a family gets the same
        samples.refining.extend(
            samples.extra.take(count, settings.seed + _SEEDS, "Generating to refine", samples.given)
        )
    return samples.refining


def calibrate(model: FloatModel, encoder: Encoder, samples: Samples, schemes: Iterable[Scheme] = ()) -> Measurement:
    """Measures the model on `samples`, and adds more if GPTQ would overfit. `schemes` are the candidates.

    The result's ranges leave those added samples out, so that they can share a later pass.
    """
    roundings = {scheme.as_served().inputs for scheme in schemes}
    input_types = tuple(place for place, rounding in enumerate(INPUT_TYPES) if rounding in roundings)
    is_text = model.structure.predicts_tokens
    # Tokens are swapped for ones that the text lacks only for GPTQ on a model that predicts tokens. An imatrix may go
    # to other tools, so it must describe the text as given. An embedding model fared worse with swapped tokens.
    swaps = samples.sampling.for_gptq and is_text
    swappable = encoder.ordinary[: None if swaps else 0]
    measured = measure(model, samples.supply, replace(samples.sampling, input_types=input_types), swappable)
    given = set(map(id, samples.given))
    measured.weights = [
        samples.settings.effort.dataset_weight if id(sample) in given else 1 for sample in samples.first
    ]
    measured.written = samples.written
    if is_text:
        measured.other_languages = _other_languages(encoder)
    overfit = measured_overfit(measured, model.structure, top_k(model.runner.text_config)) if swaps else None
    if overfit is not None:
        _add_text(model, encoder, samples, measured, overfit)
    if measured.written or samples.settings.dataset is None:
        measured.origin = samples.extra.origin if is_text else _PASSAGES
    return measured


def _other_languages(encoder: Encoder) -> list[Tensor]:
    """Returns two short samples of the package's prompts that are not in plain ASCII."""
    prompts = packaged("prompts.jsonl", encoder, as_prompt=True)
    records = packaged_lines("prompts.jsonl")
    foreign = [ids for ids, record in zip(prompts, records, strict=True) if not str(record).isascii()]
    halves = (list(itertools.chain.from_iterable(foreign[start::2])) for start in range(2))
    return [torch.tensor(ids[: min(encoder.length, 256)]) for ids in halves]


def ranges_alone(model: FloatModel, encoder: Encoder, settings: CalibrationSettings) -> Ranges:
    """Measures the largest activations for a run that collects no statistics, since its kernels must not overflow."""
    given = []
    if settings.dataset is not None:
        count = min(2 * SAMPLES_FOR_RANGES, settings.num_samples)
        given = list(itertools.islice(dataset_supply(model.runner, encoder, settings), count))
    return together(model.runner, "Measuring ranges", measure_ranges(model, given or own_samples(encoder)))[0]


def _add_text(model: FloatModel, encoder: Encoder, samples: Samples, measured: Measurement, overfit: float) -> None:
    """Adds samples until the overfit is small enough: the dataset's while it lasts, and then generated ones."""
    settings = samples.settings
    first = measured.first_round
    read = len(measured.given)
    lacking = _STEP * math.ceil(first * (overfit / settings.effort.overfit - 1) / _STEP)
    count = model.group.gather(max(min(lacking, samples.most - samples.sampling.num_samples), 0))[0]
    given = []
    if settings.dataset is not None:
        given = [sample for sample in samples.supply.first(read + count)[read:] if not extras_of(sample)]
    rest = count - len(given) if samples.writes else 0
    if rest and settings.dataset is not None:
        note(_FILLING.format(rest, samples.extra.origin))
    written = samples.extra.take(rest, settings.seed + 2 * _SEEDS, "Generating more text", samples.given)
    added = given + written
    if added:
        swapped = with_unseen_tokens(samples.first + added, encoder.ordinary, settings.seed)[first:]
        measured.add(added, swapped)
        measured.written += len(written)
        measured.weights += [settings.effort.dataset_weight] * len(given) + [1] * len(written)
    measured.overfit = overfit * first / measured.first_round
