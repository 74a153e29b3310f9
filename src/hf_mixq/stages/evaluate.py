"""The evaluation stage, and the search for `max_kl`, which rounds and evaluates several plans in turn."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.materialize import set_stack
from hf_mixq.hf.model.replace import packed_block
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.model.usage import probe_ids
from hf_mixq.quant import Scheme
from hf_mixq.spec import Figures, MixqError
from hf_mixq.spec.reports import Uniform
from hf_mixq.spec.settings import EvaluationSettings
from hf_mixq.stages.allocate import Estimates, Goal
from hf_mixq.stages.allocation.kl_search import Trial, search_for_kl
from hf_mixq.stages.allocation.plans import Allocator, Plan, nearest_uniform
from hf_mixq.stages.allocation.units import Rules
from hf_mixq.stages.evaluation.data import HeldOut, held_out
from hf_mixq.stages.evaluation.reference import Reference
from hf_mixq.stages.rounding.results import Rounded, RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import ImatrixRounder, Rounder, RoundingInputs


def held_out_text(encoder: Encoder, settings: EvaluationSettings | None) -> HeldOut | None:
    text = settings and held_out(encoder, settings)
    if settings and text and settings.steers_search:
        text.halves()  # refuses text that is too short to split between the search and the report
    return text or None


def evaluate(
    model: FloatModel,
    rules: Rules,
    text: HeldOut | None,
    plan: Plan,
    inputs: RoundingInputs,
    results: RoundedModel,
) -> tuple[Figures | None, Uniform | None]:
    """Returns the quality of `results`, and that of a baseline of about the same size with one scheme for all blocks.

    Without `text`, it only checks that the rounded model's outputs are finite.
    """
    if text is None or model.runner.dtype == torch.float16:  # a comparison in fp32 wouldn't show an overflow
        _require_finite(model.runner, results)
    if text is None:
        return None, None
    reference = _reference(model, text)
    quality = _judge(reference, results)
    quality |= reference.loops(model.runner, *_shipped(model.runner, results))
    nearest = nearest_uniform(plan, rules) if model.runner.structure.task == Task.TEXT else None
    if not nearest:
        return quality, None
    return quality, _judge_uniform(model, reference, inputs, *nearest, plan, results)


def _reference(model: FloatModel, text: HeldOut) -> Reference:
    return Reference(model.runner, text, model.cache)


def _judge_uniform(
    model: FloatModel,
    reference: Reference,
    inputs: RoundingInputs,
    scheme: Scheme,
    uniform: Plan,
    plan: Plan,
    results: RoundedModel,
) -> Uniform | None:
    """Evaluates the uniform plan, rounded as other tools do by default: with no error compensation.

    Each block is rounded as it is opened.
    """
    runner = reference.runner
    rounder_class = ImatrixRounder if inputs.measurement or inputs.imported else Rounder
    rounder = rounder_class(runner, model.group, uniform.packed, inputs)

    def opener(index: int) -> nn.Module:
        block = runner.open(index)
        rounder.find_peaks(index, block)
        Rounded(caches=rounder.cache_scales).apply(block, runner)
        layers = [layer for layer in runner.structure.by_block[index] if layer.name in rounder.schemes]
        for stack, matrix in rounder.round_block(index, block, layers):
            set_stack(runner.module_of(block, stack.first), stack, replace(matrix, scheme=matrix.scheme.as_served()))
        return block

    try:
        ends = replace(results.read(None).as_served(), vectors={}).around_blocks(runner)
        quality = reference.judge(runner, ends, opener, "Evaluating uniform")
    except MixqError:  # the baseline's logits are not finite, which is no reason to lose the run
        return None
    return {
        "scheme": str(scheme),
        "method": rounder.name,
        "bpw": uniform.bpw,
        "added_bytes": uniform.file_bytes - plan.file_bytes,
        "quality": quality,
    }


def _shipped(runner: Runner, results: RoundedModel) -> tuple[dict[str, nn.Module], Callable[[int], nn.Module]]:
    """Returns the modules that change outside the blocks, and a function that opens each packed block."""

    def opener(index: int) -> nn.Module:
        rounded = results.read(index).as_served()
        block = rounded.only(batched=True).apply(runner.open(index), runner)
        return packed_block(block, runner.structure, rounded.only(batched=False).layers)

    return results.read(None).as_served().around_blocks(runner), opener


def _judge(reference: Reference, results: RoundedModel) -> Figures:
    return reference.judge(reference.runner, *_shipped(reference.runner, results))


def _require_finite(runner: Runner, results: RoundedModel) -> None:
    embeddings, opener = _shipped(runner, results)
    with runner.shell(embeddings) as shell:
        ids = probe_ids(runner.text_config.vocab_size, runner.context)
        stream = shell.enter([ids])
        for index in range(runner.structure.depth):
            stream.advance(opener(index), index)
            require_finite(stream.hidden[0].get(), runner.structure.block_name(index), "outputs")
        require_finite(shell.logits(stream.hidden[0].get()[0], ids), runner.structure.head or "the model", "outputs")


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
    searched, reported = (_reference(model, replace(half, prompts=())) for half in text.halves())
    means = []

    def highest_likely_kl(plan: Plan) -> float:
        """Rounds by `plan`, and returns the measured KL plus a margin, since the limit must hold on other text too.

        The margin is √2 times the half-width of the mean's 95% interval, because the difference between two texts'
        means has √2 times the error of one mean.
        """
        results = round_by(plan)
        quality = _judge(searched, results)
        means.append(quality["mean_kl_divergence"])
        highest = model.group.on_main(lambda: means[-1] + 2**0.5 * (quality["mean_kl_ci95"][1] - means[-1]))
        if highest > limit:
            return highest
        reported_kl = model.group.gather(_judge(reported, results)["mean_kl_divergence"])[0]
        if reported_kl > limit:
            means[-1] = reported_kl
            return reported_kl
        return highest

    plan, trials = search_for_kl(
        Allocator(goal.problem, estimates.deciding), estimates.predicted, limit, highest_likely_kl
    )
    return plan, [replace(trial, measured=mean) for trial, mean in zip(trials, means, strict=True)]
