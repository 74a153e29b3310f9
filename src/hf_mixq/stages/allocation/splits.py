"""Keeps groups of weights whole under tensor parallelism. vLLM is wrong if one straddles two ranks."""

from collections.abc import Sequence
from dataclasses import replace

from hf_mixq.stages.allocation.units import Rules, Unit
from hf_mixq.formats.common.runtimes import head_split_objection

USUAL_SIZES = (1, 2, 4, 8)


def surviving(units: Sequence[Unit], rules: Rules) -> list[Unit]:
    """With only the schemes that survive `rules.tensor_parallel` ranks. A unit may be left with none."""
    return [replace(unit, options=tuple(s for s in unit.options if not unit.objection(s, rules))) for unit in units]


def widest_split(units: Sequence[Unit], rules: Rules, heads: Sequence[int | None]) -> int:
    """The most ranks that the attention heads and each unit's choices allow. Groups that survive it survive fewer."""

    def fits(ways: int) -> bool:
        kept = surviving(units, replace(rules, tensor_parallel=ways))
        return not head_split_objection(*heads, ways=ways) and all(unit.options for unit in kept)

    return max(filter(fits, USUAL_SIZES), default=1) if rules.runtime.server else 1
