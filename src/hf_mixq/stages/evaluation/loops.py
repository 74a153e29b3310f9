"""Counts how often a model's long, greedy answers fall into a loop.

KL can't show that, since it is measured only on text that the model did not write.
"""

from contextlib import suppress

import torch
from torch import Tensor

from hf_mixq.hf.model.offload import is_out_of_memory
from hf_mixq.hf.model.runner import Stop
from hf_mixq.hf.model.variant import Variant
from hf_mixq.stages.evaluation.data import HeldOut
from hf_mixq.utils.progress import step

# A loop must span at least this many tokens, and repeat at least this many times. A horizontal rule or a table's row
# repeats too, but not for as long.
_LEAST_TOKENS = 32
_LEAST_TURNS = 3


class LoopFinder:
    """Detects loops in a batch of answers, which it is given a token at a time."""

    def __init__(self, count: int, length: int) -> None:
        self._periods = torch.arange(1, length // _LEAST_TURNS + 1)
        self._earlier = torch.full((count, len(self._periods)), -1)  # each answer's recent tokens, the latest first
        # For each answer and period, how many of the latest tokens in a row equal the token one period before them.
        self._runs = torch.zeros_like(self._earlier)

    def add(self, tokens: Tensor) -> Tensor:
        """Takes each answer's next token. Returns which answers now end in a loop."""
        self._runs = torch.where(self._earlier == tokens[:, None], self._runs + 1, 0)
        self._earlier = torch.cat([tokens[:, None], self._earlier[:, :-1]], 1)
        return (self._runs + self._periods >= (_LEAST_TURNS * self._periods).clamp_min(_LEAST_TOKENS)).any(1)


def find_loops(model: Variant, text: HeldOut, title: str) -> list[Tensor]:
    """Returns, for each of the questions, whether its answer loops.

    The list is empty unless all blocks fit in memory unpacked, since each token would otherwise read them anew.
    """
    runner = model.runner
    if not text.questions or not runner.has_room_for_blocks():
        return []
    stated = getattr(getattr(runner.model, "generation_config", None), "eos_token_id", None)
    stops = torch.tensor([*text.stops, *([stated] if isinstance(stated, int) else stated or ())], dtype=torch.long)
    finder = LoopFinder(len(text.questions), text.answer_tokens)
    has_ended, has_looped = torch.zeros(2, len(text.questions), dtype=torch.bool)

    def choose(_: int, logits: Tensor) -> Tensor:
        chosen = logits.argmax(-1)
        tokens = chosen.cpu()
        has_ended.logical_or_(torch.isin(tokens, stops))
        has_looped.logical_or_(finder.add(tokens) & ~has_ended)
        advance(1)
        if (has_ended | has_looped).all():
            raise Stop
        return chosen

    try:
        with model.shell() as shell, step(title, text.answer_tokens) as advance, suppress(Stop):
            shell.hold_blocks(model.opener)
            shell.generate(text.questions, text.answer_tokens, choose)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return []
    return list(has_looped)
