"""Groups layers into units that share a scheme, and lists the schemes that each may take."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_mixq.quant import FLOAT, USUAL_SPLITS, WORD, Integer, Layer, Runtime, Scheme, head_split_objection
from hf_mixq.quant.layer import TOWER
from hf_mixq.quant.ranges import Ranges
from hf_mixq.quant.scheme import FP16_MAX
from hf_mixq.quant.types import BY_WIDTH, scheme_named
from hf_mixq.quant.types.tensor_core import TensorCoreType
from hf_mixq.spec import MixqError, Target, listing, suggest, warn
from hf_mixq.spec.roles import HARD_FLOORS
from hf_mixq.spec.settings import Candidates
from hf_mixq.utils import compiled, grouped

BLOCKS_ONLY = "a bits-per-weight budget covers the blocks only"
REGEX_SIGNS = re.compile(r"[\\^$(|+*\[]")  # only a name with one of these may be a regular expression
_WIDEST_ASYMMETRIC = 6
_UNSEEN_BITS = 8  # the bit width of a tower that calibration doesn't run
# The share of the blocks' weights that may stay float because none of the types that the user asked for fits them.
_MOST_LEFT_FLOAT = 0.05


@dataclass(frozen=True)
class Rules:
    runtime: Runtime
    bits: tuple[Scheme, ...]  # the types that the user allows; empty for all of the runtime's
    group_sizes: tuple[int, ...]
    overrides: Mapping[str, Scheme]
    skip: tuple[str, ...]
    floors: Mapping[str, int]
    tensor_parallel: int
    counts_whole_file: bool  # if set, the head competes with the blocks for the same bytes
    weighs_speed: bool
    fills_budget: bool
    chooses_split: bool  # if set, `tensor_parallel` is raised as far as the model allows
    is_uniform: bool
    format: str | None  # None for the runtime's default
    has_images: bool = False  # whether the calibration data has images, which vision towers need

    @classmethod
    def of(cls, given: Candidates, target: Target, runtime: Runtime) -> "Rules":
        bits = tuple(sorted({scheme for width in given.widths or () for scheme in runtime.spellings(BY_WIDTH[width])}))
        if given.widths is not None and (not bits or not all(map(runtime.loads, bits))):
            known = listing((width.width for width in sorted(runtime.widths + runtime.rare_widths)), 20)
            raise MixqError(
                f"bits={[*given.widths]}: {runtime.name} runs {known}. Choose from those, or change the runtime."
            )
        return cls(
            runtime,
            bits,
            given.group_sizes,
            {pattern: scheme_named(name) for pattern, name in given.pins.items()},
            given.skip,
            {role: int(BY_WIDTH[width].bits) for role, width in given.floors.items()},
            given.tensor_parallel or 1,
            counts_whole_file=bool(target.counts_bytes or target.size or target.max_kl or target.preset)
            and not given.is_uniform,
            fills_budget=bool(target.preset) and not given.is_uniform,
            is_uniform=given.is_uniform,
            # The kernels' times are a CPU's, so they don't count for a file that is made for a card alone.
            weighs_speed=given.weighs_speed and bool(runtime.kernel_times) and bool(target.ram or not target.vram),
            format=given.format,
            chooses_split=not (given.tensor_parallel or target.plan),  # a plan's group sizes are the user's choice
        )


@dataclass(frozen=True)
class Unit:
    name: str
    layers: tuple[Layer, ...]
    options: tuple[Scheme, ...]
    float_reason: str | None = None  # set when float is the only option, which takes the unit out of the budget
    pinned: bool = False
    exact: Scheme | None = None  # the option that keeps the values of a quantized source

    @property
    def weights(self) -> int:
        return sum(layer.weights for layer in self.layers)

    @property
    def in_block(self) -> bool:
        """Whether this is none of the embedding, the head and the towers."""
        return self.layers[0].block is not None

    @cached_property
    def packed_options(self) -> list[Scheme]:
        return [scheme for scheme in self.options if not scheme.is_float]

    @property
    def hard_floor(self) -> int:
        return max(HARD_FLOORS.get(layer.role, 0) for layer in self.layers)

    def is_lossless(self, scheme: Scheme) -> bool:
        return scheme.is_float or (scheme == self.exact and scheme.inputs is None)

    def stored_bytes(self, scheme: Scheme) -> int:
        return sum(layer.stored_bytes(scheme) for layer in self.layers)

    def objection(self, scheme: Scheme, rules: Rules) -> str | None:
        kinds = {layer.signature: layer for layer in self.layers}
        objections = (rules.runtime.objection(layer, scheme, rules.tensor_parallel) for layer in kinds.values())
        return next(filter(None, objections), None)


def option_table(units: Sequence[Unit], value: Callable[[Unit, Scheme], float], fill: float = 0) -> NDArray[Any]:
    """Returns each option's `value` as [units, options]. The rows of units with fewer options end with `fill`."""
    rows = ([value(unit, scheme) for scheme in unit.options] for unit in units)
    return np.column_stack(list(itertools.zip_longest(*rows, fillvalue=fill)))


