"""Sensitivities for layers without a measurement, put on the scale of those with one."""

import statistics
from collections.abc import Mapping, Sequence

from hf_mixq.stages.allocation.plans import Sensitivities
from hf_mixq.stages.allocation.units import Unit
from hf_mixq.quant.layer import Layer
from hf_mixq.quant.scheme import Scheme
from hf_mixq.stages.sensitivity.distortion import packed_options

Costs = dict[str, dict[Scheme, float]]


def _shape(layer: Layer, scheme: Scheme) -> float:
    # Each bit quarters the squared error. Each halving of the group takes off about a sixth, as for Gaussian weights.
    return layer.weights * 4.0**-scheme.bits * (scheme.group_size / 128) ** 0.25


def with_proxies(
    source: str, units: Sequence[Unit], measured: Costs, scores: Mapping[str, float] | None = None
) -> Sensitivities:
    """A proxied sensitivity is score × weights × 4^−bits, times the ratio that gives both kinds the same median."""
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
