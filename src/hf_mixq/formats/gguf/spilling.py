"""What llama.cpp keeps on a card and what in RAM, under each setting of `-ngl` and `--n-cpu-moe`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from hf_mixq.formats.common.layout import Blueprint
from hf_mixq.formats.common.serving import Use
from hf_mixq.formats.gguf.files import GgufTensor
from hf_mixq.formats.gguf.placement import Template
from hf_mixq.formats.gguf.serving import Buffers, Projector
from hf_mixq.formats.gguf.tables import LAZY_BYTES, TABLE
from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.served_shape import ServedShape
from hf_mixq.hf.model.structure import ModelStructure, is_block_table
from hf_mixq.quant.spill import Held, Holdings, Needs, Overhead, Overheads, Part, Spill

_TABLES = re.compile(r"(token_embd|per_layer_token_embd|position_embd|token_types)\.weight")
_EXPERTS = re.compile(r"\.ffn_(up|down|gate|gate_up)_(ch)?exps")  # what --n-cpu-moe keeps in RAM, biases included
# For these architectures, b9222 loads the blocks for multi-token prediction even if nothing uses them.
_LOADS_MTP = ("qwen35", "qwen35moe")
_ALL_LAYERS = 999


def part_of(tensor: GgufTensor, depth: int) -> Part:
    if tensor.block is None:
        # llama.cpp keeps what precedes the blocks, such as RoPE's factors, with the first block.
        beside_blocks = Part.HEAD if tensor.name.startswith(("output", "cls")) else Part.BLOCK
        return Part.TABLE if _TABLES.fullmatch(tensor.name) else beside_blocks
    if tensor.is_mtp(depth):
        return Part.HEAD
    return Part.EXPERTS if _EXPERTS.search(tensor.name) else Part.BLOCK


def in_spilling_order(tensors: list[GgufTensor], depth: int) -> list[GgufTensor]:
    """Sorts the tensors so that those in RAM come first under any spill.

    llama.cpp keeps the file mapped from the first tensor in RAM to the last, with all that lies between them.
    """
    return sorted(tensors, key=lambda tensor: (part_of(tensor, depth), tensor.block or 0))


@dataclass(frozen=True)
class FixedTensors:
    """Holds the bytes of all that a file has beside the layers whose types are chosen."""

    sizes: Mapping[Held, int]
    largest: Mapping[Held, int]  # the largest single tensor of each kind
    depth: int
    file_depth: int  # with the blocks for multi-token prediction, which `-ngl` counts too
    expert_blocks: tuple[int, ...]

    @classmethod
    def of_template(cls, template: Template, blueprint: Blueprint) -> Self:
        model = template.model
        depth = template.structure.depth
        tensors = []
        for name, tensor in model.tensors.items():
            is_skipped = tensor.is_mtp(depth) and model.architecture not in _LOADS_MTP
            if name not in template.placements and not is_skipped:
                scheme = template.fixed.get(name)
                nbytes = tensor.packed_bytes(scheme) if scheme else tensor.nbytes
                if name != TABLE or nbytes <= LAZY_BYTES:
                    tensors.append((part_of(tensor, depth), tensor.block or 0, nbytes))
        return cls._of(tensors, blueprint, model.get("{}.block_count"))

    @classmethod
    def of_parameters(cls, sizes: Mapping[str, int], blueprint: Blueprint) -> Self:
        """Estimates them for a model that has not been converted, from its parameters' bytes by their names."""
        structure = blueprint.structure
        tensors = []
        for key, nbytes in sizes.items():
            block = re.match(rf"{re.escape(structure.block_list)}\.(\d+)\.", key)
            if is_block_table(key):
                tensors.append((Part.TABLE, 0, nbytes if nbytes <= LAZY_BYTES else 0))
            elif block:
                tensors.append((Part.EXPERTS if ".experts." in key else Part.BLOCK, int(block[1]), nbytes))
            else:
                tensors.append((Part.HEAD, 0, nbytes))
        return cls._of(tensors, blueprint, structure.depth)

    @classmethod
    def _of(cls, tensors: list[tuple[Part, int, int]], blueprint: Blueprint, file_depth: int) -> Self:
        structure = blueprint.structure
        active_share = _active_share(structure, top_k(blueprint.text_config))
        sizes: Counter[Held] = Counter()
        largest: Counter[Held] = Counter()
        for part, block, nbytes in tensors:
            is_mtp = block >= structure.depth
            held = Held(part, block, active_share if part == Part.EXPERTS else 0 if is_mtp else 1)
            sizes[held] += nbytes
            largest[held] = max(largest[held], nbytes)
        expert_blocks = sorted({layer.block for layer in structure.layers if layer.expert and layer.block is not None})
        return cls(sizes, largest, structure.depth, file_depth, tuple(expert_blocks))

    def overheads(self, whole_projector: Projector, shape: ServedShape, use: Use, has_projector: bool) -> Overheads:
        projector = whole_projector if has_projector else Projector()
        holdings = Holdings(self.sizes)
        sizes = np.array(list(self.sizes.values()))
        largest = np.array([self.largest[held] for held in self.sizes])
        buffers = Buffers(shape, use)
        overheads = {}
        for spill in self._spills():
            fixed = holdings.needs(spill, sizes)
            ram_cache = buffers.cache(spill.blocks)
            card_cache = buffers.cache(self.depth) - ram_cache
            borrowed = int(largest[holdings.shares(spill).is_borrowed].max(initial=0))
            if spill.has_card:
                has_experts = any(block >= spill.expert_blocks for block in self.expert_blocks)
                for_blocks = buffers.while_borrowing(spill)
                card_working = max(buffers.on_card(spill, has_experts), for_blocks + borrowed)
                free_staging = card_working - for_blocks
                card_working += projector.on_card
                ram_working = buffers.beside_card(spill) + projector.beside_card
            else:
                card_working = free_staging = 0
                ram_working = buffers.without_card + projector.without_card
            needs = Needs(
                fixed.card + card_cache + card_working,
                fixed.ram + ram_cache + ram_working,
                fixed.card_read,
                fixed.ram_read,
            )
            overheads[spill] = Overhead(needs, card_cache, ram_cache, card_working, free_staging, self._flags(spill))
        return overheads

    def _spills(self) -> Iterator[Spill]:
        """A token reads only a few of a block's experts, so whole blocks leave the card only after all experts have."""
        counts = [0, *(block + 1 for block in self.expert_blocks)]
        yield from map(Spill, counts)
        yield from (Spill(counts[-1], blocks) for blocks in range(1, self.depth + 1))
        yield Spill(counts[-1], self.depth, has_card=False)

    def _flags(self, spill: Spill) -> str:
        """`-ngl` counts the head as a layer. Without `-fit off`, llama.cpp first tries to choose a spill itself."""
        if not spill.has_card:
            return "-ngl 0 -dev none -fit off"
        layers = self.file_depth + 1 - spill.blocks if spill.blocks else _ALL_LAYERS
        experts = f" --n-cpu-moe {spill.expert_blocks}" if spill.expert_blocks else ""
        return f"-ngl {layers}{experts} -fit off"


def _active_share(structure: ModelStructure, active: int) -> float:
    experts = max((layer.expert.index + 1 for layer in structure.layers if layer.expert), default=1)
    return min(active / experts, 1)
