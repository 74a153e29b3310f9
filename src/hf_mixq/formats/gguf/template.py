"""Finds a float GGUF of the model, and learns from it how each layer will be stored."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from hf_mixq.formats.gguf.converter import Converter, convert
from hf_mixq.formats.gguf.damage import layout_faults, unknown_tensor
from hf_mixq.formats.gguf.files import FLOAT_TYPES, LLAMA_CPP, GgufModel
from hf_mixq.formats.gguf.fp4 import without_unfit_tensors
from hf_mixq.formats.gguf.matching import SPLIT_MLA, Match, match_gguf
from hf_mixq.formats.gguf.metadata import mended, without_local_paths
from hf_mixq.formats.gguf.placement import Placements, Template
from hf_mixq.formats.gguf.presets import NEVER_PACKED, Shapes
from hf_mixq.formats.gguf.rehearsal import rehearse
from hf_mixq.formats.gguf.tables import TABLE, has_table
from hf_mixq.formats.gguf.thin import Thinned
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Layer, Scheme
from hf_mixq.quant.layer import Storage
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.spec import MixqError, listing, note

# For these architectures, llama.cpp uses token_embd as the head if the file has no head of its own. Many checkpoints
# store a tied head all the same.
_TIE_BY_THEMSELVES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "granite", "granitemoe", "smollm3")
_HEAD = "output.weight"
_STAYS = "llama.cpp takes it only as the converter wrote it"
_UNFOLLOWED = "the converter rearranges or changes it in a way that hf-mixq can't follow"


def find_template(model: FloatModel, base: Path | None, rounded: Collection[str]) -> Template:
    """Makes or opens a float GGUF of the model, checks it, and returns it as a template.

    `base` is a float GGUF or a llama.cpp checkout. `rounded` names the layers that are quantized already, whose values
    may therefore differ from the GGUF's.
    """
    origin = model.source.origin
    given = base if base and not base.is_dir() else None
    converter = None if given else Converter(base)
    path = given or model.group.on_main(partial(convert, model, Converter(base)))
    unmended, thinned, match = _matched(path, model)
    if match.needed:
        path = model.group.on_main(partial(convert, model, Converter(base), needed=match.needed))
        unmended, thinned, match = _matched(path, model)
    if match.needed:
        raise MixqError(f"{path} lacks {listing(match.needed, 3)}. Give a whole float GGUF as base_gguf.")
    unmended = thinned.filled(unmended, match.placements, model.runner)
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
    placements = dict(match.placements)
    if model.structure.tied and _repeats_embedding(gguf, placements):
        del placements[_HEAD]
        gguf = replace(gguf, tensors={name: tensor for name, tensor in gguf.tensors.items() if name != _HEAD})
    packed, structure = _as_stored(model.structure, gguf, placements, set(match.differing) - set(rounded))
    structure = without_unfit_tensors(structure, model.runner.text_config.model_type, gguf, packed)
    return Template(gguf, packed, structure, {}, Shapes.of_file(unmended), build, thinned.omitted)


def _matched(path: Path, model: FloatModel) -> tuple[GgufModel, Thinned, Match]:
    gguf, thinned = Thinned.of(open_float_gguf(path))
    return gguf, thinned, model.group.on_main(partial(match_gguf, model.runner, gguf, thinned))


def _repeats_embedding(gguf: GgufModel, placements: Placements) -> bool:
    """Tells whether the file's head is a copy of its embedding, which llama.cpp can do without."""
    embedding = placements.get("token_embd.weight")
    head = placements.get(_HEAD)
    is_copy = embedding and head and embedding[0].layers.keys() == head[0].layers.keys()
    return bool(is_copy) and gguf.architecture in _TIE_BY_THEMSELVES


def _require_same_model(
    path: Path, gguf: GgufModel, match: Match, model: FloatModel, converter: Converter | None, rounded: Collection[str]
) -> None:
    name = model.source.origin.name
    way_out = "Convert this very model, or give a llama.cpp checkout as base_gguf."
    match.require_all_blocks(f"{path} is not a GGUF of {name}", way_out)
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


