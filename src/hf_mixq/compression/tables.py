"""Rounds the embedding and the head, a slice of the vocabulary at a time."""

from collections.abc import Mapping

import torch

from hf_mixq.calibration.statistics import Statistics
from hf_mixq.compression.method import Method
from hf_mixq.compression.results import Rounded
from hf_mixq.model.runner import Runner
from hf_mixq.quantized import join_rows
from hf_mixq.rounding.feedback import round_columns
from hf_mixq.rounding.hessians import plan_feedback
from hf_mixq.schemes import Scheme
from hf_mixq.team import Team

_WEIGHTS_AT_ONCE = 1 << 23


def round_tables(
    runner: Runner, method: Method, schemes: Mapping[str, Scheme], rounded: Rounded, team: Team
) -> Rounded:
    survey = runner.survey
    layers = [layer for layer in survey.by_block[None] if layer.name in schemes]
    statistics = method.statistics(survey, None)
    for name, table in runner.weights(None, layers).items():
        # A tied table answers for its errors twice, so the Hessians of both uses add up.
        uses = [name, survey.head] if survey.tied else [name]
        hessians = [found for use in uses if (found := statistics.get(use, Statistics()).hessian) is not None]
        hessian = torch.stack(hessians).sum(0).to(runner.device) if hessians else None
        feedback = plan_feedback(hessian) if hessian is not None and method.rounding == "feedback" else None
        parts = []
        for rows in team.share(table.split(max(_WEIGHTS_AT_ONCE // table.shape[1], 1))):
            weight = rows.to(runner.device, torch.float32)
            if feedback:
                parts.append(round_columns(weight, schemes[name], feedback).to("cpu"))
            else:
                parts.append(method.nearest(name, weight, schemes[name], None if hessian is None else hessian.diag()))
        rounded.add(name, join_rows(team.unshare(parts)), table)
    return rounded
