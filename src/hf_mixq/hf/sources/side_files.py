"""Finds a model's side files. They are taken by known names or as its settings name them, never by a wildcard.

A model's folder often holds training scripts and data too, and whatever is taken here gets published.
"""

import ast
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import yaml
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

from hf_mixq.spec import MixqError, note
from hf_mixq.utils import to_json
from hf_mixq.utils.io import decode_text, parse_json

CARD = "README.md"
CONFIG = "config.json"
GENERATION = "generation_config.json"
TEMPLATE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
TOKENIZER_CONFIG = "tokenizer_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
# Other runtimes and llama.cpp's converter read these, whichever class Transformers would choose.
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json")
_MODULES = "modules.json"
_SENTENCE_TRANSFORMERS = (
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    *(f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlnet")),
    "sentence_xlm-roberta_config.json",
)
_MODULE_FILES = (CONFIG, "model.safetensors", "pytorch_model.bin")
_MISTRAL_VOCABULARY = re.compile(r"tokenizer\.model\.v\d+(m\d+)?")
_LICENCE = re.compile(
    r"((model|code|weights?)[_-])?(licen[sc]e|notices?|copying|use_policy)"
    r"([._-](model|code|weights?|agreement|apache|mit|bsd|llama|gemma|qwen|deepseek)[\d._-]*?)?(\.(md|txt|rst|pdf))?",
    re.IGNORECASE,
)
_USUAL_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")
_HOST_KEYS = re.compile(r"_?name_or_path|cache_dir|token|use_auth_token")
_ABSOLUTE_PATH = re.compile(r"/|~|[A-Za-z]:[\\/]")


class Folder(Protocol):
    def names(self, within: str = "") -> list[str]:
        """Lists the files directly in a subfolder, by their paths from the top."""

    def read(self, name: str) -> bytes | None:
        """Returns the file's bytes, or None if there is no such file."""


def is_template(name: str) -> bool:
    return name in (TEMPLATE, PROCESSOR_TEMPLATE) or name.startswith(f"{TEMPLATE_FOLDER}/")


def licence_names(files: Mapping[str, bytes]) -> list[str]:
    """Lists the files with a licence's name, and the one that the card links to as its licence."""
    linked = _linked_licence(files.get(CARD, b""))
    return [name for name in files if _LICENCE.fullmatch(name.removeprefix("adapter/")) or name == linked]


def _linked_licence(card: bytes) -> str | None:
    line = re.search(rb"^license_link:.*", card, re.MULTILINE)
    with suppress(yaml.YAMLError):
        return str(yaml.safe_load(line[0])["license_link"]).removeprefix("./") if line else None
    return None


@dataclass(frozen=True)
class SideFiles:
    """Reads the files of one folder, each kind on request. JSON is checked, and comes back as plain UTF-8."""

    folder: Folder
    where: str
    config: Mapping[str, Any]
    is_strict: bool = True  # a broken file raises an error if this is set, and otherwise comes back as it is

    def legal(self) -> dict[str, bytes]:
        """Returns the licences, and the model card as README.md however its name is capitalized."""
        listed = self.folder.names()
        card = self.folder.read(next((name for name in listed if name.lower() == CARD.lower()), CARD))
        # Some mirrors serve files, but list none.
        names = filter(_LICENCE.fullmatch, listed) if listed else _USUAL_LICENCES
        return ({} if card is None else {CARD: card}) | self._read(*names, _linked_licence(card or b"") or "")

    def templates(self) -> dict[str, bytes]:
        others = (name for name in self.folder.names(TEMPLATE_FOLDER) if name.endswith(".jinja"))
        return self._read(TEMPLATE, PROCESSOR_TEMPLATE, *others)

    def vocabulary(self) -> dict[str, bytes]:
        settings = self._settings(TOKENIZER_CONFIG)
        names = [*VOCABULARIES, *filter(_MISTRAL_VOCABULARY.fullmatch, self.folder.names())]
        names += [name for name in settings.get("fast_tokenizer_files") or () if isinstance(name, str)]
        named = settings.get("tokenizer_class") or self.config.get("tokenizer_class")
        for kind in (named, TOKENIZER_MAPPING_NAMES.get(str(self.config.get("model_type")))):
            if isinstance(kind, str):
                with suppress(ImportError):  # a class whose library is missing
                    names += getattr(tokenizer_class_from_name(kind), "vocab_files_names", {}).values()
        for code in self._tokenizer_code().values():
            names += _declared_vocabularies(code)
        return self._read(*names)

    def tokenizer(self) -> dict[str, bytes]:
        """Returns all of the tokenizer's files but the chat templates."""
        return self.vocabulary() | self._read(*TOKENIZER_SETTINGS) | self._tokenizer_code()

    def replaceable(self) -> dict[str, bytes]:
        """Returns the files that an adapter may replace: the tokenizer's, the processor's and the generation config."""
        code = self._with_imports(*_named_code(list(map(self._settings, PROCESSOR_FILES))))
        return self.tokenizer() | self.templates() | self._read(*PROCESSOR_FILES, GENERATION) | code

    def for_loaders(self) -> dict[str, bytes]:
        """Returns all files that loaders read, but the model's weights and config."""
        code = self._with_imports(*_named_code(self.config), "custom_generate/generate.py")
        return self.replaceable() | code | self._read("custom_generate/requirements.txt") | self._modules()

    def _modules(self) -> dict[str, bytes]:
        """Returns the files of a sentence-transformers model's modules."""
        files = self._read(_MODULES)
        if not files:
            return {}
        files |= self._read(*_SENTENCE_TRANSFORMERS)
        for module in self._settings(_MODULES):
            path = posixpath.normpath(str(module.get("path") or "."))
            # A module at "." is the model itself, and `_read` skips names that start so.
            files |= self._read(*(f"{path}/{name}" for name in _MODULE_FILES))
            kind = str(module.get("type"))
            if not kind.startswith("sentence_transformers."):
                files |= self._with_imports(_module_file(kind))
        return files

    def _read(self, *names: str) -> dict[str, bytes]:
        files = {name: self.folder.read(name) for name in dict.fromkeys(names) if is_inside(name)}
        return {name: self._checked(name, data) for name, data in files.items() if data is not None}

    def _checked(self, name: str, data: bytes) -> bytes:
        try:
            return _as_published(name, data, f"{self.where}/{name}")
        except MixqError as error:
            if not self.is_strict:
                return data
            fault = error.__context__
            if isinstance(fault, json.JSONDecodeError):  # such a file is often one line, so a line number won't help
                note(f"the fault in {name} is at the end of {fault.doc[max(fault.pos - 60, 0) : fault.pos + 1]!r}")
            raise

    def _settings(self, name: str) -> Any:
        try:
            return json.loads(_as_published(name, self.folder.read(name) or b"", name))
        except MixqError:  # the file is absent or broken; `_read` reports a broken one when it is collected
            return {}

    def _tokenizer_code(self) -> dict[str, bytes]:
        stated = self.config.get("auto_map")
        in_config = stated.get("AutoTokenizer") if isinstance(stated, dict) else None
        return self._with_imports(*_named_code([self._settings(TOKENIZER_CONFIG), {"auto_map": in_config}]))

    def _with_imports(self, *names: str) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        waiting = list(names)
        while waiting:
            for name, code in self._read(waiting.pop()).items():
                if name not in files:
                    files[name] = code
                    waiting += _relative_imports(name, code)
        return files


def _as_published(name: str, data: bytes, where: str) -> bytes:
    if not name.endswith((".json", ".jinja")):
        return data
    text = decode_text(data, where)
    if name == _MODULES:
        listed = parse_json(f'{{"modules": {text}}}', where)["modules"]
        if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
            raise MixqError(f"{where} is no list of modules. Copy or download it again.")
    # Only settings are parsed here. A vocabulary is large, and loading the tokenizer checks it.
    elif name.endswith((CONFIG, PROCESSOR_TEMPLATE, *TOKENIZER_SETTINGS)):
        settings = parse_json(text, where, allows_repeats=True)
        for key in ("bos_token_id", "eos_token_id", "pad_token_id") if name == GENERATION else ():
            ids = settings.get(key)
            if not all(isinstance(token, int | None) for token in (ids if isinstance(ids, list) else [ids])):
                raise MixqError(f"{where}: {key} is {ids!r:.60}. It must be a token's number, or a list of them.")
        public = without_host_facts(settings)
        if public != settings:
            text = to_json(public)
    return text.encode()


def without_host_facts(value: Any) -> Any:
    """Returns settings without the local paths and access tokens that Transformers notes down as it saves them."""
    if not isinstance(value, dict):
        return value

    def is_of_host(key: str, item: Any) -> bool:
        is_path = key.endswith("_file") and _ABSOLUTE_PATH.match(str(item))
        return isinstance(item, str) and bool(is_path or _HOST_KEYS.fullmatch(key))

    return {key: without_host_facts(item) for key, item in value.items() if not is_of_host(key, item)}


def is_inside(name: str) -> bool:
    return bool(name) and not any(part in ("", ".", "..") or ":" in part for part in re.split(r"[/\\]", name))


def _module_file(class_reference: str) -> str:
    return f"{class_reference.rpartition('.')[0].replace('.', '/')}.py"


def _named_code(value: Any, is_class: bool = False) -> Iterator[str]:
    """Yields the files of the classes that settings name, at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from _named_code(item, is_class)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_code(item, is_class or key in ("auto_map", "impl"))
    elif is_class and isinstance(value, str) and "--" not in value:  # "--" marks a class in another repository
        yield _module_file(value)


def _syntax(code: bytes) -> Iterator[ast.AST]:
    """Yields the nodes of the code's syntax tree. The code is parsed, and never run."""
    with suppress(SyntaxError, ValueError, RecursionError):  # the error is reported later, if the code is imported
        yield from ast.walk(ast.parse(code))


def _relative_imports(name: str, code: bytes) -> Iterator[str]:
    for node in _syntax(code):
        if isinstance(node, ast.ImportFrom) and node.level:
            package = [*name.split("/")[: -node.level], *(node.module.split(".") if node.module else ())]
            for stem in ("__init__", *(alias.name for alias in node.names)):
                yield "/".join([*package, f"{stem}.py"])
            yield f"{'/'.join(package)}.py"


def _declared_vocabularies(code: bytes) -> Iterator[str]:
    for node in _syntax(code):
        match node:
            case ast.Assign([target, *_], ast.Dict(values=files)) | ast.AnnAssign(target, value=ast.Dict(values=files)):
                if ast.unparse(target).lower().endswith("vocab_files_names"):
                    yield from (str(file.value) for file in files if isinstance(file, ast.Constant))
