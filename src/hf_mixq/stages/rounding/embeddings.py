"""Rounds the embedding and the head, a slice of the vocabulary at a time."""

import torch

from hf_mixq.stages.calibration.statistics import Statistics
from hf_mixq.quant.qtensor import join_rows
from hf_mixq.quant.stack import Stack
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.stages.rounding.rounders.rtn import Rounder
from hf_mixq.utils.devices import cuda_precision

_HOST_WEIGHTS, _ACCELERATOR_WEIGHTS = 1 << 23, 1 << 26  # at once


@cuda_precision("tf32")
def round_embeddings(rounder: Rounder) -> Rounded:
    runner, structure, group = rounder.runner, rounder.structure, rounder.group
    layers = [layer for layer in structure.by_block[None] if layer.name in rounder.schemes]
    statistics, rounded = rounder.statistics(None), Rounded()
    for layer in layers:
        name, table = layer.name, runner.weight(None, stack := Stack((layer,)))
        # A tied table answers for its errors twice, so the Hessians of both uses add up.
        uses = [name, structure.head] if structure.tied else [name]
        hessians = [found for use in uses if (found := statistics.get(use, Statistics()).hessian) is not None]
        round_rows = rounder.table_rounder(stack, torch.stack(hessians).sum(0).to(runner.device) if hessians else None)
        size = _HOST_WEIGHTS if runner.device.type == "cpu" else _ACCELERATOR_WEIGHTS
        slices = group.shard(table.split(max(size // table.shape[1], 1)))
        parts = [round_rows(rows.to(runner.device, torch.float32)) for rows in slices]
        rounded.add(stack, join_rows(group.unshard(parts)).to(runner.device), table)
    return rounded
