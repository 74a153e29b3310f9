"""The stages of a run, in order. A run makes one size or several, and `plan` ends after `measure`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_mixq.api.advice import advise, padding_advice
from hf_mixq.api.costs import Workload, needs_ranges, needs_statistics, steps_of
from hf_mixq.api.job import Job, goal_for, open_jobs
from hf_mixq.api.machine import Machine
from hf_mixq.api.rehearsal import rehearsed
from hf_mixq.api.result import Findings, Result, describe
from hf_mixq.api.room import require_disk_room
from hf_mixq.formats import import_imatrix
from hf_mixq.hf.model.passes import Walk, together
from hf_mixq.hf.sources.origin import WeightSource
from hf_mixq.quant.layer import TOWER
from hf_mixq.spec import MixqError, Settings
from hf_mixq.spec.settings import DEFAULT_BPW
from hf_mixq.stages.allocate import allocate, estimate_sensitivity, within_ranges
from hf_mixq.stages.allocation.kl_search import Trial
from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.stages.calibrate import calibrate, gather_samples, ranges_alone, refining_samples
from hf_mixq.stages.evaluate import Evaluation, search_plan
from hf_mixq.stages.evaluation.reference import Reference
from hf_mixq.stages.refine import refine_model
from hf_mixq.stages.round import prepare_rounding, rounding_key, rounding_walks
from hf_mixq.stages.rounding.driver import Size
from hf_mixq.stages.rounding.results import ResumeState, RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import RoundingInputs
from hf_mixq.utils import fast_matmuls, grouped
from hf_mixq.utils.progress import Stopwatch, overall

SIZE_FAILURES = (MixqError, MemoryError, OSError, RuntimeError)  # one size may end so while the others go on


@dataclass(frozen=True)
class Request:
    """Asks for one size. If its `output` folder is known, what would keep it from being saved is refused first."""

    settings: Settings
    resume: ResumeState
    output: Path | None = None


@dataclass(frozen=True)
class _Planned:
    job: Job
    inputs: RoundingInputs
    resume: ResumeState
    plan: Plan
    trials: Sequence[Trial] = ()

    def results(self, *variant: str) -> RoundedModel:
        model = self.job.model
        key = rounding_key(model, self.job.rounder, self.inputs, self.plan)
        return self.resume.open(model.cache.path("resume", *key, *variant), self.plan, model.group)


def run(model: PreTrainedModel, source: WeightSource, request: Request) -> Result:
    (result,) = run_sizes(model, source, [request])
    if isinstance(result, Exception):
        raise result
    return result


@torch.no_grad()
@fast_matmuls()
def run_sizes(model: PreTrainedModel, source: WeightSource, requests: Sequence[Request]) -> list[Result | Exception]:
    """Quantizes a model to files in the cache, and leaves the model itself float. The sizes share every pass."""
    watch = Stopwatch()
    with watch("preparing"):
        jobs = open_jobs(
            model, source, [request.settings for request in requests], [request.output for request in requests]
        )
        inputs = list(map(_rounding_inputs, jobs))
        require_disk_room([(job.problem, job.settings.target, None) for job in jobs], jobs[0].model.cache.root)
    with watch("rehearsing"):
        loaders = _rehearsed(jobs)
    with overall(_expected_seconds(jobs)):
        jobs = _measure_all(jobs, watch)
        with watch("searching" if jobs[0].settings.target.max_kl else "allocating"):
            sizes = list(map(_choose_plan, jobs, inputs, (request.resume for request in requests)))
        with watch("rounding"):
            rounded, evaluations = _round_and_evaluate(sizes)
        return list(map(partial(_finish, watch), sizes, rounded, evaluations, loaders))


def measure(jobs: Sequence[Job], watch: Stopwatch) -> list[Job]:
    """Runs the calibration text, and predicts what each scheme would cost each layer. The jobs differ only in budget.

    Each job also loses the schemes whose kernels would overflow on the measured activations, and any held-out text that
    was calibration text too.
    """
    first = jobs[0]
    model = first.model
    goals = [job.goal for job in jobs]
    with watch("reading or writing text"):
        samples = gather_samples(model, first.encoder, first.settings.calibration, first.rounder)
        held_out = first.held_out and first.held_out.apart_from(samples.first)
        # A vision tower is held to 8 bits unless the samples have images. That is known only now, so the goal is set
        # again.
        if any(layer.role == TOWER for layer in model.structure.layers):
            goals = [goal_for(job.model, job.settings, job.prepared, samples.first) for job in jobs]
    with watch("measuring"):
        schemes = {scheme for goal in goals for scheme in goal.problem.schemes}
        measurement = calibrate(model, first.encoder, samples, schemes)
        if held_out and len(measurement.given) > len(samples.first):
            held_out = held_out.apart_from(measurement.given)
        goals = [
            within_ranges(goal, measurement.ranges, job.settings.target) for job, goal in zip(jobs, goals, strict=True)
        ]
    with watch("allocating"):
        estimates, ranges = estimate_sensitivity(
            model, goals, measurement, first.settings.sensitivity, first.rounder.needs
        )
    shared = partial(replace, held_out=held_out, ranges=ranges, samples=samples, measurement=measurement)
    return [
        shared(job, goal=within_ranges(goal, ranges, job.settings.target), estimates=own)
        for job, goal, own in zip(jobs, goals, estimates, strict=True)
    ]


def _measure_all(jobs: Sequence[Job], watch: Stopwatch) -> list[Job]:
    """A job that needs no statistics gets only the largest activations, and takes those from another if it can."""
    calibrating = [number for number, job in enumerate(jobs) if needs_statistics(job.problem, job.settings)]
    measured: dict[int, Job] = {}
    for numbers in grouped(calibrating, lambda number: (jobs[number].format, jobs[number].rounder)).values():
        measured.update(zip(numbers, measure([jobs[number] for number in numbers], watch), strict=True))
    ranges = next((job.ranges for job in measured.values()), {})
    for number, job in enumerate(jobs):
        if number not in measured:
            if not ranges and needs_ranges(job.problem, job.settings):
                with watch("measuring"):
                    ranges = ranges_alone(job.model, job.encoder, job.settings.calibration)
            measured[number] = replace(job, goal=within_ranges(job.goal, ranges, job.settings.target), ranges=ranges)
    return [measured[number] for number in range(len(jobs))]


def _rehearsed(jobs: Sequence[Job]) -> list[tuple[str, ...]]:
    """Rehearses each set of candidate schemes once, and returns the loaders for each job."""
    candidates = [job.settings.candidates for job in jobs]
    firsts = list(map(candidates.index, candidates))
    loaders = {first: rehearsed(jobs[first]) for first in dict.fromkeys(firsts)}
    return [loaders[first] for first in firsts]


def _rounding_inputs(job: Job) -> RoundingInputs:
    settings = job.settings.rounding
    model_type = job.prepared.model.config.model_type
    imported = import_imatrix(settings.imatrix, job.model.structure, model_type) if settings.imatrix else None
    # A format that has a template takes its norms and biases from there, so they must not change.
    return prepare_rounding(job.model, settings, imported, job.format.has_template)


def _expected_seconds(jobs: Sequence[Job]) -> list[tuple[str, float]]:
    runner = jobs[0].model.runner

    def workload(job: Job) -> Workload:
        budget = job.goal.budget
        bpw = 8 * budget.nbytes / job.problem.weights if budget else DEFAULT_BPW
        return Workload.of(job.model.structure, runner.text_config, job.settings, bpw, job.problem)

    return steps_of(list(map(workload, jobs)), Machine.running(runner))


def _choose_plan(job: Job, inputs: RoundingInputs, resume: ResumeState) -> _Planned:
    """A search for `max_kl` is steered by the first half of the held-out text, so its job keeps only the second."""
    planned = partial(_Planned, job, replace(inputs, measurement=job.measurement), resume)
    max_kl = job.settings.target.max_kl
    if max_kl and job.held_out and job.estimates:
        plan, trials = search_plan(
            job.model, job.goal, job.estimates, max_kl, job.held_out, lambda plan: _round_and_refine([planned(plan)])[0]
        )
        size = replace(planned(plan, trials), job=replace(job, held_out=job.held_out.halves()[1]))
    else:
        size = planned(allocate(job.goal, job.estimates))
    advise(padding_advice(size.plan))
    return size


def _round(sizes: Sequence[_Planned], *riders: Walk[None]) -> None:
    """Rounds all sizes in one pass, in which the `riders` see each block once it is rounded."""
    runner = sizes[0].job.model.runner
    rounding = [
        Size(
            size.job.rounder(size.job.model.runner, size.job.model.group, size.plan.packed, size.inputs), size.results()
        )
        for size in sizes
    ]
    together(runner, "Rounding", *rounding_walks(rounding), *riders)


def _round_and_refine(sizes: Sequence[_Planned]) -> list[RoundedModel]:
    def refined(size: _Planned) -> RoundedModel:
        job = size.job
        samples = job.samples and refining_samples(job.model, job.settings.calibration, job.samples, size.plan.bpw)
        if not samples:
            return size.results()
        return refine_model(job.model, size.inputs, samples, size.results(), size.results("refined"))

    _round(sizes)
    return list(map(refined, sizes))


def _round_and_evaluate(sizes: Sequence[_Planned]) -> tuple[list[RoundedModel], list[Evaluation]]:
    """The held-out text goes through each block as soon as that is rounded, unless refinement may still change it."""
    first = sizes[0].job
    refines = first.settings.rounding.refines
    rounded = _round_and_refine(sizes) if refines else [size.results() for size in sizes]
    reference = Reference(first.model.runner, first.held_out, first.model.cache) if first.held_out else None
    evaluations = [
        Evaluation(
            size.job.model,
            reference,
            size.job.problem.rules,
            size.plan,
            size.inputs,
            size.job.rounder,
            results,
            size.job.prepared.rounded_tables,
        )
        for size, results in zip(sizes, rounded, strict=True)
    ]
    walks = [reference.float_walk()] if reference else []
    walks += [walk for evaluation in evaluations for walk in evaluation.walks()]
    if refines:
        together(first.model.runner, "Evaluating", *walks)
    else:
        _round(sizes, *walks)
    return rounded, evaluations


def _finish(
    watch: Stopwatch, size: _Planned, rounded: RoundedModel, evaluation: Evaluation, loaders: Sequence[str]
) -> Result | Exception:
    job = size.job
    try:
        with watch("evaluating"):
            quality, uniform = evaluation.figures()
        if quality and job.held_out:  # the sizes share one reference, but may have been calibrated on other text
            quality["calibration_overlap"] = job.held_out.overlap
        found = Findings(size.plan, size.inputs, quality, uniform, size.trials, loaders, watch.seconds)
        return describe(job, found, rounded, size.resume)
    except SIZE_FAILURES as error:
        if job.model.group.size > 1:  # going on to the next size would put this process out of step with the others
            raise
        return error
