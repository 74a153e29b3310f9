"""Fits an imported bit map to a model and a runtime."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from typing import Any

from hf_mixq.quant import FLOAT, BitMap, Integer, Layer, Scheme, portable_name
from hf_mixq.quant.spill import Spill
from hf_mixq.quant.types.ternary import Ternary
from hf_mixq.spec import GROUP_SIZES, MixqError, listing
from hf_mixq.stages.allocation.plans import Plan, Problem
from hf_mixq.stages.allocation.units import REGEX_SIGNS, Rules, Unit
from hf_mixq.utils import compiled


def apply_map(bit_map: BitMap, problem: Problem, other_modules: Collection[str]) -> Plan:
    """Follows the map where the runtime allows. Elsewhere it takes the nearest scheme that is no narrower."""
    asked = _match_names(bit_map, problem, other_modules)
    units = []
    choices = []
    changes: list[dict[str, Any]] = []
    for unit in problem.units:
        wishes = [_spelt(asked[layer.name], problem.rules) for layer in unit.layers]
        wishes = [unit.exact if unit.exact and wish.to_json() == unit.exact.to_json() else wish for wish in wishes]
        scheme, reason = _settle(unit, wishes, problem.rules)
        for layer, wish in zip(unit.layers, wishes, strict=True):
            wish = wish if wish.group_size or wish.is_float else replace(wish, group_size=scheme.group_size)
            if wish != scheme:
                before = wish if wish.is_float or wish.group_size > 0 else replace(wish, group_size=layer.columns)
                cost = layer.stored_bytes(scheme) - layer.stored_bytes(before)
                changes.append(
                    {"name": layer.name, "from": str(wish), "to": str(scheme), "reason": reason, "added_bytes": cost}
                )
        float_reason = (unit.float_reason or "float in the plan") if scheme.is_float else None
        units.append(replace(unit, options=(scheme,), float_reason=float_reason))
        choices.append(scheme)
    spill = _spill_in(bit_map, problem)
    plan = Plan(units, choices, problem.other_bytes, {"label": bit_map.label}, changes=changes, spill=spill)
    if not plan.packed:
        raise MixqError(f"Under {problem.rules.runtime.name}, the plan leaves every layer float. Check the plan.")
    return plan


def _spill_in(bit_map: BitMap, problem: Problem) -> Spill | None:
    """Returns what stays in RAM under one of our plans for two budgets, if the runtime can follow that."""
    stated = (bit_map.facts or {}).get("spill")
    return next((spill for spill in problem.overheads if asdict(spill) == stated), None)


def _spelt(wish: Scheme, rules: Rules) -> Scheme:
    """Translates a plain bit width into the runtime's own type of that width, if it has one."""
    native = rules.runtime.spellings(wish)[0]
    return native.grouped(wish.group_size, wish.sym) if native.width == wish.width and not wish.is_float else wish


def _spellings(layer: Layer, bit_map: BitMap) -> Iterator[str]:
    """Yields the names that can stand for this layer in a map, the most exact first."""
    name = portable_name(layer.name)
    yield name
    if layer.expert_group:
        expert_group = portable_name(layer.expert_group)
        projection = name.rpartition(".")[2]
        yield f"{expert_group}.{projection}"
        if projection != "down_proj":
            yield f"{expert_group}.gate_up_proj"
        yield expert_group
    else:
        yield from map(portable_name, bit_map.fused_names(layer.name))


def _match_names(bit_map: BitMap, problem: Problem, other_modules: Collection[str]) -> dict[str, Scheme]:
    keys = _portable_keys(bit_map)
    known = {portable_name(name) for name in other_modules}
    # In a checkpoint's config, which has a default, a key may be a regular expression.
    patterns = {key: compiled(key) for key in bit_map.schemes if bit_map.default and REGEX_SIGNS.search(key)}
    asked = {}
    absent = []
    for unit in problem.units:
        for layer in unit.layers:
            spellings = list(_spellings(layer, bit_map))
            known.update(spellings)
            matches = [keys[name] for name in spellings if name in keys]
            matches += [key for key, pattern in patterns.items() if pattern.search(layer.name)]
            if matches:
                asked[layer.name] = bit_map.schemes[matches[0]]
            elif layer.block is None or unit.float_reason:
                asked[layer.name] = FLOAT
            elif bit_map.default:
                asked[layer.name] = bit_map.default
            else:
                absent.append(layer.name)
    foreign = [name for name in bit_map.schemes if portable_name(name) not in known and name not in patterns]
    if absent or foreign:
        sides = [f"Only in the map: {listing(foreign)}."] if foreign else []
        if absent:
            sides.append(f"Only in the model: {listing(absent)}.")
        raise MixqError(f"This {bit_map.tool} map is for another model. {' '.join(sides)} Make a plan for this one.")
    return asked


def _portable_keys(bit_map: BitMap) -> dict[str, str]:
    """Returns the map's keys by their portable names."""
    keys: dict[str, str] = {}
    for key, scheme in bit_map.schemes.items():
        twin = keys.setdefault(portable_name(key), key)
        if bit_map.schemes[twin] != scheme:
            raise MixqError(f"The map's {twin} and {key} are one layer, with different schemes. Remove one.")
    return keys


def _settle(unit: Unit, wishes: list[Scheme], rules: Rules) -> tuple[Scheme, str]:
    """Returns the unit's scheme, and the reason to report for a layer that asked for another."""
    widest = max(wishes, key=lambda scheme: (scheme.bits, -scheme.group_size))
    reason = "fused with a wider layer" if len(set(wishes)) > 1 else "hf-mixq scales by group, not by row"
    if unit.pinned:
        return min(unit.options, key=lambda scheme: abs(scheme.group_size - widest.group_size)), "pinned on request"
    if widest.is_float:
        return FLOAT, reason
    if widest.bits < unit.hard_floor:
        widest = _spelt(Integer(unit.hard_floor, widest.group_size), rules)
        reason = "hard floor"
    size = widest.group_size if widest.group_size > 0 else max(GROUP_SIZES)
    groups = sorted(GROUP_SIZES, key=lambda group: (group > size, abs(group - size)))
    if not widest.has_own_groups:
        groups.insert(0, size)
    scheme = widest.grouped(groups[0], widest.sym)
    objection = unit.objection(scheme, rules)
    if not objection:
        return scheme, reason
    for width in (Ternary(), *map(Integer, range(2, 9))):
        if width.bits < widest.bits:
            continue
        for group in groups:
            for sym in (widest.sym, True):
                for spelling in rules.runtime.spellings(width):
                    scheme = spelling.grouped(group, sym)
                    if not unit.objection(scheme, rules):
                        return scheme, objection
    return FLOAT, objection
