"""Predicted KL, from the Fisher statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_mixq.allocation.plans import Sensitivities
from hf_mixq.allocation.units import Unit
from hf_mixq.calibration.statistics import Measurement, Needs, Statistics
from hf_mixq.core.scheme import Scheme
from hf_mixq.model.runner import Runner
from hf_mixq.sensitivity.distortion import budgeted_layers, packed_options, weighted_errors
from hf_mixq.sensitivity.fallback import Costs, with_proxies

# The sums treat each token's error as independent, and as small as on the calibration text. On development text a
# dense model lost about this much more than they say, and experts lost less.
_DENSE_SHORTFALL = 1.35


def fisher_sensitivities(
    runner: Runner, units: Sequence[Unit], measurement: Measurement, needs: Needs
) -> Sensitivities:
    structure = runner.structure
    costs: Costs = {}
    for index, layers in budgeted_layers(runner, units):
        statistics = measurement.of_block(index, structure.by_block[index])
        for layer, unit, weight in layers:
            uses = (
                [layer.name, structure.head] if structure.tied and layer.name == structure.embedding else [layer.name]
            )
            siblings = len(unit.layers) if layer.expert_group else 1
            found = [_predicted_kl(weight, packed_options(unit), statistics.get(use), needs, siblings) for use in uses]
            if known := [cost for cost in found if cost is not None]:
                factor = (1.0 if layer.expert_group else _DENSE_SHORTFALL) / (2 * measurement.gradient_tokens)
                costs[layer.name] = {scheme: factor * sum(cost[scheme] for cost in known) for scheme in known[0]}
    return with_proxies("fisher", units, costs)


def _predicted_kl(
    weight: Tensor, schemes: Sequence[Scheme], statistics: Statistics | None, needs: Needs, siblings: int
) -> dict[Scheme, float] | None:
    if statistics is None or statistics.output_energy is None or statistics.weighted_inputs is None:
        return None
    if not (statistics.output_energy.any() or statistics.gradient_tokens):
        return None
    rows = statistics.output_energy / statistics.output_energy.sum().clamp_min(1e-30)
    columns = statistics.weighted_inputs
    search = columns if statistics.input_squares is None else statistics.input_squares
    if needs is Needs.HESSIANS:
        discount = torch.ones_like(columns) if statistics.column_discount is None else statistics.column_discount
        columns, search = columns * discount, search * discount
        rows = rows if statistics.row_discount is None else rows * statistics.row_discount
    return weighted_errors(weight, schemes, rows, columns, None if needs is Needs.NOTHING else search, siblings)
