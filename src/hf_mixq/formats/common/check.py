"""Says from the files alone whether a checkpoint will load. Loaders accept many broken ones without a word."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from hf_mixq.stages.allocation.splits import USUAL_SIZES
from hf_mixq.formats.common.expected import Expected, Unsupported, expect
from hf_mixq.quant.layer import MIXTRAL_PROJECTIONS, Layer, expert_part, portable_name, role_of
from hf_mixq.quant.scheme import FLOAT, WORD, Scheme
from hf_mixq_spec.errors import MixqError, listing
from hf_mixq.formats.common.format import Format, text_section
from hf_mixq.formats.common.checkpoint import CONFIG, Checkpoint
from hf_mixq.formats.auto_round.gptq import GptqFormat
from hf_mixq.formats.native import NativeFormat
from hf_mixq.quant.types.bitstream import BitPacking
from hf_mixq.formats.common.runtimes import (
    LLAMA_CPP,
    MLX,
    Runtime,
    get_runtime,
    head_split_objection,
    marlin_runs_experts,
    reading,
)
from hf_mixq.utils.io import to_json
from hf_mixq.utils.shards import StoredTensor

# Only Transformers reads that key. It looks for the file, and quotes the name in its error.
_NO_SUCH_FILE = "Stock-Transformers-cannot-run-this-checkpoint--see-its-README-or-use-hf_mixq.load.safetensors"


@dataclass(frozen=True)
class Verdict:
    runtime: str
    tensor_parallel: int
    faults: list[str]  # each as "layer: why"
    notes: list[str]
    supported: bool = True
    known: bool = True  # to Transformers, without code of its own
    ran: tuple[str, ...] = ()  # the loaders that opened it and gave logits
    wrong_splits: tuple[int, ...] = ()  # tensor-parallel sizes that the heads allow, and the groups don't


def check(folder: Path, runtime_name: str | None = None, tensor_parallel: int | None = None) -> Verdict:
    """Without a runtime or a split, those that the checkpoint was made for; for other tools' checkpoints, vLLM."""
    checkpoint = Checkpoint.open(folder)
    stored = checkpoint.quantization
    runtime = reading(
        get_runtime(runtime_name or stored.provenance.get("runtime", stored.default_runtime)), stored.name
    )
    ways = stored.provenance.get("tensor_parallel", 1) if tensor_parallel is None else tensor_parallel
    if type(ways) is not int or ways < 1:
        raise MixqError(f"tensor_parallel={ways!r} must be a whole number, at least 1.")
    if (stored.is_translated or runtime.name in (LLAMA_CPP, MLX)) and stored.name not in runtime.formats:
        way_out = f". `hf-mixq export --format {runtime.formats[0]}` may convert it" * (
            runtime.name in (LLAMA_CPP, MLX)
        )
        return Verdict(
            runtime.name, ways, [f"config.json: {runtime.name} loads no {stored.method} format{way_out}"], []
        )
    try:
        expected = expect(folder, checkpoint)
    except Unsupported as error:
        return Verdict(runtime.name, ways, [f"config.json: {error}"], [], supported=False)
    notes = [] if expected else ["Transformers doesn't know this architecture, so missing tensors were not looked for."]
    faults = list(_config_faults(checkpoint, runtime, ways))
    is_found = (folder / f"{stored.stem}.safetensors").exists() or any(folder.glob("*.safetensors.index.json"))
    if not is_found and (stored.provenance or not runtime.server) and runtime.name != MLX:
        faults.append(
            f"{stored.stem}.safetensors.index.json: it is missing, and Transformers finds no shard without it"
        )
    if isinstance(stored, GptqFormat) or not stored.unreadable:
        faults += stored.file_faults(checkpoint.stored)
        faults += _layer_faults(checkpoint, runtime, ways, expected)
    if runtime.server and expected and expected.rearranged:
        notes.append(f"But {runtime.server} may expect {min(expected.rearranged)} and its like in their original form.")
    if isinstance(stored, GptqFormat) and stored.fields.get("dynamic"):
        notes.append(
            "In Transformers, load it with quantization_config=AutoRoundConfig(): the GPTQ loader ignores `dynamic`."
        )
        if runtime.server and _dynamic_experts(checkpoint):
            notes.append("It will not load on ROCm, where vLLM ignores `dynamic` for experts.")
    if faults and stored.name == MLX and not stored.provenance:
        # mlx-lm has modes that we don't read, and its conversion rearranges some architectures.
        return Verdict(runtime.name, ways, list(dict.fromkeys(faults))[: 1 if stored.unreadable else 5], [], False)
    return Verdict(runtime.name, ways, list(dict.fromkeys(faults)), notes, known=expected is not None)


