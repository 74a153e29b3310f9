"""The stages in order. Every entry point ends up here."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from hf_mixq.api.advice import advise, packing_advice, padding_advice, speed_advice, split_advice
from hf_mixq.api.artifacts import Findings, finish
from hf_mixq.api.costs import Workload
from hf_mixq.api.opening import goal_for, open_for_work, prepare_format, require_disk_room
from hf_mixq.api.rehearsal import rehearsed
from hf_mixq.formats import format_named, import_imatrix
from hf_mixq.hf.sources.live import live_source
from hf_mixq.hf.sources.origin import WeightSource
from hf_mixq.quant.layer import TOWER
from hf_mixq.spec import Options, resolve
from hf_mixq.spec.settings import DEFAULT_BPW
from hf_mixq.stages.allocate import allocate, estimate_sensitivity, within_ranges
from hf_mixq.stages.calibrate import calibrate, gather_samples, ranges_alone, refining_samples
from hf_mixq.stages.evaluate import evaluate, held_out_text, search_plan
from hf_mixq.stages.round import needs_calibration, prepare_rounding, round_by_plan
from hf_mixq.stages.rounding.results import ResumeState
from hf_mixq.stages.rounding.rounders import ROUNDERS
from hf_mixq.utils import fast_matmuls
from hf_mixq.utils.progress import Stopwatch, overall


def quantize(
    model: PreTrainedModel, config: Options | None = None, *, source: WeightSource | None = None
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
    settings, watch = resolve(Options() if config is None else config), Stopwatch()
    rounder, sampling = ROUNDERS[settings.rounding.method], settings.calibration
    with torch.no_grad(), fast_matmuls(), ResumeState() as resume, ExitStack() as progress:
        with watch("preparing"):
            opened, encoder = open_for_work(model, source or live_source(model), settings)
            opened, settings, prepared = prepare_format(opened, settings)
            goal, file = goal_for(opened, settings, prepared), settings.rounding.imatrix
            imported = import_imatrix(file, opened.structure, model.config.model_type) if file else None
            keeps_vectors = format_named(settings.candidates).is_single_file  # it takes them from its float file
            inputs = prepare_rounding(opened, settings.rounding, imported, keeps_vectors)
            text = held_out_text(encoder, settings.evaluation)
            require_disk_room(goal.problem, settings.target, opened.cache.root)
            advise(packing_advice(goal.problem, goal.budget, opened.structure))
        with watch("rehearsing"):
            loaders = rehearsed(opened, settings, goal.problem)

        work = Workload(opened.structure, opened.runner.text_config, settings)
        bpw = 8 * goal.budget.nbytes / goal.problem.weights if goal.budget else DEFAULT_BPW
        progress.enter_context(overall(work.steps(opened.runner.device, bpw)))
        estimates, max_kl = None, settings.target.max_kl
        if goal.problem.has_choices or max_kl or needs_calibration(settings.rounding, goal.problem.schemes):
            with watch("reading or writing text"):
                samples = gather_samples(opened, encoder, sampling, rounder)
                text = text and text.apart_from(samples.first)
                if any(layer.role == TOWER for layer in opened.structure.layers):
                    goal = goal_for(opened, settings, prepared, samples.first)
            with watch("measuring"):
                measurement = calibrate(opened, encoder, samples, goal.problem.schemes)
                if text and len(seen := measurement.samples()) > len(samples.first):
                    text = text.apart_from(seen)
                ranges = measurement.ranges
                goal = within_ranges(goal, ranges, settings.target)
            with watch("allocating"):
                estimates = estimate_sensitivity(opened, goal, measurement, settings.sensitivity, rounder.needs)
            refining = partial(refining_samples, opened, encoder, sampling, samples)
            inputs = replace(inputs, measurement=measurement, refining=refining)
        else:
            with watch("measuring"):
                ranges = ranges_alone(opened, encoder, sampling)
                goal = within_ranges(goal, ranges, settings.target)

        round_by = partial(round_by_plan, opened, rounder, inputs, resume)
        with watch("searching" if max_kl else "allocating"):
            if max_kl and text and estimates:
                plan, trials = search_plan(opened, goal, estimates, max_kl, text, round_by)
                text = text.halves()[1]
            else:
                plan, trials = allocate(goal, estimates), []
        advise(speed_advice(plan), padding_advice(plan), split_advice(goal, estimates, plan))
        with watch("rounding"):
            results = round_by(plan)
        with watch("evaluating"):
            quality, uniform = evaluate(opened, goal.problem.rules, text, plan, inputs, results)
        progress.close()
        found = Findings(
            plan, estimates, inputs, quality, uniform, trials, loaders + prepared.tried_in, watch.seconds, ranges
        )
        finish(opened, encoder, settings, prepared, found, results, resume)
    return model
