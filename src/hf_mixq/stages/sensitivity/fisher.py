"""Predicted KL: a layer's rounding error under each scheme, weighted by the Fisher statistics."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.model.tasks import Task
from hf_mixq.quant import Layer, Scheme, Stack, round_to_nearest
from hf_mixq.quant.activations import INPUT_TYPES
from hf_mixq.quant.layer import stacks
from hf_mixq.stages.allocation.plans import Sensitivities
from hf_mixq.stages.allocation.units import Unit
from hf_mixq.stages.calibration.statistics import Measurement, Needs, Statistics
from hf_mixq.stages.sensitivity.measured import embedding_divergence
from hf_mixq.utils import new_entry, open_entry, track
from hf_mixq.utils.cache_index import ModelCache

_SAMPLED_WEIGHTS = 1 << 16
_LEAST_ROWS = 4
_CODEBOOK_STEP = 4
_LEAST_SIBLINGS = 4
# A matrix is sampled again, with more rows, if its weighted sum of squares is over this many times its batch's median.
_DOMINANCE = 3
_MOST_DOMINANT = 2  # the most matrices of one batch that are sampled again
_MEASURED_SHARE = 0.04  # an embedding with a smaller share of all weights is not worth a pass over the model
_TINY = 1e-36
Costs = dict[str, dict[Scheme, float]]


def weighted_errors(
    weight: Tensor, schemes: Sequence[Scheme], rows: Tensor, columns: Tensor, search: Tensor | None, siblings: int = 1
) -> list[dict[Scheme, float]]:
    """Estimates Σ rows_i × columns_j × (W − Q)²_ij from a sample of rows, for a matrix or for each of a batch of them.

    W is `weight`, and Q is W rounded to nearest under each of `schemes`. `search` weights the columns in the scale
    search. The sample's size is divided among `siblings` layers.
    """
    errors, masses = _sampled_errors(weight, schemes, rows, columns, search, siblings)
    # The expert that an attention sink is routed to can cost more than all others together, and a sample of a few rows
    # misjudges that cost severalfold.
    heaviest = sorted(range(len(masses)), key=masses.__getitem__)[-_MOST_DOMINANT:]
    dominant = [index for index in heaviest if masses[index] > _DOMINANCE * statistics.median_low(masses)]
    if dominant:

        def select(tensor: Tensor) -> Tensor:
            return torch.stack([tensor[index] for index in dominant])

        search = None if search is None else select(search)
        resampled, _ = _sampled_errors(select(weight), schemes, select(rows), select(columns), search, 1)
        for index, costs in zip(dominant, resampled, strict=True):
            errors[index] = costs
    return errors


def _sampled_errors(
    weight: Tensor, schemes: Sequence[Scheme], rows: Tensor, columns: Tensor, search: Tensor | None, siblings: int
) -> tuple[list[dict[Scheme, float]], list[float]]:
    """Returns each matrix's error under each scheme, and each matrix's mass.

    The mass is the error of rounding the whole matrix to zero. It is given as 0 if all rows are used, not a sample.
    """
    # Products of `rows` and `columns` can leave the range of fp32, so each is divided by its largest value here, and
    # the results are scaled back in Python floats.
    given = [sums.to(weight.device) for sums in (rows, columns)]
    sizes = [sums.amax(-1, keepdim=True).clamp_min(_TINY) for sums in given]
    rows, columns = (sums / size for sums, size in zip(given, sizes, strict=True))
    sample = weight
    shares = rows
    count = max(_SAMPLED_WEIGHTS // weight.shape[-1] // siblings, _LEAST_ROWS)
    mass = torch.zeros_like(sizes[0])
    if count < weight.shape[-2]:
        # A row's error grows with its squared norm, so rows are drawn in proportion to that norm. Half of a row's
        # chance comes from the norm weighted by the columns' importance, and half from the plain norm. By importance
        # alone, the few rows with an attention sink's huge weights would fill the sample, though they are the ones that
        # round exactly.
        measures = torch.stack([columns, torch.ones_like(columns)], -1)
        masses = rows[..., None] * torch.cat([part.float().square() @ measures for part in weight.split(4096, -2)], -2)
        chances = (masses / masses.sum(-2, keepdim=True).clamp_min(_TINY)).mean(-1)
        cumulative = chances.cumsum(-1)
        mass = masses[..., 0].sum(-1)
        total = cumulative[..., -1:]
        points = (torch.arange(count, device=weight.device) + 0.5) / count * total
        chosen = torch.searchsorted(cumulative, points).clamp_max(weight.shape[-2] - 1)
        shares = total / count * rows.gather(-1, chosen) / chances.gather(-1, chosen).clamp_min(_TINY)
        sample = weight.take_along_dim(chosen[..., None], -2)
    sample = sample.float()
    search = None if search is None else search.to(weight.device)

    def by_row(scheme: Scheme, step: int) -> Tensor:
        some = sample[..., ::step, :]
        squares = (round_to_nearest(some, scheme, search).dequantize() - some).square()
        return shares[..., ::step] * (squares @ columns[..., None])[..., 0]

    # Codebook types are slow to search, so they are tried on only some of the sampled rows. Their error is scaled up by
    # the ratio that a scalar type shows between all sampled rows and those few.
    scalar = {scheme: by_row(scheme, 1) for scheme in schemes if scheme.vector == 1}
    step = min(_CODEBOOK_STEP, sample.shape[-2] // _LEAST_ROWS or 1) if scalar else 1
    guide = scalar[min(scalar)] if scalar else shares
    whole = guide.sum(-1) / guide[..., ::step].sum(-1).clamp_min(_TINY)
    errors = [
        scalar[scheme].sum(-1) if scheme in scalar else by_row(scheme, step).sum(-1) * whole for scheme in schemes
    ]
    table = torch.stack([part.flatten() for part in (*sizes, mass, *errors)], 1).tolist()
    scaled = [[value * row_size * column_size for value in values] for row_size, column_size, *values in table]
    return [dict(zip(schemes, values[1:], strict=True)) for values in scaled], [values[0] for values in scaled]


@dataclass(frozen=True)
class Budgeted:
    stack: Stack
    schemes: list[Scheme]
    weight: Tensor
    siblings: int  # the number of rows to sample is divided among this many layers


def budgeted_stacks(runner: Runner, units: Sequence[Unit]) -> Iterator[tuple[int | None, Iterator[Budgeted]]]:
    """Yields each block's index with its stacks that may be quantized. The embedding and the head have index None."""
    owners = {layer.name: unit for unit in units if not unit.float_reason for layer in unit.layers}

    def of_block(index: int | None) -> Iterator[Budgeted]:
        layers = [layer for layer in runner.structure.by_block[index] if layer.name in owners]
        block = runner.open(index) if layers and index is not None else None
        for stack in stacks(layers, lambda layer: owners[layer.name].options, runner.device):
            unit = owners[stack.first.name]
            siblings = max(len(unit.layers), _LEAST_SIBLINGS) if stack.first.expert else 1
            yield Budgeted(stack, packed_options(unit), runner.weight(block, stack), siblings)

    return ((index, of_block(index)) for index in track(list(runner.structure.by_block), "Estimating sensitivity"))


