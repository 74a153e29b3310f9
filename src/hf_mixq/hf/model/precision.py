"""Comparisons run in fp32: a bf16 model differs from itself by a KL of about 0.002, more than many a layer costs."""

import copy

import torch

from hf_mixq_spec.errors import first_line, warn
from hf_mixq.hf.model.runner import Runner

_PROBE_TOKENS = 2


def in_fp32(runner: Runner) -> Runner:
    """A runner of the same model whose working copies are in fp32, unless the model's kernels refuse that."""
    if runner.dtype == torch.float32:
        return runner
    precise = copy.copy(runner)
    precise.dtype = torch.float32
    kinds = {tuple(map(type, block.modules())): index for index, block in reversed(list(enumerate(runner.blocks)))}
    try:
        with precise.shell() as shell:
            stream = shell.enter([torch.zeros(1, _PROBE_TOKENS, dtype=torch.long)])
        for index in sorted(kinds.values()) if stream.shared[0] is None else range(len(runner.blocks)):
            stream.advance(precise.open(index), index)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:  # as FlashAttention does
        warn(
            f"The model doesn't run in fp32 ({first_line(error):.200}), so each KL includes the noise of "
            f'{runner.dtype}, about 0.002 in bfloat16. Try attn_implementation="sdpa".'
        )
        return runner
    return precise
