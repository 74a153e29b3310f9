"""Per-channel scaling, after AWQ (Lin et al., 2023): a column that is made larger is rounded more finely.

The column's input is made smaller to match. If activations are rounded too, that input is rounded more coarsely.
"""

import torch
from torch import Tensor

# The columns' importance is raised to this power, which flattens it. It is estimated from a few thousand tokens, so its
# differences hold only in part on other text.
IMPORTANCE_POWER = 0.7
LARGEST_SCALE = 2.0
_LARGEST_WITH_INPUTS = 4.0  # the limit if inputs are rounded too, since their outliers are far larger than the weights'
_ROUNDS = 12
_LEAST_GAIN = 0.03
_TINY = 1e-20


class _GroupedError:
    """Estimates the error of rounding a matrix in groups, when each of its columns is multiplied by a factor first.

    A group's step size grows with its largest values, which its 4-norm approximates. A column's error grows with that
    step divided by its factor. The total is least when each column's share of the error equals its share of the steps.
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
        """Splits the total error among the columns in two ways, and returns both.

        The first is each column's own error. The second is the error that it causes by enlarging its groups' steps.
        """
        norms = (self.fourths @ scales.pow(4)[..., None])[..., 0].clamp_min(_TINY).sqrt()
        errors = self.columns / scales.square()
        widening = ((self.rows / norms)[:, None] @ self.fourths)[:, 0]
        return errors * (norms @ self.rows)[:, None], widening * scales.pow(4) * errors.sum(1, keepdim=True)


def column_scales(
    weight: Tensor, rows: Tensor, columns: Tensor, group_size: int, inputs: tuple[Tensor, float] | None = None
) -> Tensor | None:
    """Returns factors for the columns of `weight`, or None if they would gain little.

    `rows` and `columns` hold the importance of each row and of each column. If activations are rounded too, `inputs`
    holds the input channels' mean squares, and the cost of rounding the inputs relative to that of rounding the
    weights.
    """
    of_weights = _GroupedError(weight, rows, columns, group_size)
    share = inputs[1] if inputs else 0.0
    of_inputs = inputs and _GroupedError(inputs[0].sqrt()[None], rows.new_ones(1), rows @ weight.square(), group_size)

    def pulls(scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each column's pull toward a larger factor, its pull toward a smaller one, and the total error."""
        errors, steps = of_weights.parts(scales)
        input_errors, input_steps = of_inputs.parts(1 / scales) if of_inputs else (torch.zeros_like(scales),) * 2
        return errors + share * input_steps, steps + share * input_errors, (errors + share * input_errors).sum()

    scales = torch.ones_like(of_weights.columns)
    largest = _LARGEST_WITH_INPUTS if inputs else LARGEST_SCALE
    for _ in range(_ROUNDS):
        up, down = pulls(scales)[:2]
        logarithms = scales.log() + (up.clamp_min(1e-37).log() - down.clamp_min(1e-37).log()) / 6
        middle = logarithms.sort(1).values[:, group_size // 2, None]
        scales = (logarithms - middle).exp().clamp(1 / largest, largest)
    return scales.flatten() if pulls(scales)[2] < (1 - _LEAST_GAIN) * (1 + share) else None
