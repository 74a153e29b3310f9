"""Estimates how much calibration text a model needs.

GPTQ, fitted to N tokens, leaves an error of e + c/N on other text. Here e is the error that unlimited text would leave,
and c is a constant of the layer.
"""

from collections import Counter
from collections.abc import Sequence

from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Layer
from hf_mixq.spec.settings import CalibrationSettings
from hf_mixq.stages.calibration.statistics import Measurement
from hf_mixq.stages.rounding.moe import POOL_WORTH

# The measured overfit is multiplied by this. It covers only GPTQ's compensation, but asymmetric calibration and the
# scales overfit too.
AMPLIFICATION = 2.0
_MOST_COLUMNS = 32_768


def _widths(layers: Sequence[Layer], top_k: int) -> dict[str, float]:
    """Returns each block layer's effective width: its columns, scaled up for an expert, which sees fewer tokens."""
    experts = Counter(layer.expert_group for layer in layers if layer.role == "expert.down")
    widths = {}
    for layer in layers:
        if layer.block is not None and layer.role != "router":
            rarity = experts[layer.expert_group] / top_k if layer.expert_group else 1
            widths[layer.name] = layer.columns * max(rarity / (1 if layer.role == "expert.down" else POOL_WORTH), 1)
    return widths


def most_samples(structure: ModelStructure, top_k: int, settings: CalibrationSettings, length: int) -> int:
    """Returns the most samples that rounding may use, apart from further rounds for experts."""
    least = settings.num_samples + settings.written_samples
    if not settings.grows or not structure.predicts_tokens:
        return least
    widest = min(max(_widths(structure.layers, top_k).values()), _MOST_COLUMNS)
    most = int(settings.effort.tokens_a_column * widest / length)
    return max(min(most, (settings.max_samples or most) + settings.written_samples), least)


def measured_overfit(measurement: Measurement, structure: ModelStructure, top_k: int) -> float | None:
    """Returns the whole model's overfit with the measured samples, or None if no layer was validated.

    That is the rounding error that more text would remove, relative to the error that would remain.

    Each layer counts by its number of weights, whatever the plan, since a good allocation leaves about the same KL for
    each weight. An expert's overfit is not measured: it is the dense layers' overfit per column times the expert's
    effective width.
    """
    widths = _widths(structure.layers, top_k)
    overfits: dict[str, float] = {}
    for index in range(structure.depth):
        for name, statistics in measurement.as_measured(index).items():
            if statistics.overfit is not None and name in widths:
                overfits[name] = float(statistics.overfit)
    if not any(overfits.values()):
        return None
    weights = {layer.name: layer.weights for layer in structure.layers if layer.name in widths}
    weighted_overfit = sum(weights[name] * overfits[name] for name in overfits)
    per_column = weighted_overfit / sum(weights[name] * widths[name] for name in overfits)
    total = sum(weight * overfits.get(name, min(per_column * widths[name], 1.0)) for name, weight in weights.items())
    return max(AMPLIFICATION * total / sum(weights.values()), 0.0)
