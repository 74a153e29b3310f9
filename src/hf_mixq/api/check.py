"""Carries out `hf-mixq check`, for a checkpoint that is local or on the Hub."""

from hf_mixq.api.load import OUR_LOADER
from hf_mixq.formats import fetch_checkpoint
from hf_mixq.formats.common.checkpoint import Verdict
from hf_mixq.spec import MixqError, format_size

# A larger model is not run by default. It would take minutes, since each loader is tried on one CPU core.
RUN_BYTES = 500_000_000


def examine(
    name: str, runtime: str | None, tensor_parallel: int | None, revision: str | None = None, run: bool | None = None
) -> Verdict:
    """Says whether a checkpoint will load. If `run` is None, the real loaders are tried only on a small one."""
    checkpoint = fetch_checkpoint(name, revision)
    try:
        reason = "--no-run was given" if run is False else None
        if run is None and checkpoint.file_bytes > RUN_BYTES:
            reason = f"its weights are over {format_size(RUN_BYTES)}. Pass --run to load it all the same"
        return checkpoint.examine(runtime, tensor_parallel, reason, OUR_LOADER)
    except MixqError as error:
        if name.startswith(str(checkpoint.folder)) or not checkpoint.folder.is_absolute():
            raise
        # The user knows it by its name on the Hub, and not by its path in the Hub's cache.
        cached = checkpoint.path if name.endswith(checkpoint.path.name) else checkpoint.folder
        raise MixqError(str(error).replace(str(cached), name)) from error
