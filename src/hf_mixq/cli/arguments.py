"""The commands and their flags. A flag's `dest` is its name in `MixedQuantConfig`, which checks the value."""

import argparse
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from hf_mixq.spec import OPTIONS, OWN, MixqError, Options, __version__, parse_size, resolve
from hf_mixq.spec.names import EXPORT_FORMATS, RUNTIMES, one_of
from hf_mixq.spec.options import BUDGET, CALIBRATION, CANDIDATES, DTYPES, HELD_OUT, LOADING, RUN
from hf_mixq.spec.resolving import targets_of
from hf_mixq.spec.sizes import parse_machine

# On the command line, each of these takes several values.
_LISTS = ("target_bpw", "target_size", "target_vram", "target_ram", "preset")
_COMMON = (*_LISTS, "context", "runtime", "effort", "dataset")
EXAMPLES = {
    "": (
        "quantize Qwen/Qwen3-8B --bpw 3.5,4.5,5.5 -o out",
        "eval out",
        "push out me/Qwen3-8B",
    ),
    "quantize": (
        "quantize Qwen/Qwen3-32B --vram 24GB --context 32768 -o out",
        "quantize zai-org/GLM-4.5-Air --vram 24GB --ram 64GB --context 32768 -o out",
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
_MACHINE_HELP = "for --dry-run, another machine than this: 24GB,128GB, or 8x80GB,1TB, or 0,64GB"


class _Pairs(argparse.Action):
    """Collects KEY=VALUE from repeated uses of an option."""

    def __call__(self, parser: object, namespace: object, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | dict(values))


def _name(text: str) -> str:
    """Parses a path or a Hub id.

    An empty one is refused: an unset shell variable gives that, and as a path it would mean the current folder.
    """
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return os.path.expanduser(text)


def _words(text: str) -> list[str]:
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not words:
        raise argparse.ArgumentTypeError("it is empty")
    return words


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in _words(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 3,4,4.5") from None


def _count(text: str) -> int:
    """Parses a whole number. People write a context length as 32k, which means 32 × 1024."""
    try:
        return 1024 * int(text[:-1]) if text[-1:] in ("k", "K") else int(text.replace(",", ""))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return key, value


def _pairs(text: str) -> dict[str, str]:
    return dict(map(_pair, _words(text)))


def _device_map(text: str) -> str:
    if not re.fullmatch(r"auto|balanced|sequential|cpu|mps|(cuda|xpu)(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, balanced, sequential, cpu, mps, cuda[:N] or xpu[:N]")
    return text


# How the flag of an option is read, by the option's name or else by its kind.
_READ_AS: dict[str, dict[str, Any]] = {
    "target_bpw": {"type": _numbers, "metavar": "BPW[,BPW...]"},
    "preset": {"type": _words, "metavar": "NAME[,NAME...]"},
    "size": {"type": _words, "metavar": "SIZE[,SIZE...]"},
    "number": {"type": float},
    "count": {"type": _count},
    "list": {"type": _words},
    "patterns": {"action": "append"},
    "pins": {"type": lambda text: [_pair(text)], "action": _Pairs},
    "floors": {"type": lambda text: _pairs(text) if "=" in text else text},
}


def _add_option(add: Callable[..., object], name: str, *other_flags: str) -> None:
    option = OPTIONS[name]
    if option.kind == "switch":
        add(option.flag, dest=name, action="store_const", const=not option.default, help=option.help)
    else:
        text = option.help if option.default is None else f"{option.help} (default: {option.default})"
        reading = _READ_AS.get(name) or _READ_AS.get(option.kind, {})
        add(option.flag, *other_flags, dest=name, help=text, **{"metavar": option.metavar} | reading)


class _Parser(argparse.ArgumentParser):
    """The parser of the program, or of one command. `common` and `advanced` add a flag to that part of the help."""

    def __init__(self, summary: str, examples: Iterable[str], **options: Any) -> None:
        super().__init__(
            description="\n  hf-mixq ".join([f"{summary}\n\nexamples:", *examples]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation that works today could be made ambiguous by a later option
            **options,
        )
        self.common = self.add_argument_group("common options").add_argument
        self.advanced = self.add_argument_group("advanced options").add_argument

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hf-mixq: error: {' '.join(message.split())}. See `{self.prog} --help`.\n")

    def add_output(self, what: str, required: bool = True) -> None:
        self.common("-o", "--output", type=_name, required=required, help=what)
        self.common("--overwrite", action="store_true", help="replace an existing output")

    def add_sections(self, *sections: str, has_revision: bool = True) -> None:
        """Adds the options in `sections`, and then those for loading a model."""
        for section in (*sections, LOADING):
            add = self.add_argument_group(f"advanced: {section}").add_argument
            for name, option in OPTIONS.items():
                if option.section == section:
                    _add_option(self.common if name in _COMMON else add, name)
        # These flags join the last section, and are passed on to `from_pretrained`.
        if has_revision:
            add("--revision", help="the model's branch, tag or commit")
        add("--dtype", default="auto", choices=("auto", *DTYPES), help="to load the model in (default: as stored)")
        add("--device-map", default="auto", type=_device_map, help="auto (default), balanced, sequential, or a device")
        add(
            "--max-memory",
            type=_pairs,
            action=_Pairs,
            metavar="DEVICE=SIZE",
            help="as in 0=20GiB,cpu=60GiB; the rest stays on disk",
        )
        add(
            "--offload-folder",
            type=_name,
            help="for weights that are converted before offloading (default: in the cache)",
        )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "Mixed-precision quantization for Transformers, vLLM, llama.cpp and MLX.", EXAMPLES[""], prog="hf-mixq"
    )
    parser.add_argument("--version", action="version", version=f"hf-mixq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **positionals: str) -> _Parser:
        words = " ".join(positionals).upper().replace("CHECKPOINTS", "CHECKPOINT [CHECKPOINT ...]")
        sub = commands.add_parser(
            name, help=summary, usage=f"%(prog)s {words} [options]", summary=summary, examples=EXAMPLES[name]
        )
        for positional, meaning in positionals.items():
            sub.add_argument(positional, type=_name, help=meaning, nargs="+" if positional == "checkpoints" else None)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub

    model = "a Hub id or a folder"
    folder = "a checkpoint's folder"
    saved = "a folder, a Hub id, or a GGUF file, which may be on the Hub: owner/name/file.gguf"
    quantize = command(
        "quantize", "Quantize a model and save it, in one size or several.", model=f"{model}, or a float GGUF"
    )
    quantize.add_output(
        "the folder to write (required, except for a dry run); several sizes each get a folder under it", required=False
    )
    quantize.add_sections(BUDGET, RUN, CANDIDATES, CALIBRATION, HELD_OUT)
    quantize.common(
        "--compare-llama-quantize",
        dest="with_peer",
        action="store_true",
        help="with --preset: measure llama-quantize's file of the same name too, for the card's table",
    )
    quantize.common("--dry-run", action="store_true", help="sizes, memory and time; nothing is written")
    quantize.common("--machine", metavar="GPU,RAM", help=_MACHINE_HELP)

    plan = command("plan", "Measure once, and compare sizes by predicted KL.", model=model)
    plan.common("--bpw", type=_numbers, help="targets, as in 3,4,4.5,5 (default 4.5)")
    plan.common("--size", dest="sizes", type=_words, help="targets as sizes, as in 4GB,5GB")
    plan.common("--vram", type=_words, help="targets as the memory that serves --context, as in 12GB,24GB")
    plan.common("--ram", type=_words, help="for llama.cpp: the RAM that it may use beside --vram, or alone")
    plan.common("--dry-run", action="store_true", help="sizes, memory and time, without reading any weights")
    plan.common("--machine", metavar="GPU,RAM", help=_MACHINE_HELP)
    plan.add_output("the plan file to write; a plot goes beside it", required=False)
    plan.add_sections(CANDIDATES, CALIBRATION)

    imatrix = command("imatrix", "Measure an importance matrix for llama.cpp.", model=model)
    imatrix.add_output("the GGUF file to write (required)")
    imatrix.add_sections(CALIBRATION)
    imatrix.set_defaults(rounding="imatrix", runtime=OWN, target_bpw=[16])

    evaluate = command(
        "eval", "Measure checkpoints against their float base.", checkpoints=f"{saved}; or a folder of sizes"
    )
    evaluate.common("--base", type=_name, help="the float model (default: the one that the checkpoints name)")
    evaluate.common("--tasks", type=_words, help="lm-eval's tasks or task files; scores go onto hf-mixq's cards")
    evaluate.common("--limit", type=int, metavar="N", help="examples of each task (default: all)")
    evaluate.add_output("a JSON file for the results; a plot goes beside it", required=False)
    _add_option(evaluate.common, "eval_dataset", "--dataset")
    _add_option(evaluate.advanced, "eval_text_column", "--text-column")
    _add_option(evaluate.advanced, "eval_samples", "--num-samples")
    _add_option(evaluate.advanced, "seq_len")
    evaluate.add_sections(has_revision=False)

    check = command("check", "Say whether a checkpoint will load, and how that is known.", checkpoint=saved)
    check.common("--runtime", help=f"{', '.join(RUNTIMES)} (default: the one it was made for, or vllm)")
    check.advanced("--tensor-parallel", type=int, metavar="N", help="devices that it is split between")
    check.advanced("--revision", help="the Hub id's branch, tag or commit")
    check.advanced(
        "--run", action=argparse.BooleanOptionalAction, help="load and run it on the CPU (default: up to 500 MB)"
    )

    export = command("export", "Write the same weights in another format.", checkpoint=folder)
    export.common("--format", choices=EXPORT_FORMATS, default=EXPORT_FORMATS[0], help="(default: %(default)s)")
    export.add_output("the folder to write (required)")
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


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command == "quantize" and args.output is None and not args.dry_run:
        parser.prog += " quantize"
        parser.error("the following arguments are required: -o/--output")
    return args


def configs_of(args: argparse.Namespace) -> list[Options]:
    """Checks the command's options, and returns one set of them for each size."""
    given = {name: value for name, value in vars(args).items() if name in OPTIONS and value is not None}
    if args.command == "check":
        one_of("runtime", given.get("runtime", OWN), RUNTIMES)
    if args.command == "export" and args.base_file and args.format != "gguf":
        raise MixqError("--base-gguf is only used by --format gguf. Set that, or leave it out.")
    if args.command not in ("quantize", "plan", "imatrix", "eval"):
        return []
    if getattr(args, "machine", None) is not None:
        parse_machine(args.machine)
        if not args.dry_run:
            raise MixqError("--machine only describes a machine to --dry-run. To limit a run, use --max-memory.")
    for size in (args.max_memory or {}).values():
        parse_size(size, "--max-memory")
    if getattr(args, "model", "").lower().endswith(".gguf") and not given.keys() & {"runtime", "format", "preset"}:
        given["format"] = "gguf"
    if getattr(args, "ram", None) and not given.keys() & {"runtime", "format"}:
        given["format"] = "gguf"  # so that the options for llama.cpp alone are accepted
    budgets = itertools.product(*(given.get(name, [None]) for name in _LISTS))
    configs = [Options(**given | dict(zip(_LISTS, budget, strict=True))) for budget in budgets]
    targets = [resolve(config).target for config in configs]
    if args.command == "plan":
        targets_of(targets[0], bpw=args.bpw, size=args.sizes, vram=args.vram, ram=args.ram)
    return configs
