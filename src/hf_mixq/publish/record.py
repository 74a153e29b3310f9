"""The record of the files that a save wrote. Only those are ever replaced, deleted or uploaded."""

import hashlib
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hf_mixq.formats import size_label, weight_file
from hf_mixq.hf.errors import refusing
from hf_mixq.hf.sources import side_files
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.hf.sources.origin import quantization_of
from hf_mixq.hf.sources.side_files import CARD, CONFIG, Folder, SideFiles, is_inside, is_template
from hf_mixq.hf.sources.tokenizers import are_same_tokenizer
from hf_mixq.publish.card import PICTURE
from hf_mixq.publish.card_merge import BEGIN
from hf_mixq.spec import REPORT_FILE, MixqError, listing
from hf_mixq.spec.reports import REPORTS
from hf_mixq.utils import require_schema, to_json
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
    """A folder in which hf-mixq has saved nothing has an empty record."""

    model: str | None = None  # the public name of what was quantized
    sources: list[str] = field(default_factory=list)  # the Hub repositories that it was made from
    # The [repository, revision] of each source whose licence couldn't be fetched from the Hub. A push fetches it.
    unfetched: list[list[str]] = field(default_factory=list)
    # Maps each saved file's name to its SHA-256, which shows whether the user has edited the file since. Weights and
    # reports have None.
    files: dict[str, str | None] = field(default_factory=dict)
    weights: str | None = None  # a digest of the base model's weights; releases up to 0.4.0 have none

    @classmethod
    def at(cls, folder: Path) -> "Record":
        return read_record(LocalFolder(folder), folder)

    def has_other_base(self, other: "Record") -> bool:
        if self.weights and other.weights:
            return self.weights != other.weights
        return None not in (self.model, other.model) and self.model != other.model

    def to_bytes(self) -> bytes:
        return to_json({"schema": SCHEMA, **asdict(self)}).encode()

    def was_edited(self, name: str, folder: Folder) -> bool:
        digest = self.files.get(name)
        return digest is not None and digest != hashlib.sha256(folder.read(name) or b"").hexdigest()


def is_weights(name: str) -> bool:
    return weight_file(name) is not None


def read_settings(folder: Folder, name: str) -> dict[str, Any]:
    """Reads a JSON file. Returns {} if it is absent or broken, as it may be in a folder about to be replaced."""
    with suppress(ValueError, RecursionError):
        settings = json.loads(folder.read(name) or b"{}")
        if isinstance(settings, dict):
            return settings
    return {}


def read_record(folder: Folder, where: object) -> Record:
    """Releases up to 0.3.0 wrote no record, so their files are recognized by their exact names."""
    config = read_settings(folder, CONFIG)
    quantization = quantization_of(config)
    is_our_config = isinstance(quantization, dict) and "hf_mixq" in quantization
    data = folder.read(RECORD)
    if data is None:
        is_ours = is_our_config if config else any(map(size_label, folder.names()))
        return _by_names(folder, config) if is_ours else Record()
    where = f"{where}/{RECORD}"
    document = parse_json(decode_text(data, where), where)
    require_schema(document, SCHEMA, where)
    with refusing(f"{where} is damaged", "Put it back as it was, or remove it."):
        files = {**document["files"]}
        record = Record(
            document["model"], [*document["sources"]], [*document["unfetched"]], files, document.get("weights")
        )
    for name in files:
        if not is_inside(name):
            raise MixqError(f"{where} names {name!r:.100}, which is outside its folder. Remove that entry.")
    if "model_type" in config and record.was_edited(CONFIG, folder) and not is_our_config:
        # Another program has saved its model over ours.
        return replace(record, files={name: digest for name, digest in files.items() if not _MODELS.fullmatch(name)})
    return record


def _by_names(folder: Folder, config: Mapping[str, Any]) -> Record:
    card = (folder.read(CARD) or b"").decode(errors="replace")
    names = [
        name
        for name in folder.names()
        if name in DESCRIPTIONS or (is_weight_file(name) if config else size_label(name))
    ]
    side = SideFiles(folder, "", config, is_strict=False)
    if config:
        names += [CONFIG, *side.for_loaders()]
    # Our card links to each licence that came with the model. Any other is the user's own.
    names += [name for name in side.legal() if BEGIN not in card or f"]({quote(name)})" in card]
    summary = read_settings(folder, REPORT_FILE).get("summary")
    model = summary.get("base_model") if isinstance(summary, dict) else None
    return Record(model, [str(model)] if "/" in str(model) else [], [], dict.fromkeys(names))


def checkpoint_files(path: Path) -> Record:
    """Lists the files to upload or export. It works for another tool's checkpoint too.

    The list includes what the tokenizer or the processor needs now, since programs save those again after the model.
    """
    folder = LocalFolder(path)
    config = read_settings(folder, CONFIG)
    record = Record.at(path) if (path / RECORD).is_file() else _by_names(folder, config)
    needed = SideFiles(folder, str(path), config).for_loaders() if config else {}
    files = {name: record.files.get(name) for name in (*record.files, *needed) if (path / name).is_file()}
    return replace(record, files=files)


def replaceable(there: Folder, record: Record, new: Folder, names: Collection[str], where: object) -> set[str]:
    """Returns the files of `there` that a new checkpoint, whose files are `names`, may replace or delete.

    Raises an error if any other file is in its way.
    """
    ours = {RECORD, *record.files}
    folders = {side_files.TEMPLATE_FOLDER, *map(posixpath.dirname, (*names, *ours))}
    present = {name for within in folders for name in there.names(within)}

    def is_in_the_way(name: str) -> bool:
        is_picked_up = CONFIG in names and (name in _PICKED_UP or is_template(name))
        return name in names or is_picked_up or _MODELS.fullmatch(name) is not None

    in_the_way = set(filter(is_in_the_way, present))
    others = differing_files(there, new, in_the_way - ours - {CARD})  # the cards are joined
    if others:
        what = "already holds a model" if any(map(_MODELS.fullmatch, others - {CONFIG})) else "has files in the way"
        raise MixqError(
            f"{where} {what}: {listing(sorted(others), 8)}. hf-mixq replaces only what it saved itself. Move or "
            "delete them, or choose another place."
        )
    return in_the_way | (present & ours)


def differing_files(there: Folder, new: Folder, names: Iterable[str]) -> set[str]:
    """Returns those of `names` whose contents would be lost if the files of `new` replaced those of `there`.

    The files of two equivalent tokenizers count as equal. Their bytes may differ, as after `tokenizer.save_pretrained`.
    """
    differing = {name for name in names if is_weights(name) or there.read(name) != new.read(name)}
    if differing:
        theirs = tokenizer_files(there)
        if differing.intersection(theirs) and are_same_tokenizer(theirs, tokenizer_files(new)):
            return differing.difference(theirs)
    return differing


def tokenizer_files(folder: Folder, is_strict: bool = False) -> dict[str, bytes]:
    reader = SideFiles(folder, "", {}, is_strict)
    return reader.tokenizer() | reader.templates()
