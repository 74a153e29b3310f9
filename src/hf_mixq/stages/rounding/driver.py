"""Rounds a model by a plan, block by block. The results go to disk, and the model itself stays float."""

import torch

from hf_mixq.quant import Stack
from hf_mixq.quant.qtensor import join_rows
from hf_mixq.stages.calibration.statistics import Statistics
from hf_mixq.stages.rounding.results import Rounded, RoundedModel
from hf_mixq.stages.rounding.rounders.rtn import Rounder
from hf_mixq.utils import cuda_precision, track

# How many weights of an embedding or a head are rounded at once.
_HOST_WEIGHTS = 1 << 23
_ACCELERATOR_WEIGHTS = 1 << 26


def round_model(rounder: Rounder, results: RoundedModel) -> None:
    """Rounds the model into `results`, and skips the blocks that an earlier run has already written there."""
    structure = rounder.structure
    finished = {part for part in structure.by_block if all(rounder.group.gather(results.has(part)))}
    if None not in finished:
        results.write(None, round_embeddings(rounder))
    if finished.issuperset(range(structure.depth)):
        return
    rounder.begin(results.read(None))
    last = max(
        layer.block or 0 for layer in structure.layers if layer.name in rounder.schemes or rounder.inputs.rounds_cache
    )
    for index in track(range(structure.depth), "Rounding"):
        if index > last:
            results.write(index, Rounded())
        elif index in finished:
            with cuda_precision("tf32"):
                block = rounder.runner.open(index)
                rounder.transform(index, block)  # as the first run did, so that a resumed run gives the same bytes
                rounder.find_peaks(index, block)
                rounder.skip_block(index, block, results.read(index))
        else:
            results.write(index, round_block(rounder, index))


@cuda_precision("tf32")
def round_block(rounder: Rounder, index: int) -> Rounded:
    runner = rounder.runner
    rounded = Rounded()
    layers = [layer for layer in runner.structure.by_block[index] if layer.name in rounder.schemes]
    block = runner.open(index)
    rounded.vectors.update(rounder.transform(index, block))
    rounder.find_peaks(index, block)
    rounded.caches.update(rounder.cache_scales)
    for stack, matrix in rounder.round_block(index, block, layers):
        rounded.add(stack, matrix.to(runner.devices[index]), runner.weight(block, stack))
    return rounded


@cuda_precision("tf32")
def round_embeddings(rounder: Rounder) -> Rounded:
    runner = rounder.runner
    structure = rounder.structure
    group = rounder.group
    layers = [layer for layer in structure.by_block[None] if layer.name in rounder.schemes]
    statistics = rounder.statistics(None)
    rounded = Rounded()
    for layer in layers:
        name = layer.name
        stack = Stack((layer,))
        table = runner.weight(None, stack)
        # A tied table's errors reach both the embedding and the head, so their Hessians add up.
        uses = [name, structure.head] if structure.tied and name == structure.embedding else [name]
        hessians = [term for use in uses if (term := statistics.get(use, Statistics()).hessian) is not None]
        tokens = statistics.get(uses[-1], Statistics()).gradient_tokens
        hessian = torch.stack(hessians).sum(0).to(runner.device) if hessians else None
        round_rows = rounder.table_rounder(stack, hessian, 0 if tokens is None else int(tokens))
        size = _HOST_WEIGHTS if runner.device.type == "cpu" else _ACCELERATOR_WEIGHTS
        slices = group.shard(table.split(max(size // table.shape[1], 1)))
        parts = [round_rows(rows.to(runner.device, torch.float32)) for rows in slices]
        rounded.add(stack, join_rows(group.unshard(parts)).to(runner.device), table)
    return rounded
