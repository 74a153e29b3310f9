"""Moves bits between bytes. Bit i of byte j has the number 8 × j + i."""

from collections import Counter
from collections.abc import Mapping
from itertools import zip_longest

import torch
from torch import Tensor

_NO_MOVE = (0, 0, 0, 0)


class Shuffle:
    """Builds bytes from the bits of other bytes, along the last axis.

    It works in passes. In a pass, each new byte takes one old byte, shifts it, and keeps the bits under a mask. Bits
    that move together go in the same pass, so most types are unpacked in one pass or two.
    """

    def __init__(self, sources: Mapping[int, int], span: range, device: torch.device) -> None:
        """`span` numbers the new bytes, and `sources` maps their bits' numbers to old bits. Other bits become zero."""
        self._length = len(span)
        masks: dict[int, Counter[tuple[int, ...]]] = {byte: Counter() for byte in span}
        for target, source in sources.items():
            byte, bit = divmod(target, 8)
            if byte in span:
                rightwards = source % 8 - bit
                # The key is a move: the old byte, a right shift and a left shift. The count is the mask of its bits.
                masks[byte][source // 8, max(rightwards, 0), max(-rightwards, 0)] += 1 << bit
        by_byte = ([(*move, mask) for move, mask in of_byte.items()] for of_byte in masks.values())
        self._passes = []
        for moves in zip_longest(*by_byte, fillvalue=_NO_MOVE):
            # Only a few bytes need the later passes, so a pass leaves out the finished ones at both ends.
            waiting = [place for place, move in enumerate(moves) if move != _NO_MOVE]
            targets = slice(waiting[0], waiting[-1] + 1)
            table = torch.tensor(moves[targets], device=device).T.contiguous()
            self._passes.append((targets, table[0], table[1:].byte()))

    def __call__(self, old: Tensor) -> Tensor:
        new = old.new_zeros(*old.shape[:-1], self._length)
        for targets, places, (right, left, mask) in self._passes:
            piece = old.gather(-1, places.expand(*old.shape[:-1], -1))
            new[..., targets].bitwise_or_(
                piece.bitwise_right_shift_(right).bitwise_left_shift_(left).bitwise_and_(mask)
            )
        return new
