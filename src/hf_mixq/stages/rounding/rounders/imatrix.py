"""Round-to-nearest, with scales that are searched under an importance matrix, as in llama.cpp."""

import torch
from torch import Tensor

from hf_mixq.stages.calibration.statistics import Needs
from hf_mixq.quant.stack import Stack
from hf_mixq.stages.rounding.rounders.rtn import Rounder


class ImatrixRounder(Rounder):
    name = "imatrix"
    needs = Needs.IMATRIX
    takes_imatrix_file = True

    def importance(self, stack: Stack, weight: Tensor, squares: Tensor | None) -> Tensor:
        squares = stack.join([torch.ones(weight.shape[-1])] * len(stack.layers)) if squares is None else squares
        if imported := self.inputs.imported:
            own = zip(stack.names, stack.each(squares.cpu()), strict=True)
            squares = stack.join([imported.importance.get(name, measured) for name, measured in own])
        return squares.to(weight.device)
