"""Refuses, before the work, a disk that is too full."""

import shutil
from pathlib import Path

from hf_mixq.spec import MixqError, Target, format_size, listing
from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.utils import grouped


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
    for paths in grouped(needs, lambda path: _nearest_existing(path).stat().st_dev).values():
        needed = sum(needs[path] for path in paths)
        free = shutil.disk_usage(_nearest_existing(paths[0])).free
        if free < needed:
            raise MixqError(
                f"This run needs at least {format_size(needed)} of disk space for {listing(paths)}, and only "
                f"{format_size(free)} is free. Make room, or choose another output folder or cache_dir."
            )


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
