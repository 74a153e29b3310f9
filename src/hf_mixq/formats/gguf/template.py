"""Finds a float GGUF of the model, and learns from it how each layer will be stored."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_mixq.formats.gguf.checkpoint import layout_faults
from hf_mixq.formats.gguf.converter import convert
from hf_mixq.formats.gguf.files import FLOAT_TYPES, LLAMA_CPP, GgufModel
from hf_mixq.formats.gguf.matching import Match, column_run, match_gguf, require_all_blocks
from hf_mixq.formats.gguf.placement import Template
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.internals import original_conversions
from hf_mixq.hf.model.structure import ModelStructure, is_tower
from hf_mixq.hf.saved_config import edited_config, is_edited
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.quant import Layer
from hf_mixq.quant.layer import Storage
from hf_mixq.utils import StoredTensor, TensorInfo, read_headers, read_json, to_json, weight_files, write_files
from hf_mixq.utils.shards import save_tensors
from hf_mixq_spec import MixqError, format_size, listing, warn

# llama-quantize leaves these float, since llama.cpp does more with them than multiply.
_NEVER_PACKED = re.compile(
    r"ffn_gate_inp|altup|laurel|per_layer_model_proj|conv|indexer\.|hc_|attn_rel_b|position_embd|token_types"
    r"|time_mix_(first|[wvag]\d|decay|lerp)"
)
# These read token_embd as their head if they have no other. Many checkpoints store a tied head all the same.
_TIE_BY_THEMSELVES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "granite", "granitemoe", "smollm3")
_UNPLACED = "the GGUF holds it in a form that hf-mixq can't follow, or not at all"


def find_template(model: FloatModel, base: Path | None, rounded: Collection[str]) -> Template:
    """`base` is a float GGUF or a llama.cpp checkout. The `rounded` layers may differ from the former's."""
    is_given, name = bool(base and not base.is_dir()), model.source.origin.name
    path = base if base and is_given else model.group.on_main(partial(_converted, model, base))
    gguf = open_float_gguf(path)
    match = model.group.on_main(lambda: match_gguf(model.runner, gguf))
    way_out = "Convert this very model, or give a llama.cpp checkout as base_gguf."
    require_all_blocks(match, model.structure, f"{path} is not a GGUF of {name}", way_out)
    if is_given and (
        differing := [one for one in dict.fromkeys(match.differing + match.foreign) if one not in rounded]
    ):
        raise MixqError(
            f"{path} is a GGUF of another version of {name}: the values of {listing(differing, 3)} differ. {way_out}"
        )
    template = template_of(gguf, match, model.structure)
    layers = as_in_template(model.structure, template).layers
    if left := [layer for layer in layers if layer.float_reason == _UNPLACED and layer.role != "router"]:
        size = format_size(sum(layer.weights * layer.float_size for layer in left))
        kinds = listing(map(repr, dict.fromkeys(map(model.structure.kind, left))))
        warn(f"Layers named {kinds} ({size}) stay as the float GGUF has them: {_UNPLACED}.")
    return template


def _converted(opened: FloatModel, checkout: Path | None) -> Path:
    source, model, origin, files = opened.source, opened.runner.model, opened.source.origin, opened.side_files
    sizes: Counter[torch.dtype] = Counter()
    for tensor in source.tensors.values():
        sizes[tensor.dtype] += tensor.nbytes

    def folder_of(empty: Path) -> Path:
        if (place := origin.place) and not origin.adapter and (stored := FileSource.find(origin)):
            has_same_files = all(data == place.read(name) for name, data in files.items())
            if has_same_files and not is_edited(model, origin.config) and stored.decoded().tensors == source.tensors:
                return place.path
        return write_float_folder(model, opened.names.unloaded, files, empty)

    dtype, identity = sizes.most_common(1)[0][0], (source.fingerprint, edited_config(model, origin.config), files)
    return convert(
        checkout, folder_of, name=origin.name, dtype=dtype, nbytes=sizes.total(), identity=identity, cache=opened.cache
    )


