"""Saves and pushes a packed model. Transformers' own methods would drop the side files and rewrite the card."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_mixq.formats import check, open_checkpoint
from hf_mixq.formats.common.format import Format
from hf_mixq.formats.common.safetensors_format import SafetensorsFormat
from hf_mixq.hf.internals import has_adapter, keep_experts_apart
from hf_mixq.hf.model.key_mapping import KeyMapping, is_pooler
from hf_mixq.hf.nn.moe import Experts
from hf_mixq.hf.saved_config import edited_config, edited_generation_config
from hf_mixq.hf.sources.folders import LocalFolder
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.publish.hub import Destination
from hf_mixq.publish.output import kept_files, new_checkpoint, require_clear_way, require_output
from hf_mixq.publish.push import push_folder
from hf_mixq.publish.record import DESCRIPTIONS, Record, read_record
from hf_mixq.publish.reports import report_files
from hf_mixq.publish.tensors import ModelTensors, of_packed_model
from hf_mixq.quant import Layer, QuantizedLayer, QuantizedModel
from hf_mixq.spec import REPORT_FILE, STOCK, MixqError, Reports, parse_size, suggest
from hf_mixq.stages.rounding.results import ResumeState
from hf_mixq.utils import LazyTensor, StoredTensor, TensorInfo, distributed, read_json, to_json, write_files, write_text

_IGNORED = ("safe_serialization", "save_original_format", "save_peft_format")  # Transformers' options, moot here
# A config names this as its weight file to keep Transformers from loading the checkpoint. Other loaders ignore that
# key. The file doesn't exist, and Transformers quotes its name in the error, so the name is the message.
_NO_SUCH_FILE = "Stock-Transformers-cannot-run-this-checkpoint--see-its-README-or-use-hf_mixq.load.safetensors"


@dataclass(frozen=True)
class SaveState:
    """Holds what saving needs besides the model's tensors."""

    origin: Origin
    names: KeyMapping
    layers: Mapping[str, Layer]  # keyed by their names in the model; empty if the model was loaded already packed
    format: Format
    # The side files and the card. This is empty if the model was loaded already packed: the files are then fetched only
    # if it is saved again.
    files: dict[str, bytes] = field(repr=False)
    reports: Reports | None = field(default=None, repr=False)
    resume: ResumeState = field(default_factory=ResumeState)
    # Packed layers that the checkpoint has but the model in memory lacks, such as those for multi-token prediction.
    unloaded_layers: Mapping[str, QuantizedLayer] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SaveState":
        return self

    def quantized(self, model: PreTrainedModel, tensors: ModelTensors | None = None) -> QuantizedModel:
        """Gives the tensors their stored names and types, and adds the source's tensors that the model doesn't hold.

        By default, the `tensors` are those of the packed `model` as it is now.
        """
        tensors = tensors or of_packed_model(model)
        floats = {
            tensor.key: LazyTensor(tensor.shape, tensor.dtype, partial(_unloaded, tensor))
            for tensor in self.names.unloaded
        }
        layers = dict(self.unloaded_layers)
        for name, layer in layers.items():
            for part in ("weight", *layer.parts):
                floats.pop(f"{name}.{part}", None)
        for key, tensor in tensors.floats.items():
            is_stored = key in self.names.direct
            # The source has no weights for this pooler, so Transformers filled it at random. It is not saved.
            if is_pooler(key) and not is_stored and self.origin.folder:
                continue
            if key in tensors.tied and not (is_stored and self.format.keeps_tied_copies):
                continue
            stored_key, stored = self._as_stored(key, tensor)
            floats[stored_key] = stored
        for name, layer in tensors.layers.items():
            parts = dict(self._as_stored(f"{name}.{part}", tensor) for part, tensor in layer.parts.items())
            stored_name = next(iter(parts)).rpartition(".")[0]
            layers[stored_name] = replace(layer, parts=dict(zip(layer.parts, parts.values(), strict=True)))
        return QuantizedModel(edited_config(model, self.origin.config), layers, floats, self.reports)

    def _as_stored(self, key: str, tensor: LazyTensor) -> tuple[str, LazyTensor]:
        source = next(iter(self.names.direct.get(key, ())), None)
        if source is None:
            owner, _, part = key.rpartition(".")
            layer = self.layers.get(owner)
            # A float part of an expert that was taken out of a fused tensor keeps that tensor's stored type.
            fused = self.names.origins(layer) if layer and part in ("weight", "bias") else []
            name = f"{self.names.stored_name(layer) if layer else self._stored_module(owner)}.{part}".lstrip(".")
            source = TensorInfo(name, tensor.shape, fused[0].dtype if fused else tensor.dtype)
        return source.key, LazyTensor(tensor.shape, source.dtype, partial(_as_in_source, tensor.read, source))

    def _stored_module(self, name: str) -> str:
        """Derives the stored name of a module that had no tensors, such as attention, from a layer within it."""
        within = (layer for key, layer in self.layers.items() if key.rpartition(".")[0] == name)
        return next((self.names.stored_name(layer).rpartition(".")[0] for layer in within), name)

    def side_files(self) -> dict[str, bytes]:
        place = None if self.layers else self.origin.place
        if not place:
            return dict(self.files)
        if not place.path.exists():
            raise MixqError(f"The tokenizer is only in {place.path}, which is gone. Put it back, and save again.")
        return {name: data for name in DESCRIPTIONS if (data := place.read(name))} | self.origin.side_files

    def record(self) -> Record:
        """Returns the record to save, which names the models that this one was made from.

        If the model was loaded already packed, the sources in its checkpoint's own record are kept.
        """
        origin = self.origin
        sources = [place.repo_id for place in origin.snapshots]
        if origin.place and not self.layers:
            earlier = read_record(origin.place, origin.name)
            if earlier.files:
                return replace(earlier, sources=earlier.sources + sources)
        weights = self.reports.summary.get("base_weights") if self.reports else None
        return Record(origin.name, sources, origin.unfetched, weights=weights)


