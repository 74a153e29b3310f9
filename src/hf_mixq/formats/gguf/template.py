"""Finds a float GGUF of the model, and learns from it how each layer will be stored."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hf_mixq.formats.gguf.checkpoint import layout_faults
from hf_mixq.formats.gguf.converter import convert
from hf_mixq.formats.gguf.files import FLOAT_TYPES, LLAMA_CPP, GgufModel
from hf_mixq.formats.gguf.matching import SPLIT_MLA, Match, column_run, match_gguf, require_all_blocks
from hf_mixq.formats.gguf.metadata import mended
from hf_mixq.formats.gguf.placement import Template
from hf_mixq.formats.gguf.presets import NEVER_PACKED, Shapes, is_packable
from hf_mixq.formats.gguf.programs import rehearse
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Layer, Scheme
from hf_mixq.quant.layer import Storage
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq_spec import MixqError, format_size, listing, note, warn

# These read token_embd as their head if they have no other. Many checkpoints store a tied head all the same.
_TIE_BY_THEMSELVES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "granite", "granitemoe", "smollm3")
_UNPLACED = "the GGUF holds it in a form that hf-mixq can't follow, or not at all"


def find_template(model: FloatModel, base: Path | None, rounded: Collection[str], preset: str | None) -> Template:
    """`base` is a float GGUF or a llama.cpp checkout. The `rounded` layers may differ from the former's."""
    is_given, name = bool(base and not base.is_dir()), model.source.origin.name
    path = base if base and is_given else model.group.on_main(partial(convert, model, base))
    gguf = unmended = open_float_gguf(path)
    match = model.group.on_main(lambda: match_gguf(model.runner, gguf))
    way_out = "Convert this very model, or give a llama.cpp checkout as base_gguf."
    require_all_blocks(match, model.structure, f"{path} is not a GGUF of {name}", way_out)
    differing = [one for one in dict.fromkeys(match.differing + match.foreign) if one not in rounded]
    if is_given and differing:
        raise MixqError(
            f"{path} is a GGUF of another version of {name}: the values of {listing(differing, 3)} differ. {way_out}"
        )
    is_source = is_given and path.name == name
    gguf = gguf if is_source else mended(gguf, model)
    if fault := next(layout_faults(gguf), None):
        raise MixqError(f"{path} would not load in {LLAMA_CPP}: {fault}. Convert the model again.")
    if is_given and (keys := [key for key, one in unmended.metadata.items() if gguf.metadata.get(key) != one]):
        note(f"{path.name} differs from the model in {listing(keys, 6)}. The saved file has the model's values.")
    # An export's model has been rounded, and a GGUF source has its own tokenizer.
    judge = replace(model, tokenizer=None) if is_source else model
    build = () if is_given and rounded else model.group.on_main(partial(rehearse, gguf, unmended, judge))

    template = template_of(gguf, match, model.structure)
    template = replace(template, shapes=Shapes.of_file(unmended), tried_in=build)
    template = replace(template, fixed=_fixed_types(template, model.structure.depth, preset))
    layers, has_mla = as_in_template(model.structure, template).layers, any(map(SPLIT_MLA.search, template.fixed))
    left = [layer for layer in layers if layer.float_reason == _UNPLACED and layer.role != "router"]
    if left := [layer for layer in left if not (has_mla and layer.name.endswith("kv_b_proj"))]:
        size = format_size(sum(layer.weights * layer.float_size for layer in left))
        kinds = listing(map(repr, dict.fromkeys(map(model.structure.kind, left))))
        warn(f"Layers named {kinds} ({size}) stay as the float GGUF has them: {_UNPLACED}.")
    return template


def _fixed_types(template: Template, depth: int, preset: str | None) -> dict[str, Scheme]:
    """For MLA's split `kv_b_proj`, which at 8 bits costs no KL, and for MTP blocks, which Transformers never runs.

    An MTP block's errors only change how often a draft is accepted, so in a preset it gets llama-quantize's types.
    """
    fixed: dict[str, Scheme] = {}
    widest, least, shapes = GGML_TYPES["Q8_0"], GGML_TYPES["Q2_K"], template.shapes
    theirs = (
        dict(zip((one.name for one in shapes.matrices), shapes.types(preset), strict=True)) if shapes and preset else {}
    )
    for name, one in template.model.tensors.items():
        if name in template.placements or not is_packable(name, one.shape) or one.type not in FLOAT_TYPES:
            continue
        if (one.block or 0) >= depth and name in theirs:
            scheme = GGML_TYPES.get(theirs[name], least)
        elif (one.block or 0) >= depth or SPLIT_MLA.search(name):
            scheme = widest
        else:
            continue
        if one.shape[-1] % scheme.block == 0:
            fixed[name] = scheme
    return fixed


def open_float_gguf(path: Path) -> GgufModel:
    gguf = GgufModel.open(path)
    if not (gguf.get("{}.block_count") and gguf.get("tokenizer.ggml.model")):
        raise MixqError(f"{path} holds no language model. Give the model's own GGUF, not an imatrix or a projector.")
    if "token_embd.weight" not in gguf.tensors:
        raise MixqError(f"{path} has no token_embd.weight. Convert the model again.")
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
        if NEVER_PACKED.search(name) or kind not in FLOAT_TYPES or (is_mixed and kind == "F32"):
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
