"""Predicted KL: a layer's rounding error under each scheme, weighted by the Fisher statistics."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.passes import Walk, at_precision, each_block
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Layer, Scheme, Stack, round_to_nearest
from hf_mixq.quant.activations import INPUT_TYPES
from hf_mixq.quant.layer import stacks
from hf_mixq.stages.allocation.plans import Sensitivities
from hf_mixq.stages.allocation.units import Unit
from hf_mixq.stages.calibration.statistics import Measurement, Needs, Statistics
from hf_mixq.stages.sensitivity.measured import embedding_divergence
from hf_mixq.utils import new_entry, open_entry

_SAMPLED_WEIGHTS = 1 << 16
_LEAST_ROWS = 4
_CODEBOOK_STEP = 4
_LEAST_SIBLINGS = 4
# A matrix is sampled again, with more rows, if its weighted sum of squares is over this many times its batch's median.
_DOMINANCE = 3
_MOST_DOMINANT = 2  # the most matrices of one batch that are sampled again
_MEASURED_SHARE = 0.04  # an embedding with a smaller share of all weights is not worth a pass over the model
_TINY = 1e-36
Costs = dict[str, Mapping[Scheme, float]]


def weighted_errors(
    weight: Tensor, schemes: Sequence[Scheme], rows: Tensor, columns: Tensor, search: Tensor | None, siblings: int = 1
) -> Tensor:
    """Estimates Σ rows_i × columns_j × (W − Q)²_ij from a sample of rows, as [matrices, schemes] in fp64 on the CPU.

    W is `weight`, a matrix or a batch of them, and Q is W rounded to nearest under each of `schemes`. `search` weights
    the columns in the scale search. The sample's size is divided among `siblings` layers.
    """
    errors, masses = _sampled_errors(weight, schemes, rows, columns, search, siblings)
    # The expert that an attention sink is routed to can cost more than all others together, and a sample of a few rows
    # misjudges that cost severalfold.
    heaviest = masses.argsort(stable=True)[-_MOST_DOMINANT:]
    dominant = heaviest[masses[heaviest] > _DOMINANCE * masses.median()].tolist()
    if dominant:
        search = None if search is None else search[dominant]
        errors[dominant], _ = _sampled_errors(weight[dominant], schemes, rows[dominant], columns[dominant], search, 1)
    return errors


def _sampled_errors(
    weight: Tensor, schemes: Sequence[Scheme], rows: Tensor, columns: Tensor, search: Tensor | None, siblings: int
) -> tuple[Tensor, Tensor]:
    """Returns each matrix's error under each scheme, and each matrix's mass.

    The mass is the error of rounding the whole matrix to zero. It is given as 0 if all rows are used, not a sample.
    """
    # Products of `rows` and `columns` can leave the range of fp32, so each is divided by its largest value here, and
    # the results are scaled back in fp64.
    rows = rows.to(weight.device)
    columns = columns.to(weight.device)
    row_size = rows.amax(-1, keepdim=True).clamp_min(_TINY)
    column_size = columns.amax(-1, keepdim=True).clamp_min(_TINY)
    rows = rows / row_size
    columns = columns / column_size
    sample = weight
    shares = rows
    count = max(_SAMPLED_WEIGHTS // weight.shape[-1] // siblings, _LEAST_ROWS)
    mass = torch.zeros_like(row_size)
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
    table = torch.stack([part.flatten() for part in (row_size, column_size, mass, *errors)], 1).cpu().double()
    scaled = table[:, 2:] * table[:, :1] * table[:, 1:2]
    return scaled[:, 1:], scaled[:, 0]


@dataclass(frozen=True)
class Budgeted:
    stack: Stack
    schemes: list[Scheme]
    weight: Tensor
    siblings: int  # the number of rows to sample is divided among this many layers


def budgeted_stacks(runner: Runner, owners: Mapping[str, Unit], index: int | None) -> Iterator[Budgeted]:
    """Yields the stacks of one block, or of the embedding and the head. `owners` has each budgeted layer's unit."""
    layers = [layer for layer in runner.structure.by_block[index] if layer.name in owners]
    block = runner.open(index) if layers and index is not None else None
    for stack in stacks(layers, lambda layer: owners[layer.name].options, runner.device):
        unit = owners[stack.first.name]
        siblings = max(len(unit.layers), _LEAST_SIBLINGS) if stack.first.expert else 1
        yield Budgeted(stack, unit.packed_options, runner.weight(block, stack), siblings)


def owners_of(units: Sequence[Unit]) -> dict[str, Unit]:
    return {layer.name: unit for unit in units for layer in unit.layers}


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
            scheme: (scores or {}).get(layer.name, 1.0) * _shape(layer, scheme) for scheme in unit.packed_options
        }
        for unit in units
        for layer in unit.layers
    }
    ratios = [cost / raw[name][scheme] for name, costs in measured.items() for scheme, cost in costs.items()]
    proxied = raw.keys() - measured.keys()
    scale = statistics.median(ratios) if ratios and proxied else 1.0
    costs = measured | {name: {scheme: scale * cost for scheme, cost in raw[name].items()} for name in proxied}
    return Sensitivities(source, costs, frozenset(proxied), scale)


