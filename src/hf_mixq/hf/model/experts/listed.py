"""Experts as a list of small MLPs, as in most models that bring their own code. The model routes tokens itself."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn

from hf_mixq.quant.layer import Layer
from hf_mixq.hf.model.modules import as_layer, is_dense


class ListedLayout:
    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, nn.ModuleList) and all(any(map(is_dense, one.children())) for one in module)

    def layers(self, name: str, module: nn.Module, block: int) -> Iterator[Layer]:
        for part, layer in module.named_modules(prefix=name):
            if is_dense(layer):
                yield as_layer(part, layer, block)

    def split(self, module: nn.Module, read: Callable[[str], Tensor]) -> None:
        return None
