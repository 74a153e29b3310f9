"""The record of the files that a save wrote. Only those are ever replaced, deleted or uploaded."""

import hashlib
import json
import posixpath
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from hf_mixq.formats import open_checkpoint, size_label, weight_file
from hf_mixq.hf.sources import side_files
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.hf.sources.origin import Origin, quantization_of
from hf_mixq.hf.sources.side_files import CARD, CONFIG, GENERATION, Folder, SideFiles, is_inside, is_template
from hf_mixq.hf.sources.tokenizers import are_same_tokenizer
from hf_mixq.publish.card import PICTURE
from hf_mixq.publish.card_merge import BEGIN
from hf_mixq.spec import REPORT_FILE, MixqError, listing
from hf_mixq.spec.reports import REPORTS
from hf_mixq.utils import LazyTensor, file_digest, require_schema, to_json
from hf_mixq.utils.io import decode_text, parse_json
from hf_mixq.utils.shards import is_weight_file

RECORD = "hf-mixq-files.json"
SCHEMA = "hf_mixq_files_v1"
DESCRIPTIONS = (CARD, PICTURE, *REPORTS)
_MODELS = re.compile(r"config\.json|(model|consolidated).*\.safetensors(\.index\.json)?|pytorch_model.*\.bin")
# If a file with one of these names lay in a checkpoint's folder, loaders would read it as part of the model.
_PICKED_UP = (
    *(side_files.GENERATION, *side_files.VOCABULARIES, *side_files.TOKENIZER_SETTINGS, *side_files.PROCESSOR_FILES),
    *("adapter_config.json", "modules.json", "quantize_config.json", "quantization_config.json"),
)


@dataclass(frozen=True)
class Record:
    model: str | None = None  # the public name of what was quantized
    sources: list[str] = field(default_factory=list)  # the Hub repositories that it was made from
    # The [repository, revision] of each source whose licence couldn't be fetched from the Hub. A push fetches it.
    unfetched: list[list[str]] = field(default_factory=list)
    # Maps each saved file's name to its SHA-256, which shows whether the user has edited the file since. Weights and
    # reports have None.
    files: dict[str, str | None] = field(default_factory=dict)
    weights: str | None = None  # a digest of the base model's weights; releases up to 0.4.0 have none

    @classmethod
    def of(cls, origin: Origin, weights: str | None = None) -> "Record":
        return cls(origin.name, [place.repo_id for place in origin.snapshots], origin.unfetched, weights=weights)

    def has_other_base(self, other: "Record") -> bool:
        if self.weights and other.weights:
            return self.weights != other.weights
        return None not in (self.model, other.model) and self.model != other.model

    def listing_all(self, folder: Path) -> "Record":
        """Returns a copy that lists every file in `folder`, which must hold nothing but what was just saved."""
        paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        is_fixed = {name: is_weights(name) or name in REPORTS for name in paths}
        return replace(self, files={name: None if is_fixed[name] else file_digest(paths[name]) for name in paths})

    def to_bytes(self) -> bytes:
        return to_json({"schema": SCHEMA, **asdict(self)}).encode()

    def was_edited(self, name: str, folder: Folder) -> bool:
        digest = self.files.get(name)
        return digest is not None and digest != hashlib.sha256(folder.read(name) or b"").hexdigest()


def is_weights(name: str) -> bool:
    return weight_file(name) is not None


def _settings(folder: Folder, name: str) -> dict[str, Any]:
    """Reads a JSON file. Returns {} if it is absent or broken, as it may be in a folder about to be replaced."""
    with suppress(ValueError, RecursionError):
        settings = json.loads(folder.read(name) or b"{}")
        if isinstance(settings, dict):
            return settings
    return {}


def _is_our_config(config: Mapping[str, Any]) -> bool:
    quantization = quantization_of(config)
    return isinstance(quantization, dict) and "hf_mixq" in quantization


def read_record(folder: Folder, where: object) -> Record | None:
    """Returns the folder's record, or None if hf-mixq has saved nothing there.

    Releases up to 0.3.0 wrote no record, so their files are recognized by their exact names.
    """
    config = _settings(folder, CONFIG)
    data = folder.read(RECORD)
    if data is None:
        is_ours = _is_our_config(config) or (not config and any(map(size_label, folder.names())))
        return _by_names(folder, config) if is_ours else None
    where = f"{where}/{RECORD}"
    document = parse_json(decode_text(data, where), where)
    require_schema(document, SCHEMA, where)
    try:
        record = Record(document["model"], [*document["sources"]], [*document["unfetched"]], {**document["files"]})
    except (KeyError, TypeError) as error:
        raise MixqError(f"{where} is damaged. Put it back as it was, or remove it.") from error
    record = replace(record, weights=document.get("weights"))
    outside = [name for name in record.files if not is_inside(name)]
    if outside:
        raise MixqError(f"{where} names {outside[0]!r:.100}, which is outside its folder. Remove that entry.")
    if "model_type" in config and record.was_edited(CONFIG, folder) and not _is_our_config(config):
        # Another program has saved its model over ours.
        files = {name: digest for name, digest in record.files.items() if not _MODELS.fullmatch(name)}
        return replace(record, files=files)
    return record


