"""The calibration text that no dataset of the user's gives."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from hf_mixq.hf.data import public
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.spec import note
from hf_mixq.stages.calibration.self_generation import OFFLOADED_NEW_TOKENS, generated_samples

WRITTEN = "written by the model itself"


@dataclass
class ExtraText:
    """The model writes it, unless each token would then read all its weights, and public data sets can be reached."""

    model: FloatModel
    encoder: Encoder
    must_write: bool  # whether the user has asked for written samples

    @cached_property
    def _is_offloaded(self) -> bool:
        return any(self.model.group.gather(self.model.runner.fetches_weights))

    @cached_property
    def _public(self) -> Iterator[Tensor] | None:
        if not self._is_offloaded or self.must_write:
            return None
        if all(self.model.group.gather(public.is_reachable())):
            return public.public_samples(self.encoder)
        note("The public data sets on the Hub, which an offloaded model would calibrate on, can't be reached.")
        return None

    @property
    def origin(self) -> str:
        if self._public:
            return public.NAME
        return f"{WRITTEN}, in pieces of {OFFLOADED_NEW_TOKENS} tokens" if self._is_offloaded else WRITTEN

    def supply(
        self, count: int, seed: int, title: str = "Generating text", given: Sequence[Tensor] = ()
    ) -> Iterator[Tensor]:
        """Yields samples without end. No public sample is given twice, and written ones differ by their `seed`."""
        return self._public or generated_samples(self.model, self.encoder, count, seed, title, given)

    def take(self, count: int, seed: int, title: str, given: Sequence[Tensor]) -> list[Tensor]:
        return list(itertools.islice(self.supply(count, seed, title, given), count)) if count else []
