"""Makes plans for several budgets from one measurement, without rounding anything."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hf_mixq.api.advice import advise, padding_advice
from hf_mixq.api.dry_run import dry_run as sizes_and_costs
from hf_mixq.api.job import open_jobs
from hf_mixq.api.pipeline import measure
from hf_mixq.api.rehearsal import rehearsed
from hf_mixq.api.source import input_paths, open_float
from hf_mixq.publish.plots import require_new_results, trade_off_picture, write_plot
from hf_mixq.publish.reports import allocation_report, map_report
from hf_mixq.quant import Scheme
from hf_mixq.spec import GROUP_SIZES, OPTIONS, Figures, MixqError, Options, Settings, Target, resolve
from hf_mixq.spec.options import BUDGETS
from hf_mixq.spec.resolving import targets_of
from hf_mixq.stages.allocation.allocator import Allocator
from hf_mixq.stages.allocation.plans import Budget, Plan, Problem, nearest_uniform
from hf_mixq.utils import fast_matmuls, to_json, write_text
from hf_mixq.utils.distributed import process_group
from hf_mixq.utils.progress import Stopwatch


def plan(
    model: str | os.PathLike[str],
    bpw: Iterable[float] | float | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    sizes: Iterable[int | str] | int | str | None = None,
    vram: Iterable[int | str] | int | str | None = None,
    ram: Iterable[int | str] | int | str | None = None,
    config: Options | None = None,
    dry_run: bool = False,
    machine: str | None = None,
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
        ram: The RAM that llama.cpp may use beside each of `vram`, or alone.
        config: The other options.
        dry_run: Read no weights, and give the sizes, and the memory and time needed.
        machine: For a dry run, another machine than this one: its GPU memory and its RAM, as in "24GB,128GB".
        overwrite: Replace `output` if it exists.
        **load_options: For `from_pretrained`.

    Returns:
        The allocation document of docs/formats.md, whose maps `MixedQuantConfig(plan=...)` applies.

    Raises:
        MixqError: A target is out of reach, or the model or an option can't be used.

    Example:
        >>> hf_mixq.plan("Qwen/Qwen3-8B", [3.5, 4.5], "plan.json")["maps"]["4.5"]["predicted_kl"]
    """
    misplaced = sorted(load_options.keys() & OPTIONS.keys() - {"cache_dir", "trust_remote_code"})
    if misplaced:
        raise MixqError(f"{misplaced[0]} is an option of the config. Pass config=MixedQuantConfig({misplaced[0]}=...).")
    if machine and not dry_run:
        raise MixqError("machine only describes a machine to a dry run. Pass dry_run=True, or leave it out.")
    name = os.fspath(model)
    settings = resolve(Options() if config is None else config)
    load_options = {"trust_remote_code": settings.loading.trust_remote_code, **load_options}
    targets = targets_of(settings.target, bpw=bpw, size=sizes, vram=vram, ram=ram)
    if targets[0].ram:  # that budget chooses the runtime
        budgets = dict.fromkeys(BUDGETS) | {"target_vram": targets[0].vram, "target_ram": targets[0].ram}
        settings = resolve(Options(**{**settings.given, **budgets}))
    settings = replace(settings, target=targets[0])
    path = None if output is None else Path(output).expanduser()
    if path:
        require_new_results(path, overwrite, input_paths(name, settings), has_plot=not dry_run)
    if dry_run:
        document = sizes_and_costs(
            name, [replace(settings, target=target) for target in targets], load_options, machine
        )
        if path:
            write_text(path, to_json(document))
        return document
    group = process_group()  # before loading, so that each process loads onto its own GPU
    document = _plans(name, replace(settings, evaluation=None), targets, load_options)
    if path and group.is_main:
        write_text(path, to_json(document))
        write_plot(path, trade_off_picture(document))
    return document


@torch.no_grad()
@fast_matmuls()
def _plans(name: str, settings: Settings, targets: Sequence[Target], load_options: dict[str, Any]) -> dict[str, Any]:
    (job,) = open_jobs(*open_float(name, settings, **load_options), [settings])
    targets = list(map(job.prepared.sized, targets))
    for target in targets:
        Budget.of(job.problem, target)  # a target that is out of reach is refused before the long work
    rehearsed(job)
    (job,) = measure([job], Stopwatch())
    problem = job.problem
    estimates = job.estimates
    assert estimates is not None

    def figures(scheme: Scheme, uniform: Plan) -> Figures:
        return {
            "scheme": str(scheme),
            "achieved_bpw": uniform.bpw,
            "file_bytes": uniform.file_bytes,
            "predicted_kl": uniform.cost(estimates.predicted),
        }

    allocator = Allocator(problem, estimates.deciding)
    maps = []
    for target in targets:
        budget = Budget.of(problem, target)
        chosen = allocator.allocate(budget.nbytes, budget.target)
        advise(padding_advice(chosen))
        entry = map_report(chosen, problem.rules, (estimates.deciding, estimates.predicted), settings.serving)
        nearest = nearest_uniform(chosen, problem.rules, lambda unit, scheme: scheme in unit.options)
        maps.append({**entry, "uniform": nearest and figures(*nearest)})
    report = allocation_report(job.model.source.origin.name, problem.rules, estimates.deciding, maps)
    return {**report, "uniform": [figures(scheme, problem.uniform(scheme)) for scheme in _uniform_schemes(problem)]}


def _uniform_schemes(problem: Problem) -> list[Scheme]:
    """Returns each width with the largest group size that all units of the blocks allow.

    If they have none in common, it has the largest size of all, and `Problem.uniform` gives each unit the nearest.
    """
    shared = set(GROUP_SIZES)
    for unit in problem.budgeted:
        if unit.in_block and not unit.pinned:
            shared &= {scheme.group_size for scheme in unit.options}
    widths = problem.rules.bits or problem.rules.runtime.widths
    return [width.grouped(max(shared or GROUP_SIZES)) for width in widths]
