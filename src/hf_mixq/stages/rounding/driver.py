"""Rounds a model by a plan, block by block. The results go to disk, and the model itself stays float."""

import torch

from hf_mixq.quant import Stack
from hf_mixq.quant.qtensor import join_rows
from hf_mixq.stages.rounding.results import Rounded, RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import Rounder
from hf_mixq.utils import cuda_precision, track

# How many weights of an embedding or a head are rounded at once.
_HOST_WEIGHTS = 1 << 23
_ACCELERATOR_WEIGHTS = 1 << 26


def round_model(rounder: Rounder, results: RoundedModel) -> None:
    """Rounds the model into `results`, and skips the blocks that an earlier run has already written there."""
    structure = rounder.runner.structure
    finished = {part for part in structure.by_block if all(rounder.group.gather(results.has(part)))}
    if None not in finished:
        results.write(None, round_embeddings(rounder))
    if finished.issuperset(range(structure.depth)):
        return
    rounder.begin(results.read(None))
    changed = (index for index in range(structure.depth) if rounder.layers(index) or rounder.inputs.rounds_cache)
    last = max(changed, default=0)
    for index in track(range(structure.depth), "Rounding"):
        with cuda_precision("tf32"):
            if index > last:  # nothing that is rounded reads this block's output
                results.write(index, Rounded())
            elif index in finished:
                # The block is opened as the first run opened it, so that a resumed run gives the same bytes.
                rounder.skip_block(rounder.open(index), results.read(index))
            else:
                results.write(index, round_block(rounder, index))


def round_block(rounder: Rounder, index: int) -> Rounded:
    runner = rounder.runner
    block = rounder.open(index)
    for stack, matrix in rounder.round_block(block):
        block.rounded.add(stack, matrix.to(runner.devices[index]), runner.weight(block.module, stack))
    return block.rounded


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