def packed_options(unit: Unit) -> list[Scheme]:
    return [scheme for scheme in unit.options if not scheme.is_float]


def _shape(layer: Layer, scheme: Scheme) -> float:
    # Each bit quarters the squared error. Each halving of the group takes off about a sixth, as for Gaussian weights.
    return layer.weights * 4.0**-scheme.precision * (scheme.group_size / 128) ** 0.25


def with_proxies(
    source: str, units: Sequence[Unit], measured: Costs, scores: Mapping[str, float] | None = None
) -> Sensitivities:
    """Returns the `measured` costs, with a proxy for each layer that has none.

    The proxy is the layer's score × its number of weights × 4^−bits, adjusted for the group size. It is multiplied by
    the median ratio of cost to proxy among the measured layers, which puts both on one scale.
    """
    raw = {
        layer.name: {
            scheme: (scores or {}).get(layer.name, 1.0) * _shape(layer, scheme) for scheme in packed_options(unit)
        }
        for unit in units
        if not unit.float_reason
        for layer in unit.layers
    }
    ratios = [cost / raw[name][scheme] for name, costs in measured.items() for scheme, cost in costs.items()]
    proxied = raw.keys() - measured.keys()
    scale = statistics.median(ratios) if ratios and proxied else 1.0
    costs = measured | {name: {scheme: scale * cost for scheme, cost in raw[name].items()} for name in proxied}
    return Sensitivities(source, costs, frozenset(proxied), scale)


