"""Where a model came from: its public name, its config.json and its side files."""

import fnmatch
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_mixq.errors import MixqError, first_line, warn
from hf_mixq.utils.io import read_json

TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template*", "additional_chat_templates/*"),
)
LICENCE_FILES = ("licen[sc]e*", "*_licen[sc]e*", "notice*", "copying*", "use_policy*")
_COMPANIONS = (*TOKENIZER_FILES, *LICENCE_FILES, "generation_config.json", "*processor*.json", "*.py", "readme.md")
_SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[^/]+)(/(?P<subfolder>.+))?$")


def is_one_of(name: str, patterns: Sequence[str]) -> bool:
    depth = name.count("/")
    return any(fnmatch.fnmatchcase(name.lower(), pattern) and pattern.count("/") == depth for pattern in patterns)


@dataclass(frozen=True)
class Origin:
    name: str  # safe to publish: a Hub id, or a local folder's last part
    folder: Path | None = None
    config: dict[str, Any] = field(default_factory=dict)
    repo_id: str | None = None  # only if the weights are that repository's
    revision: str | None = None
    patterns: tuple[str, ...] = _COMPANIONS

    @classmethod
    def of(cls, folder: Path, extras: Sequence[str] = ()) -> "Origin":
        """`extras` are further files that count as companions."""
        hub = _SNAPSHOT.match(folder.as_posix())
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        repo_id, revision = (hub["repo"].replace("--", "/"), hub["commit"]) if hub else (None, None)
        return cls(repo_id or folder.resolve().name, folder, config, repo_id, revision, (*_COMPANIONS, *extras))

    @cached_property
    def companions(self) -> dict[str, bytes]:
        """Tokenizer, processor, licence and code files and the card, by their path in the folder."""
        if self.folder is None:
            return {}
        if hub := _SNAPSHOT.match(self.folder.as_posix()):
            prefix = f"{hub['subfolder']}/" if hub["subfolder"] else ""
            patterns = [prefix + _any_case(pattern) for pattern in self.patterns]
            try:
                snapshot_download(
                    hub["repo"].replace("--", "/"), revision=hub["commit"], cache_dir=hub["cache"],
                    allow_patterns=patterns,
                    ignore_patterns=[f"{prefix}*/*.py", f"{prefix}*/*.model", f"{prefix}*/*.json"],
                )  # fmt: skip
            except Exception as error:  # the Hub client's errors share no base class; what is cached may be enough
                warn(f"Could not fetch the tokenizer and licence files of {self.name} ({first_line(error)}).")
        return read_files(self.folder, self.patterns)

    def tokenizer(self, trust_remote_code: bool) -> PreTrainedTokenizerBase:
        vocabularies = ("tokenizer.*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
        if self.folder is None:
            raise MixqError(
                "This model has no folder behind it to take a tokenizer from. Give one, as in "
                "MixedQuantConfig(tokenizer=tokenizer)."
            )
        if not any(is_one_of(name, vocabularies) for name in self.companions):
            raise MixqError(
                f"{self.name} has no tokenizer files. Pass tokenizer= (--tokenizer), or for a private model log in "
                "with `hf auth login`."
            )
        return load_tokenizer(self.folder, trust_remote_code)


def _any_case(pattern: str) -> str:
    def both(match: re.Match[str]) -> str:
        letters = match[0].strip("[]")
        return f"[{letters}{letters.upper()}]"

    return re.sub(r"\[\w+\]|[a-z]", both, pattern)


def read_files(folder: Path, patterns: Sequence[str]) -> dict[str, bytes]:
    paths = {path.relative_to(folder).as_posix(): path for depth in ("*", "*/*") for path in folder.glob(depth)}
    return {
        name: path.read_bytes() for name, path in sorted(paths.items()) if is_one_of(name, patterns) and path.is_file()
    }


def load_tokenizer(name: str | os.PathLike[str], trust_remote_code: bool) -> PreTrainedTokenizerBase:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # `tokenizers` raises a plain Exception for a damaged file
        raise MixqError(
            f"Could not load the tokenizer {name}: {first_line(error)} Check tokenizer= (--tokenizer)."
        ) from error


def refuse_quantized(config: dict[str, Any], name: object) -> None:
    if method := config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config"):
        raise MixqError(f"{name} is already quantized ({method.get('quant_method')}). Start from its float base model.")
