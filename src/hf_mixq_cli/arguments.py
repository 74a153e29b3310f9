"""The commands and their flags. A flag's `dest` is its name in `MixedQuantConfig`, which checks the value."""

import argparse
import os
import re
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NoReturn

from hf_mixq_cli.options import BUDGET, CALIBRATION, CANDIDATES, HELD_OUT, LOADING, OPTIONS, RUN, RUNTIME_NAMES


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
    """An unset shell variable gives an empty word, which as a path would mean the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return os.path.expanduser(text)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in _words(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 3,4,4.5") from None


def _pair(text: str) -> dict[str, str]:
    key, equals, value = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return {key: value}


def _pairs(text: str) -> dict[str, str]:
    return {key: value for word in _words(text) for key, value in _pair(word).items()}


def _floors(text: str) -> dict[str, str] | str:
    return _pairs(text) if "=" in text else text


def _device_map(text: str) -> str:
    if not re.fullmatch(r"auto|balanced|sequential|cpu|mps|(cuda|xpu)(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, balanced, sequential, cpu, mps, cuda[:N] or xpu[:N]")
    return text


def _add_output(parser: argparse.ArgumentParser, what: str, required: bool = True) -> None:
    parser.add_argument("-o", "--output", type=_name, required=required, help=what)
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")


_READ_AS: dict[str, dict[str, Any]] = {
    "number": {"type": float},
    "count": {"type": int},
    "list": {"type": _words},
    "patterns": {"action": "append"},
    "pins": {"type": _pair, "action": _Pairs},
    "floors": {"type": _floors},
}


def _add_option(add: Callable[..., object], name: str, *other_flags: str) -> None:
    option = OPTIONS[name]
    if option.kind == "switch":
        add(option.flag, dest=name, action="store_const", const=not option.default, help=option.help)
    else:
        text = option.help if option.default is None else f"{option.help} (default {option.default})"
        add(option.flag, *other_flags, dest=name, metavar=option.metavar, help=text, **_READ_AS.get(option.kind, {}))


def _add_sections(parser: argparse.ArgumentParser, *sections: str, has_revision: bool = True) -> None:
    for section in sections:
        add = parser.add_argument_group(section).add_argument
        for name in (name for name, option in OPTIONS.items() if option.section == section):
            _add_option(add, name)
        if section == LOADING:
            _add_loading(add, has_revision)


def _add_loading(add: Callable[..., object], has_revision: bool) -> None:
    """What goes to `from_pretrained`."""
    if has_revision:
        add("--revision", help="the model's branch, tag or commit")
    add("--dtype", default="auto", choices=("auto", "float32", "bfloat16", "float16"))
    add("--device-map", default="auto", type=_device_map, help="auto (default), balanced, sequential, or a device")
    limits = "as in 0=20GiB,cpu=60GiB; the rest stays on disk"
    add("--max-memory", type=_pairs, action=_Pairs, metavar="DEVICE=SIZE", help=limits)
    add("--offload-folder", type=_name, help="for weights that are converted before offloading (default: in the cache)")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-mixq", description="Mixed-precision quantization for Transformers and vLLM.")
    parser.add_argument("--version", action="version", version=f"hf-mixq {version('hf-mixq')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **positionals: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        for positional, meaning in positionals.items():
            sub.add_argument(positional, type=_name, help=meaning)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub

    model, folder = "a Hub id or a folder", "a checkpoint's folder"
    saved = "a folder, a Hub id, or a GGUF file, which may be on the Hub: owner/name/file.gguf"
    quantize = command("quantize", "Quantize a model and save it.", model=model)
    _add_output(quantize, "the folder to write")
    _add_sections(quantize, BUDGET, RUN, CANDIDATES, CALIBRATION, HELD_OUT, LOADING)

    plan = command("plan", "Measure once, and compare sizes by predicted KL.", model=model)
    _add_output(plan, "the plan file to write; a plot goes beside it", required=False)
    plan.add_argument("--bpw", type=_numbers, help="targets, as in 3,4,4.5,5 (default 4.5)")
    plan.add_argument("--size", dest="sizes", type=_words, help="targets as sizes, as in 4GB,5GB")
    plan.add_argument("--dry-run", action="store_true", help="possible sizes and memory, from the config alone")
    _add_sections(plan, CANDIDATES, CALIBRATION, LOADING)

    imatrix = command("imatrix", "Measure an importance matrix for llama.cpp.", model=model)
    _add_output(imatrix, "the GGUF file to write")
    _add_sections(imatrix, CALIBRATION, LOADING)

    evaluate = command("eval", "Measure a checkpoint's quality against its float base.", checkpoint=saved)
    evaluate.add_argument("--base", type=_name, required=True, help="the float model")
    _add_option(evaluate.add_argument, "seq_len")
    twins = {"eval_dataset": "dataset", "eval_text_column": "text_column", "eval_samples": "num_samples"}
    for name, twin in twins.items():
        _add_option(evaluate.add_argument, name, OPTIONS[twin].flag)
    _add_sections(evaluate, LOADING, has_revision=False)

    check = command("check", "Say whether a checkpoint will load, and how that is known.", checkpoint=saved)
    check.add_argument("--runtime", help=f"{RUNTIME_NAMES} (default: the one it was made for, or vllm)")
    check.add_argument("--tensor-parallel", type=int, metavar="N", help="devices that it is split between")
    check.add_argument("--revision", help="the Hub id's branch, tag or commit")
    check.add_argument(
        "--run", action=argparse.BooleanOptionalAction, help="load and run it on the CPU (default: up to 500 MB)"
    )

    export = command("export", "Write the same weights in another format.", checkpoint=folder)
    export.add_argument("--format", choices=("gptq", "compressed-tensors", "mlx", "gguf"), default="gptq")
    export.add_argument("--base-gguf", type=_name, metavar="PATH", help=OPTIONS["base_gguf"].help)
    _add_output(export, "the folder to write")

    command(
        "inspect", "Summarize a GGUF model, bit map, report, imatrix or statistics file.", file="ours or another tool's"
    )

    push = command("push", "Upload a checkpoint with its card.", checkpoint=folder, repo="owner/name")
    push.add_argument("--private", action="store_true", default=None, help="make a new repository private")
    push.add_argument("--revision", help="the branch to push to")
    push.add_argument("--token", help="default: the saved login, or HF_TOKEN")
    push.add_argument("--create-pr", action="store_true", help="open a pull request")
    push.add_argument("--commit-message")
    return parser
