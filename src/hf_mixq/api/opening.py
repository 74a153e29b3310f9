"""Loads a float model for a run. Loading can take many minutes, so what can be refused without weights is, first."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import get_max_memory
from torch import Tensor
from transformers import PreTrainedModel

from hf_mixq.api.budget import ServingMemory, with_everything
from hf_mixq.api.plan_files import load_map
from hf_mixq.formats import format_named
from hf_mixq.formats.common.format import Prepared
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.sample import has_images
from hf_mixq.hf.float_model import FloatModel, encoder_for, open_float_model, reserve_for, saved_side_files
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.auto import auto_class, empty_model, explained, read_config, stated_task
from hf_mixq.hf.model.caches import require_plain_caches
from hf_mixq.hf.model.key_mapping import KeyMapping
from hf_mixq.hf.model.memory import with_reserve
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure, find_structure
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.adapter import Merge
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.hf.sources.loading import base_of, open_source
from hf_mixq.hf.sources.origin import Origin, WeightSource, coding_of
from hf_mixq.hf.sources.side_files import CARD, SideFiles
from hf_mixq.publish.card_merge import split_card
from hf_mixq.publish.output import require_clear_way
from hf_mixq.publish.save import kept_files
from hf_mixq.quant.runtime import runtime_for
from hf_mixq.spec import OPTIONS, MixqError, Options, Settings, Target, format_size, listing, resolve, warn
from hf_mixq.spec.names import NAMED_TYPES, runtime_of
from hf_mixq.spec.settings import COARSE_INPUTS
from hf_mixq.stages.allocate import Goal, pose_problem, set_goal
from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.stages.allocation.units import Rules
from hf_mixq.utils import cache_root
from hf_mixq.utils.devices import total_bytes

MaxMemory = dict[Any, Any]
_MODEL_FILES = ("config.json", "adapter_config.json", "*.index.json", "*model*.safetensors", "*model*.bin")


def with_runtime(settings: Settings, structure: ModelStructure, quietly: bool = False) -> Settings:
    """If the user chose no runtime, and the default one can't load this architecture, the same with one that can."""
    settings = _as_planned(settings)
    cases = sorted({layer.special_case for layer in structure.layers if layer.special_case})
    if not cases or "runtime" in settings.given or settings.candidates.runtime != runtime_of(None):
        return settings
    default, runtime = settings.candidates.runtime, runtime_for(cases)
    if not quietly:
        warn(f'{default} loads no packed {cases[0]}, so this checkpoint is made for runtime="{runtime}".')
    candidates = replace(settings.candidates, runtime=runtime)
    return replace(settings, candidates=candidates, given={**settings.given, "runtime": runtime})


def _as_planned(settings: Settings) -> Settings:
    """A plan keeps the format that it was made for, unless the user chose a runtime or a format."""
    if not settings.target.plan or {"runtime", "format"} & settings.given.keys():
        return settings
    bit_map = load_map(settings.target.plan)
    types = {str(scheme.width) for scheme in bit_map.schemes.values()}
    stated = (bit_map.facts or {}).get("format") if bit_map.tool == "hf-mixq" else None
    if not (format := stated or next((own for name, own in NAMED_TYPES.items() if name in types), None)):
        return settings
    found = resolve(Options(**settings.given, format=format))
    if types & COARSE_INPUTS and found.rounding.method == "gptq" and found.given.get("scale_channels", True):
        return replace(found, rounding=replace(found.rounding, scales_channels=True))
    return found


def rules_for(settings: Settings) -> Rules:
    candidates = settings.candidates
    return Rules.of(candidates, settings.target, format_named(candidates).target(candidates.runtime))


