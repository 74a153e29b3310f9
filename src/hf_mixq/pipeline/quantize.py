"""The stages in order: structure, measure, price, allocate, round, pack, evaluate, describe."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_mixq.allocation.importing import apply_map
from hf_mixq.allocation.kl_search import search_for_kl
from hf_mixq.allocation.plan_io import load_map
from hf_mixq.allocation.plans import Allocator, Budget, Plan, Problem
from hf_mixq.calibration.imatrix_io import import_imatrix
from hf_mixq.checkpoint.save import SaveState
from hf_mixq.config import MixedQuantConfig, validate
from hf_mixq.errors import listing, warn
from hf_mixq.evaluation.data import DEFAULT_SAMPLES, SEARCH_SAMPLES, HeldOut, held_out
from hf_mixq.evaluation.reference import Reference
from hf_mixq.formats.configs import zero_offset_for
from hf_mixq.model.replace import install, packed_modules, unfuse_experts
from hf_mixq.model.source import Source
from hf_mixq.pipeline.artifacts import Findings, describe_run
from hf_mixq.pipeline.context import Job, Pricing
from hf_mixq.sequential.autoround import require_tunable
from hf_mixq.sequential.driver import SequentialQuantizer
from hf_mixq.sequential.resume import Journal, Rounded, clear_journal
from hf_mixq.sequential.rtn import Method
from hf_mixq.utils.cpu_matmul import fast_matmuls
from hf_mixq.utils.io import file_digest, fingerprint
from hf_mixq.utils.progress import Stopwatch
from hf_mixq.version import __version__


@dataclass(frozen=True)
class Outcome:
    state: SaveState
    summary: dict[str, Any]
    seconds: dict[str, float]
    journals: list[Path]

    def clear_resume_state(self) -> None:
        for folder in self.journals:
            clear_journal(folder)


@torch.no_grad()
@fast_matmuls()
def quantize(model: PreTrainedModel, config: MixedQuantConfig, source: Source) -> Outcome:
    """Packs `model` in place."""
    watch = Stopwatch()
    with watch("preparing"):
        validate(config)
        job = Job(model, config, source)
        problem, plan = _settled_plan(job)
        budget = Budget.of(problem, config.target_bpw, config.target_size) if not (plan or config.max_kl) else None
        imported = (
            import_imatrix(Path(config.imatrix), job.structure, model.config.model_type) if config.imatrix else None
        )
        if config.rounding == "autoround":
            require_tunable(job.runner, job.group.size)
        text = _held_out(job)
        measures = problem.has_choices or bool(config.max_kl) or not (config.rounding == "rtn" or imported)
        job.verify()
    with watch("reading or writing text"):
        if measures:
            job.first_samples()
            text = text and text.apart_from(job.supply.first(job.sampling.num_samples))
    with watch("measuring"):
        measurement = job.measure() if measures else None
        if text and measurement and len(rows := measurement.samples()) > job.sampling.num_samples:
            text = text.apart_from(rows)
    with watch("allocating"):
        pricing = job.price(problem, measurement) if measurement else None
        if budget and pricing:
            plan = Allocator(problem, pricing.deciding).allocate(budget.nbytes, budget.target)
        elif budget:
            plan = problem.plan([unit.options[0] for unit in problem.units], target=budget.target)

    importance = imported.importance if imported else {}
    rounder = _Rounder(job, Method(config.rounding, measurement, config.seed, importance))
    try:
        search: list[dict[str, Any]] = []
        if config.max_kl:
            assert pricing and text
            searched, text = text.halves()
            with watch("searching"):
                plan, search = rounder.search(problem, pricing, config.max_kl, searched)
        assert plan is not None
        with watch("evaluating"):
            reference = Reference(job.runner, text) if text else None
        with watch("rounding"):
            ends, errors = rounder.install_blocks(plan)
        with watch("evaluating"):
            quality = (
                reference.judge(job.runner, packed_modules(model, job.structure, ends.layers)) if reference else None
            )
        install(model, job.structure, ends.layers)
        state, summary = describe_run(job, Findings(plan, pricing, measurement, imported, errors, quality, search))
    finally:
        rounder.release()
    return Outcome(state, summary, dict(watch.seconds), [journal.folder for journal in rounder.journals.values()])


def _settled_plan(job: Job) -> tuple[Problem, Plan | None]:
    """The plan from a file, if there is one, with the problem that has it as its only answer."""
    if not job.config.plan:
        return job.problem, None
    unloaded = [tensor.key for tensor in job.names.unloaded]
    plan = apply_map(load_map(job.config.plan), job.problem, [*job.structure.modules, *unloaded])
    if plan.changes:
        warn(
            f"{len(plan.changes)} layers of the plan were changed to suit {job.config.runtime}, for "
            f"{sum(change['added_bytes'] for change in plan.changes):+} bytes: "
            f"{listing((change['name'] for change in plan.changes), 3)}. allocation.json lists them."
        )
    return Problem(plan.units, job.problem.rules, job.problem.other_bytes), plan


def _held_out(job: Job) -> HeldOut | None:
    config = job.config
    if not config.evaluate:
        return None
    samples = config.eval_samples or (SEARCH_SAMPLES if config.max_kl else DEFAULT_SAMPLES)
    text = held_out(config.eval_dataset, job.encoder, config.eval_text_column, job.seq_len, samples, job.runner.context)
    if config.max_kl:
        text.halves()
    return text


class _Rounder:
    """Rounds by one plan, or by several in turn while the model stays float."""

    def __init__(self, job: Job, method: Method) -> None:
        self.job, self.method = job, method
        self.journals: dict[str, Journal] = {}

    def _walk(self, plan: Plan) -> SequentialQuantizer:
        job, measurement, config = self.job, self.method.measurement, self.job.config
        zero_offset = zero_offset_for(plan.packed.values(), job.problem.rules.runtime.is_native)
        inputs = measurement and (
            measurement.entry.folder.name,
            measurement.entry.facts["rows"],
            measurement.batch_size,
        )
        settings = (config.rounding, config.seed, config.imatrix and file_digest(Path(config.imatrix)), zero_offset)
        key = fingerprint(__version__, job.identity, inputs, settings, plan.packed, job.group)
        if key not in self.journals:
            self.journals[key] = Journal(job.cache / "resume" / key, plan.packed, zero_offset)
        return SequentialQuantizer(job.runner, self.method, self.journals[key], job.group)

    def release(self) -> None:
        for journal in self.journals.values():
            journal.release()

    def install_blocks(self, plan: Plan) -> tuple[Rounded, dict[str, tuple[float, float]]]:
        """The embedding and the head are only returned: evaluation still needs the float ones."""
        model, structure = self.job.model, self.job.structure
        blocks = iter(self._walk(plan))
        _, ends = next(blocks)
        errors = dict(ends.errors)
        for index, rounded in blocks:
            assert index is not None
            unfuse_experts(model, structure.block_name(index))
            install(model, structure, rounded.layers, structure.block_name(index))
            errors |= rounded.errors
        return ends, errors

    def search(
        self, problem: Problem, pricing: Pricing, limit: float, text: HeldOut
    ) -> tuple[Plan, list[dict[str, Any]]]:
        runner, structure = self.job.runner, self.job.structure
        reference = Reference(runner, text)

        def measured_kl(plan: Plan) -> float:
            walk = self._walk(plan)
            (ends,) = (rounded for index, rounded in walk if index is None)  # the blocks wait in the journal

            def opener(index: int) -> nn.Module:
                rounded = walk.journal.read(index)
                assert rounded is not None
                return rounded.apply(runner.open(index), structure)

            quality = reference.judge(runner, packed_modules(self.job.model, structure, ends.layers), opener)
            return self.job.group.on_main(lambda: quality["mean_kl_divergence"])

        plan, trials = search_for_kl(Allocator(problem, pricing.deciding), pricing.predicted, limit, measured_kl)
        rows = [
            {"file_bytes": t.plan.file_bytes, "predicted_kl": t.predicted, "measured_kl": t.measured} for t in trials
        ]
        return plan, rows
