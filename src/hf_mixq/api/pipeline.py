"""The stages of a run, in order. `quantize`, the command and a family call `run`, and `plan` ends after `measure`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_mixq.api.advice import advise, padding_advice
from hf_mixq.api.costs import Workload
from hf_mixq.api.job import Job, goal_for, open_job
from hf_mixq.api.rehearsal import rehearsed
from hf_mixq.api.result import Findings, Result, describe
from hf_mixq.api.room import require_disk_room
from hf_mixq.formats import format_named, import_imatrix
from hf_mixq.hf.sources.origin import WeightSource
from hf_mixq.quant.layer import TOWER
from hf_mixq.quant.ranges import Ranges
from hf_mixq.spec import Settings
from hf_mixq.spec.settings import DEFAULT_BPW
from hf_mixq.stages.allocate import Estimates, allocate, estimate_sensitivity, within_ranges
from hf_mixq.stages.allocation.kl_search import Trial
from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.stages.calibrate import Samples, calibrate, gather_samples, ranges_alone, refining_samples
from hf_mixq.stages.calibration.statistics import Measurement
from hf_mixq.stages.evaluate import evaluate, search_plan
from hf_mixq.stages.evaluation.data import HeldOut
from hf_mixq.stages.refine import refine_model
from hf_mixq.stages.round import needs_calibration, prepare_rounding, rounding_key
from hf_mixq.stages.rounding.driver import round_model
from hf_mixq.stages.rounding.results import ResumeState, RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import RoundingInputs
from hf_mixq.utils import fast_matmuls
from hf_mixq.utils.progress import Stopwatch, overall


@dataclass(frozen=True)
class Measured:
    """Holds the results of running the calibration text.

    If a job needs no statistics, either to choose schemes or to round, only the activations' ranges are measured, and
    the last three fields are None.
    """

    # This is the job with two things removed: the schemes whose kernels would overflow on the measured activations, and
    # any held-out text that was also calibration text.
    job: Job
    ranges: Ranges
    samples: Samples | None = None
    measurement: Measurement | None = None
    estimates: Estimates | None = None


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
        require_disk_room(job.goal.problem, job.settings.target, job.model.cache.root, output)
    with watch("rehearsing"):
        loaders = rehearsed(job.model, job.settings, job.goal.problem)
    with overall(_expected_seconds(job)):
        measured = measure(job, watch) if _needs_statistics(job) else _measure_ranges(job, watch)
        inputs = replace(inputs, measurement=measured.measurement)
        round_by = partial(_round_and_refine, measured, inputs, resume)
        with watch("searching" if settings.target.max_kl else "allocating"):
            plan, trials, held_out = _choose_plan(measured, round_by)
        with watch("rounding"):
            rounded = round_by(plan)
        with watch("evaluating"):
            quality, uniform = evaluate(job.model, job.goal.problem.rules, held_out, plan, inputs, rounded)
    findings = Findings(
        plan, measured.estimates, inputs, quality, uniform, trials, loaders, watch.seconds, measured.ranges
    )
    return describe(job, findings, rounded, resume)


def measure(job: Job, watch: Stopwatch) -> Measured:
    """Runs the calibration text, and predicts what each scheme would cost each layer."""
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
        seen = measurement.samples()
        if held_out and len(seen) > len(samples.first):
            held_out = held_out.apart_from(seen)
        goal = within_ranges(goal, measurement.ranges, settings.target)
    with watch("allocating"):
        estimates = estimate_sensitivity(model, goal, measurement, settings.sensitivity, job.rounder.needs)
    return Measured(replace(job, goal=goal, held_out=held_out), measurement.ranges, samples, measurement, estimates)


def _needs_statistics(job: Job) -> bool:
    problem = job.goal.problem
    has_choices = problem.has_choices or job.settings.target.max_kl is not None
    return has_choices or needs_calibration(job.settings.rounding, problem.schemes)


def _measure_ranges(job: Job, watch: Stopwatch) -> Measured:
    with watch("measuring"):
        ranges = ranges_alone(job.model, job.encoder, job.settings.calibration)
        return Measured(replace(job, goal=within_ranges(job.goal, ranges, job.settings.target)), ranges)


def _rounding_inputs(job: Job) -> RoundingInputs:
    settings = job.settings.rounding
    model_type = job.model.runner.model.config.model_type
    imported = import_imatrix(settings.imatrix, job.model.structure, model_type) if settings.imatrix else None
    keeps_vectors = format_named(job.settings.candidates).has_template  # its norms and biases are the template's
    return prepare_rounding(job.model, settings, imported, keeps_vectors)


def _expected_seconds(job: Job) -> dict[str, float]:
    goal = job.goal
    bpw = 8 * goal.budget.nbytes / goal.problem.weights if goal.budget else DEFAULT_BPW
    workload = Workload(job.model.structure, job.model.runner.text_config, job.settings)
    return workload.steps(job.model.runner.device, bpw)


def _choose_plan(
    measured: Measured, round_by: Callable[[Plan], RoundedModel]
) -> tuple[Plan, list[Trial], HeldOut | None]:
    """Returns the plan, the plans that a search for `max_kl` tried, and the held-out text to evaluate on.

    The search is steered by the first half of the held-out text, so after a search only the second half is returned.
    """
    job = measured.job
    max_kl = job.settings.target.max_kl
    if max_kl and job.held_out and measured.estimates:
        plan, trials = search_plan(job.model, job.goal, measured.estimates, max_kl, job.held_out, round_by)
        held_out: HeldOut | None = job.held_out.halves()[1]
    else:
        plan = allocate(job.goal, measured.estimates)
        trials = []
        held_out = job.held_out
    advise(padding_advice(plan))
    return plan, trials, held_out


def _round_and_refine(measured: Measured, inputs: RoundingInputs, resume: ResumeState, plan: Plan) -> RoundedModel:
    job = measured.job
    key = rounding_key(job.model, job.rounder, inputs, plan)
    rounded = resume.open(job.model.cache.path("resume", *key), plan)
    round_model(job.rounder(job.model.runner, job.model.group, plan.packed, inputs), rounded)
    if measured.samples is None:
        return rounded
    samples = refining_samples(job.model, job.encoder, job.settings.calibration, measured.samples, plan.bpw)
    if not samples:
        return rounded
    refined = resume.open(job.model.cache.path("resume", *key, "refined"), plan)
    return refine_model(job.model, inputs, samples, rounded, refined)
