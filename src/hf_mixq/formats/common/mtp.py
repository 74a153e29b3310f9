"""Finds a checkpoint's blocks for multi-token prediction (MTP) by their tensors' names."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hf_mixq.hf.model.structure import is_tower
from hf_mixq.quant import Scheme

_BY_NAME = r"(.*\.)?mtp(_\w+)?\."  # as in mtp.layers.0, model.mtp_layers.0 and model.mtp_block.0


@dataclass(frozen=True)
class MtpBlocks:
    """A checkpoint's blocks for multi-token prediction, which stay float.

    Transformers doesn't load them, but vLLM does for speculative decoding. It looks their layers up under names of its
    own, so a config must call whole blocks float, and not just the stored names.
    """

    patterns: tuple[str, ...] = ()  # regexes that match the start of vLLM's names for the MTP layers
    blocks: tuple[str, ...] = ()  # the MTP blocks that have a block list of their own, such as mtp.layers.0

    def namesakes(self, names: Iterable[str]) -> Iterator[str]:
        """Yields the MTP layers whose names end in one of `names`, as mtp.layers.0.mlp ends in layers.0.mlp."""
        for name in names:
            for owner, mark, block in (path.rpartition("mtp.") for path in self.blocks):
                if mark and name.startswith(f"{block}."):
                    yield from (mark + name, owner + mark + name)


class _Part(NamedTuple):
    """Names a direct child of a block, such as ("model.layers", 3, "self_attn")."""

    block_list: str
    block: int
    name: str


def _parts(names: Iterable[str]) -> set[_Part]:
    matches = (re.match(r"(.*?)\.(\d+)\.(\w+)", name) for name in names)
    return {_Part(match[1], int(match[2]), match[3]) for match in matches if match}


def _either(choices: Iterable[str] | Iterable[int]) -> str:
    return f"({'|'.join(map(str, sorted(choices)))})"


def is_mtp(name: str, depth: object) -> bool:
    number = re.search(r"\.layers\.(\d+)\.", name)
    return bool(
        re.match(_BY_NAME, name)
        or (number and isinstance(depth, int) and int(number[1]) >= depth and not is_tower(name))
    )


def find_mtp(tensors: Iterable[str], schemes: Mapping[str, Scheme], depth: object) -> MtpBlocks:
    """Finds the MTP blocks by the stored tensors' names. `depth` is the model's number of blocks, if it is known."""
    packed = [name for name, scheme in schemes.items() if not (scheme.is_float or is_tower(name))]
    stored = _parts(tensors)
    quantized = _parts(packed)
    block_lists = {part.block_list for part in quantized}
    end = depth if isinstance(depth, int) else max((part.block + 1 for part in quantized), default=0)
    apart = {part for part in stored if re.match(_BY_NAME, f"{part.block_list}.")}
    appended = {part for part in stored if part.block_list in block_lists and part.block >= end}
    if not (apart or appended):
        return MtpBlocks()
    # However MTP blocks are stored, most of vLLM's models number them on from the model's last block.
    numbers = {part.block for part in appended} | {end + part.block for part in apart}
    patterns = [_BY_NAME, rf"(.*\.)?layers\.{_either(numbers)}\."]
    # vLLM's other models number MTP blocks from 0 again. Then only the modules that no ordinary block has, such as
    # eh_proj, can be told apart by name.
    usual = {part.name for part in quantized | (stored - apart - appended)}
    if unusual := {part.name for part in apart | appended} - usual:
        patterns.append(rf"(.*\.)?layers\.\d+\.{_either(unusual)}(\.|$)")
    # Another tool's checkpoint may have packed MTP layers, so a pattern that matches a packed layer is dropped.
    kept = tuple(pattern for pattern in patterns if not any(map(re.compile(pattern).match, packed)))
    return MtpBlocks(kept, tuple(sorted({f"{part.block_list}.{part.block}" for part in apart if _BY_NAME in kept})))