def split_faults(folder: Path, runtime_name: str) -> dict[int, str]:
    """For each usual tensor-parallel size that the attention heads allow, the first layer that doesn't, if any."""
    checkpoint = Checkpoint.open(folder)
    runtime, faults = reading(get_runtime(runtime_name), checkpoint.quantization.name), {}
    matrices = {}
    for name in checkpoint.packed:
        (groups, rows), scheme = checkpoint.tensors[f"{name}.scales"].shape, checkpoint.scheme(name)
        layer = Layer.named(name, rows, groups * scheme.group_size, None)
        matrices[name.rpartition(".")[2], layer.role, rows, groups, scheme] = layer, scheme
    for ways in (ways for ways in USUAL_SIZES if not head_split_objection(*_heads(checkpoint), ways=ways)):
        whole = (pair for pair in matrices.values() if not runtime.objection(*pair))
        found = (f"{layer.name}: {why}" for layer, scheme in whole if (why := runtime.objection(layer, scheme, ways)))
        faults[ways] = next(found, None) or next(_dynamic_expert_faults(checkpoint, ways), "")
    return faults


def safe_splits(folder: Path) -> list[int]:
    return [ways for ways, fault in split_faults(folder, "vllm").items() if not fault]


def _heads(checkpoint: Checkpoint) -> list[int | None]:
    text = text_section(checkpoint.config, CONFIG)
    counts = text.get("num_attention_heads", text.get("n_head")), text.get("num_key_value_heads")
    return [count if isinstance(count, int) else None for count in counts]  # some models have a list, one a block


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    """Stock Transformers runs some checkpoints on wrong weights without a word. Their config makes that load fail."""
    (folder / CONFIG).write_text(to_json(config), "utf-8")
    if Checkpoint.open(folder).quantization.is_translated and check(folder, "transformers", 1).faults:
        (folder / CONFIG).write_text(to_json({**config, "transformers_weights": _NO_SUCH_FILE}), "utf-8")


def require_loadable(folder: Path) -> None:
    stored = Checkpoint.open(folder).quantization
    verdict = check(folder, stored.provenance.get("runtime", None if stored.is_translated else "transformers"))
    if verdict.faults:
        raise MixqError(f"The checkpoint would not load in {verdict.runtime}: {listing(verdict.faults, 3)}.")


def _config_faults(checkpoint: Checkpoint, runtime: Runtime, ways: int) -> Iterator[str]:
    stored = checkpoint.quantization
    if not stored.unreadable:
        _ = stored.default  # loaders read it even if every layer has its own entry
    yield from (f"config.json: {fault}" for fault in stored.config_faults(runtime))
    yield from (
        f"{name}: its extra_config entry has no bits" for name, entry in stored.extra.items() if "bits" not in entry
    )
    if runtime.server and (objection := head_split_objection(*_heads(checkpoint), ways=ways)):
        yield f"config.json: {objection}"
    if stored.fields.get("group_size") == 0:
        yield "config.json: its group_size is 0"
    if not checkpoint.packed:
        yield "config.json: it says that the model is quantized, but no tensor is packed"


