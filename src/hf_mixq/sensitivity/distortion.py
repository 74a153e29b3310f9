"""A layer's weighted rounding error under each scheme, estimated from a sample of its rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hf_mixq.algorithms.qparams import round_to_nearest
from hf_mixq.allocation.units import Unit
from hf_mixq.core.layer import Layer
from hf_mixq.core.scheme import Scheme
from hf_mixq.model.runner import Runner
from hf_mixq.utils.progress import track

_SAMPLED_WEIGHTS = 1 << 16
_LEAST_ROWS = 4


def weighted_errors(
    weight: Tensor, schemes: Sequence[Scheme], rows: Tensor, columns: Tensor, search: Tensor | None, siblings: int = 1
) -> dict[Scheme, float]:
    """Σ rows_i × columns_j × (W − Q)²_ij. `search` weights the scale search; `siblings` share one sample's size."""
    rows, columns = rows.to(weight.device), columns.to(weight.device)
    # A row's error goes with its size, taken by the columns' importance or plainly. By importance alone, the few rows
    # with an attention sink's huge weights would fill the sample, though they are the ones that round exactly.
    measures = torch.stack([columns, torch.ones_like(columns)], 1)
    masses = (rows[:, None] * torch.cat([piece.float().square() @ measures for piece in weight.split(4096)])).double()
    if not (masses.sum(0) > 0).all():
        return dict.fromkeys(schemes, 0.0)
    chances = (masses / masses.sum(0)).mean(1)
    count = max(_SAMPLED_WEIGHTS // weight.shape[1] // siblings, _LEAST_ROWS)
    if count >= len(weight):
        chosen, shares = torch.arange(len(weight), device=weight.device), rows.double()
    else:
        points = (torch.arange(count, device=weight.device) + 0.5) / count
        chosen, times = torch.searchsorted(chances.cumsum(0), points.double()).unique(return_counts=True)
        shares = times / count * rows[chosen] / chances[chosen]
    sample = weight[chosen].float()
    search = None if search is None else search.to(weight.device)
    errors = ((round_to_nearest(sample, scheme, search).dequantize() - sample).square() @ columns for scheme in schemes)
    return {scheme: float(shares @ error.double()) for scheme, error in zip(schemes, errors, strict=True)}


def budgeted_layers(
    runner: Runner, units: Sequence[Unit]
) -> Iterator[tuple[int | None, list[tuple[Layer, Unit, Tensor]]]]:
    """Each block's budgeted layers with their units and weights, then those of the embedding and the head."""
    owners = {layer.name: unit for unit in units if not unit.float_reason for layer in unit.layers}
    for index in track(list(runner.structure.by_block), "Estimating sensitivity"):
        layers = [layer for layer in runner.structure.by_block[index] if layer.name in owners]
        weights = runner.weights(index, layers)
        yield index, [(layer, owners[layer.name], weights[layer.name]) for layer in layers]


def packed_options(unit: Unit) -> list[Scheme]:
    return [scheme for scheme in unit.options if not scheme.is_float]