def fisher_sensitivities(
    runner: Runner, units: Sequence[Unit], measurement: Measurement, needs: Needs, cache: ModelCache
) -> Sensitivities:
    """Predicts each layer's KL under each option. The result is cached for other sizes with the same candidates."""
    options = {layer.name: packed_options(unit) for unit in units if not unit.float_reason for layer in unit.layers}
    text = measurement.entry.folder.name, measurement.entry.facts["rows"], measurement.first_round
    candidates = [(unit.name, len(unit.layers), repr(unit.options)) for unit in units if not unit.float_reason]
    folder = cache.path("sensitivities", text, needs, list(options), candidates)
    if entry := open_entry(folder):
        stored = iter(entry.read("costs")["costs"].tolist())
        costs = {name: dict(zip(options[name], stored, strict=False)) for name in entry.facts["layers"]}
    else:
        costs = _costs(runner, units, measurement, needs)
        with new_entry(folder) as draft:
            values = [costs[name][scheme] for name in costs for scheme in options[name]]
            draft.write("costs", {"costs": torch.tensor(values, dtype=torch.float64)})
            draft.facts["layers"] = list(costs)
    return with_proxies("fisher", units, costs)


def _costs(runner: Runner, units: Sequence[Unit], measurement: Measurement, needs: Needs) -> Costs:
    structure = runner.structure
    costs: Costs = {}
    for index, block in budgeted_stacks(runner, units):
        statistics = measurement.of_block(index, structure.by_block[index])
        for budgeted in block:
            stack = budgeted.stack
            is_embedding = stack.module_name == structure.embedding
            is_tied = structure.tied and is_embedding
            uses = [stack.module_name, structure.head] if is_tied else [stack.module_name]
            by_use = [_predicted_kl(budgeted, statistics.get(use, Statistics()).map(stack.take), needs) for use in uses]
            if is_embedding and by_use[0] and _is_worth_measuring(budgeted, structure):
                # The embedding's KL is measured with rounding to nearest, so it is compared with a prediction without
                # GPTQ. A table that is tied to the head also keeps that prediction for its use as an embedding, since
                # GPTQ's compensation of such a table serves the head far more.
                plain_needs = Needs.IMATRIX if needs is Needs.HESSIANS else needs
                (plain,) = _predicted_kl(budgeted, statistics[structure.embedding], plain_needs) or by_use[0]
                scale = _measured_over_predicted(plain, runner, measurement, needs)
                by_use[0] = [{scheme: scale * cost for scheme, cost in (plain if is_tied else by_use[0][0]).items()}]
            factor = 1 / (2 * measurement.gradient_tokens)
            for name, *known in zip(stack.names, *filter(None, by_use), strict=True):
                if known:
                    costs[name] = {scheme: factor * sum(cost[scheme] for cost in known) for scheme in budgeted.schemes}
    return costs


def _is_worth_measuring(table: Budgeted, structure: ModelStructure) -> bool:
    is_large = table.stack.first.weights > _MEASURED_SHARE * sum(layer.weights for layer in structure.layers)
    return is_large and len(table.schemes) > 1 and structure.task == Task.TEXT


def _measured_over_predicted(
    costs: dict[Scheme, float], runner: Runner, measurement: Measurement, needs: Needs
) -> float:
    """Returns the ratio of the embedding's measured KL to its predicted one, at about 4 bits."""
    probe = min(costs, key=lambda scheme: (abs(scheme.precision - 4), scheme.vector))
    divergence = embedding_divergence(runner, measurement, probe, is_searched=needs is not Needs.NOTHING)
    if not (divergence > 0 and costs[probe] > 0):
        return 1.0
    return 2 * measurement.gradient_tokens * divergence / costs[probe]


def _predicted_kl(budgeted: Budgeted, statistics: Statistics, needs: Needs) -> list[dict[Scheme, float]] | None:
    if statistics.output_energy is None or statistics.weighted_inputs is None or statistics.gradient_tokens is None:
        return None
    if not (statistics.output_energy.any() or statistics.gradient_tokens.any()):
        return None
    rows = statistics.output_energy / statistics.output_energy.sum(-1, keepdim=True).clamp_min(1e-30)
    columns = statistics.weighted_inputs
    search = columns if statistics.input_squares is None else statistics.input_squares
    if needs is Needs.HESSIANS:
        discount = torch.ones_like(columns) if statistics.column_discount is None else statistics.column_discount
        columns = columns * discount
        search = search * discount
        rows = rows if statistics.row_discount is None else rows * statistics.row_discount
    errors = weighted_errors(
        budgeted.weight, budgeted.schemes, rows, columns, None if needs is Needs.NOTHING else search, budgeted.siblings
    )
    if statistics.input_errors is not None:
        for costs, of_inputs in zip(errors, statistics.input_errors.view(len(errors), -1).tolist(), strict=True):
            for scheme in costs:
                if rounding := scheme.as_served().inputs:
                    costs[scheme] += of_inputs[INPUT_TYPES.index(rounding)]
    return errors
