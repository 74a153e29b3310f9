"""The ways in which models hold their routed experts: one module for each."""

from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor, nn

from hf_mixq.quant.layer import Layer
from hf_mixq.hf.model.experts.fused import FusedLayout
from hf_mixq.hf.model.experts.input_scaled import InputScaledLayout
from hf_mixq.hf.model.experts.listed import ListedLayout
from hf_mixq.hf.nn.moe import GroupedExperts


class ExpertLayout(Protocol):
    def matches(self, module: nn.Module) -> bool: ...

    def layers(self, name: str, module: nn.Module, block: int) -> Iterator[Layer]:
        """Each projection of each expert, under the name that checkpoints give it."""

    def split(self, module: nn.Module, read: Callable[[str], Tensor]) -> GroupedExperts | None:
        """The same arithmetic from one tensor for each projection; None if the module consists of linear layers."""


LAYOUTS: tuple[ExpertLayout, ...] = (FusedLayout(), InputScaledLayout(), ListedLayout())


def layout_of(module: nn.Module) -> ExpertLayout | None:
    return next((layout for layout in LAYOUTS if layout.matches(module)), None)
