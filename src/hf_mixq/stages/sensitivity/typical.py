"""Sensitivities that are guessed from shapes alone, with which a dry run foresees what stays in RAM."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from hf_mixq.quant import Scheme
from hf_mixq.quant.spill import Part
from hf_mixq.stages.allocation.plans import Problem, Sensitivities
from hf_mixq.stages.allocation.sides import held
from hf_mixq.stages.allocation.units import Unit

# A typical model has this KL at these bits per weight, and a quarter of it for each further bit.
_KL = 0.03
_BPW = 4.85
_COLUMNS = 1024  # a row length that every type fits
_TABLE_SHARE = 0.1  # an embedding that is only looked up is far less sensitive than other layers of its size


@dataclass(frozen=True)
class TypicalSensitivities(Sensitivities):
    """`costs` is empty, since a large MoE has too many layers to list for a guess."""

    shares: Mapping[str, float] = field(default_factory=dict)  # each unit's part of the KL, by its name

    @classmethod
    def of_problem(cls, problem: Problem) -> Self:
        shares = {}
        for unit in problem.budgeted:
            tensor = held(unit, problem.top_k, problem.tied)
            # An expert that fewer tokens run matters less, though not in proportion.
            use = _TABLE_SHARE if tensor.part == Part.TABLE else math.sqrt(tensor.read_share)
            shares[unit.name] = use * unit.weights
        total = sum(shares.values())
        return cls("typical", {}, shares={name: share / total for name, share in shares.items()})

    def of(self, unit: Unit, scheme: Scheme) -> float:
        if unit.is_lossless(scheme):
            return 0.0
        bpw = 8 * scheme.packed_bytes(1, _COLUMNS) / _COLUMNS
        return _KL * self.shares[unit.name] * 4 ** (_BPW - bpw)
