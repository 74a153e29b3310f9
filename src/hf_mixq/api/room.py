"""Refuses, before the work, a disk that is too full and an output folder that saving would refuse."""

import shutil
from collections import defaultdict
from pathlib import Path

from transformers import PreTrainedModel

from hf_mixq.api.problem import rough_problem, with_runtime
from hf_mixq.formats import format_named
from hf_mixq.hf.float_model import encoder_for, saved_side_files
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.publish.output import require_clear_way
from hf_mixq.publish.save import kept_files
from hf_mixq.spec import MixqError, Settings, Target, format_size, listing
from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.utils import cache_root


def require_disk_room(problem: Problem, target: Target, cache: Path, output: Path | None = None) -> None:
    """Refuses a run if the disks of the cache and of the output have too little free space.

    The packed layers count for both, since the cache keeps them until the output has been written. Activations that are
    moved to disk when memory is full need further space, which is not counted.
    """
    least, most = problem.byte_range
    asked = target.bpw * problem.weights / 8 if target.bpw else least
    asked = target.size - problem.fixed_bytes if target.size else asked
    packed = int(min(max(asked, least), most))
    resumed = sum(path.stat().st_size for path in cache.glob("resume/*/*/packed.safetensors"))
    needs = {cache: max(packed - resumed, 0)}
    if output:
        needs[output] = packed + problem.fixed_bytes
    by_disk = defaultdict(list)
    for path in needs:
        by_disk[_nearest_existing(path).stat().st_dev].append(path)
    for paths in by_disk.values():
        needed = sum(needs[path] for path in paths)
        free = shutil.disk_usage(_nearest_existing(paths[0])).free
        if free < needed:
            raise MixqError(
                f"This run needs at least {format_size(needed)} of disk space for {listing(paths)}, and only "
                f"{format_size(free)} is free. Make room, or choose another output folder or cache_dir."
            )


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())


def require_output_room(folder: Path, model: PreTrainedModel, origin: Origin, settings: Settings) -> None:
    runner = Runner(model, find_structure(model), ActivationCache())
    loading = settings.loading
    format = format_named(with_runtime(settings, runner.structure, quietly=True).candidates)
    files = saved_side_files(origin, encoder_for(runner, origin, loading), loading.tokenizer)
    require_clear_way(folder, kept_files(format, files), has_config=not format.is_single_file)
    problem = rough_problem(model, settings, origin.config)
    require_disk_room(problem, settings.target, cache_root(loading.cache_dir), folder)