def _by_names(folder: Folder, config: Mapping[str, Any]) -> Record:
    top = folder.names()
    card = (folder.read(CARD) or b"").decode(errors="replace")
    names = [name for name in top if name in DESCRIPTIONS or (is_weight_file(name) if config else size_label(name))]
    side = SideFiles(folder, "", config, is_strict=False)
    if config:
        names += [CONFIG, *side.for_loaders()]
    # Our card links to each licence that came with the model. Any other is the user's own.
    names += [name for name in side.legal() if BEGIN not in card or f"]({quote(name)})" in card]
    summary = _settings(folder, REPORT_FILE).get("summary")
    model = summary.get("base_model") if isinstance(summary, dict) else None
    return Record(model, [str(model)] if "/" in str(model) else [], [], dict.fromkeys(names))


def checkpoint_files(path: Path) -> Record:
    """Lists the files to upload or export. It works for another tool's checkpoint too.

    The list includes what the tokenizer or the processor needs now, since programs save those again after the model.
    """
    folder = LocalFolder(path)
    config = _settings(folder, CONFIG)
    record = read_record(folder, path) or _by_names(folder, config)
    needed = SideFiles(folder, str(path), config).for_loaders() if config else {}
    files = {name: digest for name, digest in record.files.items() if (path / name).is_file()}
    return replace(record, files=files | {name: None for name in needed if name not in files})


def replaceable(there: Folder, record: Record | None, new: Folder, names: Collection[str], where: object) -> set[str]:
    """Returns the files of `there` that a new checkpoint, whose files are `names`, may replace or delete.

    Raises an error if any other file is in its way.
    """
    ours = {RECORD, *record.files} if record else set()
    folders = {"", side_files.TEMPLATE_FOLDER, *map(posixpath.dirname, (*names, *ours))}
    present = {name for within in folders for name in there.names(within)}

    def is_in_the_way(name: str) -> bool:
        is_picked_up = CONFIG in names and (name in _PICKED_UP or is_template(name))
        return name in names or is_picked_up or _MODELS.fullmatch(name) is not None

    others = {name for name in present - ours - {CARD} if is_in_the_way(name)}  # the cards are joined
    equal = {name for name in others if not is_weights(name) and there.read(name) == new.read(name)}
    others -= equal
    others -= same_tokenizer_files(there, new, others)
    if others:
        what = "already holds a model" if any(map(_MODELS.fullmatch, others - {CONFIG})) else "has files in the way"
        raise MixqError(
            f"{where} {what}: {listing(sorted(others), 8)}. hf-mixq replaces only what it saved itself. Move or "
            "delete them, or choose another place."
        )
    return {name for name in present if name in ours or is_in_the_way(name)}


def same_tokenizer_files(there: Folder, new: Folder, names: Collection[str]) -> set[str]:
    """Returns those of `names` that are tokenizer files, if `there` and `new` hold equivalent tokenizers.

    The files' bytes may still differ, as they do after `tokenizer.save_pretrained`.
    """
    if not names:
        return set()
    readers = [SideFiles(folder, "", {}, is_strict=False) for folder in (there, new)]
    theirs, ours = (reader.tokenizer() | reader.templates() for reader in readers)
    files = theirs.keys() & names
    return files if files and are_same_tokenizer(theirs, ours) else set()


def is_same_model(first: Path, second: Path) -> bool:
    """Compares two saved checkpoints down to their weights, since reports can be equal where the weights are not.

    They may differ in their sharding, their cards and their settings for generation.
    """
    ours, theirs = (read_record(LocalFolder(folder), folder) or Record() for folder in (first, second))

    def described(folder: Path, record: Record) -> object:
        digests = {name: digest for name, digest in record.files.items() if digest and name not in (CARD, GENERATION)}
        return digests, LocalFolder(folder).read(REPORT_FILE)

    def weights(folder: Path) -> dict[str, LazyTensor]:
        return open_checkpoint(folder).model.tensors

    if described(first, ours) != described(second, theirs):
        return False
    try:
        pair = weights(first), weights(second)
        return pair[0].keys() == pair[1].keys() and all(
            torch.equal(*(tensors[key].read().flatten().view(torch.uint8) for tensors in pair)) for key in pair[0]
        )
    except MixqError:  # a damaged file
        return False
