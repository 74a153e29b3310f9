"""The same weights in the GPTQ format."""

import re
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_mixq.allocation.runtimes import FUSED, fused_name
from hf_mixq.checking import check
from hf_mixq.errors import MixqError, listing
from hf_mixq.files import to_json
from hf_mixq.formats.checkpoints import CONFIG, Checkpoint, new_checkpoint, require_output, visible_files
from hf_mixq.formats.configs import GPTQ, most_common
from hf_mixq.formats.packing import INTEGER_PARTS, pack, widen
from hf_mixq.formats.tensors import SHARD_BYTES, STEM, WEIGHT_FILES, LazyTensor, write_shards
from hf_mixq.layers import EXPERT, role_of
from hf_mixq.publish.card import CARD, as_gptq_card
from hf_mixq.schemes import FLOAT, Scheme

_WIDER = {2: 4, 3: 4, 4: 4, 8: 8}
_REMEDY = 'Quantize again with runtime="vllm-marlin", or with bits from 2, 3, 4 and 8.'


def export_gptq(source: Path, output: Path, overwrite: bool) -> dict[str, Any]:
    checkpoint = Checkpoint.open(source)
    stored = checkpoint.quantization
    require_output(output, source, overwrite)
    if faults := check(source, "vllm", 1).faults:
        raise MixqError(f"{source} can't be exported: {listing(faults, 2)}. {_REMEDY}")
    before = {name: checkpoint.scheme(name) for name in checkpoint.packed}
    if odd := [f"{name} ({scheme})" for name, scheme in before.items() if scheme.bits not in _WIDER]:
        raise MixqError(
            f"The GPTQ format runs at 4 and 8 bits, and only 2 and 3 widen to those: {listing(odd, 3)}. {_REMEDY}"
        )
    after = {name: _widened(scheme) for name, scheme in before.items()}

    @lru_cache(maxsize=1)  # a layer's parts are written one after another
    def widened(name: str) -> dict[str, Tensor]:
        return pack(widen(checkpoint.matrix(name), after[name].bits), zero_offset=1)

    def part_of(name: str, part: str) -> Tensor:
        return widened(name)[part]

    tensors = {}
    for key, tensor in checkpoint.tensors.items():
        name, _, part = key.rpartition(".")
        if part in INTEGER_PARTS and before.get(name) != after.get(name):
            tensors[key] = LazyTensor(
                tensor.nbytes * after[name].bits // before[name].bits, partial(part_of, name, part)
            )
        else:
            tensors[key] = LazyTensor(tensor.nbytes, tensor.read)

    # extra_config has the float layers, and each layer's loaded name where that differs from its stored one.
    listed = {name: stored.scheme(name) for name in stored.extra if not name.endswith(".experts")}
    schemes = {name: _widened(scheme) for name, scheme in listed.items()} | after
    schemes |= {
        f"{name}.0.down_proj": _widened(stored.scheme(name)) for name in stored.extra if name.endswith(".experts")
    }
    default = most_common(after.values())
    quantization = {
        "quant_method": GPTQ,
        "checkpoint_format": "gptq",
        **default.to_json(),
        "desc_act": False,
        "lm_head": any(role_of(name) == "lm_head" for name in after),
        "block_name_to_quantize": ",".join(stored.stacks),
        "dynamic": dict(
            _rule(name, scheme) for name, scheme in schemes.items() if scheme != default or role_of(name) == "lm_head"
        ),
        "hf_mixq": {**stored.provenance, "runtime": "vllm-marlin"},
    }
    if stored.extra and quantization["lm_head"]:
        quantization["extra_config"] = {name: s.to_json() for name, s in after.items() if role_of(name) == "lm_head"}
    summary = {"widened_layers": sum(before[name] != after[name] for name in after)}
    with new_checkpoint(output) as draft:
        for name, path in visible_files(source).items():
            if not Path(name).match(WEIGHT_FILES) and name not in (CONFIG, "quantization_config.json"):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(path.read_bytes())
        write_shards(draft, tensors, STEM, SHARD_BYTES)
        summary["file_bytes"] = sum(path.stat().st_size for path in draft.glob("*.safetensors"))
        if (draft / CARD).exists():
            (draft / CARD).write_text(as_gptq_card((draft / CARD).read_text("utf-8"), **summary), "utf-8")
        (draft / CONFIG).write_text(to_json({**checkpoint.config, "quantization_config": quantization}), "utf-8")
        if faults := check(draft).faults:
            raise MixqError(f"The export would not load: {listing(faults, 3)}.")
    return summary


def _widened(scheme: Scheme) -> Scheme:
    return FLOAT if scheme.is_float else Scheme(_WIDER[scheme.bits], scheme.group_size)


def _rule(name: str, scheme: Scheme) -> tuple[str, dict[str, Any]]:
    """vLLM matches `dynamic` against its fused modules and auto-round against single layers, so a rule names both."""
    parent, dot, last = fused_name(name).rpartition(".")
    if EXPERT.match(name):
        pattern = rf"{re.escape(fused_name(name))}(\.|$)"
    else:
        pattern = f"{re.escape(parent + dot)}({'|'.join(map(re.escape, (*FUSED.get(last, ()), last)))})$"
    return (
        (f"-:{pattern}", {})
        if scheme.is_float
        else (f"+:{pattern}", {"bits": scheme.bits, "group_size": scheme.group_size})
    )
