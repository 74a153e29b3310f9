"""Tests that a model can be run as the stages need: one block at a time, with gradients, and in fp32."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_mixq.hf.model.hidden_states import HiddenStates, as_held
from hf_mixq.hf.model.offload import is_out_of_memory
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.usage import Observation, observe, probe_ids
from hf_mixq.spec import MixqError, first_line, warn

_TOLERANCE = 0.01
# For comparing a block in half precision with its fp32 copy. Large attention scores can make them differ this much.
_HALF_TOLERANCE = 0.2
_FAULTS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@contextmanager
def _refusing_faults(problem: str, way_out: str) -> Iterator[None]:
    """Turns a fault in the model's code into a refusal. Running out of memory is no such fault."""
    try:
        yield
    except _FAULTS as error:
        if is_out_of_memory(error):
            raise
        raise MixqError(f"{problem} ({first_line(error):.200}). {way_out}") from error


def require_replay(runner: Runner, ids: Tensor, at_block: Callable[[str], object] = str) -> Observation:
    """Observes the model on `ids`, and refuses it unless replaying its blocks gives the same results.

    `at_block` is called with each block's name while its weights are at hand.
    """
    name = type(runner.model).__name__
    with (
        _refusing_faults(f"{name} doesn't run on token ids alone", "hf-mixq needs a model that does."),
        runner.streaming_in_model(),
    ):
        seen = observe(runner.model, runner.structure, ids)
    with _refusing_faults(
        f"The blocks of {name} can't be run one at a time",
        "hf-mixq needs blocks that pass along one [batch, tokens, hidden] tensor, and nothing else but a shared "
        "mapping. Remove any hook or patched `forward` that changes a result.",
    ):
        _replay(runner, ids, seen, at_block)
    return seen


def _replay(runner: Runner, ids: Tensor, seen: Observation, at_block: Callable[[str], object]) -> None:
    """Raises a ValueError that names the first way in which the replay differs from the observed model.

    Each block starts from the model's own input, so that rounding noise doesn't build up from one to the next.
    """
    tolerance = _TOLERANCE if runner.model.dtype == runner.dtype == torch.float32 else _HALF_TOLERANCE

    def compare(ours: Tensor, theirs: Tensor, problem: str) -> None:
        # The median token decides, since a near-tie in a router can reroute a few tokens. NaN passes here, since a
        # later check names the layer that it comes from.
        ours = ours.float().cpu()
        theirs = theirs.float().cpu().reshape(ours.shape)
        if ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median() > tolerance:
            raise ValueError(problem)

    with runner.shell() as shell:
        held = partial(as_held, streams_first=shell.signature.streams_first)
        chained = shell.enter([ids])
        single = chained.fork()
        compare(chained.hidden[0].get(), held(seen.entering[min(seen.entering)]), "the first block's input differs")

        def step(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with runner.holding(index):
                at_block(runner.structure.block_name(index))
                block = runner.open(index)
            chained.advance(block, index)
            single.hidden[0] = runner.store.put(held(seen.entering[index]).to(chained.hidden[0].get().dtype))
            problem = f"the output of {runner.structure.block_name(index)} differs"
            compare(single.run(block, index, 0), held(seen.leaving[index]), problem)
            return shell.run_block(block, index, args, kwargs)

        # This pass also runs the model's own code between the blocks. `chained`, which replays the blocks alone,
        # doesn't.
        logits = shell.forward(ids, step)[0]
        last = chained.hidden[0].get()[0]
        if len(last) != ids.shape[1]:
            raise ValueError(f"they get {len(last)} positions for {ids.shape[1]} tokens")
        if (shell.logits(last, ids) - logits).norm() > _TOLERANCE * logits.norm():
            raise ValueError("their outputs differ")
        observed_last = held(seen.leaving[max(seen.leaving)])[0].to(last.dtype)
        compare(shell.logits(observed_last, ids), seen.logits[0], "the logits differ")


def _one_of_each_kind(runner: Runner) -> tuple[HiddenStates, list[int]]:
    """Returns a short stream, and the index of the first block of each kind, or of all if they share state."""
    stream = runner.enter([probe_ids(runner.text_config.vocab_size, runner.context)])
    firsts: dict[object, int] = {}
    for index, block in enumerate(runner.blocks):
        kind = tuple(map(type, block.modules())) if stream.shared[0] is None else index
        firsts.setdefault(kind, index)
    return stream, list(firsts.values())


def require_gradients(runner: Runner) -> None:
    """Refuses a model whose GPU kernels have no backward pass, before time goes into generating calibration text."""
    if runner.device.type == "cpu":
        return
    stream, indices = _one_of_each_kind(runner)
    way_out = "Upgrade or uninstall the package whose kernel fails, such as fla, and Transformers uses its own code."
    for index in indices:
        block = runner.open(index)
        hidden = stream.hidden[0].get().detach().to(runner.devices[index]).requires_grad_()
        problem = f"{runner.structure.block_name(index)} gives no gradients on this device"
        with _refusing_faults(problem, way_out), torch.enable_grad():
            stream.calls[0][index].run(block, hidden, copy.copy(stream.shared[0])).sum().backward()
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
        stream, indices = _one_of_each_kind(precise)
        for index in indices:
            stream.advance(precise.open(index), index)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:  # FlashAttention, for one, refuses fp32
        warn(
            f"The model doesn't run in fp32 ({first_line(error):.200}), so each KL includes the noise of "
            f'{runner.dtype}, about 0.002 in bfloat16. Try attn_implementation="sdpa".'
        )
        return runner
    return precise
