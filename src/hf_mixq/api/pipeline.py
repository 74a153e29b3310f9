"""The stages of a run, in order. `quantize`, the command and a family call `run`, and `plan` ends after `measure`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_mixq.api.advice import advise, padding_advice
from hf_mixq.api.costs import Workload, needs_statistics
from hf_mixq.api.job import Job, goal_for, open_job
from hf_mixq.api.rehearsal import rehearsed
from hf_mixq.api.result import Findings, Result, describe
from hf_mixq.api.room import require_disk_room
from hf_mixq.formats import import_imatrix
from hf_mixq.hf.sources.origin import WeightSource
from hf_mixq.quant.layer import TOWER
from hf_mixq.spec import Settings
from hf_mixq.spec.settings import DEFAULT_BPW
from hf_mixq.stages.allocate import allocate, estimate_sensitivity, within_ranges
from hf_mixq.stages.allocation.kl_search import Trial
from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.stages.calibrate import calibrate, gather_samples, ranges_alone, refining_samples
from hf_mixq.stages.evaluate import evaluate, search_plan
from hf_mixq.stages.evaluation.data import HeldOut
from hf_mixq.stages.refine import refine_model
from hf_mixq.stages.round import prepare_rounding, rounding_key
from hf_mixq.stages.rounding.driver import round_model
from hf_mixq.stages.rounding.results import ResumeState, RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import RoundingInputs
from hf_mixq.utils import fast_matmuls
from hf_mixq.utils.progress import Stopwatch, overall


@torch.no_grad()
@fast_matmuls()
def run(
    model: PreTrainedModel, source: WeightSource, settings: Settings, resume: ResumeState, output: Path | None = None
) -> Result:
    """Quantizes a model to files in the cache. The model itself stays float, so it can serve another run.

    If the `output` folder is known already, what would keep the result from being saved there is refused first.
    """
    watch = Stopwatch()
    with watch("preparing"):
        job = open_job(model, source, settings, output)
        inputs = _rounding_inputs(job)
        require_disk_room(job.problem, job.settings.target, job.model.cache.root)
    with watch("rehearsing"):
        loaders = rehearsed(job)
    calibrates = needs_statistics(job.problem, job.settings)
    with overall(_expected_seconds(job, calibrates)):
        job = measure(job, watch) if calibrates else _measure_ranges(job, watch)
        inputs = replace(inputs, measurement=job.measurement)
        round_by = partial(_round_and_refine, job, inputs, resume)
        with watch("searching" if settings.target.max_kl else "allocating"):
            plan, trials, held_out = _choose_plan(job, round_by)
            advise(padding_advice(plan))
        with watch("rounding"):
            rounded = round_by(plan)
        with watch("evaluating"):
            quality, uniform = evaluate(job.model, job.problem.rules, held_out, plan, inputs, rounded)
    return describe(job, Findings(plan, inputs, quality, uniform, trials, loaders, watch.seconds), rounded, resume)


def measure(job: Job, watch: Stopwatch) -> Job:
    """Runs the calibration text, and predicts what each scheme would cost each layer.

    The job also loses the schemes whose kernels would overflow on the measured activations, and any held-out text that
    was calibration text too.
    """
    model = job.model
    settings = job.settings
    goal = job.goal
    with watch("reading or writing text"):
        samples = gather_samples(model, job.encoder, settings.calibration, job.rounder)
        held_out = job.held_out and job.held_out.apart_from(samples.first)
        # A vision tower is held to 8 bits unless the samples have images. That is known only now, so the goal is set
        # again.
        if any(layer.role == TOWER for layer in model.structure.layers):
            goal = goal_for(model, settings, job.prepared, samples.first)
    with watch("measuring"):
        measurement = calibrate(model, job.encoder, samples, goal.problem.schemes)
        seen = measurement.given
        if held_out and len(seen) > len(samples.first):
            held_out = held_out.apart_from(seen)
        goal = within_ranges(goal, measurement.ranges, settings.target)
    with watch("allocating"):
        estimates = estimate_sensitivity(model, goal, measurement, settings.sensitivity, job.rounder.needs)
    job = replace(job, goal=goal, held_out=held_out)
    return replace(job, ranges=measurement.ranges, samples=samples, measurement=measurement, estimates=estimates)


def _measure_ranges(job: Job, watch: Stopwatch) -> Job:
    with watch("measuring"):
        ranges = ranges_alone(job.model, job.encoder, job.settings.calibration)
        return replace(job, goal=within_ranges(job.goal, ranges, job.settings.target), ranges=ranges)


def _rounding_inputs(job: Job) -> RoundingInputs:
    settings = job.settings.rounding
    model_type = job.prepared.model.config.model_type
    imported = import_imatrix(settings.imatrix, job.model.structure, model_type) if settings.imatrix else None
    # A format that has a template takes its norms and biases from there, so they must not change.
    return prepare_rounding(job.model, settings, imported, job.format.has_template)


def _expected_seconds(job: Job, calibrates: bool) -> dict[str, float]:
    budget = job.goal.budget
    bpw = 8 * budget.nbytes / job.problem.weights if budget else DEFAULT_BPW
    runner = job.model.runner
    return Workload(runner.structure, runner.text_config, job.settings, calibrates).steps(runner.device, bpw)


def _choose_plan(job: Job, round_by: Callable[[Plan], RoundedModel]) -> tuple[Plan, list[Trial], HeldOut | None]:
    """Returns the plan, the plans that a search for `max_kl` tried, and the held-out text to evaluate on.

    The search is steered by the first half of the held-out text, so after a search only the second half is returned.
    """
    max_kl = job.settings.target.max_kl
    if max_kl and job.held_out and job.estimates:
        plan, trials = search_plan(job.model, job.goal, job.estimates, max_kl, job.held_out, round_by)
        return plan, trials, job.held_out.halves()[1]
    return allocate(job.goal, job.estimates), [], job.held_out


def _round_and_refine(job: Job, inputs: RoundingInputs, resume: ResumeState, plan: Plan) -> RoundedModel:
    key = rounding_key(job.model, job.rounder, inputs, plan)
    rounded = resume.open(job.model.cache.path("resume", *key), plan)
    round_model(job.rounder(job.model.runner, job.model.group, plan.packed, inputs), rounded)
    if job.samples is None:
        return rounded
    samples = refining_samples(job.model, job.encoder, job.settings.calibration, job.samples, plan.bpw)
    if not samples:
        return rounded
    refined = resume.open(job.model.cache.path("resume", *key, "refined"), plan)
    return refine_model(job.model, inputs, samples, rounded, refined)
