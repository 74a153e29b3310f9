"""How much text a model needs. On text that it wasn't fitted to, rounding on N tokens leaves an error of e + c/N."""

from collections import Counter
from collections.abc import Sequence

from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.model.tasks import Task
from hf_mixq.quant import Layer
from hf_mixq.spec.settings import CalibrationSettings
from hf_mixq.stages.calibration.statistics import Measurement
from hf_mixq.stages.rounding.moe import POOL_WORTH

# Only GPTQ's compensation is validated, but asymmetric calibration and the scales overfit too.
AMPLIFICATION = 2.0
_MOST_COLUMNS = 32_768


def _widths(layers: Sequence[Layer], top_k: int) -> dict[str, float]:
    """For the blocks' layers, the columns that a dense layer with as few tokens for each would have."""
    experts = Counter(layer.expert_group for layer in layers if layer.role == "expert.down")
    found = {}
    for layer in layers:
        if layer.block is not None and layer.role != "router":
            rarity = experts[layer.expert_group] / top_k if layer.expert_group else 1
            found[layer.name] = layer.columns * max(rarity / (1 if layer.role == "expert.down" else POOL_WORTH), 1)
    return found


def most_samples(structure: ModelStructure, top_k: int, settings: CalibrationSettings, length: int) -> int:
    """That every layer may be rounded on."""
    least = settings.num_samples + settings.written_samples
    if not settings.grows or structure.task != Task.TEXT:
        return least
    widest = min(max(_widths(structure.layers, top_k).values()), _MOST_COLUMNS)
    most = int(settings.effort.tokens_a_column * widest / length)
    return max(min(most, (settings.max_samples or most) + settings.written_samples), least)


def measured_overfit(measurement: Measurement, structure: ModelStructure, top_k: int) -> float | None:
    """c/N over e for the whole model, with the measurement's own samples. None if no layer was validated.

    A good allocation leaves about the same KL for each weight, so layers count by their weights, whatever the plan.
    Experts are taken to overfit as the dense layers do for each column.
    """
    widths, found = _widths(structure.layers, top_k), dict[str, float]()
    for index in range(structure.depth):
        parts = measurement.as_measured(index).items()
        found |= {name: float(one.overfit) for name, one in parts if one.overfit is not None and name in widths}
    if not any(found.values()):
        return None
    weights = {layer.name: layer.weights for layer in structure.layers if layer.name in widths}
    a_column = sum(weights[name] * found[name] for name in found) / sum(weights[name] * widths[name] for name in found)
    total = sum(weight * found.get(name, min(a_column * widths[name], 1.0)) for name, weight in weights.items())
    return max(AMPLIFICATION * total / sum(weights.values()), 0.0)
