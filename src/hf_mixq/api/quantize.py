"""The stages in order. Every entry point ends up here."""

from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from hf_mixq.api.config import MixedQuantConfig, validated, with_runtime
from hf_mixq_spec.errors import note
from hf_mixq.api.advice import packing_advice, speed_advice, split_advice
from hf_mixq.stages.allocate import allocate, estimate_sensitivity, set_goal
from hf_mixq.api.artifacts import Findings, finish
from hf_mixq.stages.calibrate import calibrate, gather_samples, refining_samples
from hf_mixq.hf.float_model import open_context
from hf_mixq.stages.evaluate import evaluate, held_out_text, search_plan
from hf_mixq.api.rehearsal import rehearsed
from hf_mixq.api.room import require_disk_room
from hf_mixq.stages.round import needs_calibration, prepare_rounding, round_by_plan
from hf_mixq.formats.gguf.template import with_template
from hf_mixq.stages.rounding.results import ResumeState
from hf_mixq.hf.sources import WeightSource
from hf_mixq.hf.sources.live import LiveSource
from hf_mixq.utils.cpu_matmul import fast_matmuls
from hf_mixq.utils.distributed import process_group
from hf_mixq.utils.progress import Stopwatch


def quantize(
    model: PreTrainedModel, config: MixedQuantConfig | None = None, *, source: WeightSource | None = None
) -> PreTrainedModel:
    """Quantize a loaded model in place, within the budget of `config`. If anything fails, the model stays float.

    Args:
        model: A float language model. It may have been edited, fine-tuned or merged since it was loaded.
        config: The budget and the other options; by default 4.5 bits per weight for vLLM. A model with no folder
            behind it needs `tokenizer=`.
        source: For hf-mixq's own entry points, which know that the model is fresh from its files. Leave it out.

    Returns:
        `model`, with packed layers, ready for `save_pretrained`.

    Raises:
        MixqError: The model or an option can't be used. The message names the way out.

    Example:
        >>> model = hf_mixq.quantize(trained.merge_and_unload(), MixedQuantConfig(target_bpw=4.5))
        >>> model.save_pretrained("quantized")
    """
    config, watch = validated(MixedQuantConfig() if config is None else config), Stopwatch()
    with torch.no_grad(), fast_matmuls(), process_group() as group, ResumeState() as resume:
        with watch("preparing"):
            context = open_context(model, config, source or LiveSource.of(model), group)
            config = with_runtime(config, context.runner.structure.layers)
            context = with_template(context, config)
            goal = set_goal(context, config)
            inputs = prepare_rounding(context, config)
            text = held_out_text(context.runner, context.encoder, config, context.seq_len)
            require_disk_room(goal.problem, config, context.cache)
            if group.is_main and (advice := packing_advice(goal.problem, goal.budget, context.runner.structure)):
                note(advice)
        with watch("rehearsing"):
            context, goal, loaders = rehearsed(context, config, goal)
        estimates = None
        if goal.problem.has_choices or config.max_kl or needs_calibration(config):
            with watch("reading or writing text"):
                samples = gather_samples(context, config)
                text = text and text.apart_from(samples.first)
                inputs = replace(inputs, refining=partial(refining_samples, context, config, samples))
            with watch("measuring"):
                measurement = calibrate(context, samples)
                if text and len(seen := measurement.samples()) > len(samples.first):
                    text = text.apart_from(seen)
            with watch("allocating"):
                estimates = estimate_sensitivity(context, config, goal, measurement)
            inputs = replace(inputs, measurement=measurement)
        round_by = partial(round_by_plan, context, config, inputs, resume)
        with watch("searching" if config.max_kl else "allocating"):
            if config.max_kl and text and estimates:
                plan, trials = search_plan(context, goal, estimates, config.max_kl, text, round_by)
                text = text.halves()[1]
            else:
                plan, trials = allocate(goal, estimates), []
        for advice in (speed_advice(plan), split_advice(goal, estimates, plan)) if group.is_main else ():
            if advice:
                note(advice)
        with watch("rounding"):
            journal = round_by(plan)
        with watch("evaluating"):
            quality, uniform = evaluate(context, goal.problem.rules, text, plan, inputs, journal)
        found = Findings(plan, estimates, inputs, quality, uniform, trials, loaders, watch.seconds)
        finish(context, config, found, journal, resume)
    return model