def _layer_faults(checkpoint: Checkpoint, runtime: Runtime, ways: int, expected: Expected | None) -> Iterator[str]:
    schemes = {name: checkpoint.scheme(name) for name in checkpoint.packed}
    if runtime.uniform_experts:
        unused = expected.unused if expected else ()
        owners = (key.rpartition(".")[0] for key in checkpoint.tensors if key not in unused)
        kinds = sorted({schemes.get(name, FLOAT) for name in owners if expert_part(name)})
        if len(kinds) > 1 or FLOAT in kinds:
            yield f"experts: {runtime.name} unpacks all of them by one scheme, but they are {listing(kinds)}"
            return
    for name, scheme in schemes.items():
        yield from (f"{name}: {fault}" for fault in _packed_faults(checkpoint, name, scheme, runtime, ways, expected))

    stored = checkpoint.quantization
    # The names that serve `AutoModel` are of no use to a loader of the whole model.
    short = tuple(f"{stack}." for stack in stored.stacks if any(other.endswith(f".{stack}") for other in stored.stacks))
    listed = {
        portable_name(name) for name in stored.extra if stored.scheme(name).is_float and not name.startswith(short)
    }
    for key, tensor in _block_tensors(checkpoint, expected).items():
        name = key.removesuffix(".weight")
        owner = portable_name(expected.loaded(key) if expected else key).rpartition(".")[0]
        if len(tensor.shape) == 3 and owner.endswith(".experts"):
            if not runtime.server and runtime.formats[0] != NativeFormat.name:
                yield f"{name}: fused float experts load as NaN; store each expert's gate_proj, up_proj and down_proj"
        elif key.endswith(".weight") and len(tensor.shape) == 2 and name not in schemes:
            if expected and not expected.shape(name):
                continue  # no linear layer, so no loader tries to unpack it
            schemes[name] = FLOAT
            if expected and expert_part(name) and tensor.shape != (shape := expected.shape(name) or ()):
                yield f"{key}: it is {list(tensor.shape)}, but config.json makes it {list(shape)}"
            is_listed = not stored.lists_float_layers or stored.scheme(name).is_float or portable_name(name) in listed
            if not is_listed and not _is_fine_unlisted(checkpoint, name, runtime):
                yield f"{name}: it is float, but the config doesn't list it with 16 bits, so it would load as garbage"
    if expected:
        yield from (f"{name}: it is missing from the weight files" for name in expected.missing)
        for key, wanted in expected.misshapen.items():
            yield f"{key}: it is {list(checkpoint.tensors[key].shape)}, but config.json makes it {list(wanted)}"
        if stored.provenance:  # other tools pack layers that only a server loads, such as those for speculation
            stray = (name for name in checkpoint.packed if f"{name}.scales" in expected.unused)
            yield from (f"{name}: it is packed, but config.json's model has no such layer" for name in stray)
    if runtime.server:
        yield from _fusion_faults(checkpoint, schemes, runtime)
        yield from _dynamic_expert_faults(checkpoint, ways)


def _block_tensors(checkpoint: Checkpoint, expected: Expected | None) -> dict[str, StoredTensor]:
    """What gets loaded from the lists of blocks that hold a packed layer."""
    numbered = ((name, _block_number(name)) for name in checkpoint.packed)
    stacks = tuple({name[: name.index(f".{number}.") + 1] for name, number in numbered if number})
    unused = expected.unused if expected else ()
    return {key: tensor for key, tensor in checkpoint.tensors.items() if key.startswith(stacks) and key not in unused}


def _block_number(name: str) -> str | None:
    return next((part for part in name.split(".")[1:-1] if part.isdecimal()), None)


