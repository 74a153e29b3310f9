"""The same weights in the GPTQ format."""

import re
import shutil
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_mixq.checkpoint.validate import check
from hf_mixq.core.layer import EXPERT, role_of
from hf_mixq.core.scheme import FLOAT, Scheme
from hf_mixq.errors import MixqError, listing
from hf_mixq.formats.checkpoints import CONFIG, Checkpoint, new_checkpoint, require_output, visible_files
from hf_mixq.formats.configs import GPTQ, NATIVE, most_common
from hf_mixq.formats.packing import pack, widen
from hf_mixq.formats.runtimes import FUSED, fused_name
from hf_mixq.report.card_merge import CARD
from hf_mixq.report.model_card import as_gptq_card
from hf_mixq.utils.io import to_json
from hf_mixq.utils.shards import SHARD_BYTES, STEM, WEIGHT_FILES, LazyTensor, write_shards

_WIDER = {2: 4, 3: 4, 4: 4, 8: 8}
_REMEDY = 'Quantize again with runtime="vllm-marlin", or with runtime="vllm" and bits from 2, 3, 4 and 8.'


def export_gptq(source: Path, output: Path, overwrite: bool) -> dict[str, Any]:
    checkpoint = Checkpoint.open(source)
    require_output(output, source, overwrite)
    _require_exportable(checkpoint, source)
    after = {name: _widened(checkpoint.scheme(name)) for name in checkpoint.packed}
    config = {**checkpoint.config, "quantization_config": _quantization(checkpoint, after)}
    with new_checkpoint(output) as draft:
        for name, path in visible_files(source).items():
            if not Path(name).match(WEIGHT_FILES) and name not in (CONFIG, "quantization_config.json"):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, draft / name)
        write_shards(draft, _tensors(checkpoint, after), STEM, SHARD_BYTES)
        summary = {
            "widened_layers": sum(checkpoint.scheme(name) != scheme for name, scheme in after.items()),
            "file_bytes": sum(path.stat().st_size for path in draft.glob("*.safetensors")),
        }
        if (card := draft / CARD).exists():
            card.write_text(as_gptq_card(card.read_text("utf-8"), **summary), "utf-8")
        (draft / CONFIG).write_text(to_json(config), "utf-8")
        if faults := check(draft).faults:
            raise MixqError(f"The export would not load: {listing(faults, 3)}. Keep the auto-round format.")
    return summary


def _require_exportable(checkpoint: Checkpoint, source: Path) -> None:
    stored = checkpoint.quantization
    if stored.method == GPTQ:
        raise MixqError(f"{source} is in the GPTQ format already.")
    if stored.method == NATIVE:
        raise MixqError(f"{source} is in the native format, which only loads with hf-mixq. {_REMEDY}")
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
        return pack(widen(checkpoint.matrix(name), after[name].bits), zero_offset=1)

    def read(name: str, part: str) -> Tensor:
        return widened(name)[part]

    tensors = {key: LazyTensor(tensor.nbytes, tensor.read) for key, tensor in checkpoint.tensors.items()}
    for name, scheme in after.items():
        if (bits := checkpoint.scheme(name).bits) != scheme.bits:
            for part in ("qweight", "qzeros"):
                key = f"{name}.{part}"
                tensors[key] = LazyTensor(tensors[key].nbytes * scheme.bits // bits, partial(read, name, part))
    return tensors


def _quantization(checkpoint: Checkpoint, after: Mapping[str, Scheme]) -> dict[str, Any]:
    stored = checkpoint.quantization
    # extra_config has the float layers, and each layer's loaded name where that differs from its stored one.
    # Other tools name float layers by pattern, which only the tensors' own names spell out.
    names = [name for name in stored.extra if name not in stored.patterns]
    names += [key.removesuffix(".weight") for key in checkpoint.tensors if key.endswith(".weight")]
    schemes = {name: _widened(stored.scheme(name)) for name in names if stored.entry(name)} | dict(after)
    heads = {name: scheme for name, scheme in after.items() if role_of(name) == "lm_head"}
    # Some of vLLM's kernels for experts read only the default.
    default = most_common([scheme for name, scheme in after.items() if EXPERT.match(name)] or after.values())
    return {
        "quant_method": GPTQ,
        "checkpoint_format": "gptq",
        **default.to_json(),
        "desc_act": False,
        "lm_head": bool(heads),
        "block_name_to_quantize": ",".join(stored.stacks),
        "dynamic": dict(_rule(name, scheme) for name, scheme in schemes.items() if scheme != default or name in heads),
        # auto-round looks for a packed head here, and nowhere else.
        **({"extra_config": {name: scheme.to_json() for name, scheme in heads.items()}} if heads else {}),
        "hf_mixq": {**stored.provenance, "runtime": "vllm-marlin"},
    }


def _widened(scheme: Scheme) -> Scheme:
    return FLOAT if scheme.is_float else Scheme(_WIDER[scheme.bits], scheme.group_size)


def _rule(name: str, scheme: Scheme) -> tuple[str, dict[str, Any]]:
    """vLLM matches `dynamic` against its fused modules and auto-round against single layers, so a rule names both."""
    whole = fused_name(name)
    parent, dot, last = whole.rpartition(".")
    if last == "experts":
        pattern = rf"{re.escape(whole)}(\.|$)"
    else:
        pattern = f"{re.escape(parent + dot)}({'|'.join(map(re.escape, (*FUSED.get(last, ()), last)))})$"
    if scheme.is_float:
        return f"-:{pattern}", {}
    return f"+:{pattern}", {"bits": scheme.bits, "group_size": scheme.group_size}