def with_fixed_types(template: Template, model: nn.Module, preset: str | None) -> Template:
    """Chooses types for MLA's split `kv_b_proj`, MTP blocks and a table of n-grams, which saving rounds to nearest.

    At 8 bits, `kv_b_proj` costs no KL. Transformers never runs an MTP block, and its errors only change how often a
    draft is accepted, so in a preset it gets llama-quantize's types. So does the table.
    """
    fixed: dict[str, Scheme] = {}
    for matrix, kind in zip(template.shapes.matrices, template.shapes.types(preset or "Q8_0"), strict=True):
        tensor = template.model.tensors.get(matrix.name)
        # F16 means that no packed type fits its rows.
        if tensor is None or tensor.type not in FLOAT_TYPES or kind == "F16":
            continue
        is_table = tensor.name == TABLE and has_table(template.structure, model, template.model)
        if is_table or tensor.is_mtp(template.structure.depth):
            fixed[tensor.name] = GGML_TYPES[kind]
        elif SPLIT_MLA.search(tensor.name):
            fixed[tensor.name] = GGML_TYPES["Q8_0"]
    return replace(template, fixed=fixed)


def open_float_gguf(path: Path) -> GgufModel:
    gguf = GgufModel.open(path)
    if not (gguf.get("{}.block_count") and gguf.get("tokenizer.ggml.model")):
        raise MixqError(f"{path} holds no language model. Give the model's own GGUF, not an imatrix or a projector.")
    if "token_embd.weight" not in gguf.tensors:
        raise MixqError(f"{path} has no token_embd.weight. Convert the model again.")
    for name, tensor in gguf.tensors.items():
        if tensor.is_quantized:
            raise MixqError(f"{path} is quantized already: {name} is {tensor.type}. Give a BF16, F16 or F32 file.")
    return gguf


def _storages(placements: Placements) -> dict[str, Storage]:
    """Returns how the file stores each placed layer.

    Layers that share a tensor must share a type, and a layer may be in several tensors. So they are grouped into units
    by union-find, and each unit is named after one of its tensors.
    """
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while leaders.setdefault(name, name) != name:
            name = leaders[name]
        return name

    rows: Counter[str] = Counter()
    runs = {}
    for tensor, matrices in placements.items():
        for placement in matrices:
            rows.update(placement.layers)
            for layer in placement.layers:
                leaders[leader(layer)] = tensor
                runs[layer] = placement.column_run
    return {layer: Storage(leader(layer), rows[layer], runs[layer]) for layer in rows}


def _as_stored(
    structure: ModelStructure, gguf: GgufModel, placements: Placements, changed: Collection[str]
) -> tuple[Placements, ModelStructure]:
    """Returns the placements of the tensors that can be packed, and a structure that says how each layer is stored.

    A tensor can be packed only if the file holds each of its layers whole. `changed` names the layers whose values the
    converter has changed, and their tensors stay float.
    """
    storages = _storages(placements)
    units = {name: storages[min(matrices[0].layers)].unit for name, matrices in placements.items()}
    # If the converter kept a tensor in F32 while it made others narrower, it had a reason, so the tensor stays F32.
    is_narrow = any(gguf.tensors[name].type != "F32" for name in placements)
    usual_types = ("F16", "BF16") if is_narrow else ("F32",)
    staying = {
        unit for name, unit in units.items() if NEVER_PACKED.search(name) or gguf.tensors[name].type not in usual_types
    }
    unfit = set(staying)
    for layer in structure.layers:
        storage = storages.get(layer.name)
        if storage and (layer.name in changed or (layer.block is not None and storage.rows < layer.rows)):
            unfit.add(storage.unit)
    has_split_mla = any(map(SPLIT_MLA.search, gguf.tensors))

    def stored(layer: Layer) -> Layer:
        storage = storages.get(layer.name)
        if storage and storage.unit not in unfit:
            return replace(layer, storage=storage, float_size=2 if is_narrow else 4)
        is_meant_to_stay = (
            layer.float_reason
            or layer.role == "router"
            or (storage and storage.unit in staying)
            or (has_split_mla and layer.name.endswith("kv_b_proj"))
        )
        refusal = None if is_meant_to_stay else _UNFOLLOWED
        reason = layer.float_reason or refusal or _STAYS
        # It gets no rows, since the template's `other_bytes` counts its tensor.
        return replace(layer, float_reason=reason, refusal=refusal, storage=Storage(layer.module_name, 0))

    packed = {name: matrices for name, matrices in placements.items() if units[name] not in unfit}
    return packed, structure.map(stored)