def write_float_folder(
    model: PreTrainedModel, unloaded: Sequence[TensorInfo], side_files: Mapping[str, bytes], folder: Path
) -> Path:
    """For a model that no folder holds as it is."""
    quantizer = vars(model).pop("hf_quantizer", None)  # from_pretrained has set it, though nothing is packed yet
    try:
        with original_conversions():
            type(model).save_pretrained(model, folder)
    finally:
        vars(model).update({"hf_quantizer": quantizer} if quantizer else {})
    # The converter wants a head for speculation, which Transformers never loads.
    if spare := {one.key: one.read() for one in unloaded if isinstance(one, StoredTensor) and not is_tower(one.key)}:
        files = [*weight_files(folder), folder / "model-unloaded.safetensors"]
        save_tensors(files[-1], spare)
        index = {"weight_map": {key: tensor.file.name for key, tensor in read_headers(files).items()}}
        (folder / "model.safetensors.index.json").write_text(to_json(index), "utf-8")
    settings = {key: value for key, value in read_json(folder / CONFIG).items() if key != "quantization_config"}
    write_files(folder, {**side_files, CONFIG: to_json(settings).encode()})
    return folder


def open_float_gguf(path: Path) -> GgufModel:
    gguf = GgufModel.open(path)
    if not (gguf.get("{}.block_count") and gguf.get("tokenizer.ggml.model")):
        raise MixqError(f"{path} holds no language model. Give the model's own GGUF, not an imatrix or a projector.")
    if fault := next(layout_faults(gguf), None):
        raise MixqError(f"{path} would not load in {LLAMA_CPP}: {fault}. Convert the model again.")
    # The converter itself writes GPT-OSS's experts as MXFP4, which is how they were released.
    if packed := [one for one in gguf.tensors.values() if one.type not in (*FLOAT_TYPES, "MXFP4", "I32")]:
        raise MixqError(
            f"{path} is quantized already: {packed[0].name} is {packed[0].type}. Give a BF16, F16 or F32 file."
        )
    return gguf


def _sharing(template: Template) -> dict[str, str]:
    """For each placed layer, one name for all the layers and tensors that it is bound up with."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while (above := leaders.setdefault(name, name)) != name:
            name = above
        return name

    for tensor in template.placements:
        for layer in template.layers_of(tensor):
            leaders[leader(layer)] = leader(tensor)
    return {name: leader(name) for name in leaders}


def template_of(gguf: GgufModel, match: Match, structure: ModelStructure) -> Template:
    """With only those tensors placed that can be packed: all their layers are in the file whole, and in one order."""
    placements, tensors = dict(match.placements), dict(gguf.tensors)
    ends = [placements.get(f"{name}.weight") for name in ("token_embd", "output")]
    if ends[0] and ends[1] and ends[0][0].layers == ends[1][0].layers and structure.tied:
        if gguf.get("general.architecture") in _TIE_BY_THEMSELVES:
            del placements["output.weight"], tensors["output.weight"]
    is_mixed = any(tensors[name].type != "F32" for name in placements)
    units, rows = _sharing(Template(gguf, placements)), _stored_rows(structure, Template(gguf, placements))
    unfit = {units[one.name] for one in structure.layers if one.block is not None and 0 < rows[one.name] < one.rows}
    for name in placements:
        kind = tensors[name].type  # the converter's choice of F32 beside narrower types has a reason
        if _NEVER_PACKED.search(name) or kind not in FLOAT_TYPES or (is_mixed and kind == "F32"):
            unfit.add(units[name])
    return Template(replace(gguf, tensors=tensors), {k: v for k, v in placements.items() if units[k] not in unfit})


def _stored_rows(structure: ModelStructure, template: Template) -> Counter[str]:
    sizes = {layer.name: layer.rows for layer in structure.layers}
    found: Counter[str] = Counter()
    for one in (one for placements in template.placements.values() for one in placements):
        if one.rows is None:
            found.update({name: sizes[name] for name in one.layers})
        else:
            ends = torch.tensor([sizes[name] for name in one.layers]).cumsum(0)
            counts = torch.bucketize(one.rows, ends, right=True).bincount(minlength=len(ends))
            found.update(dict(zip(one.layers, counts.tolist(), strict=True)))
    return found


def as_in_template(structure: ModelStructure, template: Template) -> ModelStructure:
    units, rows = _sharing(template), _stored_rows(structure, template)
    facts = {
        layer: (column_run(one.columns), FLOAT_TYPES[template.model.tensors[name].type].itemsize)
        for name, placements in template.placements.items()
        for one in placements
        for layer in one.layers
    }

    def stored(layer: Layer) -> Layer:
        if layer.name not in units:  # its bytes are among the template's own
            return replace(layer, float_reason=layer.float_reason or _UNPLACED, storage=Storage(layer.module_name, 0))
        run, size = facts[name := layer.name]
        return replace(layer, storage=Storage(units[name], rows[name], run), float_size=size)

    return replace(structure, layers=tuple(map(stored, structure.layers)))
