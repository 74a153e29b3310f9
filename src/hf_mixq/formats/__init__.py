"""Checkpoint formats, one module each, and the runtimes that load them."""

from collections.abc import Mapping
from typing import Any

from hf_mixq_spec.errors import MixqError
from hf_mixq.formats.auto_round.format import AutoRoundFormat
from hf_mixq.formats.common.format import Format, text_section
from hf_mixq.formats.compressed_tensors.format import CompressedTensorsFormat
from hf_mixq.formats.gguf.format import GgufFormat
from hf_mixq.formats.auto_round.gptq import GptqFormat
from hf_mixq.formats.mlx.format import MlxFormat
from hf_mixq.formats.native import NativeFormat

FORMATS: dict[str, type[Format]] = {
    kind.name: kind
    for kind in (AutoRoundFormat, GptqFormat, NativeFormat, CompressedTensorsFormat, MlxFormat, GgufFormat)
}


def format_of(config: Mapping[str, Any], where: object) -> Format:
    """`config` is a checkpoint's config.json."""
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        (found := MlxFormat.of_config(config)).require_valid(where)
        return found
    fields = config.get("quantization_config") or text_section(config, where).get("quantization_config")
    if not isinstance(fields, dict):
        raise MixqError(f"{where} is not quantized: its config.json has no quantization_config.")
    stored = FORMATS.get(str(fields.get("quant_method")), Format)(fields)
    stored.require_valid(where)
    return stored