def _is_fine_unlisted(checkpoint: Checkpoint, name: str, runtime: Runtime) -> bool:
    """Granite's router is never replaced, and vLLM's GPTQ loader sees for itself which dense layers are float."""
    return name.endswith(".router.layer") or (
        isinstance(checkpoint.quantization, GptqFormat) and runtime.server is not None and not expert_part(name)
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
        yield "its scales are missing, or have no groups"
        return
    shape = (scales.shape[1], scales.shape[0] * scheme.group_size)
    known = expected.layer(name) if expected else None
    shape = (known.rows, known.columns) if known else shape
    layer = replace(Layer.named(name, *shape, None), special_case=known.special_case if known else None)
    if known and known.role == "embedding" and runtime.embedding_bits:
        layer = replace(layer, role=known.role, float_reason=known.float_reason)
    if objection := runtime.objection(layer, scheme, ways):
        yield objection
        return
    packing = stored.packing(scheme)
    for part, (wanted, dtype) in packing.shapes(scheme, *shape).items():
        found = tensors.get(f"{name}.{part}")
        # Loaders convert between float types.
        fits = found and (found.dtype == dtype or (found.dtype.is_floating_point and dtype.is_floating_point))
        if not (found and fits and found.shape == wanted):
            actual = f"{list(found.shape)} of {found.dtype}" if found else "missing"
            yield f"its {part} is {actual}, but {scheme} needs {list(wanted)} of {dtype}"
            return
    if not math.isfinite(scales.read().sum(dtype=torch.float64)):
        yield "its scales are not finite"
    yield from stored.layer_faults(layer, scheme, runtime)
    if layer.role == "lm_head" and expected and expected.tied:
        yield "the head is packed, but tie_word_embeddings is on"
    if scheme.sym and isinstance(packing, BitPacking):
        words, bits = tensors[f"{name}.qzeros"].read().numpy(), int(scheme.bits)
        if not _holds_middles(words.tobytes(), len(words), layer.rows, bits, packing):
            yield f"it is symmetric, but its qzeros don't all hold {2 ** (bits - 1) - packing.zero_offset}"
    if f"{name}.g_idx" in tensors and not stored.fields.get("desc_act"):
        groups = tensors[f"{name}.g_idx"].read().flatten().long()
        if (groups[1:] < groups[:-1]).any():
            yield "its g_idx reorders the groups, which loaders ignore without desc_act"
    if (expert := expert_part(name)) and expert.projection in MIXTRAL_PROJECTIONS.values() and not runtime.server:
        yield "Transformers needs experts named gate_proj, up_proj and down_proj, not w1, w3 and w2"


@lru_cache(maxsize=8)  # thousands of experts have the very same bytes
def _holds_middles(qzeros: bytes, groups: int, rows: int, bits: int, packing: BitPacking) -> bool:
    words = torch.frombuffer(bytearray(qzeros), dtype=torch.int32).view(groups, -1)
    return bool((packing.unpack_zeros(words, bits)[:rows] == 2 ** (bits - 1)).all())


def _dynamic_experts(checkpoint: Checkpoint) -> dict[str, str]:
    """Each set of packed experts whose scheme is not a GPTQ config's default, and one of its down projections."""
    stored = checkpoint.quantization
    if not isinstance(stored, GptqFormat):
        return {}
    owners = (key.rpartition(".")[0] for key in checkpoint.tensors if key.endswith(".qweight"))
    downs = {part.group: name for name in owners if (part := expert_part(name)) and role_of(name) == "expert.down"}
    return {experts: name for experts, name in downs.items() if stored.scheme(name) != stored.default}


def _dynamic_expert_faults(checkpoint: Checkpoint, ways: int) -> Iterator[str]:
    stored = checkpoint.quantization
    for experts, name in _dynamic_experts(checkpoint).items():
        scheme, tensor = stored.scheme(name), checkpoint.tensors[f"{name}.qweight"]
        if scheme.is_float or len(tensor.shape) != 2:
            continue  # it has a fault already
        hidden, inner = tensor.shape[1], tensor.shape[0] * WORD // int(scheme.bits)
        if not marlin_runs_experts(hidden, inner, stored.default.group_size, ways):
            yield f"{experts}: at this shape vLLM ignores `dynamic`, and takes {scheme} for {stored.default}"


def _looks_up_whole(stored: Format, fused: str, parts: list[str], runtime: Runtime) -> bool:
    """Otherwise vLLM looks the parts up. A part that the model lacks, as Gemma 4's v_proj, then counts as default."""
    is_short = len(parts) < len(runtime.fused.get(fused.rpartition(".")[2], ()))
    has_own = isinstance(stored, GptqFormat) or fused in stored.extra or expert_part(parts[0]) is not None
    return has_own or is_short or runtime.needs_fused_entries


def _fusion_faults(checkpoint: Checkpoint, schemes: dict[str, Scheme], runtime: Runtime) -> Iterator[str]:
    members: dict[str, dict[str, Scheme]] = defaultdict(dict)
    for name, scheme in schemes.items():
        members[runtime.unit_name(name)][name] = scheme
    stored = checkpoint.quantization
    for fused, parts in members.items():
        kinds, first = sorted(set(parts.values())), next(iter(parts))
        if len(kinds) > 1:
            yield f"{fused}: {runtime.server} fuses {listing(parts, 3)}, but they differ: {listing(kinds)}"
        elif len(parts) > 1 and _looks_up_whole(stored, fused, list(parts), runtime):
            fused = runtime.fused_names(first)[-1 if runtime.needs_fused_entries else 0]
            seen = stored.scheme(fused)
            if (seen.bits, max(seen.group_size, 0) or kinds[0].group_size) != (kinds[0].bits, kinds[0].group_size):
                yield f"{fused}: {runtime.server} looks this name up and finds {seen}, but they are {kinds[0]}"
