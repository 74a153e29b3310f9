"""The same values as a GGUF file."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq.formats.gguf.converter import convert
from hf_mixq.api.load import load
from hf_mixq.publish.output import new_checkpoint, require_output
from hf_mixq.publish.provenance import read_summary
from hf_mixq.publish.record import checkpoint_files
from hf_mixq.publish.save import write_gguf
from hf_mixq.quant.layer import Layer
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Scheme
from hf_mixq_spec.errors import MixqError, listing
from hf_mixq.formats.common.checkpoint import REPORTS, Checkpoint
from hf_mixq.formats.gguf.format import GgufFormat, file_name
from hf_mixq.quant.types.bitstream import Packed
from hf_mixq.formats.common.runtimes import LLAMA_CPP, get_runtime
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.formats.gguf.matching import match_gguf
from hf_mixq.hf.model.key_mapping import map_keys
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure, find_structure
from hf_mixq.hf.nn.qlinear import PackedMatrix
from hf_mixq.formats.gguf.template import (
    as_in_template,
    open_float_gguf,
    require_same_model,
    template_of,
    write_float_folder,
)
from hf_mixq.quant.types import GGML_TYPES, Ggml, Integer
from hf_mixq.publish.exported import exported_card
from hf_mixq.publish.card import PICTURE
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.hf.sources.side_files import licence_names
from hf_mixq.utils.cache import cache_root
from hf_mixq.utils.io import scratch_path, write_files
from hf_mixq.utils.shards import LazyTensor

_REMEDY = "Quantize the float model with --runtime llama.cpp, which gives a better file too."


def _holder(scheme: Scheme) -> Ggml | None:
    """The narrowest type with all of the scheme's values. A zero point off the middle takes one more bit."""
    if not isinstance(scheme, Integer) or scheme.group_size % 32:
        return None
    kinds = (GGML_TYPES[name] for name in ("Q4_0", "Q5_0", "Q8_0"))
    return next((kind for kind in kinds if kind.bits >= scheme.bits + (not scheme.sym)), None)


def _blocks(layer: Packed, kind: Ggml) -> Tensor:
    matrix = layer.matrix()
    scales, zeros = (param.repeat_interleave(matrix.scheme.group_size // kind.block, 1) for param in matrix.params)
    codes = matrix.codes.unflatten(1, (-1, kind.block)) + (kind.zero - zeros.short())[..., None]
    return Packed.of(QTensor(kind, codes.flatten(1).to(torch.uint8), (scales,))).codes


@torch.no_grad()
def export_gguf(source: Path, output: Path, overwrite: bool, base_gguf: Path | None) -> dict[str, Any]:
    checkpoint = Checkpoint.open(source)
    require_output(output, [source], overwrite)
    if cause := checkpoint.quantization.unreadable:
        raise MixqError(f"{source} can't be exported: {cause}.")
    if odd := [f"{name} ({one})" for name in checkpoint.packed if not _holder(one := checkpoint.scheme(name))]:
        raise MixqError(f"No GGUF type holds the values of {listing(odd, 3)}. {_REMEDY}")
    gguf = open_float_gguf(base_gguf) if base_gguf and not base_gguf.is_dir() else None
    if (summary := read_summary(source)) and summary.get("changed_vectors") and gguf:
        raise MixqError(
            f'{source} was made with effort="best", which changes norms, so no float GGUF has them. Give a llama.cpp '
            "checkout as --base-gguf, or quantize the float model with --runtime llama.cpp."
        )
    model, name = load(source, dtype="auto"), str(summary["base_model"]) if summary else source.resolve().name
    modules = ((key, one) for key, one in model.named_modules() if isinstance(one, PackedMatrix))
    layers = {key: Packed(one.parts(), one.scheme, one.packing) for key, one in modules}
    unloaded = map_keys(model, checkpoint.tensors).unloaded
    model.dequantize()  # only to find each row's place in the GGUF; the codes above are what is written
    runner, side_files = Runner(model, find_structure(model), ActivationCache()), Origin.of(source).side_files

    with scratch_path(cache_root(None), output) as scratch:
        if not (is_given := gguf is not None):
            folder_of = partial(write_float_folder, model, unloaded, side_files)
            facts: dict[str, Any] = {"dtype": model.dtype, "nbytes": 2 * model.get_memory_footprint()}
            gguf = open_float_gguf(convert(base_gguf, folder_of, name=name, identity=None, cache=scratch, **facts))
        assert gguf is not None
        match = match_gguf(runner, gguf)
        differing = [key for key in match.differing if key not in layers] + match.foreign
        require_same_model(match, runner.structure, gguf.files[0], name, differing * is_given)
        template = template_of(gguf, match, runner.structure)
        kinds = _types(as_in_template(runner.structure, template), layers)
        packed = {layer.name: (layer.name, kind) for layer, kind in kinds.items()}
        format = GgufFormat.of(template, packed, file_name(name, kinds.items()))
        tensors = {
            f"{key}.blocks": LazyTensor(0, partial(_blocks, layers[key], kind)) for key, (_, kind) in packed.items()
        }
        widened = sum(kind.bits > layers[layer.name].scheme.bits for layer, kind in kinds.items())
        record = checkpoint_files(source)
        kept = (name for name in (*licence_names(side_files), *REPORTS, PICTURE) if name in record.files)
        files = {name: (source / name).read_bytes() for name in kept}
        size, weights = format.weight_bytes(tensors), format.weight_count
        files |= exported_card(source, format, [LLAMA_CPP], widened, size, [], weights)
        with new_checkpoint(output, overwrite, record) as draft:
            write_files(draft, files | write_gguf(format, tensors, draft, format.shard_bytes, files))
            return {"widened_layers": widened, "file_bytes": sum(one.stat().st_size for one in draft.glob("*.gguf"))}


def _types(structure: ModelStructure, packed: Mapping[str, Packed]) -> dict[Layer, Ggml]:
    """Layers that share a tensor take the widest of their types."""
    units = defaultdict(list)
    kinds: dict[Layer, Ggml] = {}
    for layer in structure.layers:
        units[layer.stored_with].append(layer)
    for layers in units.values():
        own = [kind for layer in layers if layer.name in packed and (kind := _holder(packed[layer.name].scheme))]
        if own and len(own) < len(layers):
            raise MixqError(f"{layers[0].name} shares a GGUF tensor with float and packed layers. {_REMEDY}")
        kinds |= dict.fromkeys(layers, max(own)) if own else {}
    runtime = get_runtime(LLAMA_CPP)
    if odd := [f"{layer.name} ({why})" for layer, kind in kinds.items() if (why := runtime.objection(layer, kind))]:
        raise MixqError(f"These layers don't fit a GGUF file: {listing(odd, 3)}. {_REMEDY}")
    return kinds
