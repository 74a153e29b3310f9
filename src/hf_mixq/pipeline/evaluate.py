"""The evaluation stage, and the search for `max_kl`, which rounds and evaluates several plans in turn."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hf_mixq.allocation.kl_search import Trial, search_for_kl
from hf_mixq.allocation.plans import Allocator, Plan
from hf_mixq.config import MixedQuantConfig
from hf_mixq.errors import warn
from hf_mixq.evaluation.data import DEFAULT_SAMPLES, SEARCH_SAMPLES, HeldOut, held_out
from hf_mixq.evaluation.reference import Reference
from hf_mixq.model.probe import probe_ids
from hf_mixq.model.replace import packed_block
from hf_mixq.model.runner import Runner
from hf_mixq.model.tracing import require_finite
from hf_mixq.pipeline.allocate import Estimates, Goal
from hf_mixq.pipeline.context import Context
from hf_mixq.sequential.resume import Journal


def held_out_text(context: Context, config: MixedQuantConfig) -> HeldOut | None:
    if not config.evaluate:
        return None
    default = SEARCH_SAMPLES if config.max_kl else DEFAULT_SAMPLES
    column, most = config.eval_text_column, context.runner.context
    text = held_out(config.eval_dataset, context.encoder, column, context.seq_len, config.eval_samples, most, default)
    if config.max_kl:
        text.halves()  # refuses text that is too short for that
    return text


def evaluate(context: Context, journal: Journal, text: HeldOut | None, limit: float | None) -> dict[str, Any] | None:
    """Without text, it only makes sure that the result is finite."""
    if text is None or context.runner.dtype == torch.float16:  # a comparison in fp32 wouldn't show an overflow
        _require_finite(context.runner, journal)
    if text is None:
        return None
    quality = _judge(Reference(context.runner, text), journal)
    if limit and (kl := quality["mean_kl_divergence"]) > limit:
        warn(f"max_kl={limit:g} held in the search, but other held-out text gives {kl:.3g}. Raise eval_samples.")
    return quality


def _shipped(runner: Runner, journal: Journal) -> tuple[dict[str, nn.Module], Callable[[int], nn.Module]]:
    """The modules that change outside the blocks, and what opens each packed block."""

    def opener(index: int) -> nn.Module:
        rounded = journal.read(index)
        block = rounded.only(batched=True).apply(runner.open(index), runner)
        return packed_block(block, runner.structure, rounded.only(batched=False).layers)

    return journal.read(None).around_blocks(runner), opener


def _judge(reference: Reference, journal: Journal) -> dict[str, Any]:
    return reference.judge(reference.runner, *_shipped(reference.runner, journal))


def _require_finite(runner: Runner, journal: Journal) -> None:
    embeddings, opener = _shipped(runner, journal)
    with runner.shell(embeddings) as shell:
        stream = shell.enter([ids := probe_ids(runner.text_config.vocab_size, runner.context)])
        for index in range(runner.structure.depth):
            stream.advance(opener(index), index)
            require_finite(stream.hidden[0].get(), runner.structure.block_name(index), "outputs")
        require_finite(shell.logits(stream.hidden[0].get()[0], ids), runner.structure.head or "the model", "outputs")


def search_plan(
    context: Context, goal: Goal, estimates: Estimates, limit: float, text: HeldOut, round_by: Callable[[Plan], Journal]
) -> tuple[Plan, list[Trial]]:
    reference = Reference(context.runner, text)
    means = []

    def highest_likely_kl(plan: Plan) -> float:
        """The limit must hold on other text too, and two such means differ by √2 times the error of one."""
        quality = _judge(reference, round_by(plan))
        means.append(quality["mean_kl_divergence"])
        return context.group.on_main(lambda: means[-1] + 2**0.5 * (quality["mean_kl_ci95"][1] - means[-1]))

    plan, trials = search_for_kl(
        Allocator(goal.problem, estimates.deciding), estimates.predicted, limit, highest_likely_kl
    )
    return plan, [replace(trial, measured=mean) for trial, mean in zip(trials, means, strict=True)]