def fisher_sensitivities(
    model: FloatModel, units: Sequence[Unit], measurement: Measurement, needs: Needs
) -> Walk[Sensitivities]:
    """Predicts each layer's KL under each option. The result is cached for other sizes with the same candidates."""
    text = measurement.entry.folder.name, measurement.rows, measurement.first_round
    folder = model.cache.path("sensitivities", text, needs, units)
    if entry := open_entry(folder):
        by_layer = entry.read("costs")
    else:
        by_layer = yield from _costs(model.runner, units, measurement, needs)
        with new_entry(folder) as draft:
            draft.write("costs", by_layer)
    return with_proxies("fisher", units, by_scheme(units, by_layer))


def by_scheme(units: Sequence[Unit], by_layer: Mapping[str, Tensor]) -> Costs:
    """Takes a tensor for each layer, with a cost for each packed option of its unit."""
    return {
        layer.name: dict(zip(unit.packed_options, by_layer[layer.name].tolist(), strict=True))
        for unit in units
        for layer in unit.layers
        if layer.name in by_layer
    }


def _costs(runner: Runner, units: Sequence[Unit], measurement: Measurement, needs: Needs) -> Walk[dict[str, Tensor]]:
    structure = runner.structure
    factor = 1 / (2 * measurement.gradient_tokens)
    owners = owners_of(units)
    costs: dict[str, Tensor] = {}
    probe = _embedding_probe(structure, owners)
    divergences = []

    def measure_embedding(scheme: Scheme) -> Walk[None]:
        walk = embedding_divergence(runner, measurement, scheme, needs)
        divergences.append((yield from at_precision("ieee", walk)))

    def step(index: int | None) -> None:
        statistics = defaultdict(Statistics, measurement.of_block(index, structure.by_block[index]))
        for budgeted in budgeted_stacks(runner, owners, index):
            stack = budgeted.stack
            if stack.module_name == structure.embedding:
                measured = (probe, 2 * measurement.gradient_tokens * divergences[0]) if probe else None
                by_use = [_embedding_kl(budgeted, statistics[structure.embedding], structure.tied, needs, measured)]
                if structure.tied:
                    by_use.append(_predicted_kl(budgeted, statistics[structure.head], needs))
            else:
                by_use = [_predicted_kl(budgeted, statistics[stack.module_name].map(stack.take), needs)]
            known = [errors for errors in by_use if errors is not None]
            if known:
                costs.update(zip(stack.names, factor * torch.stack(known).sum(0), strict=True))

    for _ in itertools.zip_longest(measure_embedding(probe) if probe else (), each_block(runner, step)):
        yield
    step(None)
    return costs


def _embedding_probe(structure: ModelStructure, owners: Mapping[str, Unit]) -> Scheme | None:
    """Returns the scheme of about 4 bits at which the embedding's KL is measured, if the table is worth that."""
    unit = owners.get(structure.embedding)
    if unit is None or len(unit.packed_options) == 1 or not structure.predicts_tokens:
        return None
    weights = {layer.name: layer.weights for layer in structure.layers}
    if weights[structure.embedding] <= _MEASURED_SHARE * sum(weights.values()):
        return None
    return min(unit.packed_options, key=lambda scheme: (abs(scheme.precision - 4), scheme.vector))


def _embedding_kl(
    table: Budgeted, statistics: Statistics, is_tied: bool, needs: Needs, measured: tuple[Scheme, float] | None
) -> Tensor | None:
    """Returns `_predicted_kl` for the embedding, scaled so that it agrees with what was `measured` for one scheme."""
    errors = _predicted_kl(table, statistics, needs)
    if errors is None or measured is None:
        return errors
    # The KL is measured with rounding to nearest, so it is compared with a prediction without GPTQ.
    plain = _predicted_kl(table, statistics, Needs.IMATRIX) if needs is Needs.HESSIANS else errors
    assert plain is not None
    probe, cost = measured
    predicted = float(plain[0, table.schemes.index(probe)])
    scale = cost / predicted if cost > 0 and predicted > 0 else 1.0
    # GPTQ's compensation of a tied table serves the head far more, so its use as an embedding gets no discount.
    return scale * (plain if is_tied else errors)


def _predicted_kl(budgeted: Budgeted, statistics: Statistics, needs: Needs) -> Tensor | None:
    """Returns 2 × the gradient tokens × the KL, as [layers, schemes], or None if no gradient reached the stack."""
    if statistics.output_energy is None or statistics.weighted_inputs is None or statistics.gradient_tokens is None:
        return None
    if not (statistics.output_energy.any() or statistics.gradient_tokens.any()):
        return None
    rows = statistics.output_energy / statistics.output_energy.sum(-1, keepdim=True).clamp_min(1e-30)
    columns = statistics.weighted_inputs
    search = columns if statistics.input_squares is None else statistics.input_squares
    if needs is Needs.HESSIANS and statistics.column_discount is not None:
        columns = columns * statistics.column_discount
        search = search * statistics.column_discount
    if needs is Needs.HESSIANS and statistics.row_discount is not None:
        rows = rows * statistics.row_discount
    errors = weighted_errors(
        budgeted.weight, budgeted.schemes, rows, columns, None if needs is Needs.NOTHING else search, budgeted.siblings
    )
    for column, scheme in enumerate(budgeted.schemes):
        rounding = scheme.as_served().inputs
        if rounding and statistics.input_errors is not None:
            errors[:, column] += statistics.input_errors[..., INPUT_TYPES.index(rounding)]
    return errors
