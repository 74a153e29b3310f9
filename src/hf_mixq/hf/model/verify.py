"""Checks that a model's blocks, replayed one by one on working copies, give what the model itself gives."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_mixq.hf.model.hidden_states import HiddenStates, as_held
from hf_mixq.hf.model.offload import is_out_of_memory
from hf_mixq.hf.model.probe import Observation, observe, probe_ids
from hf_mixq.hf.model.runner import Runner
from hf_mixq.spec import MixqError, first_line, warn

_TOLERANCE = 0.01
# For comparing a block in half precision with its fp32 copy. Large attention scores can make them differ this much.
_HALF_TOLERANCE = 0.2
_FAULTS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
_PROBE_TOKENS = 2


def verified(runner: Runner, ids: Tensor) -> Observation:
    """Observes the model on `ids`, and refuses it unless replaying its blocks gives the same results."""
    model: PreTrainedModel = runner.model
    try:
        seen = observe(model, runner.structure, ids)
    except _FAULTS as error:
        if is_out_of_memory(error):
            raise
        raise MixqError(
            f"{type(model).__name__} doesn't run on token ids alone ({first_line(error):.200}). hf-mixq needs a model "
            "that does."
        ) from error
    try:
        problem = _difference(runner, ids, seen)
    except _FAULTS as error:
        if is_out_of_memory(error):
            raise
        problem = first_line(error)
    if problem:
        raise MixqError(
            f"The blocks of {type(model).__name__} can't be run one at a time ({problem}). hf-mixq needs blocks that "
            "pass along one [batch, tokens, hidden] tensor, and nothing else but a shared mapping. Remove any hook or "
            "patched `forward` that changes a result."
        )
    return seen


def _differs(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    """Compares by the median token's relative error, since a near-tie in a router can reroute a few tokens.

    NaN passes here, since a later check names the layer that it comes from.
    """
    ours = ours.float().cpu()
    theirs = theirs.float().cpu().reshape(ours.shape)
    return bool(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median() > tolerance)


def _difference(runner: Runner, ids: Tensor, seen: Observation) -> str | None:
    """Returns the first way in which the replay differs from the observed model, or None.

    Each block starts from the model's own input, so that rounding noise doesn't build up from one to the next.
    """
    tolerance = _TOLERANCE if runner.model.dtype == runner.dtype == torch.float32 else _HALF_TOLERANCE
    problems = []
    with runner.shell() as shell:
        entering, leaving = (
            {index: as_held(hidden, shell.signature.streams_first) for index, hidden in states.items()}
            for states in (seen.entering, seen.leaving)
        )
        chained = shell.enter([ids])
        single = chained.fork()
        if _differs(chained.hidden[0].get(), entering[min(entering)], tolerance):
            problems.append("the first block's input differs")

        def step(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            block = runner.open(index)
            chained.advance(block, index)
            single.hidden[0] = runner.store.put(entering[index].to(chained.hidden[0].get().dtype))
            if _differs(single.run(block, index, 0), leaving[index], tolerance):
                problems.append(f"the output of {runner.structure.block_name(index)} differs")
            return shell.run_block(block, index, args, kwargs)

        # This pass also runs the model's own code between the blocks. `chained`, which replays the blocks alone,
        # doesn't.
        logits = shell.forward(ids, step)[0]
        last = chained.hidden[0].get()[0]
        if len(last) != ids.shape[1]:
            return f"they get {len(last)} positions for {ids.shape[1]} tokens"
        if (shell.logits(last, ids) - logits).norm() > _TOLERANCE * logits.norm():
            problems.append("their outputs differ")
        if _differs(shell.logits(leaving[max(leaving)][0].to(last.dtype), ids), seen.logits[0], tolerance):
            problems.append("the logits differ")
    return next(iter(problems), None)


def _one_of_each_kind(runner: Runner, stream: HiddenStates) -> Sequence[int]:
    """Returns the index of the first block of each kind, or of every block if they pass shared state along."""
    if stream.shared[0] is not None:
        return range(len(runner.blocks))
    kinds = {tuple(map(type, block.modules())): index for index, block in reversed(list(enumerate(runner.blocks)))}
    return sorted(kinds.values())


def require_gradients(runner: Runner) -> None:
    """Refuses a model whose GPU kernels have no backward pass, before time goes into generating calibration text."""
    if runner.device.type == "cpu":
        return
    with runner.shell() as shell:
        stream = shell.enter([probe_ids(runner.text_config.vocab_size, runner.context)])
    for index in _one_of_each_kind(runner, stream):
        block = runner.open(index)
        hidden = stream.hidden[0].get().detach().to(runner.devices[index]).requires_grad_()
        try:
            with torch.enable_grad():
                stream.calls[0][index].run(block, hidden, copy.copy(stream.shared[0])).sum().backward()
        except (AssertionError, NotImplementedError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise MixqError(
                f"{runner.structure.block_name(index)} gives no gradients on this device ({first_line(error):.200}). "
                "Upgrade or uninstall the package whose kernel fails, such as fla, and Transformers uses its own code."
            ) from error
        stream.advance(block, index)


def in_fp32(runner: Runner) -> Runner:
    """Returns a runner of the same model whose working copies are in fp32, unless the model's kernels refuse that.

    bf16 noise alone gives a KL of about 0.002, which for many layers is more than quantizing the layer adds.
    """
    if runner.dtype == torch.float32:
        return runner
    precise = copy.copy(runner)
    precise.dtype = torch.float32
    try:
        with precise.shell() as shell:
            stream = shell.enter([torch.zeros(1, _PROBE_TOKENS, dtype=torch.long)])
        for index in _one_of_each_kind(runner, stream):
            stream.advance(precise.open(index), index)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:  # FlashAttention, for one, refuses fp32
        warn(
            f"The model doesn't run in fp32 ({first_line(error):.200}), so each KL includes the noise of "
            f'{runner.dtype}, about 0.002 in bfloat16. Try attn_implementation="sdpa".'
        )
        return runner
    return precise
