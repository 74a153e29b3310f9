"""Says from the files alone whether a checkpoint will load. Loaders accept many broken ones without a word."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from hf_mixq.formats.common.checkpoint import Verdict
from hf_mixq.formats.common.expected import Unsupported
from hf_mixq.formats.common.layout import block_lists_of
from hf_mixq.formats.common.mtp import is_mtp
from hf_mixq.formats.common.safetensors_format import SafetensorsFormat
from hf_mixq.hf.sources.origin import text_section
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.quant import (
    FLOAT,
    MIXTRAL_PROJECTIONS,
    Layer,
    Runtime,
    Scheme,
    expert_part,
    head_split_objection,
    portable_name,
)
from hf_mixq.spec import OWN, MixqError, listing
from hf_mixq.spec.names import EXPORT_FORMATS, RUNTIMES, one_of
from hf_mixq.utils import grouped

if TYPE_CHECKING:
    from hf_mixq.formats.common.safetensors_checkpoint import SafetensorsCheckpoint


def verdict_on(
    checkpoint: "SafetensorsCheckpoint", name: str | None = None, tensor_parallel: int | None = None
) -> Verdict:
    """Checks a checkpoint for the runtime `name` and a tensor-parallel size, by default those that it was made for.

    For other tools' checkpoints, the default is the format's first runtime on one device.
    """
    format = checkpoint.format
    model = checkpoint.model
    folder = checkpoint.folder
    name = one_of("runtime", name or format.provenance.get("runtime", format.runtimes[0].name), RUNTIMES)
    ways = format.provenance.get("tensor_parallel", 1) if tensor_parallel is None else tensor_parallel
    if type(ways) is not int or ways < 1:
        raise MixqError(f"tensor_parallel={ways!r} must be a whole number, at least 1.")
    runtime = format.runtime(name)
    if runtime is None:
        readers = listing((reader.name for reader in format.runtimes), 8)
        usual_format = RUNTIMES[name][0]
        way_out = f". `hf-mixq export --format {usual_format}` may convert it" if usual_format in EXPORT_FORMATS else ""
        fault = f"config.json: {name} loads no {format.method} format, which only loads with {readers}{way_out}"
        return Verdict(name, ways, [fault], [])
    try:
        expected = checkpoint.expected
    except Unsupported as error:
        return Verdict(name, ways, [f"config.json: {error}"], [], supported=False)
    faults = [f"config.json: {fault}" for fault in _config_faults(checkpoint, runtime, ways)]
    is_found = (folder / f"{format.stem}.safetensors").exists() or any(folder.glob("*.safetensors.index.json"))
    if not is_found and (format.provenance or not runtime.server) and (name == OWN or not format.has_own_models):
        faults.append(
            f"{format.stem}.safetensors.index.json: it is missing, and Transformers finds no shard without it"
        )
    if f"config.json: {format.unreadable}" not in faults:
        faults += [*format.file_faults(checkpoint.tensors), *_layer_faults(checkpoint, runtime, ways)]
    faults = list(dict.fromkeys(faults))
    if faults and format.has_own_models and not format.provenance:
        return Verdict(name, ways, faults[:5], [], supported=False)
    notes = [] if expected else ["Transformers doesn't know this architecture, so missing tensors were not looked for."]
    if runtime.server and expected and expected.rearranged:
        notes.append(f"But {runtime.server} may expect {min(expected.rearranged)} and its like in their original form.")
    notes += format.notes(model, runtime)
    return Verdict(name, ways, faults, notes, known=expected is not None, server=runtime.server)


def _config_faults(checkpoint: "SafetensorsCheckpoint", runtime: Runtime, ways: int) -> Iterator[str]:
    yield from checkpoint.format.config_faults(runtime)
    objection = runtime.server and head_split_objection(*checkpoint.heads, ways=ways)
    if objection:
        yield objection
    if not checkpoint.model.layers and not checkpoint.format.unreadable:
        yield "it says that the model is quantized, but no tensor is packed"


def _layer_faults(checkpoint: "SafetensorsCheckpoint", runtime: Runtime, ways: int) -> Iterator[str]:
    format = checkpoint.format
    model = checkpoint.model
    expected = checkpoint.expected
    unused = expected.unused if expected else set()
    schemes = model.schemes
    floats = {key: tensor for key, tensor in model.floats.items() if key not in unused}
    if runtime.uniform_experts:
        owners = (*schemes, *(key.rpartition(".")[0] for key in floats))
        kinds = sorted({schemes.get(name, FLOAT) for name in owners if expert_part(name)})
        if len(kinds) > 1 or FLOAT in kinds:
            yield f"experts: {runtime.name} unpacks all of them by one scheme, but they are {listing(kinds)}"
            return
    for name in model.layers:
        yield from (f"{name}: {fault}" for fault in _packed_faults(checkpoint, name, runtime, ways))
    lists = tuple(f"{block_list}." for block_list in block_lists_of(model.layers))
    for key, tensor in floats.items():
        if not key.startswith(lists):
            continue
        name = key.removesuffix(".weight")
        owner = portable_name(expected.loaded(key) if expected else key).rpartition(".")[0]
        if len(tensor.shape) == 3 and owner.endswith(".experts"):
            if not runtime.server and runtime.name != OWN:
                yield f"{name}: fused float experts load as NaN; store each expert's gate_proj, up_proj and down_proj"
        elif key.endswith(".weight") and len(tensor.shape) == 2 and name not in schemes:
            if expected and not expected.layer(name):
                continue  # this matrix is not a linear layer's, so no loader tries to unpack it
            schemes[name] = FLOAT
            if not format.keeps_float(name, runtime) and not name.endswith(".router.layer"):  # loaders never replace it
                yield f"{name}: it is float, but the config doesn't list it with 16 bits, so it would load as garbage"
    if expected:
        yield from expected.faults
    # Only our own checkpoints are held to this, since other tools pack layers that only a server loads.
    if expected and format.provenance:
        depth = text_section(checkpoint.config, CONFIG).get("num_hidden_layers")
        for name in model.layers:
            if f"{name}.weight" in unused and not (format.provenance.get("packs_mtp") and is_mtp(name, depth)):
                yield f"{name}: it is packed, but config.json's model has no such layer"
    if runtime.server:
        yield from _fusion_faults(format, schemes, runtime)
        yield from format.split_faults(model, ways)


def _packed_faults(checkpoint: "SafetensorsCheckpoint", name: str, runtime: Runtime, ways: int) -> Iterator[str]:
    expected = checkpoint.expected
    packed = checkpoint.model.layers[name]
    scheme = packed.scheme
    if scheme.is_float:
        yield "it is packed, but the config makes it float, or leaves it out of block_name_to_quantize"
        return
    if f"{name}.weight" in checkpoint.model.floats:
        yield "a float weight is saved beside the packed one"
    if "codes" in packed.packing.parts and len(getattr(packed.parts.get("codes"), "shape", ())) != 2:
        yield f"its codes are missing, or are not those of {scheme}"
        return
    if "scales" not in packed.parts or len(packed.parts["scales"].shape) != 2 or scheme.group_size < 1:
        yield "its scales are missing, or have no groups"
        return
    known = expected.layer(name) if expected else None
    if known is None:
        layer = Layer.named(name, *packed.size, None)
    else:
        layer = replace(Layer.named(name, known.rows, known.columns, None), special_case=known.special_case)
        if known.role == "embedding" and runtime.embedding_bits:
            layer = replace(layer, role=known.role, float_reason=known.float_reason)
    if objection := runtime.objection(layer, scheme, ways):
        yield objection
        return
    for part, (wanted, dtype) in packed.packing.shapes(scheme, layer.rows, layer.columns).items():
        tensor = packed.parts.get(part)
        # Loaders convert between float types.
        fits = tensor and (tensor.dtype == dtype or (tensor.dtype.is_floating_point and dtype.is_floating_point))
        if not (tensor and fits and tensor.shape == wanted):
            actual = f"{list(tensor.shape)} of {tensor.dtype}" if tensor else "missing"
            yield f"its {part} is {actual}, but {scheme} needs {list(wanted)} of {dtype}"
            return
    if not math.isfinite(packed.parts["scales"].read().sum(dtype=torch.float64)):
        yield "its scales are not finite"
    yield from checkpoint.format.layer_faults(layer, checkpoint.model, runtime)
    if layer.role == "lm_head" and expected and expected.tied:
        yield "the head is packed, but tie_word_embeddings is on"
    if layer.expert and layer.expert.projection in MIXTRAL_PROJECTIONS.values() and not runtime.server:
        yield "Transformers needs experts named gate_proj, up_proj and down_proj, not w1, w3 and w2"


def _fusion_faults(format: SafetensorsFormat, schemes: dict[str, Scheme], runtime: Runtime) -> Iterator[str]:
    for fused, parts in grouped(schemes, runtime.unit_name).items():
        kinds = sorted({schemes[name] for name in parts})
        first = parts[0]
        # When vLLM looks up the parts of a fused layer, it gives the default scheme to any part that the model lacks,
        # such as Gemma 4's v_proj.
        is_short = len(parts) < len(runtime.fused.get(fused.rpartition(".")[2], ()))
        is_looked_up = format.has_entry(fused) or expert_part(first) or is_short or runtime.needs_fused_entries
        if len(kinds) > 1:
            yield f"{fused}: {runtime.server} fuses {listing(parts, 3)}, but they differ: {listing(kinds)}"
        elif len(parts) > 1 and is_looked_up:
            fused = runtime.fused_names(first)[-1 if runtime.needs_fused_entries else 0]
            seen = format.scheme(fused)
            if (seen.bits, max(seen.group_size, 0) or kinds[0].group_size) != (kinds[0].bits, kinds[0].group_size):
                yield f"{fused}: {runtime.server} looks this name up and finds {seen}, but they are {kinds[0]}"
