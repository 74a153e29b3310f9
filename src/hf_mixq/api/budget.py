"""Handles budgets in bytes.

It estimates the memory for serving, finds the largest file that fits a given memory, and decides which layers outside
the blocks are packed.
"""

import bisect
import math
from dataclasses import replace
from functools import partial

import numpy as np

from hf_mixq.api.plan_files import load_map
from hf_mixq.formats import format_named
from hf_mixq.formats.common.format import Prepared
from hf_mixq.formats.common.layout import Blueprint
from hf_mixq.formats.common.serving import Use
from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.served_shape import served_shape
from hf_mixq.hf.model.settings import rope_of, rope_switch
from hf_mixq.quant import portable_name
from hf_mixq.quant.spill import CARD_BANDWIDTH, RAM_BANDWIDTH, Holdings, Spill
from hf_mixq.spec import MixqError, Settings, format_size
from hf_mixq.spec.reports import Placement, Serving
from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.stages.allocation.sides import held
from hf_mixq.stages.allocation.units import Unit

DEFAULT_CONTEXT = 8192
_UNTIED_BITS = 12.5  # bits per weight of an 8-bit head plus a 4-bit embedding, which replace one tied float matrix
_LEAST_GAIN = 0.1  # the bits per weight that untying the head must free for the blocks
# If the blocks get this many bits per weight or more, the head is not untied: the blocks then lose no more quality than
# a packed embedding and head would.
_AMPLE = 6


class TooLittleMemory(MixqError):
    """Even the smallest file doesn't fit the card."""


