"""Per-channel scaling, after AWQ (Lin et al., 2023): a column that is made larger is rounded more finely.

Its input is made smaller, and so is rounded more coarsely, where activations are rounded too.
"""

import torch
from torch import Tensor

# Estimated from a few thousand tokens, the differences in importance hold only in part on other text.
IMPORTANCE_POWER = 0.7
LARGEST_SCALE = 2.0
_LARGEST_WITH_INPUTS = 4.0  # their outliers are far larger than the weights'
_ROUNDS = 12
_LEAST_GAIN = 0.03
_TINY = 1e-20


class _GroupedError:
    """Of rounding a matrix in groups, when each of its columns is multiplied by a factor first.

    A group's step goes with its largest values, for which its 4-norm stands, and a column's error with that step over
    its factor. Their product is least when each column has the same share of both.
    """

    def __init__(self, matrix: Tensor, rows: Tensor, columns: Tensor, group_size: int) -> None:
        peaks = matrix.abs().amax(1, keepdim=True).clamp_min(_TINY)
        self.rows = rows / rows.max().clamp_min(_TINY) * (peaks[:, 0] / peaks.max()).square()
        self.fourths = (matrix / peaks).square_().square_().unflatten(1, (-1, group_size)).transpose(0, 1)
        self.columns = (
            (columns / columns.max().clamp_min(_TINY)).clamp_min(_TINY).pow(IMPORTANCE_POWER).view(-1, group_size)
        )
        self.rows = self.rows / self.parts(torch.ones_like(self.columns))[0].sum().clamp_min(_TINY)

    def parts(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Each column's share of the error, and its share of the steps. Each adds up to the error."""
        norms = (self.fourths @ scales.pow(4)[..., None])[..., 0].clamp_min(_TINY).sqrt()
        errors, widening = self.columns / scales.square(), ((self.rows / norms)[:, None] @ self.fourths)[:, 0]
        return errors * (norms @ self.rows)[:, None], widening * scales.pow(4) * errors.sum(1, keepdim=True)


def column_scales(
    weight: Tensor, rows: Tensor, columns: Tensor, group_size: int, inputs: tuple[Tensor, float] | None = None
) -> Tensor | None:
    """Factors for the columns of `weight`, given each row's and column's importance; None if they would gain little.

    `inputs` are the channels' mean squares, and what rounding them costs beside rounding the weights.
    """
    of_weights, share = _GroupedError(weight, rows, columns, group_size), inputs[1] if inputs else 0.0
    of_inputs = inputs and _GroupedError(inputs[0].sqrt()[None], rows.new_ones(1), rows @ weight.square(), group_size)

    def pulls(scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Toward larger factors and toward smaller ones, and the error."""
        errors, steps = of_weights.parts(scales)
        input_errors, input_steps = of_inputs.parts(1 / scales) if of_inputs else (torch.zeros_like(scales),) * 2
        return errors + share * input_steps, steps + share * input_errors, (errors + share * input_errors).sum()

    scales, largest = torch.ones_like(of_weights.columns), _LARGEST_WITH_INPUTS if inputs else LARGEST_SCALE
    for _ in range(_ROUNDS):
        up, down = pulls(scales)[:2]
        logarithms = scales.log() + (up.clamp_min(1e-37).log() - down.clamp_min(1e-37).log()) / 6
        middle = logarithms.sort(1).values[:, group_size // 2, None]
        scales = (logarithms - middle).exp().clamp(1 / largest, largest)
    return scales.flatten() if pulls(scales)[2] < (1 - _LEAST_GAIN) * (1 + share) else None
