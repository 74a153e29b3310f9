"""Statistics from a fine-tuning run: our own file, and DynQuant's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_mixq.quant.layer import portable_name
from hf_mixq_spec.errors import MixqError, first_line
from hf_mixq.utils.io import (
    MAX_TENSOR_FILE_BYTES,
    parse_json,
    read_json,
    replacing,
    require_file,
    require_schema,
    to_json,
)
from hf_mixq.utils.shards import save_tensors

SCHEMA = "hf_mixq_training_stats_v1"
_SUMMARY_KEY = "hf_mixq"


@dataclass(frozen=True)
class TrainedLayer:
    activation_rms: float
    grad_norm_var: float
    input_moments: Tensor | None = None  # E[x²] a column
    output_moments: Tensor | None = None  # E[δ²] a row


def write_training_statistics(
    path: Path, summaries: Mapping[str, Mapping[str, float]], moments: Mapping[str, Tensor]
) -> None:
    with replacing(path) as scratch:
        save_tensors(scratch, moments, {_SUMMARY_KEY: to_json({"schema": SCHEMA, "layers": summaries})})


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(9)
    return start[4:] == b"\0\0\0\0{"


def holds_training_statistics(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return _SUMMARY_KEY in (file.metadata() or {})
    except SafetensorError:
        return False


def read_training_statistics(path: Path) -> dict[str, TrainedLayer]:
    """By portable layer name."""
    require_file(path, MAX_TENSOR_FILE_BYTES)
    moments: dict[str, Tensor] = {}
    if is_safetensors(path):
        try:
            with safe_open(path, "pt") as file:
                document = parse_json((file.metadata() or {}).get(_SUMMARY_KEY, "{}"), path)
                require_schema(document, SCHEMA, path)
                moments = {key: file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118 (not a mapping)
        except SafetensorError as error:
            raise MixqError(f"{path} is damaged ({first_line(error):.200}). Record the statistics again.") from error
    else:
        document = read_json(path)
        require_schema(document, "dynquant_stats_v2", path)
    if bad := [key for key, values in moments.items() if not (values.isfinite() & (values >= 0)).all()]:
        raise MixqError(f"{path}: {bad[0]} is negative or not finite. Record the statistics again.")
    layers = document.get("layers")
    if not isinstance(layers, dict) or not layers:
        raise MixqError(f'{path} has no "layers". Record the statistics again.')

    def number(name: str, field: str) -> float:
        value = layers[name].get(field) if isinstance(layers[name], dict) else None
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e300 or math.isnan(value):
            raise MixqError(f"{path}: {name} needs a finite, non-negative {field}, not {value!r:.40}.")
        return float(value)

    return {
        portable_name(name).replace(".base_layer", ""): TrainedLayer(
            number(name, "activation_rms_ema"),
            number(name, "grad_norm_var"),
            moments.get(f"{name}:input_moments"),
            moments.get(f"{name}:output_moments"),
        )
        for name in layers
    }
