"""Round-to-nearest, with scales that are searched under an importance matrix, as in llama.cpp."""

from torch import Tensor

from hf_mixq.calibration.statistics import Needs
from hf_mixq.sequential.rounders.rtn import Rounder


class ImatrixRounder(Rounder):
    name = "imatrix"
    needs = Needs.IMATRIX
    takes_imatrix_file = True

    def importance(self, name: str, weight: Tensor, squares: Tensor | None) -> Tensor:
        squares = self.inputs.imported.importance.get(name, squares) if self.inputs.imported else squares
        return weight.new_ones(weight.shape[1]) if squares is None else squares.to(weight.device)
