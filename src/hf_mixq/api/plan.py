"""Plans for several budgets from one measurement, before anything is rounded."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hf_mixq.api.advice import advise, packing_advice, padding_advice, speed_advice, split_advice
from hf_mixq.api.dry_run import dry_run as sizes_and_costs
from hf_mixq.api.opening import goal_for, input_paths, open_float, open_for_work, prepare_format
from hf_mixq.api.rehearsal import rehearsed
from hf_mixq.publish.plots import trade_off_picture
from hf_mixq.publish.reports import allocation_report, map_report
from hf_mixq.spec import GROUP_SIZES, OPTIONS, MixqError, Options, resolve
from hf_mixq.spec.settings import targets_of
from hf_mixq.stages.allocate import estimate_sensitivity, within_ranges
from hf_mixq.stages.allocation.plans import Allocator, Budget, Plan, Problem, Sensitivities, nearest_uniform
from hf_mixq.stages.calibrate import calibrate, gather_samples
from hf_mixq.stages.rounding.rounders import ROUNDERS
from hf_mixq.utils import fast_matmuls, replacing, to_json, write_text
from hf_mixq.utils.distributed import process_group
from hf_mixq.utils.io import require_new_file


def plan(
    model: str | os.PathLike[str],
    bpw: Iterable[float] | float | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    sizes: Iterable[int | str] | int | str | None = None,
    vram: Iterable[int | str] | int | str | None = None,
    config: Options | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    **load_options: Any,
) -> dict[str, Any]:
    """Measure a model once, and make a bit map for each of several targets, without rounding anything.

    Args:
        model: A float model's folder or Hub id.
        bpw: The targets, in bits per weight.
        output: A .json file for the result. A plot goes beside it.
        sizes: The targets as file sizes, in place of `bpw`.
        vram: The targets as the memory that serves the config's `context`, in place of `bpw`.
        config: The other options.
        dry_run: Read no weights, and give the sizes, and the memory and time needed.
        overwrite: Replace `output` if it exists.
        **load_options: For `from_pretrained`.

    Returns:
        The allocation document of docs/formats.md, whose maps `MixedQuantConfig(plan=...)` applies.

    Raises:
        MixqError: A target is out of reach, or the model or an option can't be used.

    Example:
        >>> hf_mixq.plan("Qwen/Qwen3-8B", [3.5, 4.5], "plan.json")["maps"]["4.5"]["predicted_kl"]
    """
    if misplaced := sorted(load_options.keys() & OPTIONS.keys() - {"cache_dir", "trust_remote_code"}):
        raise MixqError(f"{misplaced[0]} is an option of the config. Pass config=MixedQuantConfig({misplaced[0]}=...).")
    name, settings = os.fspath(model), resolve(Options() if config is None else config)
    load_options = {"trust_remote_code": settings.loading.trust_remote_code, **load_options}
    targets = targets_of(settings.target, bpw=bpw, size=sizes, vram=vram)
    settings, rounder = replace(settings, target=targets[0]), ROUNDERS[settings.rounding.method]
    path = None if output is None else Path(output).expanduser()
    if path:
        if path.suffix == ".png":
            raise MixqError(f"{path} would be overwritten by its own plot. Give a .json name.")
        for written in [path] if dry_run else [path, path.with_suffix(".png")]:
            require_new_file(written, overwrite, input_paths(name, settings))
    if dry_run:
        document = sizes_and_costs(name, [replace(settings, target=one) for one in targets], load_options)
        if path:
            write_text(path, to_json(document))
        return document

    with torch.no_grad(), fast_matmuls():
        process_group()  # so that each process loads onto its own GPU
        opened, encoder = open_for_work(*open_float(name, settings, **load_options), settings)
        opened, settings, prepared = prepare_format(opened, settings)
        rehearsed(opened, settings, goal_for(opened, settings, prepared).problem)
        samples = gather_samples(opened, encoder, settings.calibration, rounder)
        problem = (goal := goal_for(opened, settings, prepared, samples.first)).problem
        budgets = [Budget.of(problem, prepared.sized(target)) for target in targets]
        advise(packing_advice(problem, budgets[0], opened.structure))
        measurement = calibrate(opened, encoder, samples, problem.schemes)
        goal = within_ranges(goal, measurement.ranges, settings.target)
        problem = goal.problem
        budgets = [Budget.of(problem, prepared.sized(target)) for target in targets]
        estimates = estimate_sensitivity(opened, goal, measurement, settings.sensitivity, rounder.needs)
    allocator, predicted = Allocator(problem, estimates.deciding), estimates.predicted
    plans = [allocator.allocate(budget.nbytes, budget.target) for budget in budgets]
    maps = [map_report(one, problem.rules, (estimates.deciding, predicted)) for one in plans]
    for one, found in zip(plans, maps, strict=True):
        advise(speed_advice(one), padding_advice(one), split_advice(goal, estimates, one))
        nearest = nearest_uniform(one, problem.rules, lambda unit, scheme: scheme in unit.options)
        found["uniform"] = nearest and _uniform_entry(str(nearest[0]), nearest[1], predicted)
    report = allocation_report(opened.source.origin.name, problem.rules, estimates.deciding, maps)
    report["uniform"] = [_uniform_entry(label, one, predicted) for label, one in _uniform_plans(problem).items()]
    document = dict(report)
    if path and opened.group.is_main:
        write_text(path, to_json(document))
        with replacing(path.with_suffix(".png")) as scratch:
            scratch.write_bytes(trade_off_picture(document))
    return document


def _uniform_entry(label: str, one: Plan, predicted: Sensitivities) -> dict[str, Any]:
    return {"scheme": label, "achieved_bpw": one.bpw, "file_bytes": one.file_bytes, "predicted_kl": one.cost(predicted)}


def _uniform_plans(problem: Problem) -> dict[str, Any]:
    """One for each width, in the largest groups that all blocks allow, or else the largest that each does."""
    units = [unit for unit in problem.budgeted if not unit.pinned and unit.layers[0].block is not None]
    shared = [size for size in GROUP_SIZES if all(any(s.group_size == size for s in unit.options) for unit in units)]
    widths = problem.rules.bits or problem.rules.runtime.widths
    schemes = [width.grouped(max(shared or GROUP_SIZES)) for width in widths]
    return {str(scheme): problem.uniform(scheme) for scheme in schemes}
