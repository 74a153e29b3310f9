"""The same weights in the GPTQ format."""

from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_mixq.formats.common.expected import expect
from hf_mixq.publish.output import new_checkpoint, require_output
from hf_mixq.publish.record import checkpoint_files
from hf_mixq.publish.translate import copy_side_files
from hf_mixq.formats.common.check import check, safe_splits, write_config
from hf_mixq.quant.scheme import FLOAT, Scheme
from hf_mixq_spec.errors import MixqError, listing
from hf_mixq.formats.common.format import Format, text_section
from hf_mixq.formats.common.checkpoint import CONFIG, Checkpoint
from hf_mixq.formats.auto_round.gptq import GptqFormat
from hf_mixq.formats.common.mtp import find_mtp
from hf_mixq.formats.native import NativeFormat
from hf_mixq.quant.types.bitstream import GPTQ_PACKING, widen
from hf_mixq.formats.common.runtimes import MLX, get_runtime
from hf_mixq.quant.types import Integer
from hf_mixq.publish.exported import exported_card
from hf_mixq.utils.io import write_files
from hf_mixq.utils.shards import SHARD_BYTES, LazyTensor

_WIDER = {2: 4, 3: 4, 4: 4, 8: 8}
_REMEDY = 'Quantize again with runtime="vllm-marlin", or with runtime="vllm" and bits from 2, 3, 4 and 8.'


def export_gptq(source: Path, output: Path, overwrite: bool) -> dict[str, Any]:
    checkpoint = Checkpoint.open(source)
    require_output(output, [source], overwrite)
    _require_exportable(checkpoint, source)
    after = {name: _widened(checkpoint.scheme(name)) for name in checkpoint.packed}
    with new_checkpoint(output, overwrite, checkpoint_files(source)) as draft:
        copy_side_files(source, draft)
        format = _quantization(checkpoint, after, source)
        fields = format.write(draft, _tensors(checkpoint, after), SHARD_BYTES)
        summary = {
            "widened_layers": sum(checkpoint.scheme(name) != scheme for name, scheme in after.items()),
            "file_bytes": sum(path.stat().st_size for path in draft.glob("*.safetensors")),
        }
        settings = {key: value for key, value in checkpoint.config.items() if key != "transformers_weights"}
        write_config(draft, {**settings, "quantization_config": fields})
        if faults := check(draft).faults:
            raise MixqError(f"The export would not load: {listing(faults, 3)}. Keep the auto-round format.")
        runtimes = ["vllm", "vllm-marlin", "transformers"]
        widened, size = summary.values()
        write_files(draft, exported_card(source, format, runtimes, widened, size, safe_splits(draft)))
    return summary


def _require_exportable(checkpoint: Checkpoint, source: Path) -> None:
    stored = checkpoint.quantization
    if isinstance(stored, GptqFormat):
        raise MixqError(f"{source} is in the GPTQ format already.")
    if isinstance(stored, NativeFormat):
        raise MixqError(f"{source} is in the native format, which only loads with hf-mixq. {_REMEDY}")
    if stored.name == MLX:
        raise MixqError(f"{source} is in the MLX format, whose free biases no zero point can stand for. {_REMEDY}")
    if stored.unreadable:
        raise MixqError(f"{source} can't be exported: {stored.unreadable}.")
    schemes = {name: scheme for name in checkpoint.packed if not (scheme := checkpoint.scheme(name)).is_float}
    if odd := [f"{name} ({scheme})" for name, scheme in schemes.items() if scheme.bits not in _WIDER]:
        raise MixqError(
            f"The GPTQ format runs at 4 and 8 bits, and only 2 and 3 widen to those: {listing(odd, 3)}. {_REMEDY}"
        )
    if odd := [name for name, scheme in schemes.items() if not scheme.sym]:
        raise MixqError(f"vLLM runs only symmetric GPTQ layers, and these are not: {listing(odd, 3)}. {_REMEDY}")
    if faults := check(source, "vllm", 1).faults:
        raise MixqError(f"{source} can't be exported: {listing(faults, 2)}. {_REMEDY}")


def _tensors(checkpoint: Checkpoint, after: Mapping[str, Scheme]) -> dict[str, LazyTensor]:
    @lru_cache(maxsize=1)  # a layer's parts are written one after another
    def widened(name: str) -> dict[str, Tensor]:
        return GPTQ_PACKING.pack(widen(checkpoint.matrix(name), int(after[name].bits)))

    def read(name: str, part: str) -> Tensor:
        return widened(name)[part]

    tensors = {key: LazyTensor(tensor.nbytes, tensor.read) for key, tensor in checkpoint.tensors.items()}
    for name, scheme in after.items():
        if (bits := checkpoint.scheme(name).bits) != scheme.bits or checkpoint.quantization.is_translated:
            for part in ("qweight", "qzeros"):
                key = f"{name}.{part}"
                tensors[key] = LazyTensor(int(tensors[key].nbytes * scheme.bits // bits), partial(read, name, part))
    return tensors


def _quantization(checkpoint: Checkpoint, after: Mapping[str, Scheme], source: Path) -> Format:
    stored, runtime = checkpoint.quantization, get_runtime("vllm-marlin")
    ways = stored.provenance.get("tensor_parallel", 1)
    depth = text_section(checkpoint.config, CONFIG).get("num_hidden_layers")
    if stored.is_translated:  # its config names neither the float layers nor the lists of blocks
        if (expected := expect(source, checkpoint)) is None:
            raise MixqError(f"{source} can't be exported: Transformers doesn't know its architecture.")
        owners = {key.rpartition(".")[0] for key in checkpoint.tensors}
        layers = {name: layer for name in sorted(owners) if (layer := expected.layer(name))}
        listed = {name: layer for name, layer in layers.items() if layer.block is not None or name in after}
        known = {one: after.get(name, FLOAT) for name, layer in listed.items() for one in (name, layer.name)}
        stacks = (
            one.partition(f".{layer.block}.")[0]
            for name, layer in layers.items()
            for one in (name, layer.name)
            if layer.block is not None
        )
        format = GptqFormat.build(known, list(dict.fromkeys(stacks)), runtime, ways)
        return format.keeping_float(find_mtp(checkpoint.tensors, known, depth))
    # extra_config has the float layers, and each layer's loaded name where that differs from its stored one.
    # Other tools name float layers by pattern, which only the tensors' own names spell out.
    names = [name for name in stored.extra if name not in stored.patterns]
    names += [key.removesuffix(".weight") for key in checkpoint.tensors if key.endswith(".weight")]
    schemes = {name: _widened(stored.scheme(name)) for name in names if stored.entry(name)} | dict(after)
    format = GptqFormat.build(schemes, stored.stacks, runtime, ways)
    return format.keeping_float(find_mtp(checkpoint.tensors, schemes, depth))


def _widened(scheme: Scheme) -> Scheme:
    return FLOAT if scheme.is_float else Integer(_WIDER[int(scheme.bits)], scheme.group_size)
