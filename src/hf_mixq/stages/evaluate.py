"""The evaluation stage, and the search for `max_kl`, which rounds and evaluates several plans in turn."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.materialize import set_stack
from hf_mixq.hf.model.passes import Walk, each_block
from hf_mixq.hf.model.replace import packed_block
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.usage import probe_ids
from hf_mixq.hf.model.variant import Variant
from hf_mixq.spec import Figures, MixqError
from hf_mixq.spec.reports import Uniform
from hf_mixq.spec.settings import EvaluationSettings
from hf_mixq.stages.allocate import Estimates, Goal
from hf_mixq.stages.allocation.allocator import Allocator
from hf_mixq.stages.allocation.kl_search import Trial, search_for_kl
from hf_mixq.stages.allocation.plans import Plan, nearest_uniform
from hf_mixq.stages.allocation.units import Rules
from hf_mixq.stages.evaluation.data import HeldOut, held_out
from hf_mixq.stages.evaluation.reference import Reference
from hf_mixq.stages.rounding.results import RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import ImatrixRounder, Rounder, RoundingInputs
from hf_mixq.utils import ProcessGroup

# From this many bits per weight on, no long answers are written. They would take longer than all the rest of the run.
LEAST_FAITHFUL_BPW = 8
Tables = Mapping[str, Callable[[Tensor], Tensor]]


def held_out_text(encoder: Encoder, settings: EvaluationSettings | None) -> HeldOut | None:
    if settings is None:
        return None
    text = held_out(encoder, settings)
    if settings.steers_search:
        text.halves()  # refuses text that is too short to split between the search and the report
    return text


class Evaluation:
    """Judges one size, and beside it a baseline of about the same size with one scheme for all blocks.

    Without a `reference`, it only checks that the rounded model's outputs are finite. Its `walks` may share the pass
    that rounds the model, if they come after the rounding.
    """

    def __init__(
        self,
        model: FloatModel,
        reference: Reference | None,
        rules: Rules,
        plan: Plan,
        inputs: RoundingInputs,
        rounder: type[Rounder],
        results: RoundedModel,
        tables: Tables,
    ) -> None:
        self._tables = tables
        self._runner = model.runner
        self._reference = reference
        self._plan = plan
        self._results = results
        self._states: dict[str, tuple[Variant, list[CachedTensor]]] = {}
        self._nearest = nearest_uniform(plan, rules) if reference and model.structure.predicts_tokens else None
        # The baseline is rounded as other tools do by default: with no error compensation.
        self._baseline = ImatrixRounder if inputs.measurement or inputs.imported else Rounder
        self._inputs = inputs
        self._overflow: MixqError | None = None
        is_plain = rounder is self._baseline and not inputs.vectors
        self._is_own_baseline = is_plain and self._nearest is not None and self._nearest[1].packed == plan.packed

    def walks(self) -> Iterator[Walk[None]]:
        reference = self._reference
        if reference is None or self._runner.dtype == torch.float16:  # a comparison in fp32 wouldn't show an overflow
            yield self._check_finite()
        if reference:
            runner = reference.runner.with_structure(self._runner.structure)
            yield self._run("own", partial(_as_shipped, runner, self._results))
            if self._nearest and not self._is_own_baseline:
                # Every process evaluates, and so needs every layer.
                rounder = self._baseline(runner, ProcessGroup(), self._nearest[1].packed, self._inputs)
                yield self._run("uniform", partial(_as_rounded_by, rounder, self._results))

    def _run(self, name: str, make: Callable[[], Variant]) -> Walk[None]:
        assert self._reference is not None
        variant = _with_tables(make(), self._tables)
        states = yield from self._reference.walk(variant, with_calls=name == "own")
        self._states[name] = variant, states

    def _check_finite(self) -> Walk[None]:
        """Keeps its error for `figures`, so that the other sizes of the pass go on."""
        runner = self._runner
        model = _as_shipped(runner, self._results)
        ids = probe_ids(runner.text_config.vocab_size, runner.context)
        stream = runner.enter([ids], model.ends)

        def step(index: int) -> None:
            assert model.opener is not None
            stream.advance(model.opener(index), index)
            require_finite(stream.hidden[0].get(), runner.structure.block_name(index), "outputs")

        try:
            yield from each_block(runner, step)
            with runner.shell(model.ends) as shell:
                logits = shell.logits(stream.hidden[0].get()[0], ids)
            require_finite(logits, runner.structure.head or "the model", "outputs")
        except MixqError as error:
            self._overflow = error

    def figures(self) -> tuple[Figures | None, Uniform | None]:
        if self._overflow:
            raise self._overflow
        reference = self._reference
        if reference is None:
            return None, None
        quality = reference.figures(*self._states.pop("own"))
        uniform_quality = dict(quality)
        if self._plan.bpw < LEAST_FAITHFUL_BPW:
            quality |= reference.loops(_as_shipped(self._runner, self._results))
        if not self._nearest:
            return quality, None
        scheme, uniform = self._nearest
        try:
            if not self._is_own_baseline:
                uniform_quality = reference.figures(*self._states.pop("uniform"))
        except MixqError:  # the baseline's logits are not finite, which is no reason to lose the run
            return quality, None
        return quality, {
            "scheme": str(scheme),
            "method": self._baseline.name,
            "bpw": uniform.bpw,
            "added_bytes": uniform.file_bytes - self._plan.file_bytes,
            "quality": uniform_quality,
        }


def _with_tables(variant: Variant, tables: Tables) -> Variant:
    """Has the tables in the variant's blocks give their rows as the saved file will."""
    structure = variant.runner.structure

    def opener(index: int) -> nn.Module:
        assert variant.opener is not None
        block = variant.opener(index)
        for name, as_saved in tables.items():
            if name.startswith(f"{structure.block_name(index)}."):
                table = block.get_submodule(structure.local_name(name))
                table.register_forward_hook(partial(_changed_output, as_saved))
        return block

    return replace(variant, opener=opener) if tables else variant


