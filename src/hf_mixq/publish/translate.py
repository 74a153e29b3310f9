"""The same values in the compressed-tensors or MLX format."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixq.formats.common.expected import Expected, expect
from hf_mixq.formats.common.layout import with_other_class
from hf_mixq.publish.output import new_checkpoint, require_output
from hf_mixq.publish.record import checkpoint_files, is_weights
from hf_mixq.hf.saved_config import edited_config
from hf_mixq.formats.common.check import check, safe_splits, write_config
from hf_mixq.quant.layer import Layer
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Scheme
from hf_mixq_spec.errors import MixqError, listing
from hf_mixq.formats import FORMATS
from hf_mixq.formats.common.format import Format, ModelFacts
from hf_mixq.formats.common.checkpoint import CONFIG, Checkpoint
from hf_mixq.formats.mlx.families import exact_context, require_faithful
from hf_mixq.formats.common.mtp import find_mtp
from hf_mixq.quant.types.bitstream import Packed, plain_packing, widen
from hf_mixq.formats.common.runtimes import GROUP_SIZES, MLX, RUNTIMES, Runtime, reading
from hf_mixq.formats.common.limits import expert_names, with_limits
from hf_mixq.hf.model.structure import find_structure, is_tower
from hf_mixq.quant.types import Affine, Integer
from hf_mixq.publish.exported import exported_card
from hf_mixq.utils.io import write_files
from hf_mixq.utils.shards import SHARD_BYTES, LazyTensor


def copy_side_files(source: Path, draft: Path) -> None:
    names = (name for name in checkpoint_files(source).files if not is_weights(name) and name != CONFIG)
    write_files(draft, {name: (source / name).read_bytes() for name in names})


def export_translated(source: Path, output: Path, overwrite: bool, name: str) -> dict[str, Any]:
    checkpoint = Checkpoint.open(source)
    require_output(output, [source], overwrite)
    if checkpoint.quantization.name == name:
        raise MixqError(f"{source} is in the {name} format already.")
    if faults := check(source, "hf-mixq", 1).faults:
        raise MixqError(f"{source} can't be exported: {listing(faults, 2)}.")
    if (expected := expect(source, checkpoint)) is None:
        raise MixqError(f"{source} can't be exported: Transformers doesn't know its architecture.")
    if name == MLX:
        require_faithful(checkpoint.config["model_type"], expected.model.config.get_text_config())
    remedy = f"Quantize the float model with {'--runtime' if name == MLX else '--format'} {name}."
    after = {layer: _holder(checkpoint.scheme(layer), name) for layer in checkpoint.packed}
    if odd := [f"{layer} ({checkpoint.scheme(layer)})" for layer, scheme in after.items() if scheme is None]:
        whose = ", whose free biases no zero point stands for" * (checkpoint.quantization.name == MLX)
        raise MixqError(f"The {name} format can't hold the values of {listing(odd, 3)}{whose}. {remedy}")
    schemes = {layer: scheme for layer, scheme in after.items() if scheme}
    runtimes = [reading(one, name) for one in RUNTIMES.values() if name in one.formats and one.name != "hf-mixq"]
    misfits = [list(_misfits(checkpoint, expected, schemes, runtime, name)) for runtime in runtimes]
    if not (fitting := [runtime for runtime, odd in zip(runtimes, misfits, strict=True) if not odd]):
        fewest = min(misfits, key=len)
        raise MixqError(f"These layers don't fit the {name} format: {listing(fewest, 3)}. {remedy}")

    format, tensors = _format(checkpoint, expected, schemes, fitting[0], name), _tensors(checkpoint, schemes, name)
    if name == MLX:
        tensors = {key: one for key, one in tensors.items() if key not in expected.unused or is_tower(key)}
    with new_checkpoint(output, overwrite, checkpoint_files(source)) as draft:
        copy_side_files(source, draft)
        settings = edited_config(expected.model, checkpoint.config)
        write_config(draft, format.config(settings, format.write(draft, tensors, SHARD_BYTES)))
        if faults := check(draft).faults:
            raise MixqError(f"The export would not load: {listing(faults, 3)}. {remedy}")
        widened = sum(scheme.bits != checkpoint.scheme(layer).bits for layer, scheme in schemes.items())
        size, names = sum(path.stat().st_size for path in draft.glob("*.safetensors")), [one.name for one in fitting]
        context = exact_context(expected.model.config.get_text_config()) if name == MLX else None
        write_files(draft, exported_card(source, format, names, widened, size, safe_splits(draft), context=context))
    return {"widened_layers": widened, "file_bytes": size, "loads_in": ", ".join([*names, "hf-mixq"])}


def _holder(scheme: Scheme, format: str) -> Scheme | None:
    """MLX's bias is minus the zero point times the scale, which only a power of two keeps exact in fp16."""
    if not isinstance(scheme, Integer):
        return None
    if format != MLX:
        return scheme
    group = max((size for size in GROUP_SIZES if scheme.group_size % size == 0), default=0)
    return Affine(8 if scheme.bits == 7 else scheme.bits, group) if scheme.sym and group else None


