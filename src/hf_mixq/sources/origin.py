"""Where a model came from: its public name, its config.json and its side files."""

import fnmatch
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import cached_file

from hf_mixq.errors import MixqError, first_line, warn
from hf_mixq.utils.io import read_json, to_json

TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template*", "additional_chat_templates/*"),
)
LICENCE_FILES = ("licen[sc]e*", "*_licen[sc]e*", "notice*", "copying*", "use_policy*")
_VOCABULARIES = ("tokenizer.*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_OWN = (*LICENCE_FILES, "generation_config.json", "*processor*.json")
_SENTENCE_TRANSFORMERS = ("modules.json", "sentence_*config.json", "config_sentence_transformers.json", "[0-9]*_*/*")
_COMPANIONS = (*TOKENIZER_FILES, *_OWN, *_SENTENCE_TRANSFORMERS, "*.py", "readme.md")
_USUAL = (
    *(
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "special_tokens_map.json",
        "vocab.json",
        "vocab.txt",
    ),
    *("merges.txt", "chat_template.jinja", "chat_template.json", "preprocessor_config.json", "processor_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"),
    *("README.md", "LICENSE"),
)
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
    overlay: Path | None = None  # an adapter's folder, whose tokenizer and licence go before the base's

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
        for folder in filter(None, (self.folder, self.overlay)):
            try:
                _fetch(folder, self.patterns)
            except Exception as error:  # the Hub client's errors share no base class; what is cached may be enough
                warn(f"Could not fetch the tokenizer and licence files of {self.name} ({first_line(error)}).")
        files = read_files(self.folder, self.patterns)
        if self.overlay and read_files(self.overlay, _VOCABULARIES):
            files = {name: data for name, data in files.items() if not is_one_of(name, TOKENIZER_FILES)}
        return files | (read_files(self.overlay, (*TOKENIZER_FILES, *_OWN)) if self.overlay else {})

    def tokenizer(self, trust_remote_code: bool) -> PreTrainedTokenizerBase:
        if self.folder is None:
            raise MixqError(
                "This model has no folder behind it to take a tokenizer from. Give one, as in "
                "MixedQuantConfig(tokenizer=tokenizer)."
            )
        if not any(is_one_of(name, _VOCABULARIES) for name in self.companions):
            raise MixqError(
                f"{self.name} has no tokenizer files. Pass tokenizer= (--tokenizer), or for a private model log in "
                "with `hf auth login`."
            )
        with self.side_folder() as folder:
            return load_tokenizer(folder, trust_remote_code)

    @contextmanager
    def side_folder(self) -> Iterator[Path]:
        """A folder that holds the companions and the config."""
        if self.folder and not self.overlay:
            yield self.folder
            return
        with tempfile.TemporaryDirectory() as scratch:
            for name, data in (self.companions | {"config.json": to_json(self.config).encode()}).items():
                Path(scratch, name).parent.mkdir(exist_ok=True)
                Path(scratch, name).write_bytes(data)
            yield Path(scratch)


def _fetch(folder: Path, patterns: Sequence[str]) -> None:
    """If `folder` is in the Hub's cache, downloads the files that loading the weights didn't."""
    if not (hub := _SNAPSHOT.match(folder.as_posix())):
        return
    repo, prefix = hub["repo"].replace("--", "/"), f"{hub['subfolder']}/" if hub["subfolder"] else ""
    place: dict[str, Any] = {"revision": hub["commit"], "cache_dir": hub["cache"]}
    nested = [f"{prefix}[!0-9]*/*.{kind}" for kind in ("py", "model", "json")]
    snapshot_download(
        repo, allow_patterns=[prefix + _any_case(one) for one in patterns], ignore_patterns=nested, **place
    )
    if not (folder / "README.md").exists():  # some mirrors serve files, but list none
        for name in _USUAL:
            cached_file(repo, prefix + name, _raise_exceptions_for_missing_entries=False, **place)


def _any_case(pattern: str) -> str:
    def both(match: re.Match[str]) -> str:
        letters = match[0].strip("[]")
        return f"[{letters}{letters.upper()}]"

    return re.sub(r"\[[a-z]+\]|[a-z]", both, pattern)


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


def quantization_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def coding_of(config: Mapping[str, Any], name: object) -> str | None:
    """The narrow float type that the weights were released in, if any. Refuses any other quantized model."""
    if not (found := quantization_of(config)):
        return None
    method, groups = str(found.get("quant_method")).lower(), (found.get("config_groups") or {}).values()
    weights = {(one.get("type"), one.get("num_bits")) for group in groups if (one := group.get("weights"))}
    if method == "mxfp4":
        return "MXFP4"
    if method in ("fp8", "fbgemm_fp8") or (method in ("compressed-tensors", "modelopt") and weights == {("float", 8)}):
        return "FP8"
    raise MixqError(f"{name} is already quantized ({method}). Start from its float, FP8 or MXFP4 base model.")
