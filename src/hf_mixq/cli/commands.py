"""Carries out each command."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from hf_mixq.api.check import examine
from hf_mixq.api.compare import compare
from hf_mixq.api.dry_run import dry_run
from hf_mixq.api.export import export
from hf_mixq.api.family import quantize_sizes
from hf_mixq.api.imatrix import measure_imatrix
from hf_mixq.api.inspect import describe_checkpoint, summarize
from hf_mixq.api.peer import add_peers, require_peers
from hf_mixq.api.plan import plan
from hf_mixq.api.problem import rules_for
from hf_mixq.api.source import input_paths
from hf_mixq.cli import console
from hf_mixq.cli.comparison import comparison_text, family_text, points_of, without_folders
from hf_mixq.formats import as_source
from hf_mixq.publish.family import members
from hf_mixq.publish.hub import Destination
from hf_mixq.publish.plots import comparison_picture, require_new_results, write_plot
from hf_mixq.publish.push import push_folder
from hf_mixq.publish.quality import score_rows
from hf_mixq.spec import MixqError, parse_size, resolve
from hf_mixq.stages.evaluation.tasks import Tasks
from hf_mixq.utils import cache_root, scratch_path, to_json, write_text
from hf_mixq.utils.cache_index import contents, prune
from hf_mixq.utils.devices import free_bytes
from hf_mixq.utils.distributed import process_group
from hf_mixq.utils.io import require_new_file


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]
    text: str
    status: int = 0


def _is_present(device: int | str) -> bool:
    if isinstance(device, int):
        return device < max(torch.cuda.device_count(), torch.xpu.device_count())
    kind, _, number = device.partition(":")
    if kind not in ("cpu", "cuda", "mps", "xpu") or not torch.get_device_module(kind).is_available():
        return False
    return not number or (number.isdecimal() and _is_present(int(number)))


def _max_memory(given: Mapping[str, str], is_for_another_machine: bool) -> dict[int | str, int]:
    """Parses --max-memory. Several processes get the same command line, but each must keep to its own GPU."""
    limits = {int(key) if key.isdecimal() else key: parse_size(size, "--max-memory") for key, size in given.items()}
    if is_for_another_machine:
        return limits
    for key in limits:
        if not _is_present(key):
            raise MixqError(f"--max-memory: {key!r} is neither cpu nor a GPU of this machine (a number, or mps).")
    if process_group().size == 1 or not torch.cuda.is_available():
        return limits
    device = torch.cuda.current_device()
    if not limits:
        return {device: torch.cuda.mem_get_info()[0], "cpu": free_bytes(torch.device("cpu"))}
    gpu_limits = [size for key, size in limits.items() if key != "cpu"]
    if gpu_limits:
        limits.setdefault(device, min(gpu_limits))
    return {key: limits[key] for key in (device, "cpu") if key in limits}


@contextmanager
def _load_options(args: Namespace) -> Iterator[dict[str, Any]]:
    """Yields the arguments for `from_pretrained`, with an offload folder that lasts as long as the command."""
    options = {"trust_remote_code": bool(args.trust_remote_code), "dtype": args.dtype}
    if getattr(args, "revision", None):
        options["revision"] = args.revision
    limits = _max_memory(args.max_memory or {}, bool(getattr(args, "machine", None)))
    if limits:
        options["max_memory"] = limits
    if args.device_map.startswith(("cuda", "mps", "xpu")) and not _is_present(args.device_map):
        raise MixqError(f"--device-map {args.device_map}: this machine has no usable GPU. Leave the option out.")
    root = Path(args.offload_folder) if args.offload_folder else cache_root(getattr(args, "cache_dir", None))
    with scratch_path(root, root) as folder:
        yield options | {"device_map": args.device_map, "offload_folder": str(folder)}


def _open_file(args: Namespace, key: str = "model") -> None:
    """If the model in `args` is a GGUF file, replaces it there with a cached model folder that is made from it.

    The stages can read only a folder. `key` is the name of the argument that holds the model.
    """
    name = getattr(args, key)
    source = name and process_group().on_main(lambda: as_source(name, cache_root(getattr(args, "cache_dir", None))))
    if source:
        file, folder = source
        setattr(args, key, str(folder))
        args.configs = [config.from_file(file) for config in args.configs]


def _quantize(args: Namespace) -> Result:
    rules_for(resolve(args.configs[0]))
    _open_file(args)
    with _load_options(args) as options:
        resolved = [*map(resolve, args.configs)]
        cache = cache_root(args.cache_dir)
        if args.with_peer:
            require_peers(args.model, resolved, cache, options)
        if args.dry_run:
            document = dry_run(args.model, resolved, options, args.machine)
            return Result(document, console.dry_run_text(document))
        sizes = quantize_sizes(args.model, args.configs, Path(args.output), args.overwrite, options)
        others = []
        if args.with_peer:
            by_preset = {settings.target.preset: settings for settings in resolved}
            made = {Path(size["output"]): by_preset[size["preset"]] for size in sizes.values() if "error" not in size}
            others = add_peers(args.model, made, cache, options)
    peers = {"others": others} if others else {}
    if len(args.configs) == 1:
        (summary,) = sizes.values()
        return Result(summary | peers, console.summary_text(summary | peers))
    has_failed = any("error" in size for size in sizes.values())
    document = {"output": str(Path(args.output)), "sizes": sizes} | peers
    return Result(document, family_text(sizes, others), int(has_failed))


def _plan(args: Namespace) -> Result:
    _open_file(args)
    with _load_options(args) as options:
        document = plan(
            args.model,
            args.bpw,
            args.output,
            sizes=args.sizes,
            vram=args.vram,
            ram=args.ram,
            config=args.configs[0],
            dry_run=args.dry_run,
            machine=args.machine,
            overwrite=args.overwrite,
            **options,
        )
    return Result(document, console.dry_run_text(document) if args.dry_run else console.plan_text(document))


def _imatrix(args: Namespace) -> Result:
    _open_file(args)
    output = Path(args.output)
    settings = resolve(args.configs[0])
    require_new_file(output, args.overwrite, input_paths(args.model, settings))
    with _load_options(args) as options:
        measure_imatrix(args.model, output, settings, **options)
    summary = summarize(output)
    return Result(summary, console.outline_text(summary))


def _eval(args: Namespace) -> Result:
    _open_file(args, "base")
    settings = resolve(args.configs[0])
    path = Path(args.output) if args.output else None
    if args.limit is not None and (args.limit < 1 or not args.tasks):
        raise MixqError("--limit is how many examples of each of --tasks to score. Give both, and at least 1.")
    if path:
        names = filter(None, (*args.checkpoints, args.base))
        require_new_results(path, args.overwrite, [file for name in names for file in input_paths(name, settings)])
    tasks = Tasks(args.tasks, args.limit) if args.tasks else None
    with _load_options(args) as options:
        document = compare(args.checkpoints, args.base, settings, tasks, **options)
    entries = document["checkpoints"]
    if path:
        public = without_folders(entries)
        write_text(path, to_json(document | {"checkpoints": public}))
        points = points_of(public)
        if points:
            write_plot(path, comparison_picture(document["base"], points))
    if len(entries) > 1 or len(args.checkpoints) > 1:
        return Result(document, comparison_text(document), int(any("error" in entry for entry in entries)))
    quality = entries[0]["quality"]
    text = console.table([("Base", document["base"]), *console.quality_rows(quality)])
    if not tasks:
        return Result(quality, text)
    scores = entries[0]["tasks"]
    table = console.table(score_rows({"This checkpoint": scores}))
    return Result(quality | {"tasks": scores}, f"{text}\n\n{table}")


def _check(args: Namespace) -> Result:
    family = members(Path(args.checkpoint))
    if family:
        raise MixqError(f"{args.checkpoint} holds several sizes. Name one, as in {family[0].folder}.")
    verdict = examine(args.checkpoint, args.runtime, args.tensor_parallel, args.revision, args.run)
    return Result(
        {"loads": not verdict.faults, **asdict(verdict)}, console.verdict_text(verdict), int(bool(verdict.faults))
    )


def _export(args: Namespace) -> Result:
    base = Path(args.base_file) if args.base_file else None
    summary = {
        "output": args.output,
        **export(Path(args.checkpoint), Path(args.output), args.format, args.overwrite, base),
    }
    return Result(summary, console.outline_text(summary))


def _inspect(args: Namespace) -> Result:
    path = Path(args.file)
    family = members(path)
    if family:
        sizes = {member.folder.name: {**member.summary, "output": str(member.folder)} for member in family}
        return Result({"kind": "family", "sizes": sizes}, family_text(sizes))
    summary = summarize(path)
    checkpoint = describe_checkpoint(path)
    if not checkpoint:
        return Result(summary, console.outline_text(summary))
    text = console.checkpoint_text(checkpoint) if "requirements" in checkpoint else console.outline_text(checkpoint)
    return Result(summary | {"checkpoint": checkpoint}, text)


def _push(args: Namespace) -> Result:
    names = ("private", "revision", "token", "create_pr", "commit_message", "overwrite", "dry_run")
    destination = Destination(args.repo, **{name: getattr(args, name) for name in names})
    commits = push_folder(Path(args.checkpoint), destination)
    text = "\n".join(map(str, commits))
    urls = [commit.url for commit in commits]
    if args.dry_run:
        plans = [{"repo_id": commit.repo_id, "upload": commit.sizes, "delete": commit.deletions} for commit in commits]
        return Result({"dry_run": plans}, text)
    return Result({"urls": urls} if len(urls) > 1 else {"url": urls[0]}, text)


def _cache(args: Namespace) -> Result:
    root = cache_root(args.cache_dir)
    before = contents(root)
    if args.clear:
        prune(root, everything=True)
    models = contents(root)
    total = _total_bytes(models)
    document = {"folder": str(root), "bytes": total, "freed_bytes": _total_bytes(before) - total, "models": models}
    return Result(document, console.cache_text(document))


def _total_bytes(models: dict[str, dict[str, int]]) -> int:
    return sum(sum(by_kind.values()) for by_kind in models.values())


COMMANDS: dict[str, Callable[[Namespace], Result]] = {
    "quantize": _quantize,
    "plan": _plan,
    "imatrix": _imatrix,
    "eval": _eval,
    "check": _check,
    "export": _export,
    "inspect": _inspect,
    "push": _push,
    "cache": _cache,
}
