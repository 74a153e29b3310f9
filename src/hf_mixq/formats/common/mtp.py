"""The names of a checkpoint's blocks for multi-token prediction (MTP), which stay float.

Transformers' models don't load them, but vLLM does for speculative decoding. It looks their layers up in the
quantization config under names of its own, so a config must call whole blocks float, and not just the stored names.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hf_mixq.quant.scheme import Scheme

_BY_NAME = r"(.*\.)?mtp(_\w+)?\."  # as in mtp.layers.0, model.mtp_layers.0 and model.mtp_block.0


@dataclass(frozen=True)
class MtpBlocks:
    patterns: tuple[str, ...] = ()  # that match the start of the names that vLLM has for their layers
    blocks: tuple[str, ...] = ()  # those that are numbered apart from the model's own, such as mtp.layers.0

    def namesakes(self, names: Iterable[str]) -> Iterator[str]:
        """The layers of these blocks whose names end in one of `names`, as mtp.layers.0.mlp ends in layers.0.mlp."""
        for name in names:
            for owner, mark, block in (one.rpartition("mtp.") for one in self.blocks):
                if mark and name.startswith(f"{block}."):
                    yield from (mark + name, owner + mark + name)


class _Part(NamedTuple):
    """A module right under a block: model.layers, 3 and self_attn."""

    stack: str
    block: int
    name: str


def _parts(names: Iterable[str]) -> set[_Part]:
    matches = (re.match(r"(.*?)\.(\d+)\.(\w+)", name) for name in names)
    return {_Part(match[1], int(match[2]), match[3]) for match in matches if match}


def _either(choices: Iterable[str] | Iterable[int]) -> str:
    return f"({'|'.join(map(str, sorted(choices)))})"


def find_mtp(tensors: Iterable[str], schemes: Mapping[str, Scheme], depth: object) -> MtpBlocks:
    """From the names of the stored tensors, the layers' schemes, and the number of blocks, if that is known."""
    packed = [name for name, scheme in schemes.items() if not scheme.is_float]
    stored, own = _parts(tensors), _parts(packed)
    stacks = {part.stack for part in own}
    end = depth if isinstance(depth, int) else max((part.block + 1 for part in own), default=0)
    apart = {part for part in stored if re.match(_BY_NAME, f"{part.stack}.")}
    appended = {part for part in stored if part.stack in stacks and part.block >= end}
    if not (apart or appended):
        return MtpBlocks()
    # However they are stored, most of vLLM's models count them on from the last block.
    numbers = {part.block for part in appended} | {end + part.block for part in apart}
    patterns = [_BY_NAME, rf"(.*\.)?layers\.{_either(numbers)}\."]
    # Others count from 0 again. Then only the parts that no other block has, such as eh_proj, tell them apart.
    usual = {part.name for part in own | (stored - apart - appended)}
    if unusual := {part.name for part in apart | appended} - usual:
        patterns.append(rf"(.*\.)?layers\.\d+\.{_either(unusual)}(\.|$)")
    # A checkpoint from another tool may have packed them.
    kept = tuple(pattern for pattern in patterns if not any(map(re.compile(pattern).match, packed)))
    return MtpBlocks(kept, tuple(sorted({f"{part.stack}.{part.block}" for part in apart if _BY_NAME in kept})))