def _changed_output(change: Callable[[Tensor], Tensor], _: nn.Module, __: object, output: Tensor) -> Tensor:
    return change(output)


def _as_shipped(runner: Runner, results: RoundedModel) -> Variant:
    def opener(index: int) -> nn.Module:
        rounded = results.read(index).as_served()
        block = rounded.only(batched=True).apply(runner.open(index), runner)
        return packed_block(block, runner.structure, rounded.only(batched=False).layers)

    return Variant(runner, results.read(None).as_served().around_blocks(runner), opener)


def _as_rounded_by(rounder: Rounder, results: RoundedModel) -> Variant:
    """Returns a model with the embedding and the head of `results`, each of whose blocks is rounded as it is opened."""
    runner = rounder.runner

    def opener(index: int) -> nn.Module:
        block = rounder.open(index)
        module = block.rounded.apply(block.module, runner)
        for stack, matrix in rounder.to_nearest(block):
            set_stack(runner.module_of(module, stack.first), stack, replace(matrix, scheme=matrix.scheme.as_served()))
        return module

    return Variant(runner, replace(results.read(None).as_served(), vectors={}).around_blocks(runner), opener)


def search_plan(
    model: FloatModel,
    goal: Goal,
    estimates: Estimates,
    limit: float,
    text: HeldOut,
    round_by: Callable[[Plan], RoundedModel],
) -> tuple[Plan, list[Trial]]:
    """Searches for a plan whose measured KL is within `limit`.

    The first half of `text` steers the search. A plan passes only if the second half, which is reported, agrees.
    """
    halves = replace(text, prompts=(), tool_calls=None).halves()
    searched, reported = (Reference(model.runner, half, model.cache) for half in halves)
    means = []

    def highest_likely_kl(plan: Plan) -> float:
        """Rounds by `plan`, and returns the measured KL plus a margin, since the limit must hold on other text too.

        The margin is √2 times the half-width of the mean's 95% interval, because the difference between two texts'
        means has √2 times the error of one mean.
        """
        results = round_by(plan)
        quality = searched.judge(_as_shipped(searched.runner, results))
        mean = quality["mean_kl_divergence"]
        highest = model.group.gather(mean + 2**0.5 * (quality["mean_kl_ci95"][1] - mean))[0]
        if highest <= limit:
            quality = reported.judge(_as_shipped(reported.runner, results))
            reported_kl = model.group.gather(quality["mean_kl_divergence"])[0]
            if reported_kl > limit:
                mean = highest = reported_kl
        means.append(mean)
        return highest

    plan, trials = search_for_kl(
        Allocator(goal.problem, estimates.deciding), estimates.predicted, limit, highest_likely_kl
    )
    return plan, [replace(trial, measured=mean) for trial, mean in zip(trials, means, strict=True)]
