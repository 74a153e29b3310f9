"""The commands and their flags. A flag's `dest` is its name in `MixedQuantConfig`, which checks the value."""

import argparse
import functools
import itertools
import os
import re
from collections.abc import Callable
from typing import Any, NoReturn

from hf_mixq.spec import OPTIONS, OWN, MixqError, Options, __version__, parse_size, resolve
from hf_mixq.spec.names import EXPORT_FORMATS, RUNTIMES, one_of
from hf_mixq.spec.options import BUDGET, CALIBRATION, CANDIDATES, DTYPES, HELD_OUT, LOADING, RUN
from hf_mixq.spec.resolving import targets_of

_COMMON = ("context", "runtime", "effort", "dataset")
_LISTS = ("target_bpw", "target_size", "target_vram", "preset")  # on the command line, each takes several values
EXAMPLES = {
    "": (
        "quantize Qwen/Qwen3-8B --bpw 3.5,4.5,5.5 -o out",
        "eval out",
        "push out me/Qwen3-8B",
    ),
    "quantize": (
        "quantize Qwen/Qwen3-32B --vram 24GB --context 32768 -o out",
        "quantize Qwen/Qwen3-8B --bpw 4.5 -o out",
        "quantize Qwen/Qwen3-8B --bpw 3.5,4.5,5.5 --effort best -o out",
        "quantize Qwen/Qwen3-8B --preset Q3_K_M,Q4_K_M,Q6_K,Q8_0 -o out",
    ),
    "plan": ("plan Qwen/Qwen3-8B --dry-run", "plan Qwen/Qwen3-8B --bpw 3,4,5 -o plan.json"),
    "imatrix": ("imatrix Qwen/Qwen3-8B --dataset chats.jsonl -o imatrix.gguf",),
    "eval": (
        "eval out",
        "eval out/4.5bpw theirs.gguf --base Qwen/Qwen3-8B -o kl.json",
        "eval out --tasks hellaswag,gsm8k --limit 500",
    ),
    "check": ("check out", "check out --runtime vllm --tensor-parallel 2"),
    "export": ("export out --format compressed-tensors -o out-ct",),
    "inspect": ("inspect out", "inspect theirs.gguf"),
    "push": ("push out me/Qwen3-8B-4.5bpw --private",),
    "cache": ("cache", "cache --clear"),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today could be made ambiguous by a later option.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hf-mixq: error: {' '.join(message.split())}. See `{self.prog} --help`.\n")


class _Pairs(argparse.Action):
    """Collects KEY=VALUE from repeated uses of an option."""

    def __call__(self, parser: object, namespace: object, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, {**(getattr(namespace, self.dest) or {}), **values})


def _name(text: str) -> str:
    """Parses a path or a Hub id.

    An empty one is refused: an unset shell variable gives that, and as a path it would mean the current folder.
    """
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return os.path.expanduser(text)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _some_words(text: str) -> list[str]:
    words = _words(text)
    if not words:
        raise argparse.ArgumentTypeError("it is empty")
    return words


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in _some_words(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 3,4,4.5") from None


def _count(text: str) -> int:
    """Parses a whole number. People write a context length as 32k, which means 32 × 1024."""
    try:
        return 1024 * int(text[:-1]) if text[-1:] in ("k", "K") else int(text.replace(",", ""))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _pair(text: str) -> dict[str, str]:
    key, equals, value = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return {key: value}


def _pairs(text: str) -> dict[str, str]:
    return {key: value for word in _words(text) for key, value in _pair(word).items()}


def _device_map(text: str) -> str:
    if not re.fullmatch(r"auto|balanced|sequential|cpu|mps|(cuda|xpu)(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, balanced, sequential, cpu, mps, cuda[:N] or xpu[:N]")
    return text


class _Command:
    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self.parser = parser
        self.common = parser.add_argument_group("common options").add_argument

    @functools.cached_property
    def advanced(self) -> Callable[..., object]:
        return self.parser.add_argument_group("advanced options").add_argument


def _add_output(command: _Command, what: str, required: bool = True) -> None:
    command.common("-o", "--output", type=_name, required=required, help=what)
    command.common("--overwrite", action="store_true", help="replace an existing output")


_READ_AS: dict[str, dict[str, Any]] = {
    "number": {"type": float},
    "count": {"type": _count},
    "list": {"type": _words},
    "patterns": {"action": "append"},
    "pins": {"type": _pair, "action": _Pairs},
    "floors": {"type": lambda text: _pairs(text) if "=" in text else text},
}


def _add_option(add: Callable[..., object], name: str, *other_flags: str, **changes: Any) -> None:
    option = OPTIONS[name]
    if option.kind == "switch":
        add(option.flag, dest=name, action="store_const", const=not option.default, help=option.help)
    else:
        text = option.help if option.default is None else f"{option.help} (default: {option.default})"
        settings = {"metavar": option.metavar, "help": text, **_READ_AS.get(option.kind, {})}
        add(option.flag, *other_flags, dest=name, **settings | changes)


def _add_sections(command: _Command, *sections: str, has_revision: bool = True) -> None:
    for section in sections:
        add = command.parser.add_argument_group(f"advanced: {section}").add_argument
        for name in (name for name, option in OPTIONS.items() if option.section == section and name not in _LISTS):
            _add_option(command.common if name in _COMMON else add, name)
        if section == LOADING:
            _add_loading(add, has_revision)


def _add_loading(add: Callable[..., object], has_revision: bool) -> None:
    """Adds the flags that are passed on to `from_pretrained`."""
    if has_revision:
        add("--revision", help="the model's branch, tag or commit")
    add("--dtype", default="auto", choices=("auto", *DTYPES), help="to load the model in (default: as stored)")
    add("--device-map", default="auto", type=_device_map, help="auto (default), balanced, sequential, or a device")
    limits = "as in 0=20GiB,cpu=60GiB; the rest stays on disk"
    add("--max-memory", type=_pairs, action=_Pairs, metavar="DEVICE=SIZE", help=limits)
    add("--offload-folder", type=_name, help="for weights that are converted before offloading (default: in the cache)")


def build_parser() -> argparse.ArgumentParser:
    def described(name: str, summary: str) -> dict[str, Any]:
        examples = "".join(f"\n  hf-mixq {line}" for line in EXAMPLES[name])
        layout = argparse.RawDescriptionHelpFormatter
        return {"description": f"{summary}\n\nexamples:{examples}", "formatter_class": layout}

    parser = _Parser(
        prog="hf-mixq", **described("", "Mixed-precision quantization for Transformers, vLLM, llama.cpp and MLX.")
    )
    parser.add_argument("--version", action="version", version=f"hf-mixq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **positionals: str) -> _Command:
        words = " ".join(positionals).upper().replace("CHECKPOINTS", "CHECKPOINT [CHECKPOINT ...]")
        sub = commands.add_parser(name, help=summary, usage=f"%(prog)s {words} [options]", **described(name, summary))
        for positional, meaning in positionals.items():
            sub.add_argument(positional, type=_name, help=meaning, nargs="+" if positional == "checkpoints" else None)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return _Command(sub)

    model = "a Hub id or a folder"
    folder = "a checkpoint's folder"
    saved = "a folder, a Hub id, or a GGUF file, which may be on the Hub: owner/name/file.gguf"
    quantize = command(
        "quantize", "Quantize a model and save it, in one size or several.", model=f"{model}, or a float GGUF"
    )
    _add_output(quantize, "the folder to write (required); several sizes each get a folder under it")
    for name, word in zip(_LISTS, ("BPW", "SIZE", "SIZE", "NAME"), strict=True):
        _add_option(
            quantize.common, name, type=_numbers if word == "BPW" else _some_words, metavar=f"{word}[,{word}...]"
        )
    quantize.common("--dry-run", action="store_true", help="sizes, memory and time; nothing is written")
    _add_sections(quantize, BUDGET, RUN, CANDIDATES, CALIBRATION, HELD_OUT, LOADING)

    plan = command("plan", "Measure once, and compare sizes by predicted KL.", model=model)
    plan.common("--bpw", type=_numbers, help="targets, as in 3,4,4.5,5 (default 4.5)")
    plan.common("--size", dest="sizes", type=_words, help="targets as sizes, as in 4GB,5GB")
    plan.common("--vram", type=_words, help="targets as the memory that serves --context, as in 12GB,24GB")
    plan.common("--dry-run", action="store_true", help="sizes, memory and time, without reading any weights")
    _add_output(plan, "the plan file to write; a plot goes beside it", required=False)
    _add_sections(plan, CANDIDATES, CALIBRATION, LOADING)

    imatrix = command("imatrix", "Measure an importance matrix for llama.cpp.", model=model)
    _add_output(imatrix, "the GGUF file to write (required)")
    _add_sections(imatrix, CALIBRATION, LOADING)

    evaluate = command(
        "eval", "Measure checkpoints against their float base.", checkpoints=f"{saved}; or a folder of sizes"
    )
    evaluate.common("--base", type=_name, help="the float model (default: the one that the checkpoints name)")
    evaluate.common("--tasks", type=_some_words, help="lm-eval's tasks or task files; scores go onto hf-mixq's cards")
    evaluate.common("--limit", type=int, metavar="N", help="examples of each task (default: all)")
    _add_output(evaluate, "a JSON file for the results; a plot goes beside it", required=False)
    twins = {"eval_dataset": "dataset", "eval_text_column": "text_column", "eval_samples": "num_samples"}
    for name, twin in twins.items():
        _add_option(evaluate.common if twin in _COMMON else evaluate.advanced, name, OPTIONS[twin].flag)
    _add_option(evaluate.advanced, "seq_len")
    _add_sections(evaluate, LOADING, has_revision=False)

    check = command("check", "Say whether a checkpoint will load, and how that is known.", checkpoint=saved)
    check.common("--runtime", help=f"{', '.join(RUNTIMES)} (default: the one it was made for, or vllm)")
    check.advanced("--tensor-parallel", type=int, metavar="N", help="devices that it is split between")
    check.advanced("--revision", help="the Hub id's branch, tag or commit")
    check.advanced(
        "--run", action=argparse.BooleanOptionalAction, help="load and run it on the CPU (default: up to 500 MB)"
    )

    export = command("export", "Write the same weights in another format.", checkpoint=folder)
    export.common("--format", choices=EXPORT_FORMATS, default=EXPORT_FORMATS[0], help="(default: %(default)s)")
    _add_output(export, "the folder to write (required)")
    export.advanced("--base-gguf", dest="base_file", type=_name, metavar="PATH", help=OPTIONS["base_gguf"].help)

    summary = "Summarize a checkpoint, a folder of sizes, or a bit map, report, imatrix or statistics file."
    command("inspect", summary, file="ours or another tool's")

    summary = "Upload a checkpoint with its card, or a folder of sizes."
    push = command(
        "push", summary, checkpoint=folder, repo="owner/name; sizes go to owner/name-4.5bpw, GGUF files together"
    )
    push.common("--private", action="store_true", default=None, help="make a new repository private")
    push.common("--dry-run", action="store_true", help="list what would be uploaded and deleted, and change nothing")
    push.common("--overwrite", action="store_true", help="replace a checkpoint that hf-mixq made from another model")
    push.advanced("--revision", help="the branch to push to")
    push.advanced("--token", help="default: the saved login, or HF_TOKEN")
    push.advanced("--create-pr", action="store_true", help="open a pull request")
    push.advanced("--commit-message", help="in place of ours")

    cache = command("cache", "Show what the cache holds, or empty it.")
    cache.common("--clear", action="store_true", help="remove all of it")
    _add_option(cache.common, "cache_dir")
    return parser


def configs_of(args: argparse.Namespace) -> list[Options]:
    """Checks the command's options, and returns one set of them for each size."""
    given = {name: value for name, value in vars(args).items() if name in OPTIONS and value is not None}
    for size in (getattr(args, "max_memory", None) or {}).values():
        parse_size(size, "--max-memory")
    if args.command == "check":
        one_of("runtime", given.get("runtime", OWN), RUNTIMES)
    if args.command == "export" and args.base_file and args.format != "gguf":
        raise MixqError("--base-gguf is only used by --format gguf. Set that, or leave it out.")
    if args.command not in ("quantize", "plan", "imatrix", "eval"):
        return []
    if args.command == "imatrix":
        given |= {"rounding": "imatrix", "runtime": OWN, "target_bpw": [16]}
    if getattr(args, "model", "").lower().endswith(".gguf") and not given.keys() & {"runtime", "format", "preset"}:
        given["format"] = "gguf"
    budgets = itertools.product(*(given.get(name, [None]) for name in _LISTS))
    configs = [Options(**given | dict(zip(_LISTS, budget, strict=True))) for budget in budgets]
    targets = [resolve(config).target for config in configs]
    if args.command == "plan":
        targets_of(targets[0], bpw=args.bpw, size=args.sizes, vram=args.vram)
    return configs
