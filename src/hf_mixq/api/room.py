"""Refuses a run whose results would not fit on the disk, before the long work."""

import shutil
from collections import Counter
from pathlib import Path

from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq_spec.errors import MixqError, listing
from hf_mixq_spec.sizes import format_size


def require_disk_room(problem: Problem, config: MixedQuantConfig, cache: Path, output: Path | None = None) -> None:
    """The cache keeps the packed layers until the output has them too. Activations that spill come on top."""
    least, most = problem.byte_range
    asked = config.target_bpw * problem.weights / 8 if config.target_bpw else least
    asked = int(config.target_size) - problem.fixed_bytes if config.target_size else asked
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
