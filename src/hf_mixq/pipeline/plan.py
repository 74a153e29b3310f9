"""Plans for several budgets from one measurement, before anything is rounded."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from hf_mixq.allocation.plans import Allocator, Budget, Problem
from hf_mixq.config import DEFAULT_BPW, MixedQuantConfig, rules_of
from hf_mixq.core.scheme import Scheme
from hf_mixq.errors import MixqError
from hf_mixq.formats.runtimes import GROUP_SIZES
from hf_mixq.model.auto import empty_model, explained, open_model, read_config
from hf_mixq.model.key_mapping import KeyMapping
from hf_mixq.model.memory import working_bytes
from hf_mixq.model.source import refuse_quantized
from hf_mixq.model.structure import find_structure
from hf_mixq.pipeline.context import Job, pose_problem
from hf_mixq.report.plots import trade_off_picture
from hf_mixq.report.reports import allocation_report, map_report
from hf_mixq.utils.cpu_matmul import fast_matmuls
from hf_mixq.utils.io import replacing, require_new_file, to_json, write_text


def open_job(model: str, config: MixedQuantConfig, **load_options: Any) -> Job:
    """Loads the float model through the quantizer, which reserves working memory and finds the source."""
    refuse_quantized(read_config(model, **load_options).to_dict(), model)
    config = copy.copy(config)
    config._measures_only = True
    with explained(model):
        loaded = open_model(model, quantization_config=config, **load_options)
    return Job(loaded, config, loaded.hf_quantizer.source)


@torch.no_grad()
@fast_matmuls()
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
    """Measure `model` once, and make a bit map for each target in `bpw`, or in `sizes`.

    Returns the allocation document. With `output`, writes it there and a plot beside it. `config` gives the other
    options, and `load_options` go to `from_pretrained`. A dry run reads only the model's config, and returns the
    possible sizes and the memory needed.
    """
    name, config = os.fspath(model), copy.copy(config or MixedQuantConfig())
    load_options = {"trust_remote_code": config.trust_remote_code, **load_options}
    targets = _targets(bpw, sizes, config)
    config.target_bpw, config.target_size = targets[0].target_bpw, targets[0].target_size
    path = None if output is None else Path(output).expanduser()
    if path:
        if path.suffix == ".png":
            raise MixqError(f"{path} would be overwritten by its own plot. Give a .json name.")
        for written in [path] if dry_run else [path, path.with_suffix(".png")]:
            require_new_file(written, overwrite)
    if dry_run:
        document = _dry_run(name, config, targets, load_options)
        if path:
            write_text(path, to_json(document))
        return document

    job = open_job(name, config, **load_options)
    problem = job.problem
    budgets = [Budget.of(problem, target.target_bpw, target.target_size) for target in targets]
    job.verify()
    job.first_samples()
    pricing = job.price(problem, job.measure())
    allocator = Allocator(problem, pricing.deciding)
    sensitivities = (pricing.deciding, pricing.predicted)
    maps = [
        map_report(allocator.allocate(budget.nbytes, budget.target), problem.rules, sensitivities) for budget in budgets
    ]
    document = allocation_report(job.source.name, problem.rules, pricing.deciding, maps)
    document["uniform"] = [
        {
            "scheme": label,
            "achieved_bpw": plan.bpw,
            "file_bytes": plan.file_bytes,
            "predicted_kl": plan.cost(pricing.predicted),
        }
        for label, plan in _uniform_plans(problem).items()
    ]
    if path and job.group.is_main:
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


def _uniform_plans(problem: Problem) -> dict[str, Any]:
    """One for each width, in the largest groups that all blocks allow, or else the largest that each does."""
    units = [unit for unit in problem.budgeted if not unit.pinned and unit.layers[0].block is not None]
    shared = [size for size in GROUP_SIZES if all(any(s.group_size == size for s in unit.options) for unit in units)]
    widths = problem.rules.bits or problem.rules.runtime.widths
    schemes = [Scheme(bits, max(shared or GROUP_SIZES)) for bits in widths]
    return {str(scheme): problem.uniform(scheme) for scheme in schemes}


def _dry_run(
    name: str, config: MixedQuantConfig, targets: list[MixedQuantConfig], options: dict[str, Any]
) -> dict[str, Any]:
    model_config = read_config(name, **options)
    refuse_quantized(model_config.to_dict(), name)
    with explained(name):
        model = empty_model(model_config, options["trust_remote_code"])
    structure, text = find_structure(model), model_config.get_text_config()
    problem = pose_problem(model, structure, KeyMapping({}, {}, []), rules_of(config))
    least, most = problem.byte_range
    budgets = [Budget.of(problem, target.target_bpw, target.target_size) for target in targets]
    hidden = (config.num_samples + config.written_samples) * config.seq_len * text.hidden_size
    return {
        "schema": "hf_mixq_dry_run_v1",
        "model": Path(name).resolve().name if Path(name).exists() else name,
        "runtime": config.runtime,
        "quantized_weights": problem.weights,
        "source_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "bpw_range": [8 * size / problem.weights for size in (least, most)],
        "file_bytes_range": [problem.fixed_bytes + size for size in (least, most)],
        "file_bytes": {budget.target["label"]: problem.fixed_bytes + min(budget.nbytes, most) for budget in budgets},
        "working_bytes": {
            "gpu": working_bytes(structure, text, config.seq_len, 2),
            "cpu": working_bytes(structure, text, config.seq_len, 4),
        },
        "activation_bytes": {"gpu": 2 * hidden * (structure.depth + 2), "cpu": 4 * hidden * (structure.depth + 2)},
    }