def problem_for(
    model: PreTrainedModel,
    settings: Settings,
    prepared: Prepared,
    samples: Sequence[Tensor] | None = None,
    tokenizer_bytes: int = 0,
) -> Problem:
    """Until the `samples` have been read, any dataset may have images."""
    _require_linear_blocks(model, prepared.structure)
    if settings.rounding.rounds_cache:
        require_plain_caches(model, prepared.structure)
    sees = settings.calibration.dataset is not None if samples is None else any(map(has_images, samples))
    rules = replace(rules_for(settings), has_images=sees)
    memory = ServingMemory.of(model, prepared, settings)

    def posed(variant: Prepared) -> Problem:
        problem = pose_problem(
            variant.structure, model.config.get_text_config(), rules, variant.other_bytes + tokenizer_bytes
        )
        return replace(problem, usual_time=prepared.usual_time, largest_file=memory.largest_file)

    if prepared.padded is None:
        return posed(prepared)
    padded = posed(prepared.padded)
    try:
        return replace(posed(prepared), padded=padded)
    except MixqError:  # the types that the user named fit the experts only if those are padded
        return padded


def _require_linear_blocks(model: PreTrainedModel, structure: ModelStructure) -> None:
    listed = sum(layer.weights for layer in structure.layers if layer.block is not None)
    parameters = dict(model.get_submodule(structure.block_list).named_parameters(structure.block_list))
    share = 1 - listed / sum(parameter.numel() for parameter in parameters.values())
    if share > 0.5:
        packable = {layer.parameter for layer in structure.layers}
        largest = max(parameters.keys() - packable, key=lambda name: (parameters[name].numel(), name))
        raise MixqError(
            f"{share:.0%} of the blocks' weights, such as {largest}, are in no linear layer and no layout of experts "
            "that hf-mixq knows, so they would stay float. Use another tool for this architecture."
        )


def rough_problem(model: PreTrainedModel, settings: Settings, stored_config: Mapping[str, Any]) -> Problem:
    """From the architecture alone."""
    settings = with_runtime(settings, structure := find_structure(model), quietly=True)
    found = format_named(settings.candidates).outline(model, structure, KeyMapping({}, {}, []), stored_config)
    return problem_for(model, settings, with_everything(model, structure, found, settings))


def preflight(
    empty: PreTrainedModel, settings: Settings, stored_config: Mapping[str, Any]
) -> Callable[[MaxMemory], MaxMemory]:
    """Checks the options against the architecture. Returns what takes the working memory out of a `max_memory`."""
    problem, target = rough_problem(empty, settings, stored_config), settings.target
    if target.bpw:
        problem.budget_for_bpw(target.bpw)
    if target.plan:
        load_map(target.plan)
    reserve = reserve_for(
        empty, find_structure(empty), settings.calibration.seq_len, settings.rounding.method == "gptq"
    )
    gpus = [torch.device("cuda", number) for number in range(torch.cuda.device_count() * torch.cuda.is_available())]
    if gpus or not torch.accelerator.is_available():  # only then is it known what will compute
        reserve(max(gpus, key=total_bytes, default=torch.device("cpu")))
    return partial(with_reserve, reserve=reserve)


def open_empty(name: str, **options: Any) -> PreTrainedModel:
    adapter, name, options = base_of(name, **options)
    model_config = read_config(name, **options)
    coding_of(model_config.to_dict(), name)
    if (dtype := options.get("dtype")) not in (None, "auto"):
        model_config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    with explained(name):
        task = adapter.task if adapter else None
        loader = auto_class(model_config, stated_task(name, task, **options))
        return empty_model(model_config, bool(options.get("trust_remote_code")), loader)


def open_float(name: str, settings: Settings, **options: Any) -> tuple[PreTrainedModel, WeightSource]:
    """`options` go to `from_pretrained`."""
    empty = open_empty(name, **options)
    leave_room = preflight(empty, settings, {})
    if adapter := base_of(name, **options)[0]:
        Merge(adapter, empty, {})
    if options.get("device_map") in ("auto", "balanced", "balanced_low_0", "sequential"):
        with explained(name):
            options["max_memory"] = leave_room(get_max_memory(options.get("max_memory")))
    return open_source(name, **options)


def source_folders(name: str, options: Mapping[str, Any]) -> list[Path]:
    """That of the model, and that of its base if it is an adapter."""
    return [Path(name), Path(base_of(name, **options)[1])]


