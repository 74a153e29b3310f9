"""Rounds the embedding and the head, a slice of the vocabulary at a time."""

from collections.abc import Mapping

import torch

from hf_mixq.algorithms.gptq import round_columns
from hf_mixq.algorithms.hessian import plan_compensation
from hf_mixq.calibration.statistics import Statistics
from hf_mixq.core.qtensor import join_rows
from hf_mixq.core.scheme import Scheme
from hf_mixq.model.runner import Runner
from hf_mixq.sequential.resume import Rounded
from hf_mixq.sequential.rtn import Method
from hf_mixq.utils.distributed import ProcessGroup

_WEIGHTS_AT_ONCE = 1 << 23


def round_tables(
    runner: Runner, method: Method, schemes: Mapping[str, Scheme], rounded: Rounded, group: ProcessGroup
) -> Rounded:
    structure = runner.structure
    layers = [layer for layer in structure.by_block[None] if layer.name in schemes]
    statistics = method.statistics(structure, None)
    for name, table in runner.weights(None, layers).items():
        # A tied table answers for its errors twice, so the Hessians of both uses add up.
        uses = [name, structure.head] if structure.tied else [name]
        hessians = [found for use in uses if (found := statistics.get(use, Statistics()).hessian) is not None]
        hessian = torch.stack(hessians).sum(0).to(runner.device) if hessians else None
        compensation = plan_compensation(hessian) if hessian is not None and method.rounding == "feedback" else None
        parts = []
        for rows in group.shard(table.split(max(_WEIGHTS_AT_ONCE // table.shape[1], 1))):
            weight = rows.to(runner.device, torch.float32)
            if compensation:
                parts.append(round_columns(weight, schemes[name], compensation).to("cpu"))
            else:
                parts.append(method.nearest(name, weight, schemes[name], None if hessian is None else hessian.diag()))
        rounded.add(name, join_rows(group.unshard(parts)), table)
    return rounded