def build_units(
    layers: Sequence[Layer], rules: Rules, other_modules: Collection[str] = (), tied_head: str | None = None
) -> list[Unit]:
    """Groups `layers` into units, each with the schemes that it may take.

    `other_modules` stay float anyway, so a pattern in `rules.skip` that matches only them is no error.
    """
    names = [layer.name for layer in layers]
    pins: dict[str, Scheme] = {}
    for pattern, scheme in rules.overrides.items():
        pins |= dict.fromkeys(matching(pattern, names, "overrides"), scheme)
    for pattern in rules.skip:
        pins |= dict.fromkeys(matching(pattern, [*names, *other_modules], "modules_to_not_convert"), FLOAT)
    if tied_head in pins:
        pins |= {layer.name: FLOAT for layer in layers if layer.role == "embedding" and "per_layer" not in layer.name}

    members = group_layers(layers, rules.runtime)
    units = [_with_options(Unit(name, tuple(group), (FLOAT,)), pins, rules) for name, group in members.items()]
    if all(unit.float_reason for unit in units):
        reasons = listing(dict.fromkeys(unit.float_reason for unit in units if unit.in_block), 2)
        raise MixqError(
            f"No layer can be quantized ({reasons}). Skip fewer layers, or change the runtime or the group sizes."
        )
    _require_named_types(units, rules)
    return units


def _require_named_types(units: Sequence[Unit], rules: Rules) -> None:
    """Raises if the types that the user asked for leave too many of the blocks' weights float.

    A few odd layers may stay float, but a file must be mostly what was asked for.
    """
    if not rules.bits or not (rules.is_uniform or all(width.has_own_groups for width in rules.bits)):
        return
    blocks = [unit for unit in units if unit.in_block]
    plain = Integer(8, WORD)
    unfit = [unit for unit in blocks if unit.float_reason and not (unit.pinned or unit.objection(plain, rules))]
    if sum(unit.weights for unit in unfit) > _MOST_LEFT_FLOAT * sum(unit.weights for unit in blocks):
        first = max(unfit, key=lambda unit: unit.weights)
        fitting = [width for width in rules.runtime.rare_widths if width.block and not first.objection(width, rules)]
        way_out = f"Use {listing(fitting, 6)}, or keep" if fitting else "Keep"
        raise MixqError(
            f"{first.layers[0].name} can't be {' or '.join(map(str, rules.bits))}: {first.float_reason}. {way_out} "
            "it and its like float with modules_to_not_convert."
        )


