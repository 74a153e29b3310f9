"""Which of a model's tensors are on a card and which in RAM, for a runtime that can serve from both at once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Speeds are stated for these bandwidths, in bytes a second: a 24 GB gaming card's, and two channels of DDR5's.
CARD_BANDWIDTH = 900_000_000_000
RAM_BANDWIDTH = 60_000_000_000


class Part(IntEnum):
    TABLE = 0  # an embedding that is only looked up, and therefore always stays in RAM
    TIED = 1  # an embedding that is the head too, so that both sides need it
    EXPERTS = 2  # a block's routed experts
    BLOCK = 3  # all else in a block
    HEAD = 4  # all that follows the blocks


class Held(NamedTuple):
    """Describes a tensor, or several that are always on the same side."""

    part: Part
    block: int = 0
    read_share: float = 1.0  # the share of its bytes that one token reads
    copies: int = 1  # 2 if the file stores a tied table twice, once for each side


@dataclass(frozen=True)
class Spill:
    """Says what stays in RAM. The rest is on the card."""

    expert_blocks: int = 0  # the routed experts of this many first blocks
    blocks: int = 0  # this many first blocks as a whole, with their caches
    has_card: bool = True


class Needs(NamedTuple):
    card: int
    ram: int
    card_read: int  # the bytes of weights that one token reads from the card
    ram_read: int

    @property
    def tokens_a_second(self) -> float:
        return 1 / (self.card_read / CARD_BANDWIDTH + self.ram_read / RAM_BANDWIDTH)


@dataclass(frozen=True)
class Overhead:
    """What the runtime needs under one spill, beside the layers whose types are chosen."""

    needs: Needs
    card_cache: int
    ram_cache: int
    card_working: int
    # To read a prompt, the card borrows tensors from RAM, one at a time. One of up to this many bytes fits in its
    # working memory, and a larger one adds the difference.
    free_staging: int
    flags: str  # the runtime's flags that give this spill

    def staging(self, largest: int) -> int:
        return max(largest - self.free_staging, 0)


Overheads = Mapping[Spill, Overhead]  # from the least in RAM to the most


class Shares(NamedTuple):
    """Holds, for each tensor, the share of its bytes that each side keeps, and that a token reads there."""

    card: NDArray[np.float64]
    ram: NDArray[np.float64]
    card_read: NDArray[np.float64]
    ram_read: NDArray[np.float64]
    is_borrowed: NDArray[np.bool_]


class Holdings:
    """Adds up the bytes of a list of tensors on each side."""

    def __init__(self, tensors: Iterable[Held]) -> None:
        table = np.array(list(tensors), float).reshape(-1, len(Held._fields))
        self.parts, self.blocks, self.read_shares, self.copies = table.T

    def shares(self, spill: Spill) -> Shares:
        is_table = self.parts == Part.TABLE
        is_tied = self.parts == Part.TIED
        read = np.where(is_table, 0, self.read_shares / self.copies)
        if not spill.has_card:
            nothing = np.zeros(len(read))
            return Shares(nothing, nothing + 1, nothing, read, nothing > 0)
        is_borrowed = (self.parts == Part.EXPERTS) & (self.blocks < spill.expert_blocks)
        is_borrowed |= np.isin(self.parts, (Part.EXPERTS, Part.BLOCK)) & (self.blocks < spill.blocks)
        on_card = ~(is_table | is_borrowed)
        in_ram = ~on_card | is_tied
        return Shares(on_card / self.copies, in_ram / self.copies, on_card * read, is_borrowed * read, is_borrowed)

    def needs(self, spill: Spill, sizes: NDArray[np.int64], overhead: Overhead | None = None) -> Needs:
        """Returns what tensors of these sizes need, together with the runtime's `overhead` if that is given."""
        shares = self.shares(spill)
        totals = np.stack([shares.card, shares.ram, shares.card_read, shares.ram_read]) @ sizes
        if overhead:
            totals += overhead.needs
            totals[0] += overhead.staging(sizes[shares.is_borrowed].max(initial=0))
        return Needs(*map(round, totals))
