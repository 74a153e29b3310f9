"""Hooks that add up one module's Fisher statistics while the backward pass goes through it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.nn.grouped import Routes
from hf_mixq.quant.activations import INPUT_TYPES
from hf_mixq.stages.calibration.compensation import FoldedSum, Folds, validated_row_shares
from hf_mixq.utils import ProcessGroup


def over_tokens(rows: Tensor, routes: Routes | None) -> Tensor:
    return rows.sum(0) if routes is None else routes.sum(rows)


def routes_of(args: tuple[Any, ...]) -> Routes | None:
    return args[-1] if isinstance(args[-1], Routes) else None


class Tally:
    """Accumulates one module's sums. Its forward hook leaves a hook on the output, which sees the gradient."""

    emphasis = 0.5  # in the Hessian, a token's input is multiplied by its squared gradient norm to this power

    def __init__(self, module: nn.Module, input_types: Sequence[int] = (), hessian: FoldedSum | None = None) -> None:
        weight = module.get_parameter("weight")
        *experts, rows, columns = weight.shape
        self.sums = {
            "gradient_tokens": torch.zeros(experts, device=weight.device),
            "output_energy": torch.zeros(*experts, rows, device=weight.device),
            "weighted_inputs": torch.zeros(*experts, columns, device=weight.device),
            "input_errors": torch.zeros(*experts, len(INPUT_TYPES), device=weight.device),
        }
        self._input_types = input_types
        self._hessian = hessian
        module.register_forward_hook(self._hook)
        if input_types:
            module.register_forward_pre_hook(self._tap_inputs)

    def _hook(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        if output.requires_grad:
            output.register_hook(partial(self._add, args[0].detach(), routes_of(args)))
        return output

    def _tap_inputs(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Gives the layer its own view of its input, so the hook sees no gradient from other layers that read it."""
        inputs = args[0].view_as(args[0])
        if inputs.requires_grad:
            inputs.register_hook(partial(self._add_input_errors, inputs.detach(), routes_of(args)))
        return inputs, *args[1:]

    def _add_input_errors(self, inputs: Tensor, routes: Routes | None, gradient: Tensor) -> None:
        inputs = inputs.flatten(0, -2).float()
        for place in self._input_types:
            errors = INPUT_TYPES[place].round(inputs).sub_(inputs).mul_(gradient.flatten(0, -2))
            costs = errors.square_().sum(1, keepdim=True)
            self.sums["input_errors"][..., place] += over_tokens(costs, routes)[..., 0]

    def _add(self, inputs: Tensor, routes: Routes | None, gradient: Tensor) -> None:
        sums = self.sums
        inputs = inputs.flatten(0, -2).float()
        squares = gradient.flatten(0, -2).float().square()
        energy = squares.sum(1)
        sums["output_energy"] += over_tokens(squares, routes)
        if routes is None:
            sums["gradient_tokens"] += len(energy)
            sums["weighted_inputs"] += energy @ inputs.square()
        else:
            sums["gradient_tokens"] += routes.counts
            sums["weighted_inputs"] += routes.sum(inputs.square().mul_(energy[:, None]))
        if self._hessian:
            self._hessian.add(inputs * energy.pow(self.emphasis)[:, None])


class TowerTally(Tally):
    emphasis = 0.25  # lower than in `Tally`, since a few patches have nearly all of an image's gradient

    def _hook(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        """Makes the output require a gradient, since nothing before a tower's first layer does."""
        # A layer that runs but gets no gradient still counts as measured, with a cost of zero.
        self.sums["gradient_tokens"].clamp_min_(1)
        output = output if output.requires_grad else output + output.new_zeros((), requires_grad=True)
        return super()._hook(module, args, output)


class TextTally(Tally):
    """Sums the weight gradient over each text's tokens before squaring it, for cases where the tokens' errors add up.

    The errors add up if the model has one output for each text. They also add up in attention, unless GPTQ compensates
    for the part that all tokens have in common.
    """

    def _add(self, inputs: Tensor, routes: Routes | None, gradient: Tensor) -> None:
        if inputs.ndim != 3:  # the texts can't be told apart
            return super()._add(inputs, routes, gradient)
        for rows, deltas in zip(inputs, gradient, strict=True):
            squares = (deltas.float().T @ rows.float()).square_()
            self.sums["output_energy"] += squares.sum(1)
            self.sums["weighted_inputs"] += squares.sum(0)
        self.sums["gradient_tokens"] += inputs.shape[:2].numel()
        return None


class RowCovariance:
    """Sums the covariance of the gradients at a module's output, in `blocks` along the diagonal."""

    def __init__(self, module: nn.Module, blocks: Tensor, folds: Folds) -> None:
        self._blocks = [FoldedSum(block, folds) for block in blocks]
        module.register_forward_hook(self._hook)

    def _hook(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(self._add)

    def _add(self, gradient: Tensor) -> None:
        gradient = gradient.flatten(0, -2).float()
        # A few tokens have huge gradients. Dividing each gradient by the square root of its norm makes the estimate
        # hold on other text.
        tempered = gradient * gradient.square().sum(1).clamp_min(1e-30).pow(-0.25)[:, None]
        for block, rows in zip(self._blocks, tempered.chunk(len(self._blocks), 1), strict=True):
            block.add(rows)

    def row_shares(self, group: ProcessGroup) -> Tensor:
        """Finishes the covariance, and returns each row's discount under compensation across rows."""
        return torch.cat([validated_row_shares(block.total, block.take_unseen(), group) for block in self._blocks])
