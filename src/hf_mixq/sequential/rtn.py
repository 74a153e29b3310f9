"""How to round, and the rounding that needs no activations."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.algorithms.qparams import round_to_nearest
from hf_mixq.calibration.statistics import Measurement, Statistics
from hf_mixq.core.qtensor import QTensor
from hf_mixq.core.scheme import Scheme
from hf_mixq.model.structure import ModelStructure
from hf_mixq.model.tracing import require_finite


@dataclass(frozen=True)
class Method:
    rounding: str
    measurement: Measurement | None
    seed: int
    importance: Mapping[str, Tensor]  # from another tool; it goes before our own

    def statistics(self, structure: ModelStructure, block: int | None) -> dict[str, Statistics]:
        return self.measurement.of_block(block, structure.by_block[block]) if self.measurement else {}

    def nearest(self, name: str, weight: Tensor, scheme: Scheme, importance: Tensor | None) -> QTensor:
        require_finite(weight.sum(), name, "weights")
        if self.rounding == "rtn":
            return round_to_nearest(weight, scheme).to("cpu")
        importance = self.importance.get(name, importance)
        importance = torch.ones(weight.shape[1]) if importance is None else importance
        return round_to_nearest(weight, scheme, importance.to(weight.device)).to("cpu")