def _unloaded(tensor: TensorInfo) -> Tensor:
    assert isinstance(tensor, StoredTensor)
    if not tensor.file.exists():
        raise MixqError(f"{tensor.key} is only in {tensor.file}, which is gone. Put the source back, and save again.")
    return tensor.read()


def _as_in_source(read: Any, source: TensorInfo) -> Tensor:
    """Reads a tensor, and converts it to the dtype that it has in the source's files.

    If loading cast it to a narrower dtype and nothing has changed it since, the source's exact values are returned.
    """
    tensor: Tensor = read().cpu()
    if tensor.dtype != source.dtype and isinstance(source, StoredTensor) and source.file.exists():
        original = source.read()
        if original.to(tensor.dtype).equal(tensor):
            return original
    return tensor.to(source.dtype)


def attach(model: PreTrainedModel, state: SaveState) -> None:
    vars(model)["save_pretrained"] = partial(save_pretrained, model, state)
    vars(model)["push_to_hub"] = partial(push_model, model, state)
    keep_experts_apart(model, any(isinstance(module, Experts) for module in model.modules()))


def detach(model: PreTrainedModel) -> None:
    for module in model.modules():
        for name in ("save_pretrained", "push_to_hub", "is_quantized"):
            vars(module).pop(name, None)
    keep_experts_apart(model, False)


def save_pretrained(
    model: PreTrainedModel,
    state: SaveState,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    push_to_hub: bool = False,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    repo_id: str | None = None,
    **hub_options: Any,
) -> None:
    if has_adapter(model):  # then it is the adapter that is being saved
        type(model).save_pretrained(model, save_directory, is_main_process, push_to_hub=push_to_hub, **hub_options)
        return
    folder = Path(save_directory).expanduser()
    options = _push_options(hub_options)
    if is_main_process and distributed.is_main_process():
        with state.resume.saving():
            shard_bytes = parse_size(max_shard_size or state.format.shard_bytes, "max_shard_size")
            save_folder(model, state, state.quantized(model), folder, shard_bytes, overwrite)
        if push_to_hub:
            push_folder(folder, Destination(repo_id or folder.resolve().name, overwrite=overwrite, **options))


def _push_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if name not in _IGNORED}
    known = Destination.__dataclass_fields__
    for name in options:
        if name not in known:
            raise MixqError(f"A packed model can't be saved or pushed with {name}=.{suggest(name, known)}")
    return options


def save_folder(
    model: PreTrainedModel, state: SaveState, quantized: QuantizedModel, folder: Path, shard_bytes: int, overwrite: bool
) -> None:
    files = state.side_files() | report_files(state.reports)
    # Saving the same model to the same place again, as after a failed upload, loses nothing. An equal report only
    # suggests that it is the same model: `new_checkpoint` compares the weights.
    may_be_same = LocalFolder(folder).read(REPORT_FILE) == files.get(REPORT_FILE, b"")
    require_output(folder, state.origin.folders, overwrite or may_be_same)
    files = kept_files(type(state.format), files | edited_generation_config(model, files))
    if not may_be_same:
        require_clear_way(folder, type(state.format), files)
    with new_checkpoint(folder, overwrite, state.record()) as draft:
        write_checkpoint(draft, quantized, state.format, files, shard_bytes)


def write_checkpoint(
    folder: Path, model: QuantizedModel, format: Format, files: Mapping[str, bytes], shard_bytes: int
) -> None:
    write_files(folder, files)
    format.write(folder, model, shard_bytes)
    # Transformers without hf-mixq would load some checkpoints with wrong weights, and give no error. The config of such
    # a checkpoint names a weight file that doesn't exist, so that loading it there fails.
    if isinstance(format, SafetensorsFormat) and format.is_translated and check(folder, STOCK, 1).faults:
        write_text(folder / CONFIG, to_json(read_json(folder / CONFIG) | {"transformers_weights": _NO_SUCH_FILE}))
    open_checkpoint(folder).require_loadable()


def push_model(
    model: PreTrainedModel,
    state: SaveState,
    repo_id: str,
    *,
    max_shard_size: int | str | None = None,
    **options: Any,
) -> str | None:
    destination = Destination(repo_id, **_push_options(options))
    if not distributed.is_main_process():
        return None
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "checkpoint")
        save_pretrained(model, state, folder, max_shard_size=max_shard_size)
        return str(push_folder(folder, destination)[0])
