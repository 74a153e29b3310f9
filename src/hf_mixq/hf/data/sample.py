"""Token ids that come with further inputs of the model, such as an image's pixels or a pair's segment ids."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Extras:
    inputs: Mapping[str, Callable[[], Tensor]]  # for a batch of one; they may be on disk
    digest: str

    @property
    def has_images(self) -> bool:
        return any("pixel" in name or "image" in name for name in self.inputs)


class _Sample(Tensor):
    """Whatever is computed from it is a plain tensor, so extras never stay on ids that they no longer fit."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    extras: Extras


def extras_of(ids: Tensor) -> Extras | None:
    return ids.extras if isinstance(ids, _Sample) else None


def with_extras(ids: Tensor, extras: Extras | None) -> Tensor:
    if extras is None:
        return ids
    sample = ids.as_subclass(_Sample)
    sample.extras = extras
    return sample
