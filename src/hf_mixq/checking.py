"""Says from the files alone whether a checkpoint will load. Loaders accept many broken ones without a word."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hf_mixq.allocation.runtimes import Runtime, fused_name, get_runtime, head_split_objection
from hf_mixq.errors import MixqError, listing
from hf_mixq.formats.checkpoints import Checkpoint
from hf_mixq.formats.configs import GPTQ, NATIVE
from hf_mixq.formats.packing import part_shapes, unpack_bits
from hf_mixq.layers import EXPERT, MIXTRAL_PROJECTIONS, Layer, portable_name, role_of
from hf_mixq.model.expected import Expected, expect
from hf_mixq.schemes import FLOAT, Scheme


@dataclass(frozen=True)
class Verdict:
    runtime: str
    tensor_parallel: int
    faults: list[str]  # each as "layer: why"
    notes: list[str]


def check(folder: Path, runtime_name: str | None = None, tensor_parallel: int | None = None) -> Verdict:
    """Without a runtime or a split, those that the checkpoint was made for; for other tools' checkpoints, vLLM."""
    checkpoint = Checkpoint.open(folder)
    stored = checkpoint.quantization
    runtime = get_runtime(runtime_name or stored.provenance.get("runtime", "vllm"))
    ways = stored.provenance.get("tensor_parallel", 1) if tensor_parallel is None else tensor_parallel
    if type(ways) is not int or ways < 1:
        raise MixqError(f"tensor_parallel={ways!r} must be a whole number, at least 1.")
    expected = expect(folder, checkpoint.tensors)
    notes = [] if expected else ["Transformers doesn't know this architecture, so missing tensors were not looked for."]
    if stored.method == GPTQ and stored.fields.get("dynamic"):
        notes.append(
            "In Transformers, load it with quantization_config=AutoRoundConfig(): the GPTQ loader ignores `dynamic`."
        )
    faults = list(_config_faults(checkpoint, runtime, ways))
    if stored.method == GPTQ or not stored.unreadable:
        faults += _layer_faults(checkpoint, runtime, ways, expected)
    return Verdict(runtime.name, ways, list(dict.fromkeys(faults)), notes)


def require_loadable(folder: Path) -> None:
    verdict = check(folder, Checkpoint.open(folder).quantization.provenance.get("runtime", "transformers"))
    if verdict.faults:
        raise MixqError(f"The checkpoint would not load in {verdict.runtime}: {listing(verdict.faults, 3)}.")


def _config_faults(checkpoint: Checkpoint, runtime: Runtime, ways: int) -> Iterator[str]:
    stored = checkpoint.quantization
    if stored.unreadable and not (stored.method == GPTQ and runtime.is_vllm):
        yield f"config.json: {stored.unreadable}"
    if stored.method == NATIVE and not runtime.is_native:
        yield "config.json: this is the native format, which only loads with hf-mixq"
    if stored.method == GPTQ:
        yield from (
            f"config.json: the GPTQ format needs `{key}`" for key in ("sym", "desc_act") if key not in stored.fields
        )
    elif runtime.is_vllm and not stored.zero_offset:
        yield f'config.json: vLLM needs packing_format "auto_round:auto_gptq", not {stored.packing!r}'
    yield from (
        f"{name}: its extra_config entry has no bits" for name, entry in stored.extra.items() if "bits" not in entry
    )
    text = checkpoint.config.get("text_config") or checkpoint.config
    heads = text.get("num_attention_heads", text.get("n_head")), text.get("num_key_value_heads")
    if runtime.is_vllm and (objection := head_split_objection(*heads, ways=ways)):
        yield f"config.json: {objection}"
    if not checkpoint.packed:
        yield "config.json: it says that the model is quantized, but no tensor is packed"


def _layer_faults(checkpoint: Checkpoint, runtime: Runtime, ways: int, expected: Expected | None) -> Iterator[str]:
    stored, unused = checkpoint.quantization, expected.unused if expected else set()
    schemes = {name: checkpoint.scheme(name) for name in checkpoint.packed}
    for name, scheme in schemes.items():
        yield from (f"{name}: {fault}" for fault in _packed_faults(checkpoint, name, scheme, runtime, ways, expected))

    stacks = tuple({name[: name.index(f".{part}.") + 1] for name in schemes if (part := _block_number(name))})
    listed = {portable_name(name) for name in stored.extra if stored.scheme(name).is_float}
    for key, tensor in checkpoint.tensors.items():
        name = key.removesuffix(".weight")
        if key in unused or not key.startswith(stacks):
            continue
        if len(tensor.shape) == 3 and portable_name(expected.loaded(key) if expected else key).rpartition(".")[
            0
        ].endswith(".experts"):
            yield f"{name}: fused float experts load as NaN; store each expert's gate_proj, up_proj and down_proj"
        elif key.endswith(".weight") and len(tensor.shape) == 2 and name not in schemes:
            if expected and portable_name(name) not in expected.shapes:
                continue  # no linear layer, so no loader tries to unpack it
            schemes[name] = FLOAT
            if not (
                stored.scheme(name).is_float
                or portable_name(name) in listed
                or _is_fine_unlisted(checkpoint, name, runtime)
            ):
                yield f"{name}: it is float, but the config doesn't list it with 16 bits, so it would load as garbage"
    if expected:
        yield from (f"{name}: it is missing from the weight files" for name in expected.missing)
    if runtime.is_vllm:
        yield from _fusion_faults(checkpoint, schemes)


