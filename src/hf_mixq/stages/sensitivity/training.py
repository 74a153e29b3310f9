"""Statistics from a fine-tuning run, in our file or DynQuant's, and the sensitivities that they give."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_mixq.hf.model.runner import Runner
from hf_mixq.quant import Layer, portable_name
from hf_mixq.spec import MixqError, first_line, listing
from hf_mixq.stages.allocation.plans import Sensitivities
from hf_mixq.stages.allocation.units import Unit
from hf_mixq.stages.sensitivity.fisher import budgeted_stacks, by_scheme, owners_of, weighted_errors, with_proxies
from hf_mixq.utils import grouped, read_json, replacing, require_file, require_schema, to_json, track
from hf_mixq.utils.io import MAX_TENSOR_FILE_BYTES, parse_json
from hf_mixq.utils.shards import save_tensors

SCHEMA = "hf_mixq_training_stats_v1"
_SUMMARY_KEY = "hf_mixq"
_MIDDLE_SCORE = 0.25  # the score of a layer without statistics: the product of two median ranks, 0.5 × 0.5


@dataclass(frozen=True)
class TrainedLayer:
    activation_rms: float
    grad_norm_var: float
    input_moments: Tensor | None = None  # the mean squared input, for each column
    output_moments: Tensor | None = None  # the mean squared gradient at the output, for each row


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
    """Returns the statistics by layer name, without the parts of a name that differ between tools."""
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
    for key, values in moments.items():
        if not (values.isfinite() & (values >= 0)).all():
            raise MixqError(f"{path}: {key} is negative or not finite. Record the statistics again.")
    layers = document.get("layers")
    if not isinstance(layers, dict) or not layers:
        raise MixqError(f'{path} has no "layers". Record the statistics again.')

    def number(name: str, field: str) -> float:
        value = layers[name].get(field) if isinstance(layers[name], dict) else None
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e300:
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


def match_layers(
    trained: Mapping[str, TrainedLayer], layers: Sequence[Layer], modules: Sequence[str]
) -> dict[str, TrainedLayer]:
    """Returns the statistics by this model's layer names."""
    matched = {
        layer.name: trained[portable_name(layer.name)] for layer in layers if portable_name(layer.name) in trained
    }
    known = {portable_name(name) for name in (*modules, *matched)}
    unfit = [name for name in trained if name not in known and name.rpartition(".")[0] not in known]
    for layer in layers:
        entry = matched.get(layer.name)
        if entry and entry.input_moments is not None and entry.output_moments is not None:
            if (entry.output_moments.shape, entry.input_moments.shape) != ((layer.rows,), (layer.columns,)):
                unfit.append(layer.name)
    if unfit or not matched:
        raise MixqError(
            f"The training statistics are for another model: {listing(unfit or trained)} fit no layer of this one. "
            "Record them while fine-tuning this model."
        )
    return matched


def training_sensitivities(runner: Runner, units: Sequence[Unit], trained: Mapping[str, TrainedLayer]) -> Sensitivities:
    costs = {}
    if any(entry.input_moments is not None for entry in trained.values()):
        blocks = track(list(runner.structure.by_block), "Estimating sensitivity")
        for budgeted in chain.from_iterable(map(partial(budgeted_stacks, runner, owners_of(units)), blocks)):
            for name, weight in zip(budgeted.stack.names, budgeted.stack.each(budgeted.weight), strict=True):
                entry = trained.get(name)
                if entry and entry.input_moments is not None and entry.output_moments is not None:
                    columns = entry.input_moments
                    (costs[name],) = weighted_errors(weight, budgeted.schemes, entry.output_moments, columns, columns)
    scores = rank_products(runner.structure.layers, trained)
    return with_proxies("training_moments" if costs else "rank_product", units, by_scheme(units, costs), scores)


def rank_products(layers: Sequence[Layer], trained: Mapping[str, TrainedLayer]) -> dict[str, float]:
    """Scores each layer by rank(activation RMS) × rank(log1p(variance of the gradient norm)).

    Ranks are taken within each role, and lie in (0, 1).
    """
    scores = dict.fromkeys((layer.name for layer in layers), _MIDDLE_SCORE)
    roles = {layer.name: layer.role for layer in layers if layer.name in trained}
    for names in grouped(roles, roles.get).values():
        activity = _ranks([trained[name].activation_rms for name in names])
        change = _ranks([math.log1p(trained[name].grad_norm_var) for name in names])
        scores |= {name: first * second for name, first, second in zip(names, activity, change, strict=True)}
    return scores


def _ranks(values: list[float]) -> list[float]:
    ordered = np.sort(values)
    return ((ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(values))).tolist()
