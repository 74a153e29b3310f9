"""Sensitivities from the statistics of a fine-tuning run."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from hf_mixq.stages.allocation.plans import Sensitivities
from hf_mixq.stages.allocation.units import Unit
from hf_mixq.stages.calibration.training_io import TrainedLayer
from hf_mixq.quant.layer import Layer, portable_name
from hf_mixq_spec.errors import MixqError, listing
from hf_mixq.hf.model.runner import Runner
from hf_mixq.stages.sensitivity.distortion import budgeted_stacks, weighted_errors
from hf_mixq.stages.sensitivity.fallback import Costs, with_proxies

_MIDDLE_SCORE = 0.25  # the product of two middle ranks


def match_layers(
    trained: Mapping[str, TrainedLayer], layers: Sequence[Layer], modules: Sequence[str]
) -> dict[str, TrainedLayer]:
    """The statistics by this model's layer names."""
    found = {layer.name: trained[key] for layer in layers if (key := portable_name(layer.name)) in trained}
    known = {portable_name(name) for name in (*modules, *found)}
    odd = [name for name in trained if name not in known and name.rpartition(".")[0] not in known]
    for layer in layers:
        entry = found.get(layer.name)
        if entry and entry.input_moments is not None and entry.output_moments is not None:
            if (entry.output_moments.shape, entry.input_moments.shape) != ((layer.rows,), (layer.columns,)):
                odd.append(layer.name)
    if odd or not found:
        raise MixqError(
            f"The training statistics are for another model: {listing(odd or trained)} fit no layer of this one. "
            "Record them while fine-tuning this model."
        )
    return found


def training_sensitivities(runner: Runner, units: Sequence[Unit], trained: Mapping[str, TrainedLayer]) -> Sensitivities:
    costs: Costs = {}
    if any(entry.input_moments is not None for entry in trained.values()):
        for one in (one for _, block in budgeted_stacks(runner, units) for one in block):
            for name, weight in zip(one.stack.names, one.stack.each(one.weight), strict=True):
                entry = trained.get(name)
                if entry and (columns := entry.input_moments) is not None and entry.output_moments is not None:
                    (costs[name],) = weighted_errors(weight, one.schemes, entry.output_moments, columns, columns)
    scores = rank_products(runner.structure.layers, trained)
    return with_proxies("training_moments" if costs else "rank_product", units, costs, scores)


def rank_products(layers: Sequence[Layer], trained: Mapping[str, TrainedLayer]) -> dict[str, float]:
    """rank(activation RMS) × rank(log1p(variance of the gradient norm)) within each role, with ranks in (0, 1)."""
    scores = dict.fromkeys((layer.name for layer in layers), _MIDDLE_SCORE)
    roles = defaultdict(list)
    for layer in layers:
        if layer.name in trained:
            roles[layer.role].append(layer.name)
    for names in roles.values():
        activity = _ranks([trained[name].activation_rms for name in names])
        change = _ranks([math.log1p(trained[name].grad_norm_var) for name in names])
        scores |= {name: first * second for name, first, second in zip(names, activity, change, strict=True)}
    return scores


def _ranks(values: list[float]) -> list[float]:
    ordered = np.sort(values)
    return ((ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(values))).tolist()
