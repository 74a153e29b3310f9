"""The held-out text that quality is measured on."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.sample import extras_of
from hf_mixq.hf.data.tokenize import dataset_samples, packaged, packaged_lines, passages
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.tokenizers import stop_tokens
from hf_mixq.spec import MixqError, warn
from hf_mixq.spec.datasets import PRESETS, describe
from hf_mixq.spec.settings import EvaluationSettings
from hf_mixq.stages.evaluation.tool_calls import ToolCalls, given_calls, own_calls

DEFAULT_NAME = "hf-mixq held-out text v2"
PASSAGES_NAME = "hf-mixq held-out passages v1"
OWN_SAMPLES = 69  # how many samples the package's own held-out text has
OWN_TOKENS = 15_000  # how many tokens that text has; roughly, since it depends on the tokenizer
USUAL_OWN_SAMPLES = 35  # the default number to use; always the same samples, so any two checkpoints can be compared
DEFAULT_SAMPLES = 8
DEFAULT_TEXTS = 256  # the default number of samples for a model that outputs one embedding or score for each text
# The default number of samples with max_kl, half of which steer the search. It is larger than usual, since two sets of
# eight samples can differ by 30% in KL.
SEARCH_SAMPLES = 32
GREEDY_TOKENS = 24
ANSWER_TOKENS = 256  # the length of the answers in which to look for loops
_TOO_SHORT = 64  # if answers could be no longer than this, loops are not counted
_RUN = 64  # two texts share this many tokens in a row only if one quotes the other
_WORRYING_OVERLAP = 0.05


@dataclass(frozen=True)
class HeldOut:
    name: str
    model_written: bool
    samples: Sequence[Tensor]
    prompts: Sequence[list[int]] = ()  # for the short greedy answers that are compared with the float model's
    overlap: float = 0.0  # the share of this text that is also in the calibration text
    domains: Sequence[str] = ()  # each sample's domain, such as code or chat; only the package's own text has them
    questions: Sequence[list[int]] = ()  # prompts for the long answers in which loops are counted
    answer_tokens: int = 0
    stops: Sequence[int] = ()  # the tokens that end an answer
    tool_calls: ToolCalls | None = None

    def halves(self) -> tuple["HeldOut", "HeldOut"]:
        """Splits the samples alternately into one part for the max_kl search and one to report on."""
        if len(self.samples) < 2:
            raise MixqError(
                "max_kl needs two samples of held-out text: one to search with, one to report on. Give more."
            )
        places = range(len(self.samples))
        return self.only(places[::2]), self.only(places[1::2])

    def only(self, places: Sequence[int]) -> "HeldOut":
        domains = [self.domains[place] for place in places if self.domains]
        return replace(self, samples=[self.samples[place] for place in places], domains=domains)

    def apart_from(self, calibration: Sequence[Tensor]) -> "HeldOut":
        if _identity(self.samples[0]) == _identity(calibration[0]) and not self.model_written:
            raise MixqError(
                "eval_dataset starts with the same text as dataset. Give text that calibration doesn't see."
            )
        seen = {hash(run) for sample in calibration for run in _runs(sample, 1)}
        runs = [hash(run) in seen for sample in self.samples for run in _runs(sample, _RUN)]
        overlap = sum(runs) / max(len(runs), 1)
        if overlap > _WORRYING_OVERLAP:
            warn(f"{overlap:.0%} of the held-out text is also calibration text, so its KL will look too good.")
        return replace(self, overlap=overlap)


def _identity(sample: Tensor) -> tuple[object, ...]:
    extras = extras_of(sample)
    return (*sample.tolist(), extras.digest if extras else None)


def _runs(sample: Tensor, step: int) -> list[tuple[object, ...]]:
    # All images have the same token ids, so such samples are compared whole.
    if extras_of(sample) or len(sample) < _RUN:
        return [_identity(sample)]
    ids = tuple(sample.tolist())
    return [ids[start : start + _RUN] for start in range(0, len(ids) - _RUN + 1, step)]


def held_out(encoder: Encoder, settings: EvaluationSettings) -> HeldOut:
    if encoder.task != Task.TEXT:
        if settings.dataset is not None:
            return _given_text(encoder, settings, DEFAULT_TEXTS)
        return HeldOut(PASSAGES_NAME, True, passages("held_out_passages.jsonl", encoder)[: settings.samples])
    calls = None
    given = settings.dataset
    if given is None:
        text = _own_text(encoder, settings)
    else:
        first, second = itertools.tee(given) if isinstance(given, Iterator) else (given, given)  # it is read twice
        usual_samples = SEARCH_SAMPLES if settings.steers_search else DEFAULT_SAMPLES
        text = replace(_given_text(encoder, replace(settings, dataset=first), usual_samples), name=describe(given))
        if not (isinstance(given, str) and given in PRESETS):
            calls = given_calls(second, settings.text_column, encoder, text.name)
    length = answer_tokens(encoder.length, encoder.context, settings)
    return replace(
        text,
        prompts=_prompts("greedy_prompts.jsonl", encoder, GREEDY_TOKENS),
        questions=_prompts("long_answer_prompts.jsonl", encoder, length) if length else (),
        answer_tokens=length,
        stops=stop_tokens(encoder.tokenizer),
        tool_calls=calls or own_calls(encoder, is_brief=settings.own_samples is not None),
    )


def _own_text(encoder: Encoder, settings: EvaluationSettings) -> HeldOut:
    samples = [torch.tensor(ids[: encoder.context]) for ids in packaged("held_out.jsonl", encoder)]
    count = settings.samples or (OWN_SAMPLES if settings.steers_search else settings.own_samples or USUAL_OWN_SAMPLES)
    if count > OWN_SAMPLES:
        raise MixqError(f"eval_samples={count}, but the package's text has {OWN_SAMPLES}. For more, give eval_dataset.")
    domains = [record["domain"] for record in packaged_lines("held_out.jsonl")]
    # The samples are in order of domain, so evenly spaced ones keep the domains' shares.
    places = [place * OWN_SAMPLES // count for place in range(count)]
    return HeldOut(DEFAULT_NAME, True, samples, domains=domains).only(places)


def _given_text(encoder: Encoder, settings: EvaluationSettings, usual_samples: int) -> HeldOut:
    name = describe(settings.dataset)
    count = settings.samples or usual_samples
    samples = list(dataset_samples(settings.dataset, encoder, column=settings.text_column, most=count, held_out=True))
    if not samples:
        raise MixqError(f"eval_dataset ({name}) holds no text. Give some, or leave it out.")
    return HeldOut(name, False, samples)


def answer_tokens(seq_len: int, context: int | None, settings: EvaluationSettings) -> int:
    """Returns the long answers' length, or 0 for none. It is at most `seq_len`, so that a short run stays short."""
    length = min(ANSWER_TOKENS, seq_len, (context or 1 << 20) // 2)
    return length if length > _TOO_SHORT and settings.own_samples is None else 0


def _prompts(name: str, encoder: Encoder, answer: int) -> list[list[int]]:
    room = (encoder.context or 1 << 20) - answer
    if room <= 0:
        return []
    return [ids[-room:] for ids in packaged(name, encoder, as_prompt=True)]