def _block_number(name: str) -> str | None:
    return next((part for part in name.split(".")[1:-1] if part.isdecimal()), None)


def _is_fine_unlisted(checkpoint: Checkpoint, name: str, runtime: Runtime) -> bool:
    """Granite's router is never replaced, and vLLM's GPTQ loader sees for itself which layers are float."""
    return name.endswith(".router.layer") or (
        checkpoint.quantization.method == GPTQ and runtime.is_vllm and role_of(name) == "router"
    )


def _packed_faults(
    checkpoint: Checkpoint, name: str, scheme: Scheme, runtime: Runtime, ways: int, expected: Expected | None
) -> Iterator[str]:
    tensors, stored = checkpoint.tensors, checkpoint.quantization
    if scheme.is_float:
        yield "it is packed, but the config makes it float, or leaves it out of block_name_to_quantize"
        return
    if f"{name}.weight" in tensors:
        yield "a float weight is saved beside the packed one"
    scales = tensors.get(f"{name}.scales")
    if scales is None or len(scales.shape) != 2 or scheme.group_size < 1:
        yield "its scales are missing"
        return
    shape = (scales.shape[1], scales.shape[0] * scheme.group_size)
    shape = expected.shapes.get(portable_name(name), shape) if expected else shape
    layer = Layer(name, *shape, role_of(name), None)
    if objection := runtime.objection(layer, scheme, ways):
        yield objection
        return
    for part, (wanted, dtype) in part_shapes(scheme, *shape).items():
        found = tensors.get(f"{name}.{part}")
        if found is None or found.shape != wanted or (found.dtype != dtype and not dtype.is_floating_point):
            yield f"its {part} is {list(found.shape) if found else 'missing'}, but {scheme} needs {list(wanted)} of {dtype}"
            return
    if not scales.read().isfinite().all():
        yield "its scales are not finite"
    if stored.method == GPTQ and runtime.is_vllm and scheme.bits not in (4, 8):
        yield "vLLM runs the GPTQ format at 4 and 8 bits only"
    if layer.role == "lm_head" and expected and expected.tied:
        yield "the head is packed, but tie_word_embeddings is on"
    if not scheme.sym and stored.zero_offset and stored.method != GPTQ:
        yield 'asymmetric layers need packing_format "auto_round"'
    if scheme.sym and not scheme.is_ternary:
        zeros = unpack_bits(tensors[f"{name}.qzeros"].read().T, scheme.bits)[: layer.rows].int() + stored.zero_offset
        if (zeros != 2 ** (scheme.bits - 1)).any():
            yield f"it is symmetric, but its qzeros don't all hold {2 ** (scheme.bits - 1) - stored.zero_offset}"
    if f"{name}.g_idx" in tensors and not stored.fields.get("desc_act"):
        groups = tensors[f"{name}.g_idx"].read()
        if (groups[1:] < groups[:-1]).any():
            yield "its g_idx reorders the groups, which loaders ignore without desc_act"
    if (expert := EXPERT.match(name)) and expert["projection"] in MIXTRAL_PROJECTIONS.values() and not runtime.is_vllm:
        yield "Transformers needs experts named gate_proj, up_proj and down_proj, not w1, w3 and w2"


def _fusion_faults(checkpoint: Checkpoint, schemes: dict[str, Scheme]) -> Iterator[str]:
    members: dict[str, dict[str, Scheme]] = defaultdict(dict)
    for name, scheme in schemes.items():
        members[fused_name(name)][name] = scheme
    stored = checkpoint.quantization
    for fused, parts in members.items():
        kinds, first = sorted(set(parts.values())), next(iter(parts))
        if len(kinds) > 1:
            yield f"{fused}: vLLM fuses {listing(parts, 3)}, but they differ: {listing(kinds)}"
        elif len(parts) > 1 and (stored.method == GPTQ or EXPERT.match(first)):
            seen = stored.scheme(fused)
            if (seen.bits, max(seen.group_size, 0) or kinds[0].group_size) != (kinds[0].bits, kinds[0].group_size):
                yield f"{fused}: vLLM looks its layers up by this name and finds {seen}, but they are {kinds[0]}"