class ServingMemory:
    """Estimates the memory that each device needs to serve one sequence."""

    def __init__(self, prepared: Prepared, settings: Settings) -> None:
        candidates = settings.candidates
        format = format_named(candidates)
        runtime = format.target(candidates.runtime)
        structure = prepared.structure
        config = prepared.text_config
        given = settings.serving.context or 0
        shape = served_shape(prepared.model, structure, config)
        longest = shape.longest_context
        if longest and given > longest:
            raise MixqError(f"context={given} is past the model's own, {longest}. Give that, or less.")
        exact = format.exact_context(config)
        if exact and given > exact:
            raise MixqError(
                f"context={given}: {runtime.name} ignores this model's sliding window, and is wrong past {exact} "
                "tokens. Give that, or use another runtime."
            )
        # LongRoPE has other scaling factors for texts longer than `switch` tokens. A server whose context is longer
        # than that applies them to short texts too, so the default context is at most `switch`.
        switch = rope_switch(config) if rope_of(config).get("rope_type") == "longrope" else None
        context = given or min(filter(None, (DEFAULT_CONTEXT, longest, exact, switch)))
        self.use = Use(context, settings.serving.kv_cache, (runtime.server and candidates.tensor_parallel) or 1)
        if not structure.predicts_tokens:  # an embedding or scoring model generates nothing, so it has no KV cache
            shape = replace(shape, attention=(), states=(), vocabulary=0)
        self.beside = partial(format.beside_weights, runtime, shape)
        # This also refuses a type of KV cache that the runtime can't have.
        self.is_unpacked = self.beside(self.use).is_unpacked
        self.float_bytes = prepared.other_bytes + sum(2 * layer.weights for layer in structure.layers)
        self.side_bytes = prepared.side_bytes if candidates.has_projector else 0
        self.is_requested = bool(given or settings.target.vram or settings.target.ram)
        self.overheads = prepared.overheads(shape, self.use, candidates.has_projector) if prepared.overheads else {}
        self._target = settings.target
        self._top_k = top_k(config)
        self._tied = structure.tied

    def of_plan(self, plan: Plan, file_bytes: int) -> Serving:
        """Returns `figures`, with the ways to place the file if the runtime can use a card and RAM at once."""
        serving = self.figures(file_bytes)
        if not self.overheads:
            return serving
        holdings = Holdings(held(unit, self._top_k, self._tied) for unit in plan.units)
        sizes = np.array(list(map(Unit.stored_bytes, plan.units, plan.choices)))

        def placed(spill: Spill) -> Placement:
            overhead = self.overheads[spill]
            needs = holdings.needs(spill, sizes, overhead)
            return {
                "card_bytes": needs.card,
                "ram_bytes": needs.ram,
                "cpu_moe_blocks": spill.expert_blocks,
                "cpu_blocks": spill.blocks,
                "card_read_bytes": needs.card_read,
                "ram_read_bytes": needs.ram_read,
                "card_bandwidth": CARD_BANDWIDTH,
                "ram_bandwidth": RAM_BANDWIDTH,
                "tokens_a_second": needs.tokens_a_second,
                "flags": overhead.flags,
            }

        serving["card_alone"] = placed(Spill())
        expert_blocks = max(spill.expert_blocks for spill in self.overheads)
        if expert_blocks:
            serving["experts_in_ram"] = placed(Spill(expert_blocks))
        if plan.spill:
            overhead = self.overheads[plan.spill]
            placement = serving["placement"] = placed(plan.spill)
            serving["total_bytes"] = placement["card_bytes"]
            serving["ram_bytes"] = placement["ram_bytes"]
            serving["kv_cache_bytes"] = overhead.card_cache + overhead.ram_cache
            serving["working_bytes"] = overhead.card_working
            if self._target.ram:
                serving["unused_ram_bytes"] = self._target.ram - placement["ram_bytes"]
        elif self._target.vram:
            serving["placement"] = serving["card_alone"]
        return serving

    def figures(self, file_bytes: int, context: int | None = None) -> Serving:
        use = replace(self.use, context=context or self.use.context)
        beside = self.beside(use)
        weights = -(-(self.float_bytes if self.is_unpacked else file_bytes + self.side_bytes) // use.ways)
        total = math.ceil((weights + beside.cache_bytes + beside.working_bytes) / beside.used_share)
        return {
            "context_tokens": use.context,
            "kv_cache_bytes": beside.cache_bytes,
            "working_bytes": total - weights - beside.cache_bytes,
            "total_bytes": total,
            "kv_cache": use.kv_cache,
            "devices": use.ways,
            "is_requested": self.is_requested,
        }

    def largest_file(self, vram: int, least: int = 0) -> int:
        """Returns the largest file size that `vram` can serve. Raises if that is less than `least` bytes."""
        if self.is_unpacked:
            raise MixqError(
                "Transformers unpacks this format to float, so no size of it saves memory. Leave format out."
            )
        sizes = range(vram * self.use.ways + 1)
        largest = bisect.bisect_right(sizes, vram, key=lambda size: self.figures(size)["total_bytes"]) - 1
        if not least or largest >= least:
            return largest
        contexts = range(1, self.use.context)
        needs = self.figures(least)
        longest = bisect.bisect_right(contexts, vram, key=lambda context: self.figures(least, context)["total_bytes"])
        way_out = f"The longest context that fits is {longest} tokens." if longest else "No context would fit."
        others = "" if self.overheads else ', tensor_parallel or runtime="llama.cpp"'
        raise TooLittleMemory(
            f"target_vram={format_size(vram)} is too little: the smallest file, {format_size(least)}, takes "
            f"{format_size(needs['total_bytes'])} to serve {self.use.context} tokens, with "
            f"{format_size(needs['kv_cache_bytes'])} of cache. {way_out} A smaller kv_cache{others} may also help."
        )


def with_everything(blueprint: Blueprint, prepared: Prepared, settings: Settings) -> Prepared:
    """Extends `prepared` with the layers outside the blocks that the runtime can load packed, such as the head.

    They are added only under a budget in bytes, or under a plan that packs some of them. Adding them may untie the head
    from the embedding. `blueprint` is the one that `prepared` was made from.
    """
    structure = blueprint.structure
    target = settings.target
    given = settings.candidates
    format = format_named(given)

    def packing_more(unties: bool) -> Prepared:
        return format.packing_more(blueprint, format.target(given.runtime), given.tensor_parallel, unties) or prepared

    if target.plan:
        named = {portable_name(name) for name, scheme in load_map(target.plan).schemes.items() if not scheme.is_float}
        extended = packing_more(portable_name(structure.head) in named)
        added = {layer.name for layer in extended.structure.layers} - {layer.name for layer in structure.layers}
        return extended if named.intersection(map(portable_name, added)) else prepared
    if not target.counts_bytes:
        return prepared
    tied = packing_more(False)
    is_skipped = any(word.strip(".*") in name for word in given.skip for name in (structure.head, structure.embedding))
    if is_skipped or target.ram or not structure.tied:
        return tied
    size = target.size or ServingMemory(tied, settings).largest_file(target.vram or 0)
    table = next(layer for layer in structure.layers if layer.name == structure.embedding)
    blocks = sum(layer.weights for layer in structure.block_layers)
    others = sum(layer.weights for layer in tied.structure.by_block[None]) - table.weights
    bits = 8 * (size - tied.other_bytes - others - table.weights * table.float_size) / blocks
    gain = (8 * table.float_size - _UNTIED_BITS) * table.weights / blocks
    return packing_more(True) if bits < _AMPLE and gain > _LEAST_GAIN else tied
