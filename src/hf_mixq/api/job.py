"""A job is a float model with everything about its target that can be settled before the long work."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from hf_mixq.api.advice import advise, memory_advice, packing_advice, release_advice
from hf_mixq.api.budget import with_everything
from hf_mixq.api.costs import most_demanding
from hf_mixq.api.plan_files import load_map
from hf_mixq.api.problem import outlined, problem_for, with_runtime
from hf_mixq.api.room import require_disk_room
from hf_mixq.formats import format_named
from hf_mixq.formats.common.format import Format, Prepared
from hf_mixq.formats.common.layout import Blueprint
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.float_model import FloatModel, open_float_model
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.origin import WeightSource
from hf_mixq.hf.sources.side_files import CARD
from hf_mixq.publish.card_merge import split_card
from hf_mixq.publish.output import require_clear_way
from hf_mixq.quant.ranges import Ranges
from hf_mixq.spec import MixqError, Settings
from hf_mixq.stages.allocate import Estimates, Goal, set_goal
from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.stages.calibrate import Samples
from hf_mixq.stages.calibration.statistics import Measurement
from hf_mixq.stages.evaluate import held_out_text
from hf_mixq.stages.evaluation.data import HeldOut
from hf_mixq.stages.rounding.rounders import ROUNDERS
from hf_mixq.stages.rounding.rounders.rtn import Rounder


@dataclass(frozen=True)
class Job:
    model: FloatModel
    encoder: Encoder
    settings: Settings  # with the runtime and a preset's size in bytes filled in, since both depend on the model
    prepared: Prepared
    goal: Goal
    held_out: HeldOut | None  # the text to evaluate on
    # Measuring fills the rest in. If a job needs no statistics, to choose schemes or to round, it gets only `ranges`.
    ranges: Ranges = field(default_factory=dict)
    samples: Samples | None = None
    measurement: Measurement | None = None
    estimates: Estimates | None = None

    @property
    def format(self) -> type[Format]:
        return format_named(self.settings.candidates)

    @property
    def problem(self) -> Problem:
        return self.goal.problem

    @property
    def rounder(self) -> type[Rounder]:
        return ROUNDERS[self.settings.rounding.method]


def open_jobs(
    model: PreTrainedModel, source: WeightSource, sizes: Sequence[Settings], outputs: Sequence[Path | None] = ()
) -> list[Job]:
    """Opens the model once, for sizes that differ only in their budgets and in what a preset brings."""
    opened, encoder = open_for_work(model, source, most_demanding(sizes))
    sizes = [with_runtime(settings, opened.structure, quietly=number > 0) for number, settings in enumerate(sizes)]
    if any(outputs):
        opened.group.on_main(lambda: _require_room(opened, sizes, outputs))
    held_out = held_out_text(encoder, sizes[0].evaluation)
    return [_job(opened, encoder, settings, held_out) for settings in sizes]


def _job(opened: FloatModel, encoder: Encoder, settings: Settings, held_out: HeldOut | None) -> Job:
    candidates = settings.candidates
    prepared = format_named(candidates).prepare(
        opened, candidates.base_file, target=settings.target, has_projector=candidates.has_projector
    )
    prepared = with_everything(Blueprint.of(opened), prepared, settings)
    opened = replace(opened.with_structure(prepared.structure), names=prepared.names)
    settings = replace(settings, target=prepared.sized(settings.target))
    goal = goal_for(opened, settings, prepared)
    advise(packing_advice(goal.problem, goal.budget))
    if goal.budget:
        advise(release_advice(goal.problem))
        nbytes = min(goal.budget.nbytes, goal.problem.byte_range[1])
        advise(memory_advice(prepared, settings, 8 * nbytes / goal.problem.weights))
    return Job(opened, encoder, settings, prepared, goal, held_out)


def _require_room(opened: FloatModel, sizes: Sequence[Settings], outputs: Sequence[Path | None]) -> None:
    """Goes by shapes alone, since preparing a format may take long."""
    needs = []
    for settings, output in zip(sizes, outputs, strict=True):
        if output:
            require_clear_way(output, format_named(settings.candidates), opened.side_files)
        prepared = outlined(Blueprint.of(opened), settings)
        needs.append((problem_for(prepared, settings), prepared.sized(settings.target), output))
    require_disk_room(needs, opened.cache.root)


def open_for_work(model: PreTrainedModel, source: WeightSource, settings: Settings) -> tuple[FloatModel, Encoder]:
    for_gptq = settings.rounding.method == "gptq"
    opened, encoder = open_float_model(model, source, settings.loading, settings.calibration.seq_len, for_gptq)
    try:
        # Our model card takes its licence from the source's card, so a card with broken YAML is refused now.
        split_card(opened.side_files.get(CARD, b"").decode(errors="replace"))
    except MixqError as error:
        raise MixqError(f"{source.origin.name}: its {error}") from error
    need_tokens = [name for name in ("max_kl", "written_samples") if settings.given.get(name)]
    if settings.sensitivity == "kl":
        need_tokens.append('sensitivity="kl"')
    task = opened.structure.task
    if need_tokens and task != Task.TEXT:
        raise MixqError(
            f"{need_tokens[0]} needs a model that predicts tokens, and this one gives {task}s. Leave it out."
        )
    return opened, encoder


def goal_for(
    model: FloatModel, settings: Settings, prepared: Prepared, samples: Sequence[Tensor] | None = None
) -> Goal:
    problem = problem_for(prepared, settings, samples)
    bit_map = load_map(settings.target.plan) if settings.target.plan else None
    return set_goal(model, problem, settings.target, bit_map, settings.sensitivity)
