"""llama.cpp's FP4 types. They only keep the values of a model that was released in one, and no user names them."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from hf_mixq.quant.activations import MXFP4_GROUP, NVFP4_GROUP, ggml_inputs
from hf_mixq.quant.minifloat import FP4
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.types.tensor_core import FourBit


@dataclass(frozen=True, kw_only=True)
class GgmlFp4(FourBit):
    """Its stored size counts NVFP4's scale for the whole tensor, which a GGUF has as a tensor of its own."""

    file_block: int  # the weights of one block in a GGUF

    def __str__(self) -> str:
        return self.name

    def as_served(self) -> Self:
        return replace(self, inputs=ggml_inputs(self.file_block))

    def blocks(self, matrix: QTensor) -> Tensor:
        """Returns the rows as ggml stores them: a block's scales, and then each group's two halves in shared bytes."""
        first, second = matrix.codes.unflatten(-1, (-1, 2, self.group_size // 2)).unbind(-2)
        codes = (first | second << 4).flatten(-2).unflatten(-1, (-1, self.file_block // 2))
        scales = matrix.params[0].unflatten(-1, (-1, self.file_block // self.group_size))
        return torch.cat([scales, codes], -1).flatten(-2)


GGML_MXFP4 = GgmlFp4(4, MXFP4_GROUP, name="MXFP4", element=FP4, file_block=32)
GGML_NVFP4 = GgmlFp4(4, NVFP4_GROUP, name="NVFP4", element=FP4, file_block=64)
