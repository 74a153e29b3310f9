"""Refuses, before the work, a disk that is too full."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hf_mixq.spec import MixqError, Target, format_size, listing
from hf_mixq.stages.allocation.plans import Budget, Problem
from hf_mixq.utils import grouped


def require_disk_room(sizes: Sequence[tuple[Problem, Target, Path | None]], cache: Path) -> None:
    """Refuses a run if the disks of the cache and of the sizes' output folders have too little free space.

    The cache holds the packed layers of all sizes, and lets go of each size once its output has been written. So on one
    disk, only the largest counts twice. Activations that are moved to disk when memory is full are not counted.
    """
    packed = [_packed_bytes(problem, target) for problem, target, _ in sizes]
    resumed = sum(path.stat().st_size for path in cache.glob("resume/*/*/packed*.safetensors"))
    needs = Counter({cache: max(sum(packed) - resumed, 0)})
    for (problem, _, output), size in zip(sizes, packed, strict=True):
        if output:
            needs[output] += problem.fixed_bytes + (0 if _disk(output) == _disk(cache) else size)
    if any(output and _disk(output) == _disk(cache) for *_, output in sizes):
        needs[cache] += max(packed)
    for paths in grouped(needs, _disk).values():
        needed = sum(needs[path] for path in paths)
        free = shutil.disk_usage(_nearest_existing(paths[0])).free
        if free < needed:
            raise MixqError(
                f"This run needs at least {format_size(needed)} of disk space for {listing(paths)}, and only "
                f"{format_size(free)} is free. Make room, or choose another output folder or cache_dir."
            )


def _packed_bytes(problem: Problem, target: Target) -> int:
    least, most = problem.byte_range
    asked = target.bpw * problem.weights / 8 if target.bpw else least
    asked = target.size - problem.fixed_bytes if target.size else asked
    if target.ram:
        asked = Budget.of(problem, target).nbytes
    return int(min(max(asked, least), most))


def _disk(path: Path) -> int:
    return _nearest_existing(path).stat().st_dev


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
