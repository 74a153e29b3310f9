"""The calibration text that no dataset of the user's gives."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from hf_mixq.hf.data import public
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.stages.calibration.self_generation import generated_samples

WRITTEN = "written by the model itself"


@dataclass
class ExtraText:
    """The model writes it, unless each token would then read all its weights, and public data sets can be reached."""

    model: FloatModel
    encoder: Encoder
    must_write: bool  # whether the user has asked for written samples

    @cached_property
    def _public(self) -> Iterator[Tensor] | None:
        group = self.model.group
        is_wanted = any(group.gather(self.model.runner.fetches_weights)) and not self.must_write
        return public.public_samples(self.encoder) if is_wanted and all(group.gather(public.is_reachable())) else None

    @property
    def origin(self) -> str:
        return public.NAME if self._public else WRITTEN

    def supply(
        self, count: int, seed: int, title: str = "Generating text", given: Sequence[Tensor] = ()
    ) -> Iterator[Tensor]:
        """Yields samples without end. No public sample is given twice, and written ones differ by their `seed`."""
        return self._public or generated_samples(self.model, self.encoder, count, seed, title, given)

    def take(self, count: int, seed: int, title: str, given: Sequence[Tensor]) -> list[Tensor]:
        return list(itertools.islice(self.supply(count, seed, title, given), count)) if count else []
