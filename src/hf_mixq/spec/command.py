"""The command that reproduces a run, without the user's folders or text."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from hf_mixq.spec.datasets import describe
from hf_mixq.spec.names import parse_scheme_name
from hf_mixq.spec.options import DTYPES, OPTIONS


def quantize_command(model: str, revision: str | None, options: Mapping[str, Any], dtype: object = None) -> str:
    """Returns the `hf-mixq quantize` command for a run.

    `options` are the arguments of `MixedQuantConfig` that differ from their defaults.
    """
    lines = [["hf-mixq", "quantize", f"./{model}" if model.startswith("-") else model, "-o", "quantized"]]
    if revision:
        lines.append(["--revision", revision])
    dtype_name = str(dtype).removeprefix("torch.")
    if dtype_name in DTYPES:
        lines.append(["--dtype", dtype_name])
    for name, value in options.items():
        if name != "cache_dir" and (name != "tokenizer" or isinstance(value, str | os.PathLike)):
            lines += [[OPTIONS[name].flag, *words] for words in _uses(name, value)]
    return " \\\n  ".join(map(_shell_line, lines))


def _uses(name: str, value: Any) -> list[list[str]]:
    """Returns the words after the option's flag, for each time that it is given."""
    match OPTIONS[name].kind:
        case "path" if name == "plan":
            return [["allocation.json"]]  # the plan that was applied is saved under this name, beside the weights
        case "path" if name == "base_gguf":
            return [["llama.cpp" if os.path.isdir(value) else describe(value)]]
        case "path" | "source":
            return [[describe(value) if isinstance(value, str | os.PathLike) else f"your-{name}.jsonl"]]
        case "switch":
            return [[]]
        case "pins":
            return [[f"{pattern}={parse_scheme_name(scheme, name)}"] for pattern, scheme in value.items()]
        case "patterns":
            return [[pattern] for pattern in value]
        case "floors" if isinstance(value, Mapping):
            return [[",".join(f"{role}={bits}" for role, bits in value.items())]] if value else []
    return [[",".join(map(str, value)) if isinstance(value, list) else str(value)]]


def _shell_line(words: list[str]) -> str:
    # Standing alone, a value that starts with a dash would be taken for the next option.
    return shlex.join(["=".join(words)] if len(words) == 2 and words[1].startswith("-") else words)
