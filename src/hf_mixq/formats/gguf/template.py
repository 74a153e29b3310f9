"""Finds a float GGUF of the model, and learns from it how each layer will be stored."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hf_mixq.formats.gguf.checkpoint import layout_faults
from hf_mixq.formats.gguf.converter import Converter, convert
from hf_mixq.formats.gguf.damage import unknown_tensor
from hf_mixq.formats.gguf.files import FLOAT_TYPES, LLAMA_CPP, GgufModel
from hf_mixq.formats.gguf.matching import SPLIT_MLA, Match, column_run, match_gguf, require_all_blocks
from hf_mixq.formats.gguf.metadata import mended, without_local_paths
from hf_mixq.formats.gguf.placement import Template
from hf_mixq.formats.gguf.presets import NEVER_PACKED, Shapes, is_packable
from hf_mixq.formats.gguf.rehearsal import rehearse
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Layer, Scheme
from hf_mixq.quant.layer import Storage
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.spec import MixqError, listing, note

# These read token_embd as their head if they have no other. Many checkpoints store a tied head all the same.
_TIE_BY_THEMSELVES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "granite", "granitemoe", "smollm3")
_STAYS = "llama.cpp takes it only as the converter wrote it"
_UNFOLLOWED = "the converter rearranges or changes it in a way that hf-mixq can't follow"


def find_template(model: FloatModel, base: Path | None, rounded: Collection[str], preset: str | None) -> Template:
    """`base` is a float GGUF or a llama.cpp checkout. The `rounded` layers may differ from the former's."""
    origin = model.source.origin
    given = base if base and not base.is_dir() else None
    converter = None if given else Converter(base)
    path = given or model.group.on_main(partial(convert, model, Converter(base)))
    unmended = open_float_gguf(path)
    match = model.group.on_main(lambda: match_gguf(model.runner, unmended))
    _require_same_model(path, unmended, match, model, converter, rounded)

    is_source = given is not None and given.name == origin.name
    gguf = unmended if is_source else mended(unmended, model, model.runner.text_config)
    if fault := next(layout_faults(gguf), None):
        raise MixqError(f"{path} would not load in {LLAMA_CPP}: {fault}. Convert the model again.")
    changed = [key for key, datum in unmended.metadata.items() if gguf.metadata.get(key) != datum]
    if given and changed:
        note(f"{path.name} differs from the model in {listing(changed, 6)}. The saved file has the model's values.")
    # An export's model has been rounded, and a GGUF source has its own tokenizer.
    judge = replace(model, tokenizer=None) if is_source else model
    build = () if given and rounded else model.group.on_main(partial(rehearse, gguf, unmended, judge, converter))

    gguf = without_local_paths(gguf, is_public=bool(origin.repo_id))
    template = template_of(gguf, match, model.structure, set(match.differing) - set(rounded))
    template = replace(template, shapes=Shapes.of_file(unmended), tried_in=build)
    return replace(template, fixed=_fixed_types(template, model.structure.depth, preset))


def _require_same_model(
    path: Path, gguf: GgufModel, match: Match, model: FloatModel, converter: Converter | None, rounded: Collection[str]
) -> None:
    name = model.source.origin.name
    way_out = "Convert this very model, or give a llama.cpp checkout as base_gguf."
    require_all_blocks(match, model.structure, f"{path} is not a GGUF of {name}", way_out)
    if converter:
        if match.absent:
            raise MixqError(
                f"{converter} leaves {listing(match.absent, 3)} of {name} out, so {LLAMA_CPP} would compute another "
                'model. Give a current llama.cpp checkout as base_gguf, or use runtime="vllm" or "transformers".'
            )
        return
    differing = [layer for layer in dict.fromkeys(match.differing + match.foreign) if layer not in rounded]
    if differing:
        raise MixqError(
            f"{path} is a GGUF of another version of {name}: the values of {listing(differing, 3)} differ. {way_out}"
        )
    if match.absent:
        raise MixqError(f"{path} lacks {listing(match.absent, 3)} of {name}. {way_out}")
    if unknown := unknown_tensor(gguf):
        raise MixqError(f"{path} holds {unknown!r:.100}, which {LLAMA_CPP} has no place for. {way_out}")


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


def template_of(gguf: GgufModel, match: Match, structure: ModelStructure, changed: Collection[str] = ()) -> Template:
    """With only those tensors placed that can be packed: all their layers are in the file whole, and in one order.

    The converter has `changed` the values of some layers.
    """
    placements, tensors = dict(match.placements), dict(gguf.tensors)
    embedding, head = (placements.get(f"{name}.weight") for name in ("token_embd", "output"))
    if embedding and head and embedding[0].layers == head[0].layers and structure.tied:
        if gguf.get("general.architecture") in _TIE_BY_THEMSELVES:
            del placements["output.weight"], tensors["output.weight"]
    units = _sharing(Template(gguf, placements))
    rows = _stored_rows(structure, Template(gguf, placements))

    is_mixed = any(tensors[name].type != "F32" for name in placements)
    staying = set()
    for name in placements:
        kind = tensors[name].type  # the converter's choice of F32 beside narrower types has a reason
        if NEVER_PACKED.search(name) or kind not in FLOAT_TYPES or (is_mixed and kind == "F32"):
            staying.add(units[name])
    partial_layers = [
        layer.name for layer in structure.layers if layer.block is not None and 0 < rows[layer.name] < layer.rows
    ]
    unfit = staying | {units[name] for name in (*partial_layers, *changed) if name in units}

    has_split_mla = any(map(SPLIT_MLA.search, tensors))
    unfollowed = set()
    for layer in structure.layers:
        unit = units.get(layer.name)
        is_meant = unit in staying or layer.role == "router" or (has_split_mla and layer.name.endswith("kv_b_proj"))
        if (unit is None or unit in unfit) and not is_meant:
            unfollowed.add(layer.name)
    packed = {name: found for name, found in placements.items() if units[name] not in unfit}
    return Template(replace(gguf, tensors=tensors), packed, unfollowed=unfollowed)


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
            refusal = _UNFOLLOWED if layer.name in template.unfollowed and not layer.float_reason else None
            reason = layer.float_reason or refusal or _STAYS
            return replace(layer, float_reason=reason, refusal=refusal, storage=Storage(layer.module_name, 0))
        run, size = facts[name := layer.name]
        return replace(layer, storage=Storage(units[name], rows[name], run), float_size=size)

    return replace(structure, layers=tuple(map(stored, structure.layers)))
