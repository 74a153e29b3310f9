"""Plans for several budgets from one measurement, before anything is rounded."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from hf_mixq.stages.allocation.plans import Allocator, Budget, Plan, Problem, Sensitivities
from hf_mixq.stages.allocation.uniform import nearest_uniform
from hf_mixq.api.config import DEFAULT_BPW, MixedQuantConfig, validated, with_runtime
from hf_mixq_spec.errors import MixqError, note
from hf_mixq.formats.common.runtimes import GROUP_SIZES
from hf_mixq.api.advice import packing_advice, speed_advice, split_advice
from hf_mixq.stages.allocate import estimate_sensitivity, set_goal
from hf_mixq.stages.calibrate import calibrate, gather_samples
from hf_mixq.hf.float_model import open_context
from hf_mixq.api.dry_run import dry_run as sizes_and_costs
from hf_mixq.api.opening import input_paths, open_float
from hf_mixq.api.rehearsal import rehearsed
from hf_mixq.formats.gguf.template import with_template
from hf_mixq.publish.plots import trade_off_picture
from hf_mixq.publish.reports import allocation_report, map_report
from hf_mixq.utils.cpu_matmul import fast_matmuls
from hf_mixq.utils.distributed import process_group
from hf_mixq.utils.io import replacing, require_new_file, to_json, write_text
from hf_mixq_spec.options import OPTIONS


def plan(
    model: str | os.PathLike[str],
    bpw: Iterable[float] | float | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    sizes: Iterable[int | str] | int | str | None = None,
    config: MixedQuantConfig | None = None,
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
    name, config = os.fspath(model), validated(MixedQuantConfig() if config is None else config)
    load_options = {"trust_remote_code": config.trust_remote_code, **load_options}
    targets = _targets(bpw, sizes, config)
    config.target_bpw, config.target_size = targets[0].target_bpw, targets[0].target_size
    path = None if output is None else Path(output).expanduser()
    if path:
        if path.suffix == ".png":
            raise MixqError(f"{path} would be overwritten by its own plot. Give a .json name.")
        for written in [path] if dry_run else [path, path.with_suffix(".png")]:
            require_new_file(written, overwrite, input_paths(name, config))
    if dry_run:
        document = sizes_and_costs(name, config, targets, load_options)
        if path:
            write_text(path, to_json(document))
        return document

    with torch.no_grad(), fast_matmuls(), process_group() as group:
        loaded, source = open_float(name, config, **load_options)
        context = open_context(loaded, config, source, group)
        config = with_runtime(config, context.runner.structure.layers)
        context = with_template(context, config)
        context, goal, _ = rehearsed(context, config, set_goal(context, config))
        problem = goal.problem
        budgets = [Budget.of(problem, target.target_bpw, target.target_size) for target in targets]
        if group.is_main and (advice := packing_advice(problem, budgets[0], context.runner.structure)):
            note(advice)
        estimates = estimate_sensitivity(context, config, goal, calibrate(context, gather_samples(context, config)))
    allocator, predicted = Allocator(problem, estimates.deciding), estimates.predicted
    plans = [allocator.allocate(budget.nbytes, budget.target) for budget in budgets]
    maps = [map_report(one, problem.rules, (estimates.deciding, predicted)) for one in plans]
    for one, found in zip(plans, maps, strict=True):
        for advice in (speed_advice(one), split_advice(goal, estimates, one)) if group.is_main else ():
            if advice:
                note(advice)
        nearest = nearest_uniform(one, problem.rules, lambda unit, scheme: scheme in unit.options)
        found["uniform"] = nearest and _uniform_entry(str(nearest[0]), nearest[1], predicted)
    document = allocation_report(context.source.origin.name, problem.rules, estimates.deciding, maps)
    document["uniform"] = [_uniform_entry(label, one, predicted) for label, one in _uniform_plans(problem).items()]
    if path and group.is_main:
        write_text(path, to_json(document))
        with replacing(path.with_suffix(".png")) as scratch:
            scratch.write_bytes(trade_off_picture(document))
    return document


def _targets(bpw: Any, sizes: Any, config: MixedQuantConfig) -> list[MixedQuantConfig]:
    if config.max_kl or config.plan:
        raise MixqError("Planning takes bits per weight or sizes, not max_kl or plan. Leave those out.")
    if bpw is not None and sizes is not None:
        raise MixqError("Give targets as bits per weight or as sizes, not both.")
    if bpw is None and sizes is None:
        bpw, sizes = config.target_bpw or (None if config.target_size else DEFAULT_BPW), config.target_size
    option, given = ("target_bpw", bpw) if sizes is None else ("target_size", sizes)
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise MixqError("Give at least one target.")
    return [MixedQuantConfig(**{option: value}) for value in values]


def _uniform_entry(label: str, one: Plan, predicted: Sensitivities) -> dict[str, Any]:
    return {"scheme": label, "achieved_bpw": one.bpw, "file_bytes": one.file_bytes, "predicted_kl": one.cost(predicted)}


def _uniform_plans(problem: Problem) -> dict[str, Any]:
    """One for each width, in the largest groups that all blocks allow, or else the largest that each does."""
    units = [unit for unit in problem.budgeted if not unit.pinned and unit.layers[0].block is not None]
    shared = [size for size in GROUP_SIZES if all(any(s.group_size == size for s in unit.options) for unit in units)]
    widths = problem.rules.bits or problem.rules.runtime.widths
    schemes = [width.grouped(max(shared or GROUP_SIZES)) for width in widths]
    return {str(scheme): problem.uniform(scheme) for scheme in schemes}
