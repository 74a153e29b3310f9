"""Keeps a layer that came quantized from being stored wider, and offers it a type that holds its values."""

from dataclasses import replace

from hf_mixq.quant import Scheme
from hf_mixq.stages.allocation.units import Rules, Unit


def within_source(unit: Unit, rules: Rules) -> Unit:
    """Types that the user named are kept, unless one of them holds the released values or is narrow enough."""
    releases = {layer.release for layer in unit.layers}
    if unit.float_reason or None in releases:
        return unit
    offered = list(unit.options)
    # Q8_0 stands for a file without loss, and so takes the released values as they are.
    is_free = not rules.bits or (rules.is_uniform and bool(rules.runtime.holding_widths))
    if is_free and not unit.pinned:
        offered += _holders(rules)
    holding = [scheme for scheme in offered if _holds(unit, scheme, rules)]
    bits = max(release.bits for release in releases if release)
    if holding:
        exact = min(holding, key=lambda scheme: (scheme.inputs is not None, unit.stored_bytes(scheme)))
        smaller = [s for s in unit.options if s.bits <= bits and unit.stored_bytes(s) < unit.stored_bytes(exact)]
        return replace(unit, options=(*smaller, exact), exact=exact)
    return replace(unit, options=tuple(scheme for scheme in unit.options if scheme.bits <= bits) or unit.options)


def _holders(rules: Rules) -> list[Scheme]:
    widths = rules.runtime.weight_only_widths
    return [width.grouped(group, sym) for width in widths for group in rules.group_sizes for sym in (True, False)]


def _holds(unit: Unit, scheme: Scheme, rules: Rules) -> bool:
    releases = {layer.release for layer in unit.layers if layer.release}
    if rules.runtime.server and not all(release.shares_scale for release in releases):
        return False
    is_held = all(release.is_held_by(scheme) for release in releases)
    return is_held and scheme.bits >= unit.hard_floor and not unit.objection(scheme, rules)
