"""A model with some of its modules replaced, as evaluation and refinement run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from hf_mixq.hf.model.activation_cache import CachedTensor
from hf_mixq.hf.model.passes import Walk, each_block, together
from hf_mixq.hf.model.runner import ModelShell, Runner


@dataclass(frozen=True)
class Variant:
    """Stands for the model of `runner`, in which other modules, such as quantized ones, may replace its own."""

    runner: Runner
    ends: Mapping[str, nn.Module] | None = None  # modules outside the blocks, such as the head, by name
    opener: Callable[[int], nn.Module] | None = None  # returns a working copy of the block with that index

    @contextmanager
    def shell(self) -> Iterator[ModelShell]:
        """Yields a shell to get many logits from. Its head is unpacked once, and not for every call."""
        with self.runner.shell(self.ends) as shell:
            shell.unpack_head()
            yield shell

    def walk(self, batches: Sequence[Tensor]) -> Walk[list[CachedTensor]]:
        """Returns each batch's hidden states after the last block."""
        stream = self.runner.enter(batches, self.ends)
        opener = self.opener or self.runner.open
        yield from each_block(self.runner, lambda index: stream.advance(opener(index), index))
        return stream.hidden

    def last_states(self, batches: Sequence[Tensor], title: str) -> list[CachedTensor]:
        return together(self.runner, title, self.walk(batches))[0]
