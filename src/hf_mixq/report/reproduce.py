"""The command that reproduces a run, without the user's folders or text."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from hf_mixq.core.scheme import parse_scheme
from hf_mixq.data.load import describe

_FLAGS = {"target_bpw": "--bpw", "target_size": "--size", "modules_to_not_convert": "--skip", "overrides": "--override"}
_PATHS = ("dataset", "eval_dataset", "tokenizer", "sensitivity", "imatrix")


def quantize_command(model: str, revision: str | None, options: Mapping[str, Any]) -> str:
    """`options` are the config's arguments that differ from their defaults."""
    lines = [["hf-mixq", "quantize", f"./{model}" if model.startswith("-") else model, "-o", "quantized"]]
    lines += [["--revision", revision]] if revision else []
    for name, value in options.items():
        flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        if name == "cache_dir" or (name == "tokenizer" and not isinstance(value, str | os.PathLike)):
            continue
        if isinstance(value, Mapping | list) and not value and name not in _PATHS:
            continue
        if name == "plan":
            lines.append([flag, "allocation.json"])  # saved beside the weights, as it was applied
        elif name in _PATHS:
            lines.append([flag, describe(value) if isinstance(value, str | os.PathLike) else f"your-{name}.jsonl"])
        elif isinstance(value, bool):
            lines.append(["--no-eval" if name == "evaluate" else flag])
        elif name == "overrides":
            lines += [[flag, f"{pattern}={_scheme_text(scheme)}"] for pattern, scheme in value.items()]
        elif name == "modules_to_not_convert":
            lines += [[flag, pattern] for pattern in value]
        elif isinstance(value, Mapping):
            lines.append([flag, ",".join(f"{role}={bits}" for role, bits in value.items())])
        else:
            lines.append([flag, ",".join(map(str, value)) if isinstance(value, list) else str(value)])
    return " \\\n  ".join(map(_shell_line, lines))


def _shell_line(words: list[str]) -> str:
    # Standing alone, a value that starts with a dash would be taken for the next option.
    return shlex.join(["=".join(words)] if len(words) == 2 and words[1].startswith("-") else words)


def _scheme_text(value: object) -> str:
    scheme = parse_scheme(value, "overrides")
    return f"{scheme.width}{f':{scheme.group_size}' if scheme.group_size else ''}{'' if scheme.sym else ':asym'}"