def group_layers(layers: Sequence[Layer], runtime: Runtime) -> dict[str, list[Layer]]:
    """Returns the layers that must share a scheme, by their unit's name.

    Servers fuse layers that read the same input, and each new architecture does so differently. So a layer that
    `runtime.fused` doesn't list joins the unit of the other layers that read its input, unless those layers belong to
    several units.
    """
    names = {layer.name: layer.storage.unit if layer.storage else runtime.unit_name(layer.name) for layer in layers}
    readers = defaultdict(list)
    for layer in layers:
        if runtime.server and layer.first_reader and not runtime.objection(layer, runtime.widths[0].grouped(WORD)):
            readers[layer.first_reader].append(layer.name)
    for sharing in readers.values():
        known = {names[name] for name in sharing if names[name] != name}
        loose = [name for name in sharing if names[name] == name and name.rpartition(".")[2] not in runtime.fused]
        if loose and len(known) <= 1:
            names |= dict.fromkeys(loose, known.pop() if known else loose[0])
    return grouped(layers, lambda layer: names[layer.name])


def _with_options(unit: Unit, pins: Mapping[str, Scheme], rules: Rules) -> Unit:
    """Returns the float `unit` with the schemes that it may take, or else with the reason that it stays float."""
    first = unit.layers[0]
    runtime = rules.runtime
    pin = _shared_pin(unit, pins, runtime)
    if pin == FLOAT:
        return replace(unit, float_reason="kept float on request", pinned=True)
    if first.refusal:
        raise MixqError(
            f"{first.name} can't be packed for {runtime.name}: {first.refusal}. Use another runtime, or keep it and "
            f"its like float with --skip {first.module_name.rpartition('.')[2]} (modules_to_not_convert=)."
        )
    if pin and pin.bits < unit.hard_floor:
        raise MixqError(
            f"overrides: {first.name} is pinned to {pin}, under the hard floor of {unit.hard_floor} bits for "
            f"{first.role} layers. Narrow the pattern, or pin it higher."
        )
    wanted = _wanted(unit, pin, rules)
    options = [scheme for scheme in wanted if not unit.objection(scheme, rules)]
    if not options:
        reason = unit.objection(wanted[0], rules) or ""
        if pin:
            raise MixqError(f"overrides: {first.name} can't be {pin}: {reason}. Change the pattern or the runtime.")
        fitting = [width for width in runtime.widths if width.block and not unit.objection(width, rules)]
        if rules.bits and fitting:
            raise MixqError(
                f"bits: {first.name} can be none of them: {reason}. Add one of {listing(fitting, 12)}, or keep it "
                "float with modules_to_not_convert."
            )
        if first.expert_group and not first.storage:
            raise MixqError(
                f"The experts in {first.expert_group} can't be packed: {reason}. Change the runtime or the group "
                'sizes, or keep them float with modules_to_not_convert=["experts"].'
            )
        return replace(unit, float_reason=reason)
    if pin:
        return replace(unit, options=tuple(options), pinned=True)
    if not (unit.in_block or rules.counts_whole_file or runtime.packs_embedding):
        reason = "a preset of one type covers the blocks only" if rules.is_uniform else BLOCKS_ONLY
        return replace(unit, float_reason=reason)
    # A preset, which fills its budget, packs all that it can.
    is_optional = not unit.in_block and rules.counts_whole_file and not rules.fills_budget
    if is_optional or (runtime.mixes_float and not rules.bits):
        options.append(FLOAT)
    return replace(unit, options=tuple(options))


def _shared_pin(unit: Unit, pins: Mapping[str, Scheme], runtime: Runtime) -> Scheme | None:
    pinned = {layer.name: pins[layer.name] for layer in unit.layers if layer.name in pins}
    if not pinned:
        return None
    schemes = sorted(set(pinned.values()))
    if len(schemes) > 1:
        raise MixqError(
            f"{runtime.name} fuses {listing(pinned, 3)}, but they are pinned to {listing(schemes)}. "
            'Give them one scheme, or use runtime="transformers" and its default format.'
        )
    if len(pinned) < len(unit.layers):
        parts = listing(dict.fromkeys(layer.own_name for layer in unit.layers))
        warn(f"{runtime.name} fuses {parts}, so pinning one to {schemes[0]} pins them all.")
    return schemes[0]


