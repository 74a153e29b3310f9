"""For llama.cpp, the stage that finds a float GGUF of the model, and learns from it how each layer will be stored."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_mixq.formats.gguf.converter import convert
from hf_mixq.formats.gguf.check import layout_faults
from hf_mixq.hf.saved_config import edited_config, is_edited
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq.quant.layer import Layer
from hf_mixq_spec.errors import MixqError, listing, warn
from hf_mixq.formats.common.checkpoint import CONFIG
from hf_mixq.formats.gguf.format import Template
from hf_mixq.formats.common.runtimes import LLAMA_CPP
from hf_mixq.formats.gguf.matching import Match, column_run, match_gguf, require_all_blocks
from hf_mixq.hf.model.key_mapping import original_conversions
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure, is_tower
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.encoding import side_files
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel
from hf_mixq.utils.io import read_json, to_json, write_files
from hf_mixq.utils.shards import StoredTensor, TensorInfo, read_headers, save_tensors, weight_files
from hf_mixq_spec.sizes import format_size

# llama-quantize leaves these float, since llama.cpp does more with them than multiply.
_NEVER_PACKED = re.compile(
    r"ffn_gate_inp|altup|laurel|per_layer_model_proj|conv|indexer\.|hc_|attn_rel_b|position_embd|token_types"
    r"|time_mix_(first|[wvag]\d|decay|lerp)"
)
# These read token_embd as their head if they have no other. Many checkpoints store a tied head all the same.
_TIE_BY_THEMSELVES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "granite", "granitemoe", "smollm3")
_UNPLACED = "the GGUF holds it in a form that hf-mixq can't follow, or not at all"


def with_template(context: FloatModel, config: MixedQuantConfig) -> FloatModel:
    if config.runtime != LLAMA_CPP:
        return context
    runner, given = context.runner, Path(config.base_gguf) if config.base_gguf else None
    is_given = bool(given and not given.is_dir())
    path = given if given and is_given else context.group.on_main(partial(_converted, context, config, given))
    gguf = open_float_gguf(path)
    match = context.group.on_main(lambda: match_gguf(runner, gguf))
    name = context.source.origin.name
    require_same_model(match, runner.structure, path, name, [*match.differing, *match.foreign] * is_given)
    template = template_of(gguf, match, runner.structure)
    structure = as_in_template(runner.structure, template)
    if left := [layer for layer in structure.layers if layer.float_reason == _UNPLACED and layer.role != "router"]:
        size = format_size(sum(layer.weights * layer.float_size for layer in left))
        kinds = listing(map(repr, dict.fromkeys(map(structure.kind, left))))
        warn(f"Layers named {kinds} ({size}) stay as the float GGUF has them: {_UNPLACED}.")
    return replace(context, runner=Runner(runner.model, structure, runner.store), template=template)


def _converted(context: FloatModel, config: MixedQuantConfig, checkout: Path | None) -> Path:
    source, model = context.source, context.runner.model
    origin, files = source.origin, side_files(source.origin, context.encoder, config)
    sizes: Counter[torch.dtype] = Counter()
    for tensor in source.tensors.values():
        sizes[tensor.dtype] += tensor.nbytes
    settings = edited_config(model, origin.config)

    def folder_of(empty: Path) -> Path:
        stored = FileSource.find(origin) if origin.folder and not origin.adapter and config.tokenizer is None else None
        is_as_stored = stored and not is_edited(model, origin.config)
        is_as_stored = is_as_stored and all(
            data == origin.place.read(name) for name, data in files.items() if origin.place
        )
        if origin.folder and stored and is_as_stored and stored.decoded().tensors == source.tensors:
            return origin.folder
        return write_float_folder(model, context.names.unloaded, files, empty)

    dtype, identity = sizes.most_common(1)[0][0], (source.fingerprint, settings, files)
    return convert(
        checkout, folder_of, name=origin.name, dtype=dtype, nbytes=sizes.total(), identity=identity, cache=context.cache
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


def require_same_model(match: Match, structure: ModelStructure, path: Path, name: str, differing: list[str]) -> None:
    way_out = "Convert this very model, or give a llama.cpp checkout as base_gguf."
    require_all_blocks(match, structure, f"{path} is not a GGUF of {name}", way_out)
    if differing:
        raise MixqError(
            f"{path} is a GGUF of another version of {name}: the values of {listing(dict.fromkeys(differing), 3)} "
            f"differ. {way_out}"
        )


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
            return replace(layer, float_reason=layer.float_reason or _UNPLACED, stored_rows=0, stored_with=layer.module_name)
        run, size = facts[name := layer.name]
        return replace(layer, stored_with=units[name], stored_rows=rows[name], column_run=run, float_size=size)

    return replace(structure, layers=tuple(map(stored, structure.layers)))
