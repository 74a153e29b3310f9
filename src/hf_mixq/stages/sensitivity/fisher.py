"""Predicted KL, from the Fisher statistics."""

from collections.abc import Sequence

import torch

from hf_mixq.stages.allocation.plans import Sensitivities
from hf_mixq.stages.allocation.units import Unit
from hf_mixq.stages.calibration.statistics import Measurement, Needs, Statistics
from hf_mixq.quant.scheme import Scheme
from hf_mixq.hf.model.runner import Runner
from hf_mixq.stages.sensitivity.distortion import Budgeted, budgeted_stacks, weighted_errors
from hf_mixq.stages.sensitivity.fallback import Costs, with_proxies


def fisher_sensitivities(
    runner: Runner, units: Sequence[Unit], measurement: Measurement, needs: Needs
) -> Sensitivities:
    structure = runner.structure
    costs: Costs = {}
    for index, block in budgeted_stacks(runner, units):
        statistics = measurement.of_block(index, structure.by_block[index])
        for one in block:
            is_tied = structure.tied and one.stack.module_name == structure.embedding
            uses = [one.stack.module_name, structure.head] if is_tied else [one.stack.module_name]
            found = [_predicted_kl(one, statistics.get(use, Statistics()).map(one.stack.take), needs) for use in uses]
            factor = 1 / (2 * measurement.gradient_tokens)
            for name, *known in zip(one.stack.names, *filter(None, found), strict=True):
                if known:
                    costs[name] = {scheme: factor * sum(cost[scheme] for cost in known) for scheme in one.schemes}
    return with_proxies("fisher", units, costs)


def _predicted_kl(one: Budgeted, statistics: Statistics, needs: Needs) -> list[dict[Scheme, float]] | None:
    if statistics.output_energy is None or statistics.weighted_inputs is None or statistics.gradient_tokens is None:
        return None
    if not (statistics.output_energy.any() or statistics.gradient_tokens.any()):
        return None
    rows = statistics.output_energy / statistics.output_energy.sum(-1, keepdim=True).clamp_min(1e-30)
    columns = statistics.weighted_inputs
    search = columns if statistics.input_squares is None else statistics.input_squares
    if needs is Needs.HESSIANS:
        discount = torch.ones_like(columns) if statistics.column_discount is None else statistics.column_discount
        columns, search = columns * discount, search * discount
        rows = rows if statistics.row_discount is None else rows * statistics.row_discount
    return weighted_errors(
        one.weight, one.schemes, rows, columns, None if needs is Needs.NOTHING else search, one.siblings
    )