def _wanted(unit: Unit, pin: Scheme | None, rules: Rules) -> list[Scheme]:
    if pin:
        groups = (pin.group_size,) if pin.group_size else rules.group_sizes
        spellings = rules.runtime.spellings(pin)
        return list(dict.fromkeys(width.grouped(group, pin.sym) for width in spellings for group in groups))
    widths = [width for width in rules.bits or rules.runtime.widths if width.bits >= unit.hard_floor]
    least = rules.runtime.narrowest_embedding
    if least and unit.layers[0].role == "embedding" and not rules.bits:
        widths = [width for width in widths if width.precision >= least.precision]
    if not unit.in_block:  # activations are calibrated within the blocks only
        widths = [width for width in widths if not isinstance(width, TensorCoreType)] or list(rules.runtime.widths)
    if unit.layers[0].role == TOWER and not (rules.has_images and re.search("vis|image", unit.name)):
        widths = list(rules.runtime.spellings(Integer(_UNSEEN_BITS)))
    schemes = (
        width.grouped(group, sym)
        for width in widths or rules.runtime.spellings(Integer(unit.hard_floor))
        for group in rules.group_sizes
        for sym in (True, False)
        if sym or width.bits <= min(rules.runtime.widest_asymmetric, _WIDEST_ASYMMETRIC)
    )
    return list(dict.fromkeys(schemes))


def matching(pattern: str, names: Collection[str], option: str) -> set[str]:
    """Returns the names that hold the pattern as whole dotted parts, with shell wildcards, or else as a regex."""
    wildcard = re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*"))
    matches = {name for name in names if wildcard.match(f".{name}.")}
    if not matches and REGEX_SIGNS.search(pattern):
        try:
            matches = set(filter(compiled(pattern).search, names))
        except MixqError as error:
            raise MixqError(f"{option}: {pattern!r:.100} matches no layer by name. {error}") from None
    if not matches:
        parts = pattern.count(".") + 1
        endings = {".".join(name.split(".")[-parts:]) for name in names}
        hint = suggest(pattern, endings) or f" Names look like {max(names, key=len)!r}."
        raise MixqError(f"{option}: {pattern!r} matches no layer.{hint}")
    return matches


def surviving(units: Sequence[Unit], rules: Rules) -> list[Unit]:
    """Keeps only the options that work on `rules.tensor_parallel` ranks. A unit may be left with none.

    vLLM computes nonsense if a group straddles two ranks.
    """
    return [replace(unit, options=tuple(s for s in unit.options if not unit.objection(s, rules))) for unit in units]


def without_overflows(unit: Unit, ranges: Ranges, rules: Rules) -> Unit:
    measured = [ranges[name] for name in {layer.module_name for layer in unit.layers} if name in ranges]

    def is_safe(scheme: Scheme) -> bool:
        return not any(rules.runtime.overflows(scheme, peaks) for peaks in measured)

    safe = tuple(filter(is_safe, unit.options))
    if not safe:
        name = unit.layers[0].module_name
        others = [width for width in rules.runtime.widths if is_safe(width) and not unit.objection(width, rules)]
        nearest = min(others, key=lambda other: abs(other.precision - unit.options[0].precision))
        largest = max(peaks.input_sums for peaks in measured)
        raise MixqError(
            f"{name} can't be {listing(unit.options)}: its inputs add up to {largest:,.0f}"
            f", and on a GPU, {rules.runtime.name} keeps those sums in fp16, which ends at {FP16_MAX:,.0f}. Pin it to "
            f"another type, as in --override {name}={nearest} (overrides=)."
        )
    return replace(unit, options=safe)


def widest_split(units: Sequence[Unit], rules: Rules, heads: Sequence[int | None]) -> int:
    """Returns the most tensor-parallel ranks that the attention heads and the units allow.

    A group size that fits this many ranks also fits fewer.
    """

    def fits(ways: int) -> bool:
        kept = surviving(units, replace(rules, tensor_parallel=ways))
        return not head_split_objection(*heads, ways=ways) and all(unit.options for unit in kept)

    return max(filter(fits, USUAL_SPLITS), default=1) if rules.runtime.server else 1