def input_paths(name: str, settings: Settings) -> list[Path]:
    """The files that a run reads, which none of its outputs may replace."""
    given = (value for option, value in settings.given.items() if OPTIONS[option].kind in ("path", "source"))
    paths = [Path(value).expanduser() for value in given if isinstance(value, str | os.PathLike)]
    for folder in filter(Path.is_dir, source_folders(name, {}) if os.path.isdir(name) else ()):
        side = SideFiles(LocalFolder(folder), name, {}, is_strict=False)
        paths += [folder / file for file in (*side.for_loaders(), *side.legal())]
        paths += [path for pattern in _MODEL_FILES for path in folder.glob(pattern)]
    return paths


def open_for_work(model: PreTrainedModel, source: WeightSource, settings: Settings) -> tuple[FloatModel, Encoder]:
    for_gptq = settings.rounding.method == "gptq"
    opened, encoder = open_float_model(model, source, settings.loading, settings.calibration.seq_len, for_gptq)
    try:
        split_card(opened.side_files.get(CARD, b"").decode(errors="replace"))  # ours inherits its licence
    except MixqError as error:
        raise MixqError(f"{source.origin.name}: its {error}") from error
    by_kl = {name: settings.given.get(name) for name in ("max_kl", "written_samples")}
    by_kl['sensitivity="kl"'] = settings.sensitivity == "kl"
    if (task := opened.structure.task) != Task.TEXT and (option := next(filter(by_kl.get, by_kl), None)):
        raise MixqError(f"{option} needs a model that predicts tokens, and this one gives {task}s. Leave it out.")
    return opened, encoder


def prepare_format(model: FloatModel, settings: Settings) -> tuple[FloatModel, Settings, Prepared]:
    """The settings gain the runtime and the size that depend on the model."""
    candidates = (settings := with_runtime(settings, model.structure)).candidates
    prepared = format_named(candidates).prepare(
        model, candidates.base_file, target=settings.target, has_projector=candidates.has_projector
    )
    prepared = with_everything(model.runner.model, model.structure, prepared, settings)
    model = replace(model.with_structure(prepared.structure), names=prepared.names)
    return model, replace(settings, target=prepared.sized(settings.target)), prepared


def goal_for(
    model: FloatModel, settings: Settings, prepared: Prepared, samples: Sequence[Tensor] | None = None
) -> Goal:
    problem = problem_for(model.runner.model, settings, replace(prepared, structure=model.structure), samples)
    bit_map = load_map(settings.target.plan) if settings.target.plan else None
    return set_goal(model, problem, settings.target, bit_map, settings.sensitivity)


def require_disk_room(problem: Problem, target: Target, cache: Path, output: Path | None = None) -> None:
    """The cache keeps the packed layers until the output has them too. Activations that spill come on top."""
    least, most = problem.byte_range
    asked = target.bpw * problem.weights / 8 if target.bpw else least
    asked = target.size - problem.fixed_bytes if target.size else asked
    packed = int(min(max(asked, least), most))
    resumed = sum(path.stat().st_size for path in cache.glob("resume/*/*/packed.safetensors"))
    needs = {cache: max(packed - resumed, 0)} | ({output: packed + problem.fixed_bytes} if output else {})
    homes = {path: next(one for one in (path.absolute(), *path.absolute().parents) if one.exists()) for path in needs}
    by_disk: Counter[int] = Counter()
    for path, size in needs.items():
        by_disk[homes[path].stat().st_dev] += size
    for home in homes.values():
        disk = home.stat().st_dev
        if (free := shutil.disk_usage(home).free) < by_disk[disk]:
            places = listing(path for path in needs if homes[path].stat().st_dev == disk)
            raise MixqError(
                f"This run needs at least {format_size(by_disk[disk])} of disk space for {places}, and only "
                f"{format_size(free)} is free. Make room, or choose another output folder or cache_dir."
            )


def require_output_room(folder: Path, model: PreTrainedModel, origin: Origin, settings: Settings) -> None:
    """Refuses now an output folder that saving would refuse after the work."""
    runner, loading = Runner(model, find_structure(model), ActivationCache()), settings.loading
    format = format_named(with_runtime(settings, runner.structure, quietly=True).candidates)
    files = saved_side_files(origin, encoder_for(runner, origin, loading), loading.tokenizer)
    require_clear_way(folder, kept_files(format, files), has_config=not format.is_single_file)
    problem = rough_problem(model, settings, origin.config)
    require_disk_room(problem, settings.target, cache_root(loading.cache_dir), folder)
