"""The uniform quantization that a plan is compared with."""

from collections.abc import Callable
from dataclasses import replace

from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.stages.allocation.units import Rules, Unit
from hf_mixq.quant.scheme import Scheme
from hf_mixq.formats.common.runtimes import GROUP_SIZES

_SIDE = 1024  # of a matrix that every scheme fits


def nearest_uniform(
    plan: Plan, rules: Rules, allows: Callable[[Unit, Scheme], bool] = lambda *_: True
) -> tuple[Scheme, Plan] | None:
    """Of the schemes that most of the blocks' weights can take, the one whose size is nearest to the plan's.

    The embedding, the head and the layers that can't take it stay as the plan has them.
    """
    chosen = list(zip(plan.units, plan.choices, strict=True))
    free = [(unit, scheme) for unit, scheme in chosen if not unit.float_reason and unit.layers[0].block is not None]
    weights = sum(unit.weights for unit, _ in free)
    size = sum(unit.stored_bytes(scheme) for unit, scheme in free) / max(weights, 1)

    def takes(unit: Unit, scheme: Scheme) -> bool:
        return allows(unit, scheme) and scheme.bits >= unit.hard_floor and not unit.objection(scheme, rules)

    schemes = dict.fromkeys(width.grouped(group) for width in rules.runtime.widths for group in GROUP_SIZES)
    for scheme in sorted(schemes, key=lambda one: abs(one.packed_bytes(_SIDE, _SIDE) / _SIDE**2 - size)):
        taking = {unit.name: unit.weights for unit, _ in free if takes(unit, scheme)}
        if 2 * sum(taking.values()) > weights:
            return scheme, replace(plan, choices=[scheme if unit.name in taking else own for unit, own in chosen])
    return None
