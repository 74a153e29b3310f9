"""Rounds a model by one plan or several, block by block. The results go to disk, and the model itself stays float."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from hf_mixq.hf.model.passes import Walk, each_block
from hf_mixq.quant import Stack
from hf_mixq.quant.qtensor import join_rows
from hf_mixq.stages.rounding.block import OpenBlock
from hf_mixq.stages.rounding.results import Rounded, RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import Rounder
from hf_mixq.utils import cuda_precision

# How many weights of an embedding or a head are rounded at once.
_HOST_WEIGHTS = 1 << 23
_ACCELERATOR_WEIGHTS = 1 << 26


@dataclass(eq=False)
class Size:
    """One plan's rounder, and where its results go."""

    rounder: Rounder
    results: RoundedModel

    def has(self, block: int | None) -> bool:
        return all(self.rounder.group.gather(self.results.has(block)))

    @property
    def last(self) -> int:
        """The last block that changes. Nothing that is rounded reads the output of a later one."""
        rounder = self.rounder
        blocks = range(rounder.runner.structure.depth)
        return max((index for index in blocks if rounder.layers(index) or rounder.inputs.rounds_cache), default=0)


def rounding(team: Sequence[Size]) -> Walk[None]:
    """Rounds each size into its results, and skips the blocks that an earlier run has already written there.

    The sizes of a `team` have the same kind of rounder and the same inputs, and go through each stage together.
    """
    runner = team[0].rounder.runner
    for size in team:
        if not size.has(None):
            size.results.write(None, round_embeddings(size.rounder))
    last = {size: size.last for size in team if not all(map(size.has, range(runner.structure.depth)))}
    if not last:
        return
    type(team[0].rounder).share([size.rounder for size in last])
    for size in last:
        size.rounder.begin(size.results.read(None))

    @cuda_precision("tf32")
    def step(index: int) -> None:
        # A finished block is opened as the first run opened it, so that a resumed run gives the same bytes.
        blocks = {size: size.rounder.open(index) for size in last if index <= last[size]}
        waiting = {size: block for size, block in blocks.items() if not size.has(index)}
        if waiting:
            round_block(waiting, index)
        for size in last:
            if size in blocks:
                size.rounder.leave(blocks.pop(size), size.results.read(index))
            else:
                size.results.write(index, Rounded())

    yield from each_block(runner, step)


def round_block(blocks: Mapping[Size, OpenBlock], index: int) -> None:
    with ExitStack() as drafts:
        writers = [drafts.enter_context(size.results.writing(index, block.rounded)) for size, block in blocks.items()]
        stages = (size.rounder.stages(block) for size, block in blocks.items())
        for stage_by_size in itertools.zip_longest(*stages, fillvalue=()):
            for (size, block), write, stage in zip(blocks.items(), writers, stage_by_size, strict=True):
                runner = size.rounder.runner
                for stack, matrix in stage:
                    block.rounded.add(stack, matrix.to(runner.devices[index]), runner.weight(block.module, stack))
                    write()


@cuda_precision("tf32")
def round_embeddings(rounder: Rounder) -> Rounded:
    runner = rounder.runner
    structure = runner.structure
    statistics = rounder.statistics(None)
    at_once = _HOST_WEIGHTS if runner.device.type == "cpu" else _ACCELERATOR_WEIGHTS
    rounded = Rounded()
    for layer in rounder.layers(None):
        stack = Stack((layer,))
        table = runner.weight(None, stack)
        # A tied table's errors reach both the embedding and the head, so their Hessians add up.
        uses = [statistics[layer.name]]
        if structure.tied and layer.name == structure.embedding:
            uses.append(statistics[structure.head])
        hessians = [use.hessian for use in uses if use.hessian is not None]
        hessian = torch.stack(hessians).sum(0).to(runner.device) if hessians else None
        round_rows = rounder.table_rounder(stack, hessian, int(uses[-1].gradient_tokens or 0))
        slices = rounder.group.shard(table.split(max(at_once // layer.columns, 1)))
        parts = [round_rows(rows.to(runner.device, torch.float32)).to("cpu") for rows in slices]
        rounded.add(stack, join_rows(rounder.group.unshard(parts)).to(runner.device), table)
    return rounded
