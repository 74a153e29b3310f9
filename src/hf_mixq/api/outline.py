"""Resolves a job from shapes alone. A dry run reports this, and a run is checked by it before any weight is read."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedModel

from hf_mixq.api.budget import ServingMemory, with_everything
from hf_mixq.api.problem import problem_for
from hf_mixq.formats import format_named
from hf_mixq.formats.common.format import Prepared
from hf_mixq.formats.common.layout import is_mtp
from hf_mixq.hf.model.key_mapping import KeyMapping
from hf_mixq.hf.model.structure import ModelStructure, is_tower
from hf_mixq.spec import MixqError, Settings, Target, format_size
from hf_mixq.spec.names import RUNTIMES
from hf_mixq.spec.reports import Serving
from hf_mixq.stages.allocation.plans import Budget, Problem

# Another format is suggested if it gives the blocks this many more bits per weight, which is worth about 30% of the KL.
_CLEARLY = 0.25
_NAMES = {"embedding": "the embedding", "lm_head": "the head", "tower": "towers", "router": "routers"}


@dataclass(frozen=True)
class Outline:
    model: PreTrainedModel
    settings: Settings
    prepared: Prepared
    problem: Problem
    tokenizer_bytes: int  # within the weight files

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        structure: ModelStructure,
        names: KeyMapping,
        settings: Settings,
        stored_config: Mapping[str, Any],
        tokenizer_bytes: int = 0,
    ) -> "Outline":
        prepared = format_named(settings.candidates).outline(model, structure, names, stored_config)
        prepared = with_everything(model, structure, prepared, settings)
        problem = problem_for(model, settings, prepared, tokenizer_bytes=tokenizer_bytes)
        return cls(model, settings, prepared, problem, tokenizer_bytes)

    @cached_property
    def budget(self) -> Budget:
        """Refuses a target that is out of reach."""
        target = self.settings.target
        least, most = (self.problem.fixed_bytes + size for size in self.problem.byte_range)
        preset_size = self.prepared.sized(target).size if target.preset else None
        # Here the preset's size is only an estimate. It is raised to the smallest possible file if it falls short, so
        # that a dry run doesn't refuse a preset that a real run would accept.
        if preset_size:
            target = replace(target, size=max(preset_size + self.tokenizer_bytes, least))
        return Budget.of(self.problem, target if target.bpw or target.size or target.vram else Target(size=most))

    @property
    def file_bytes(self) -> int:
        return self.problem.fixed_bytes + min(self.budget.nbytes, self.problem.byte_range[1])

    @property
    def serving(self) -> Serving:
        return ServingMemory.of(self.model, self.prepared, self.settings).figures(self.file_bytes)

    @cached_property
    def floats(self) -> dict[str, int]:
        return _floats(self.model, self.prepared, self.problem, format_named(self.settings.candidates).holds_towers)

    @property
    def bpw(self) -> float:
        return 8 * (self.file_bytes - self.problem.fixed_bytes) / self.problem.weights

    @property
    def blocks_bpw(self) -> float:
        """Estimates the bits per weight that are left for the blocks.

        The allocator seldom gives an embedding more than 4 bits, or a head or a tower more than 8.
        """
        left = self.file_bytes - self.problem.fixed_bytes
        weights = 0
        for unit in self.problem.budgeted:
            if unit.layers[0].block is None:
                bits = 4 if unit.layers[0].role == "embedding" and not self.prepared.structure.tied else 8
                left -= unit.stored_bytes(min(unit.options, key=lambda scheme: abs(scheme.bits - bits)))
            else:
                weights += unit.weights
        return 8 * left / max(weights, 1)


def _floats(model: PreTrainedModel, prepared: Prepared, problem: Problem, has_towers: bool) -> dict[str, int]:
    """Returns the bytes that stay float, by reason.

    `has_towers` says whether the weight files hold the towers and the blocks for multi-token prediction (MTP). If they
    don't, those are not counted.
    """
    by_reason: Counter[str] = Counter()
    for unit in problem.units:
        if unit.float_reason:
            what = _NAMES.get(unit.layers[0].role, "layers")
            by_reason[f"{what}: {unit.float_reason}"] += unit.stored_bytes(unit.options[0])
    names = prepared.names
    in_layers = {layer.parameter for layer in prepared.structure.layers}
    sizes = {
        key: names.direct.get(key, [parameter])[0].nbytes
        for key, parameter in model.named_parameters()
        if key not in in_layers
    }
    sizes |= {tensor.key: tensor.nbytes for tensor in names.unloaded}
    packed = {f"{name}.weight" for name in prepared.unloaded_layers}
    mtp = towers = 0
    if has_towers:
        mtp = sum(size for key, size in sizes.items() if is_mtp(key, prepared.structure.depth) and key not in packed)
        towers = sum(size for key, size in sizes.items() if is_tower(key))
    why = "they are packed only in a budget of bytes, where the format's runtime loads that"
    is_packed = any(layer.role == "tower" for layer in prepared.structure.layers)
    by_reason[f"towers: {'what is outside their blocks' if is_packed else why}"] += towers
    by_reason[f"MTP blocks: {'what joins them to the model' if packed else why}"] += mtp
    rest = prepared.other_bytes - towers - mtp
    rest -= sum(layer.scheme.packed_bytes(*layer.size) for layer in prepared.unloaded_layers.values())
    by_reason["norms, biases and headers"] += max(rest, 0)
    return {reason: size for reason, size in by_reason.most_common() if size}


def format_advice(structure: ModelStructure, names: KeyMapping, own: Outline) -> str | None:
    """Suggests another format of the same runtime, if it would leave the blocks clearly more of the same bytes."""
    settings = own.settings
    given = settings.candidates
    others = {}
    for format in RUNTIMES[given.runtime]:
        if format == format_named(given).name or settings.target.preset:
            continue
        changed = replace(settings, target=Target(size=own.file_bytes), candidates=replace(given, format=format))
        try:
            others[format] = Outline.of(own.model, structure, names, changed, {}).blocks_bpw
        except MixqError:
            continue
    if not others:
        return None
    best = max(others, key=others.__getitem__)
    if others[best] < own.blocks_bpw + _CLEARLY or own.blocks_bpw > 7:
        return None
    size = "" if settings.target.counts_bytes else f" --size {format_size(own.file_bytes).replace(' ', '')}"
    return (
        f"With `--format {best}{size}`, the same bytes give the blocks about {min(others[best], 8.5):.1f} "
        f"bits per weight, where this leaves them about {own.blocks_bpw:.1f}."
    )
