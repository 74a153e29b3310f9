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

# For these architectures, llama.cpp uses token_embd as the head if the file has no head of its own. Many checkpoints
# store a tied head all the same.
_TIE_BY_THEMSELVES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "granite", "granitemoe", "smollm3")
_STAYS = "llama.cpp takes it only as the converter wrote it"
_UNFOLLOWED = "the converter rearranges or changes it in a way that hf-mixq can't follow"


def find_template(model: FloatModel, base: Path | None, rounded: Collection[str], preset: str | None) -> Template:
    """Makes or opens a float GGUF of the model, checks it, and returns it as a template.

    `base` is a float GGUF or a llama.cpp checkout. `rounded` names the layers that are quantized already, whose values
    may therefore differ from the GGUF's.
    """
    origin = model.source.origin
    given = base if base and not base.is_dir() else None
    converter = None if given else Converter(base)
    path = given or model.group.on_main(partial(convert, model, Converter(base)))
    unmended = open_float_gguf(path)
    match = model.group.on_main(lambda: match_gguf(model.runner, unmended))
    _require_same_model(path, unmended, match, model, converter, rounded)

    is_source = given is not None and given.name == origin.name
    gguf = unmended if is_source else mended(unmended, model, model.runner.text_config)
    fault = next(layout_faults(gguf), None)
    if fault:
        raise MixqError(f"{path} would not load in {LLAMA_CPP}: {fault}. Convert the model again.")
    changed = [key for key, datum in unmended.metadata.items() if gguf.metadata.get(key) != datum]
    if given and changed:
        note(f"{path.name} differs from the model in {listing(changed, 6)}. The saved file has the model's values.")
    # If the GGUF is the run's source, its own tokenizer is the true one, so the rehearsal doesn't compare tokens.
    reference = replace(model, tokenizer=None) if is_source else model
    # In an export the model is quantized already, so a rehearsal can't compare it with the user's float GGUF.
    build = () if given and rounded else model.group.on_main(partial(rehearse, gguf, unmended, reference, converter))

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
    """Chooses types for MLA's split `kv_b_proj` and for MTP blocks, which are rounded to nearest as they are saved.

    At 8 bits, `kv_b_proj` costs no KL. Transformers never runs an MTP block, and its errors only change how often a
    draft is accepted, so in a preset it gets llama-quantize's types.
    """
    fixed: dict[str, Scheme] = {}
    shapes = template.shapes
    preset_types = {}
    if shapes and preset:
        preset_types = dict(zip((matrix.name for matrix in shapes.matrices), shapes.types(preset), strict=True))
    for name, tensor in template.model.tensors.items():
        if name in template.placements or not is_packable(name, tensor.shape) or tensor.type not in FLOAT_TYPES:
            continue
        is_mtp = (tensor.block or 0) >= depth
        if is_mtp and name in preset_types:
            scheme = GGML_TYPES.get(preset_types[name], GGML_TYPES["Q2_K"])
        elif is_mtp or SPLIT_MLA.search(name):
            scheme = GGML_TYPES["Q8_0"]
        else:
            continue
        if tensor.shape[-1] % scheme.block == 0:
            fixed[name] = scheme
    return fixed


def open_float_gguf(path: Path) -> GgufModel:
    gguf = GgufModel.open(path)
    if not (gguf.get("{}.block_count") and gguf.get("tokenizer.ggml.model")):
        raise MixqError(f"{path} holds no language model. Give the model's own GGUF, not an imatrix or a projector.")
    if "token_embd.weight" not in gguf.tensors:
        raise MixqError(f"{path} has no token_embd.weight. Convert the model again.")
    # The converter itself writes GPT-OSS's experts as MXFP4, which is how they were released.
    packed = [tensor for tensor in gguf.tensors.values() if tensor.type not in (*FLOAT_TYPES, "MXFP4", "I32")]
    if packed:
        raise MixqError(
            f"{path} is quantized already: {packed[0].name} is {packed[0].type}. Give a BF16, F16 or F32 file."
        )
    return gguf


def _sharing(template: Template) -> dict[str, str]:
    """Groups each tensor with the layers in it, by union-find. Maps each layer and tensor to its group's name."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while leaders.setdefault(name, name) != name:
            name = leaders[name]
        return name

    for tensor in template.placements:
        for layer in template.layers_of(tensor):
            leaders[leader(layer)] = leader(tensor)
    return {name: leader(name) for name in leaders}


def template_of(gguf: GgufModel, match: Match, structure: ModelStructure, changed: Collection[str] = ()) -> Template:
    """Returns a template whose `placements` list only the tensors that can be packed.

    A tensor can be packed only if the file holds each of its layers whole, and in one order. `changed` names the layers
    whose values the converter has changed, and their tensors stay float.
    """
    placements = dict(match.placements)
    tensors = dict(gguf.tensors)
    embedding, head = (placements.get(f"{name}.weight") for name in ("token_embd", "output"))
    if embedding and head and embedding[0].layers == head[0].layers and structure.tied:
        if gguf.get("general.architecture") in _TIE_BY_THEMSELVES:
            del placements["output.weight"], tensors["output.weight"]
    units = _sharing(Template(gguf, placements))
    rows = _stored_rows(structure, Template(gguf, placements))

    is_mixed = any(tensors[name].type != "F32" for name in placements)
    staying = set()
    for name in placements:
        # If the converter kept a tensor in F32 while it made others narrower, it had a reason, so the tensor stays F32.
        kind = tensors[name].type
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
        is_meant_to_stay = (
            unit in staying or layer.role == "router" or (has_split_mla and layer.name.endswith("kv_b_proj"))
        )
        if (unit is None or unit in unfit) and not is_meant_to_stay:
            unfollowed.add(layer.name)
    packed = {name: matrices for name, matrices in placements.items() if units[name] not in unfit}
    return Template(replace(gguf, tensors=tensors), packed, unfollowed=unfollowed)


def _stored_rows(structure: ModelStructure, template: Template) -> Counter[str]:
    sizes = {layer.name: layer.rows for layer in structure.layers}
    stored: Counter[str] = Counter()
    for placements in template.placements.values():
        for placement in placements:
            if placement.rows is None:
                stored.update({name: sizes[name] for name in placement.layers})
            else:
                ends = torch.tensor([sizes[name] for name in placement.layers]).cumsum(0)
                counts = torch.bucketize(placement.rows, ends, right=True).bincount(minlength=len(ends))
                stored.update(dict(zip(placement.layers, counts.tolist(), strict=True)))
    return stored


def as_in_template(structure: ModelStructure, template: Template) -> ModelStructure:
    units = _sharing(template)
    rows = _stored_rows(structure, template)
    facts = {
        layer: (column_run(placement.columns), FLOAT_TYPES[template.model.tensors[name].type].itemsize)
        for name, placements in template.placements.items()
        for placement in placements
        for layer in placement.layers
    }

    def stored(layer: Layer) -> Layer:
        if layer.name not in units:  # it stays float, and the template's `other_bytes` counts it
            refusal = _UNFOLLOWED if layer.name in template.unfollowed and not layer.float_reason else None
            reason = layer.float_reason or refusal or _STAYS
            return replace(layer, float_reason=reason, refusal=refusal, storage=Storage(layer.module_name, 0))
        run, size = facts[layer.name]
        return replace(layer, storage=Storage(units[layer.name], rows[layer.name], run), float_size=size)

    return replace(structure, layers=tuple(map(stored, structure.layers)))