def _misfits(
    checkpoint: Checkpoint, expected: Expected, schemes: Mapping[str, Scheme], runtime: Runtime, format: str
) -> Iterator[str]:
    limited = {one.name: one for one in with_limits(find_structure(expected.model), expected.model, format).layers}
    packed = {layer.name: scheme for name, scheme in schemes.items() if (layer := expected.layer(name))}
    units: dict[str, Layer] = {}
    for layer in limited.values():
        if (scheme := packed.get(layer.name)) and (objection := runtime.objection(layer, scheme)):
            yield f"{layer.name} ({objection})"
        elif packed.get((first := units.setdefault(runtime.unit_name(layer.name), layer)).name) != scheme:
            yield f"{layer.name} ({runtime.name} needs it to have the scheme of {first.name})"
        elif runtime.uniform_experts and layer.expert and not scheme:
            yield f"{layer.name} ({runtime.name} loads no float experts in this format)"


def _format(
    checkpoint: Checkpoint, expected: Expected, schemes: Mapping[str, Scheme], runtime: Runtime, name: str
) -> Format:
    model, structure, stored = expected.model, find_structure(expected.model), checkpoint.quantization
    loaded = {layer.name: scheme for key, scheme in schemes.items() if name != MLX and (layer := expected.layer(key))}
    ways = stored.provenance.get("tensor_parallel", 1) if runtime.server else 1
    stacks = [structure.block_list]
    if name != MLX:
        stacks, loaded = with_other_class(model, structure, checkpoint.config, stacks, loaded)
    format = FORMATS[name].build({**schemes, **loaded}, stacks, runtime, ways)
    if task := stored.provenance.get("task"):
        format = type(format)({**format.fields, "hf_mixq": {**format.provenance, "task": task}})
    facts = ModelFacts(checkpoint.config["model_type"], torch.float16, expert_names(model, structure) or {})
    mtp = find_mtp(checkpoint.tensors, {**schemes, **loaded}, len(model.get_submodule(structure.block_list)))
    return format.for_model(facts).without_prefix(structure.block_list, f"{model.base_model_prefix}.").keeping_float(mtp)


def _tensors(checkpoint: Checkpoint, schemes: Mapping[str, Scheme], format: str) -> dict[str, LazyTensor]:
    @lru_cache(maxsize=1)
    def converted(name: str) -> Mapping[str, Tensor]:
        matrix, scheme = checkpoint.matrix(name), schemes[name]
        if isinstance(scheme, Affine):
            matrix, repeats = widen(matrix, scheme.bits), matrix.scheme.group_size // scheme.group_size
            scales, zeros = (param.half().repeat_interleave(repeats, 1) for param in matrix.params)
            matrix = QTensor(scheme, matrix.codes, (scales, -zeros * scales))
        return Packed.of(matrix).parts

    def read(name: str, part: str) -> Tensor:
        return converted(name)[part]

    kept = {
        key: one
        for key, one in checkpoint.tensors.items()
        if key.rpartition(".")[0] not in schemes or key.endswith(".bias")
    }
    tensors = {key: LazyTensor(one.nbytes, one.read) for key, one in kept.items()}
    # Beside fp16 scales, bf16 tensors make MLX compute in fp32. Gemma needs that, since it overflows fp16.
    if format == MLX and "gemma" not in checkpoint.config["model_type"]:
        tensors |= {
            key: tensors[key].then(_half_if_it_fits) for key, one in kept.items() if one.dtype == torch.bfloat16
        }
    for name, scheme in schemes.items():
        groups, rows = checkpoint.tensors[f"{name}.scales"].shape
        shapes = plain_packing(scheme).shapes(scheme, rows, groups * checkpoint.scheme(name).group_size)
        for part, ((height, width), dtype) in shapes.items():
            tensors[f"{name}.{part}"] = LazyTensor(height * width * dtype.itemsize, partial(read, name, part))
    return tensors


def _half_if_it_fits(tensor: Tensor) -> Tensor:
    """Values under 6e-5 may move by 3e-8; all others are kept."""
    return half if (half := tensor.half()).isfinite().all() else tensor
